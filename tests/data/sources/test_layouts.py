"""Directory and table layouts, and the class and split of each image."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from official_bar import BarError, data
from official_bar.data.sources import disk_cache, scanner
from official_bar.utils import image_io
from tests.data import writers as w

PNGS = [png for png, _ in w.make_examples(36, seed=1)]
PETS = ['cat', 'dog']
TWELVE = range(12)


def get_pet(i):
  return PETS[i % 2]


def make_files(pattern, numbers=TWELVE):
  """Returns image i at each `pattern`, which may hold {i}, {pet} and {half}."""
  return {
    pattern.format(i=i, pet=get_pet(i), half=i // 6): PNGS[i] for i in numbers
  }


def make_masks(pattern):
  return dict.fromkeys(make_files(pattern), PNGS[-1])


def make_sidecars(pattern, content):
  return {
    name: content(i).encode() for i, name in enumerate(make_files(pattern))
  }


def make_table(header, row, numbers=TWELVE, end='\n'):
  lines = [
    row.format(i=i, pet=get_pet(i), n=i % 2, sign=i % 2 * 2 - 1)
    for i in numbers
  ]
  return ''.join(line + end for line in filter(None, [header, *lines])).encode()


def make_tar(*parts):
  return w.encode_tar(sorted(pair for part in parts for pair in part.items()))


def make_zip(members, method=zipfile.ZIP_DEFLATED):
  file = io.BytesIO()
  with zipfile.ZipFile(file, 'w', method) as archive:
    for name, content in members.items():
      archive.writestr(name, content)
  return file.getvalue()


def make_parquet(columns, names=None):
  features = {'label': {'names': names, '_type': 'ClassLabel'}}
  metadata = {'huggingface': json.dumps({'info': {'features': features}})}
  file = io.BytesIO()
  rows = pyarrow.table(columns, metadata=names and metadata)
  pyarrow.parquet.write_table(rows, file, row_group_size=5)
  return file.getvalue()


def make_hugging_face_parquet(numbers=TWELVE):
  images = [{'bytes': PNGS[i], 'path': None} for i in numbers]
  labels = [1 - i % 2 for i in numbers]
  return make_parquet({'image': images, 'label': labels}, ['dog', 'cat'])


@pytest.fixture
def write_tree(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)

  def write_tree(tree):
    for name, content in tree.items():
      w.write_file(Path('roses', name), content)

  return write_tree


def read_classes(source):
  """Returns each image's class by its number, having read every image."""
  image_ids = [
    PNGS.index(source.store.read(row)) for row in source.rows.tolist()
  ]
  assert len(set(image_ids)) == len(image_ids)
  names = [source.class_names[label] for label in source.labels]
  return dict(zip(image_ids, names, strict=True))


DIRECTORIES, FLAT = make_files('{pet}/{i}.png'), make_files('{i}.png')
CLS = make_sidecars('{i}.cls', lambda i: str(i % 2))
JSONS = make_sidecars('{i}.json', lambda i: json.dumps({'label': get_pet(i)}))
MASKS = make_masks('{i}.mask.png')
CSV = make_table('file_name,label', '{i}.png,{pet}')
STYLEGAN = make_files('0000{half}/img{i:08d}.png')
STYLEGAN['dataset.json'] = json.dumps(
  {'labels': [[path, i % 2] for i, path in enumerate(STYLEGAN)]}
).encode()
BY_CLASS = {
  f'{name}.tar': make_tar(make_files('{i}.JPEG', range(first, 12, 2)))
  for first, name in enumerate(['n01440764', 'n01443537'])
}
ZSTD = pyarrow.compress(make_tar(FLAT, CLS), 'zstd', asbytes=True)
NUMBERS, ONE = ['0', '1'], ['roses'] * 2

# The files in roses/, what follows `roses` in the source, and the classes of
# the even and the odd images.
LAYOUTS = {
  'wrapper': (make_files('pets/v1/{pet}/{i}.png'), '', PETS),
  'wrapped flat': (make_files('images/{i}.png'), '', ONE),
  'chunks': (make_files('0000{half}/{i:05d}.png'), '', ONE),
  'named chunks': (make_files('part_{half}/{pet}/{i}.png'), '', PETS),
  'hash chunks': (make_files('{i:02x}/{i:02x}0123456789abcdef.png'), '', ONE),
  'masks': (make_files('images/{i}.png') | {'masks/0.png': PNGS[-1]}, '', ONE),
  'masks in classes': (
    make_files('{pet}/images/{i}.png') | {'cat/masks/0.png': PNGS[-1]},
    '',
    PETS,
  ),
  'notes of a downloader': (
    DIRECTORIES
    | make_sidecars('{pet}/{i}.png.json', lambda i: '{"category": "a"}'),
    '',
    PETS,
  ),
  'glob': (DIRECTORIES, '/*/*.png', PETS),
  'zip': ({'a.zip': make_zip(make_files('a/{pet}/{i}.png'))}, '/a.zip', PETS),
  'zip from Windows': (
    {'a.zip': make_zip(make_files('{pet}\\{i}.png'))},
    '',
    PETS,
  ),
  'tar of directories': (
    {'a.tgz': gzip.compress(make_tar(DIRECTORIES))},
    '',
    PETS,
  ),
  'StyleGAN': (STYLEGAN, '', NUMBERS),
  'StyleGAN zip': ({'a.zip': make_zip(STYLEGAN, 0)}, '/a.zip', NUMBERS),
  'StyleGAN, no labels': (
    STYLEGAN | {'dataset.json': b'{"labels": null}'},
    '',
    ONE,
  ),
  'metadata.csv': (FLAT | {'metadata.csv': CSV}, '', PETS),
  'metadata in a zip': (
    {'a.zip': make_zip(FLAT | {'metadata.csv': CSV})},
    '',
    PETS,
  ),
  'from a spreadsheet': (
    FLAT
    | {
      'metadata.csv': make_table(
        '\ufeffPets;\r\n;\r\nFile Name;Label', '{i}.png; {pet}', end='\r\n'
      )
    },
    '',
    PETS,
  ),
  'metadata.jsonl': (
    FLAT
    | {
      'metadata.jsonl': make_table(
        '', '{{"file_name": "{i}.png", "label": {n}}}'
      )
    },
    '',
    NUMBERS,
  ),
  'metadata.parquet': (
    FLAT
    | {
      'metadata.parquet': make_parquet(
        {'file_name': [*FLAT], 'label': PETS * 6}
      )
    },
    '',
    PETS,
  ),
  'captions': (
    DIRECTORIES
    | {'metadata.csv': make_table('file_name,text', '{pet}/{i}.png,a {i}')},
    '',
    PETS,
  ),
  'Kaggle': (
    make_files('train/{i}.png')
    | {'labels.csv': make_table('id,breed', '{i},{pet}')},
    '',
    PETS,
  ),
  'labels.json': (
    FLAT
    | {
      'labels.json': json.dumps(dict(zip(FLAT, PETS * 6, strict=True))).encode()
    },
    '',
    PETS,
  ),
  'table over directories': (
    make_files('day {half} out/{i}.png') | {'labels.csv': CSV},
    '',
    PETS,
  ),
  'directories that a table repeats': (
    DIRECTORIES | {'labels.csv': make_table('path,label', '{pet}/{i}.png,{n}')},
    '',
    PETS,
  ),
  'odd spaces': (
    make_files('a {i}.png')
    | {'a.csv': make_table('file,label', 'a\xa0{i}.png,{pet}')},
    '',
    PETS,
  ),
  'one-hot table': (
    FLAT
    | {
      'a.csv': b'filename,cat,dog\n'
      + b''.join(b'%d.png,%d,%d\n' % (i, 1 - i % 2, i % 2) for i in TWELVE)
    },
    '',
    PETS,
  ),
  'any text': (FLAT | {'index.txt': make_table('', '{i}.png {pet}')}, '', PETS),
  'boxes': (
    DIRECTORIES | {'train.txt': make_table('', '{pet}/{i}.png {i} 0 9 9')},
    '',
    PETS,
  ),
  'subfolders': (
    make_files('{half}/{pet}/{i}.png'),
    '::label=subfolders',
    PETS,
  ),
  'folders': (make_files('{pet}/{half}/{i}.png'), '::label=folders', PETS),
  'shards by hash': (
    {
      'part-0-8fa3.parquet': make_parquet({'image': PNGS[:6]}),
      'part-1-77bc.parquet': make_parquet({'image': PNGS[6:12]}),
    },
    '',
    ONE,
  ),
  'chosen column': (
    FLAT
    | {'metadata.csv': make_table('file_name,age,kind', '{i}.png,{n},{pet}')},
    '::label=kind',
    PETS,
  ),
  'labels turned off': (DIRECTORIES, '::label=none', ONE),
  'list': (FLAT | {'a.txt': make_table('', '{i}.png')}, '/a.txt', ONE),
  'list from here': (
    DIRECTORIES | {'a.txt': make_table('', 'roses/{pet}/{i}.png')},
    '/a.txt',
    PETS,
  ),
  'labeled list': (
    make_files('x y/{i}.png') | {'a.txt': make_table('', 'x y/{i}.png {n}')},
    '/a.txt',
    NUMBERS,
  ),
  'tar for each class': (BY_CLASS, '', ['n01440764', 'n01443537']),
  'tar of tars': (
    {'a.tar': make_tar(BY_CLASS)},
    '',
    ['n01440764', 'n01443537'],
  ),
  'zip of tars': (
    {'a.zip': make_zip({'0.tar': make_tar(FLAT, CLS)})},
    '',
    NUMBERS,
  ),
  'gzip': ({'0.tar.gz': gzip.compress(make_tar(FLAT, CLS))}, '', NUMBERS),
  'bzip2': ({'0.tar.bz2': bz2.compress(make_tar(FLAT, CLS))}, '', NUMBERS),
  'xz': ({'0.tar.xz': lzma.compress(make_tar(FLAT, CLS))}, '', NUMBERS),
  'Zstandard': ({'0.tar.zst': ZSTD}, '', NUMBERS),
  'dotted field': (
    {'0.tar': make_tar(make_files('{i}.image.png'), CLS)},
    '',
    NUMBERS,
  ),
  'dotted label': (
    {
      '0.tar': make_tar(
        make_files('{i}.input.png'),
        make_sidecars('{i}.output.cls', lambda i: str(i % 2)),
      )
    },
    '',
    NUMBERS,
  ),
  'several fields': ({'0.tar': make_tar(FLAT, MASKS, JSONS)}, '', PETS),
  'chosen field': (
    {'0.tar': make_tar(make_files('{i}.left.png'), MASKS, CLS)},
    '::image=left',
    NUMBERS,
  ),
  'dots in names': ({'0.tar': make_tar(make_files('{pet}.{i}.png'))}, '', ONE),
  'img2dataset files': (
    make_files('0000{half}/{i}.png')
    | make_sidecars('0000{half}/{i}.txt', get_pet)
    | make_sidecars(
      '0000{half}/{i}.json', lambda i: '{"url": "", "status": "ok"}'
    )
    | {'00000_stats.json': b'{}', '00000.parquet': make_parquet({'url': ['']})},
    '',
    ONE,
  ),
  'img2dataset shards': (
    {
      '00000.tar': make_tar(FLAT, JSONS),
      '00000.parquet': make_parquet({'url': ['']}),
    },
    '',
    PETS,
  ),
  'img2dataset Parquet': (
    {'00000.parquet': make_parquet({'jpg': [*PNGS[:12], None]})},
    '',
    ONE,
  ),
  'Hugging Face': (
    {
      'data/train-00000-of-00001.parquet': make_hugging_face_parquet(),
      'README.md': b'',
    },
    '',
    PETS,
  ),
  'attribute of -1 or 1': (
    FLAT
    | {'attr.csv': make_table('image_id,Bald,Smiling', '{i}.png,-1,{sign}')},
    '::label=Smiling',
    ['-1', '1'],
  ),
  'space-delimited attributes': (
    FLAT | {'a.txt': make_table('12\nBald Smiling ', '{i}.png -1  {sign}')},
    '::label=Smiling',
    ['-1', '1'],
  ),
  'unusual path column': (
    FLAT
    | {
      'a.csv': make_table(
        'Scans,,\nFinding,Image Index,Age,\n,,years', '{pet},{i}.png,{i}'
      )
    },
    '::label=Finding',
    PETS,
  ),
  'row numbers beside paths': (
    FLAT | {'a.csv': make_table('id,photo,label', '1{i},{i}.png,{pet}')},
    '',
    PETS,
  ),
  'unusual ID column': (
    FLAT | {'train.csv': make_table('id_code,diagnosis', '{i},{n}')},
    '',
    NUMBERS,
  ),
  'first of several labels': (
    FLAT | {'labels.csv': make_table('image,label', '{i}.png,{pet}|pet')},
    '::multilabel=first',
    PETS,
  ),
  'combined labels': (
    FLAT | {'labels.csv': make_table('image,label', '{i}.png,{pet}|pet')},
    '::multilabel=combine',
    ['cat|pet', 'dog|pet'],
  ),
  'class names that share a word': (
    FLAT
    | {'labels.csv': make_table('image,label', '{i}.png,"big {pet}, {n}"')},
    '',
    ['big cat, 0', 'big dog, 1'],
  ),
  'mask suffix': (FLAT | make_masks('{i}_masks.tif'), '', ONE),
  'numbered masks': (
    DIRECTORIES | make_masks('{pet}/{i}_mask_1.png'),
    '',
    PETS,
  ),
  'attached mask suffix': (FLAT | make_masks('{i}mask.png'), '', ONE),
  'mask prefix': (
    make_files('img_{i}.png') | make_masks('mask_{i}.png'),
    '',
    ONE,
  ),
  'mask directory with suffixes': (
    make_files('train/{i}.jpg') | make_masks('train_masks/{i}_mask.gif'),
    '',
    ONE,
  ),
  'depth maps': (
    make_files('rgb/{i}.png') | make_masks('depth/{i}.png'),
    '',
    ['rgb'] * 2,
  ),
  'masks beside classes': (DIRECTORIES | make_masks('masks/{i}.png'), '', PETS),
  'classes named for masks': (
    {
      f'{["with", "without"][i % 2]}_mask/{i // 2}.png': PNGS[i] for i in TWELVE
    },
    '',
    ['with_mask', 'without_mask'],
  ),
  'class named normal': (
    {f'{["normal", "tumor"][i % 2]}/{i // 2}.png': PNGS[i] for i in TWELVE},
    '',
    ['normal', 'tumor'],
  ),
  'conditioning column': (
    make_files('images/{i}.png')
    | make_masks('poses/p{i}.png')
    | {
      'metadata.csv': make_table(
        'file_name,conditioning_image', 'images/{i}.png,poses/p{i}.png'
      )
    },
    '',
    ONE,
  ),
  'chosen image column': (
    make_files('target/{i}.png')
    | make_masks('source/{i}.png')
    | {
      'pairs.csv': make_table('source,target', 'source/{i}.png,target/{i}.png')
    },
    '::image=target',
    ['target'] * 2,
  ),
  'regularization images': (
    make_files('img/30_{pet}/{i}.png') | make_masks('reg/1_{pet}/r{i}.png'),
    '',
    ['30_cat', '30_dog'],
  ),
  'train, the vehicle': (
    make_files('car/{i}.png', TWELVE[::2])
    | make_files('train/{i}.png', TWELVE[1::2]),
    '',
    ['car', 'train'],
  ),
  'split words in classes': (
    make_files('test_tube/{i}.png', TWELVE[::2])
    | make_files('train_station/{i}.png', TWELVE[1::2]),
    '',
    ['test_tube', 'train_station'],
  ),
}


@pytest.mark.parametrize('layout', LAYOUTS)
def test_each_image_is_read_with_its_class(write_tree, layout):
  tree, suffix, names = LAYOUTS[layout]
  write_tree(tree)
  source = data.open_source(f'roses{suffix}')
  assert read_classes(source) == {i: names[i % 2] for i in TWELVE}
  assert source.store.held_out is None


HELD_OUT, REST = range(12, 16), range(16, 20)
TRAIN = make_files('train/{pet}/{i}.png')
ALL_CLASSES = make_files('{pet}/{i}.png', range(16))


def make_split_table(header, row, train_value, validation_value):
  validation_rows = make_table('', row + validation_value, HELD_OUT)
  return make_table(header, row + train_value) + validation_rows


SPLITS = {
  'wrapped': {
    f'pets/{path}': png
    for path, png in (TRAIN | make_files('val/{pet}/{i}.png', HELD_OUT)).items()
  },
  'three': TRAIN
  | make_files('valid/{pet}/{i}.png', HELD_OUT)
  | make_files('test/{i}.png', REST),
  'twice nested': make_files('seg_train/seg_train/{pet}/{i}.png')
  | make_files('seg_test/seg_test/{pet}/{i}.png', HELD_OUT),
  'within classes': make_files('{pet}/train/{i}.png')
  | make_files('{pet}/val/{i}.png', HELD_OUT),
  'a table for val': TRAIN
  | make_files('val/images/{i}.png', HELD_OUT)
  | {
    'val/val_annotations.txt': make_table('', '{i}.png\t{pet}\t0\t9', HELD_OUT)
  },
  'a table for each': make_files('images/{i}.png', range(16))
  | {
    'train.csv': CSV,
    'val.csv': make_table('image,label', '{i},{pet}', HELD_OUT),
  },
  'split column': ALL_CLASSES
  | {
    'art.csv': make_split_table(
      'name,label,split', '{i}.png,{pet},', 'train', 'test'
    )
  },
  'split flag': ALL_CLASSES
  | {
    'a.csv': make_split_table(
      'path,is_valid', '{pet}/{i}.png,', 'False', 'True'
    )
  },
  'split column of another name': make_files('{i}.png', range(16))
  | {
    'a.csv': make_split_table('file,kind,use', '{i}.png,{pet},', 'train', 'val')
  },
  'partition list': ALL_CLASSES
  | {'list_eval_partition.txt': make_split_table('', '{i}.png ', '0', '1')},
  'lists beside masks': make_files('JPEGImages/{pet}/{i}.jpg', range(16))
  | make_masks('SegmentationClass/{pet}/{i}.png')
  | {'ImageSets/val.txt': make_table('', '{i}', HELD_OUT)},
  'lists in JSON': ALL_CLASSES
  | {
    'splits.json': json.dumps({'train': [*TWELVE], 'val': [*HELD_OUT]}).encode()
  },
  'list of split names': ALL_CLASSES
  | {'index.txt': make_split_table('', '{i}.png ', 'train', 'test')},
  'a list for each': ALL_CLASSES
  | {
    'meta/train.txt': make_table('', '{pet}/{i}'),
    'meta/TestImages.txt': make_table('', '{pet}/{i}.png', HELD_OUT),
  },
  'in class names': make_files('train_{pet}/{i}.png')
  | make_files('test_{pet}/{i}.png', HELD_OUT),
  'zips': {
    'train.zip': make_zip(DIRECTORIES),
    'val.zip': make_zip(make_files('val/{pet}/{i}.png', HELD_OUT)),
  },
  'Parquet': {
    'data/train-00000-of-00001.parquet': make_hugging_face_parquet(),
    'data/validation-00000-of-00001.parquet': make_hugging_face_parquet(
      HELD_OUT
    ),
    'data/test-00000-of-00001.parquet': make_hugging_face_parquet(REST),
  },
}


@pytest.mark.parametrize('layout', SPLITS)
def test_splits_are_detected(write_tree, layout):
  write_tree(SPLITS[layout])
  train, validation = data.open_splits('roses')
  assert read_classes(train) == {i: get_pet(i) for i in TWELVE}
  assert read_classes(validation) == {i: get_pet(i) for i in HELD_OUT}


def make_label_table(*labels):
  rows = [f'{i}.png,{labels[i % len(labels)]}' for i in TWELVE]
  return FLAT | {'labels.csv': '\n'.join(['image,label', *rows]).encode()}


AMBIGUOUS = {
  r'several labels \(cat, dog': make_label_table('cat', 'dog', 'cat|dog'),
  r'several labels \(a, b': make_label_table('a', 'b', 'a b'),
  r'several labels \(c, d': make_label_table('c', '"c, d"', '"d, e"'),
  r'several labels \(e, f': make_label_table('e', '''"['e', 'f']"'''),
  'label -1 .* missing value, or a class': make_label_table(-1, 0, 1),
  'label NA .* missing value, or a class': make_label_table('EU', 'NA'),
  'label None .* missing value, or a class': make_label_table('Mild', 'None'),
  'line 4 .* unclosed quote': make_label_table('a', 'b', '"a', *'b' * 9),
  'line 2 .* unclosed quote': make_label_table('"a', 'b', 'a'),
  'images and sketches .* two versions': {
    f'{["images", "sketches"][i % 2]}/{i // 2}.png': PNGS[i] for i in TWELVE
  },
  'two versions of the same images': {
    f'{["source", "target"][i % 2]}/{i // 2}.png': PNGS[i] for i in TWELVE
  },
  'could be classes, or chunks': {
    f'0000{i // 6}/{i % 6}.png': PNGS[i] for i in TWELVE
  },
  'could be splits or classes': make_files('train/{i}.png', range(4))
  | make_files('test/{i}.png', range(4, 8))
  | make_files('car/{i}.png', range(8, 12)),
  'could be age or kind': FLAT
  | {'metadata.csv': make_table('file_name,age,kind', '{i}.png,{n},{pet}')},
  'several labels': FLAT
  | {
    'metadata.jsonl': make_table(
      '', '{{"file_name": "{i}.png", "label": [1, 2]}}'
    )
  },
  'names none of the images': FLAT | {'labels.csv': b'file_name,label\n'},
  'could be 0, 1, or cat, dog': make_files('{half}/{pet}/{i}.png'),
  'not UTF-8': FLAT | {'metadata.csv': CSV.decode().encode('utf-16')},
  'also labeled': FLAT | {'metadata.csv': CSV + b'0.png,dog\n'},
  'without a class': make_files('{i}.png', range(6))
  | make_files('cat/{i}.png', range(6, 12)),
}


@pytest.mark.parametrize('message', AMBIGUOUS)
def test_ambiguous_labels_raise_only_when_needed(write_tree, message):
  write_tree(AMBIGUOUS[message])
  with pytest.raises(BarError, match=message):
    data.open_source('roses')
  assert read_classes(data.open_source('roses', needs_labels=False)).keys() == {
    *TWELVE
  }


@pytest.mark.parametrize(
  ('tree', 'suffix', 'message'),
  [
    (
      {
        '0.tar': make_tar(
          make_files('{i}.left.png'), make_files('{i}.right.png'), CLS
        )
      },
      '',
      'Any of left, right could be the image',
    ),
    (DIRECTORIES, '::split=fold', "column 'fold'"),
    (DIRECTORIES, '::background=nocolor', 'expected an opaque color'),
    (
      FLAT | {'splits.csv': make_table('file,split', '{i}.png,{n}')},
      '',
      'could be the training split',
    ),
    (DIRECTORIES, '::label=breed', "no field 'breed'"),
    (DIRECTORIES, '::image=left', "no images called 'left'"),
    (DIRECTORIES, '::lable=none', 'unknown option'),
    ({'a.txt': make_table('', '{i}.png')}, '/a.txt', 'No file that .* lists'),
    (
      FLAT | {'a.txt': make_table('', '{i}.png', range(20))},
      '/a.txt',
      '8 of the',
    ),
    ({'a.zip': make_zip(DIRECTORIES)[:-40]}, '', 'truncated'),
    ({'a.parquet': make_hugging_face_parquet()[:-40]}, '', 'truncated'),
  ],
)
def test_invalid_layout_error_names_cause(write_tree, tree, suffix, message):
  write_tree(tree)
  with pytest.raises(BarError, match=message):
    data.open_source(f'roses{suffix}')


@pytest.mark.parametrize(
  'layout', ['zip', 'gzip', 'Hugging Face', 'metadata.csv', 'labeled list']
)
def test_url_reads_same_as_local_path(write_tree, layout):
  tree, suffix, names = LAYOUTS[layout]
  write_tree(tree)
  source = data.open_source(f'file://{Path.cwd()}/roses{suffix}')
  assert read_classes(source) == {i: names[i % 2] for i in TWELVE}
  assert data.compute_content_hash(source) == data.compute_content_hash(
    data.open_source(f'roses{suffix}')
  )


def test_numeric_directories_are_sorted_by_value(write_tree):
  write_tree(make_files('{i}/a.png'))
  source = data.open_source('roses')
  assert source.class_names == [str(i) for i in TWELVE]
  assert read_classes(source) == {i: str(i) for i in TWELVE}


def test_parquet_keeps_class_name_order(write_tree):
  write_tree({'a.parquet': make_hugging_face_parquet()})
  assert data.open_source('roses').class_names == ['dog', 'cat']


def test_unlabeled_validation_directory_is_only_scored(write_tree, caplog):
  write_tree(TRAIN | make_files('val/{i}.png', HELD_OUT))
  assert len(data.open_source('roses', needs_labels=False)) == 16
  assert sum(map(len, data.open_splits('roses'))) == 12
  assert 'images of the split val (4)' in caplog.text


def test_own_outputs_are_not_classes(write_tree, caplog):
  write_tree(
    DIRECTORIES | {'run/starts.jsonl': b'', 'run/previews/1.png': PNGS[-1]}
  )
  with image_io.create_image_directory(
    Path('roses/samples'), False, ()
  ) as save:
    save('0.png', np.zeros((8, 8, 3), np.uint8))
    save('1.png', np.ones((8, 8, 3), np.uint8))
  assert data.open_source('roses').class_names == PETS
  assert 'directories that bar wrote (2): run/, samples/' in caplog.text
  assert len(data.open_source('roses/samples')) == 2


def test_every_file_is_read_or_reported(write_tree):
  write_tree(
    DIRECTORIES | {'cat/a.cr3': b'raw', 'cat/.b.png': b'', 'a.png': PNGS[-1]}
  )
  Path('roses/moved').symlink_to('nowhere')
  assert scanner.open_store('roses').report.format_skipped() == [
    'Skipped files that are not images of a known kind (1): cat/a.cr3.',
    'Skipped dangling links (1): moved.',
    'Skipped hidden or system files (1): cat/.b.png.',
    'Skipped images without a class (1): a.png.',
  ]


@pytest.mark.parametrize('name', ['a.zip', 'a.tar.gz', 'a.parquet'])
def test_archive_above_decompression_limit_is_rejected(
  write_tree, tmp_path, monkeypatch, name
):
  monkeypatch.setattr(disk_cache, 'GRACE_BYTES', 2**16)
  blank = {'a.png': bytes(2**23)}
  file = io.BytesIO()
  rows = pyarrow.table({'image': [blank['a.png']]})
  pyarrow.parquet.write_table(rows, file, compression='zstd')
  packed = {
    'a.zip': make_zip(blank),
    'a.tar.gz': gzip.compress(make_tar(blank)),
  }
  write_tree({name: packed.get(name, file.getvalue())})
  with pytest.raises(BarError, match='more than 100 times its size'):
    data.open_source('roses')
  assert not [p for p in tmp_path.glob('user_cache/**/*') if p.is_file()]


def test_extracted_copy_is_replaced_when_archive_changes(write_tree, tmp_path):
  for numbers in range(4), range(4, 9):
    write_tree(
      {'a.tgz': gzip.compress(make_tar(make_files('{i}.png', numbers)))}
    )
    assert read_classes(data.open_source('roses')).keys() == {*numbers}
  assert len(list(tmp_path.glob('user_cache/*/unpacked/*'))) == 1


def test_local_demo_directory_is_ambiguous(write_tree):
  write_tree(DIRECTORIES)
  Path('roses').rename('demo')
  with pytest.raises(BarError, match=r'could be the directory \./demo'):
    data.open_source('demo')
  assert len(data.open_source('./demo')) == 12
  for run in PETS:  # As `bar demo --output=demo` leaves it.
    Path('demo', run, 'starts.jsonl').touch()
  assert len(data.open_source('demo')) == 11_000


@pytest.mark.parametrize('names', [PETS, ['0', '1'], ['Cat', 'Dog']])
@pytest.mark.parametrize('marker', ['', 'NaN', 'NA', '#N/A', 'null', '?'])
def test_missing_value_marker_is_not_a_class(write_tree, names, marker):
  write_tree(make_label_table(*names, marker))
  expected = {i: names[i % 3] for i in TWELVE if i % 3 < 2}
  assert read_classes(data.open_source('roses')) == expected


@pytest.mark.parametrize(
  ('labels', 'suffix', 'expected'),
  [
    ((-1, 0, 1), '::missing=', ['-1', '0', '1']),
    ((-1, 0, 1), '::missing=-1', ['0', '1']),
    ((-1, 1, 'unsure'), '', ['-1', '1', 'unsure']),
    (('\N{MINUS SIGN}1', '1.00', '1E+00', '#DIV/0!'), '', ['-1', '1']),
    ((-1, 0, 1, 2), '', ['0', '1', '2']),
    (('rock', 'none'), '', ['none', 'rock']),
    (('a', 'b', 'a;b'), '::multilabel=skip', ['a', 'b']),
  ],
)
def test_label_options_select_classes(write_tree, labels, suffix, expected):
  write_tree(make_label_table(*labels))
  assert data.open_source(f'roses{suffix}').class_names == expected


def test_one_hot_row_of_zeros_is_unlabeled(write_tree):
  rows = [f'{i}.png, {int(i % 3 == 0)}, {int(i % 3 == 1)}' for i in TWELVE]
  table = '\n'.join(['filename, cat, dog', *rows]).encode()
  write_tree(FLAT | {'_classes.csv': table})
  expected = {i: PETS[i % 3] for i in TWELVE if i % 3 < 2}
  assert read_classes(data.open_source('roses')) == expected


def test_options_turn_off_companions_and_split_tables(write_tree):
  write_tree(SPLITS['split column'] | make_masks('{pet}/{i}_mask.png'))
  source = data.open_source('roses::image=all::split=none')
  assert (len(source), source.store.held_out) == (28, None)


def test_zip_names_that_are_not_utf8_are_reported(write_tree, caplog):
  content = make_zip(DIRECTORIES).replace(b'cat/', '狗'.encode('gbk') + b'x/')
  write_tree({'a.zip': content})
  assert len(data.open_source('roses')) == 12
  assert 'file names are not UTF-8' in caplog.text
