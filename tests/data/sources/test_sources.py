import logging
import os
import shutil
import tarfile
import types

import numpy as np
import pytest

from official_bar import BarError, data
from official_bar.data.sources import filesystem
from official_bar.data.sources.formats import demo
from tests.data import writers as w

PAIRS = w.make_examples(45)
PNG = PAIRS[0][0]


@pytest.fixture(scope='module')
def specs(tmp_path_factory):
  root = tmp_path_factory.mktemp('données [1]')
  shard_root = tmp_path_factory.mktemp('shards')
  images = w.write_class_directories(root / 'images', PAIRS)
  for i, part in enumerate([PAIRS[:20], PAIRS[20:]]):
    w.write_tar(shard_root / f'tars/part-{i:03d}.tar', part)
    w.write_tfrecord(shard_root / f'records/train-{i:05d}-of-00002', part)
  examples = w.read_all_examples(images)
  specs = {
    'directory': images,
    'braces': f'{shard_root}/tars/part-{{000..001}}.tar',
    'glob': f'{shard_root}/tars/*.tar',
    'tar directory': f'{shard_root}/tars/',
    'records': f'{shard_root}/records/train*',
    'tfds': w.write_tfds(shard_root / 'pets', train=PAIRS),
    'npz': w.write_npz_tree(root / 'npz', examples['image'], examples['label']),
    'cache': w.write_cache(images, root / 'cache'),
  }
  return specs | {f'url {k}': f'file://{v}' for k, v in specs.items()}


KINDS = ['braces', 'glob', 'tar directory', 'records', 'tfds', 'npz', 'cache']
KINDS += [f'url {k}' for k in ('directory', 'glob', 'records', 'npz', 'cache')]


@pytest.mark.parametrize('kind', KINDS)
def test_every_format_gives_same_examples(specs, kind):
  def read_splits(spec):
    train = data.open_source(spec, 'train')
    crop = data.Crop(w.IMAGE_SIZE, random_flip=True)
    held_out = w.read_all_examples(data.open_source(spec, 'validation'))
    return train, [w.read_training_examples(train, 12, crop), held_out]

  source, actual = read_splits(specs[kind])
  _, expected = read_splits(specs['directory'])

  if source.has_tokens:
    for batch in expected:
      batch['bits'] = w.encode_tokens(batch.pop('image'))
  np.testing.assert_equal(actual, expected)
  is_tar = 'tars' in specs[kind]
  assert source.class_names == (['0', '1', '2'] if is_tar else w.CLASS_NAMES)


@pytest.mark.parametrize('kind', ['directory', 'tar directory', 'npz', 'cache'])
def test_identity_is_unchanged_by_move(specs, kind, tmp_path):
  moved = shutil.copytree(specs[kind], tmp_path / 'elsewhere')
  identity = data.open_source(specs[kind]).identity
  assert data.open_source(str(moved)).identity == identity
  assert data.open_source(specs[kind], 'train').identity != identity


def test_identity_changes_with_file_list(tmp_path):
  before = data.open_source(w.write_class_directories(tmp_path, PAIRS)).identity
  os.rename(tmp_path / 'cat/0000.png', tmp_path / 'cat/zzz.png')
  assert data.open_source(str(tmp_path)).identity != before


def test_demo_has_balanced_splits():
  train, held_out = (
    data.open_source('demo', s) for s in ('train', 'validation')
  )
  assert np.bincount(train.labels).tolist() == [1000] * 10
  assert np.bincount(held_out.labels).tolist() == [100] * 10
  assert [train.class_names[n] for n in train.labels[:2]] == [
    'Ankle boot',
    'T-shirt/top',
  ]
  assert w.read_training_examples(train, 1, data.Crop(28))['image'].shape == (
    8,
    28,
    28,
    3,
  )
  assert w.read_training_examples(train, 1, data.Crop(16))['image'].std() > 20
  assert sum(f.stat().st_size for f in demo._FILE.parent.iterdir()) <= 5e6


@pytest.mark.parametrize(
  'kind', ['directory', 'tar', 'records', 'tfds', 'cache']
)
def test_stored_splits_are_used(tmp_path, kind):
  train, held_out = PAIRS[:-4:2], PAIRS[-4:]
  spec = str(tmp_path / 'train_set')
  root = tmp_path / 'train_set'
  if kind == 'tar':
    (
      w.write_tar(root / 'set-train-0.tar', train),
      w.write_tar(root / 'set-val-0.tar', held_out),
    )
  elif kind == 'records':
    w.write_tfrecord(root / 'train-00000-of-00001', train)
    w.write_tfrecord(root / 'validation-00000-of-00001', held_out)
  elif kind == 'tfds':
    w.write_tfds(root, train=train, test=held_out)
  else:
    (
      w.write_class_directories(root / 'training', train),
      w.write_class_directories(root / 'Val', held_out),
    )
  if kind == 'cache':
    spec = w.write_cache(spec, tmp_path / 'cache')

  assert len(data.open_source(spec, 'train')) == len(train)
  assert data.open_source(spec, 'validation').labels.tolist() == [2] * 4
  assert len(data.open_source(spec)) == len(train) + 4


def test_validation_labels_follow_training_names(specs, tmp_path):
  new_pairs = w.make_examples(3, seed=5)
  named = w.write_class_directories(tmp_path / 'named', new_pairs[1:])
  numbered = w.write_tar(tmp_path / 'numbered.tar', new_pairs[1:])

  for spec in named, numbered:
    _, validation = data.open_splits(specs['directory'], spec)
    assert sorted(validation.labels) == [1, 2]
    assert validation.class_names == w.CLASS_NAMES
  two_classes = w.write_class_directories(tmp_path / 'two', PAIRS[:30])
  for spec in named, numbered:
    with pytest.raises(BarError, match='training does not'):
      data.open_splits(two_classes, spec)


def test_untidy_directory_is_read(tmp_path):
  images = ['a b.JPG', 'é.Png', 'no extension', 'photo.dat', 'deep/er/x.webp']
  system_files = ['.DS_Store', 'Thumbs.db', 'desktop.ini', 'notes.txt']
  for name in images:
    w.write_file(tmp_path / 'cafe\u0301' / name, PNG)
  for name in system_files:
    w.write_file(tmp_path / 'cafe\u0301' / name, b'other')
    w.write_file(tmp_path / name, b'other')
  for name in ['train/._x.png', '__MACOSX/x.png', '.ipynb_checkpoints/x.png']:
    w.write_file(tmp_path / name, PNG)
  w.write_file(tmp_path / 'train/x.png', PNG)  # The vehicle.
  w.write_tar(tmp_path / 'download.tar', PAIRS)
  (tmp_path / 'empty').mkdir()
  (tmp_path / 'train/loop').symlink_to(tmp_path)

  source = data.open_source(str(tmp_path))

  assert source.class_names == ['caf\u00e9', 'train']
  assert w.read_all_examples(source)['label'].tolist() == [0] * 5 + [1]


def test_flat_directory_is_one_class(tmp_path):
  for name in 'abc':
    w.write_file(tmp_path / f'roses/{name}.png', PNG)
  source = data.open_source(f'{tmp_path}/roses/')
  assert (source.class_names, source.labels.tolist()) == (['roses'], [0] * 3)


@pytest.mark.parametrize(
  ('names', 'spec', 'message'),
  [
    ([], 'nowhere', 'no data at'),
    (['notes.txt'], '', 'no images'),
    (['a.png', 'cat/b.png'], '', r'without a class \(a.png\)'),
    (['train/cat/a.png', 'val/dog/b.png'], '', 'training does not: dog'),
    (['a.png'], 'a.png', 'pass the directory'),
    (['a-0.tar'], 'a-{0..1}.tar', 'no data at .*a-1.tar'),
    (['a-0.tar'], 'a-{0..1.tar', 'braces'),
    (['a.tar.gz'], 'a.tar.gz', 'no images.*corrupt'),
    (['a.tar', 'b.tfrecord'], '*', 'mixes'),
    (['a.tfrecord'], '*', 'no images.*corrupt'),
    (['train/cat/a.npz'], '', 'as a NumPy file'),
    (['a.7z'], '', '7z archives are not read'),
    (['a.mat'], 'a.mat', 'scipy.io.loadmat'),
    (['dataset_info.json', 'features.json'], '', 'TFDS cannot read'),
  ],
)
def test_invalid_source_error_names_cause(tmp_path, names, spec, message):
  for name in names:
    w.write_file(tmp_path / 'data' / name, b'7z' if '7z' in name else PNG)
  with pytest.raises(BarError, match=message):
    data.open_source(f'{tmp_path}/data/{spec}')


def test_tfrecord_labels_count_from_one(tmp_path):
  spec = w.write_tfrecord(tmp_path / 'a.tfrecord', PAIRS, names=None)
  assert data.open_source(spec).class_names == ['0', '1', '2']
  with pytest.raises(BarError, match='count from 1'):
    data.open_source(
      w.write_tfrecord(tmp_path / 'b.tfrecord', PAIRS, first_label=0)
    )


def test_untidy_tar_is_read(tmp_path):
  members = [
    ('./x/._a.JPG', b'other'),
    ('./x/a.JPG', PNG),
    ('./x/b.v2.cls', b'0'),
    ('./x/a.mask.png', PNG),
    ('./x/a.json', b'{}'),
    ('./x/a.cls', b' 2\r\n'),
    ('./x/b.v2.jpeg', PNG),
    ('é' * 120 + '.png', PNG),
    ('é' * 120 + '.cls', b'1'),
  ]
  spec = w.write_file(
    tmp_path / 'a.tar', w.encode_tar(members, tarfile.GNU_FORMAT)
  )
  assert w.read_all_examples(spec)['label'].tolist() == [2, 0, 1]
  spec = w.write_file(
    tmp_path / 'b.tar', w.encode_tar([('a.png', PNG), ('b.png', PNG)])
  )
  assert w.read_all_examples(spec)['label'].tolist() == [0, 0]


def test_incomplete_samples_are_reported(tmp_path, caplog):
  members = [
    (f'{i}.{k}', v) for i in range(30) for k, v in [('png', PNG), ('cls', b'1')]
  ]
  members += [('lone.png', PNG), ('word.png', PNG), ('word.cls', b'cat')]
  members += [('bare.cls', b'1')]
  source = data.open_source(
    w.write_file(tmp_path / 'a.tar', w.encode_tar(members))
  )
  assert len(source) == 30
  assert all(f'a.tar/{key}.' in caplog.text for key in ('lone', 'word', 'bare'))


@pytest.mark.parametrize('kind', ['tar', 'tfrecord'])
def test_truncated_shards_are_reported_or_rejected(tmp_path, caplog, kind):
  write = w.write_tar if kind == 'tar' else w.write_tfrecord
  paths = [write(tmp_path / f'{i}.{kind}', PAIRS) for i in range(3)]
  expected = w.read_all_examples(paths[0])['image']
  os.truncate(paths[0], os.path.getsize(paths[0]) // 2)

  actual = w.read_all_examples(f'{tmp_path}/*.{kind}')['image']

  valid_count = len(actual) - 2 * len(PAIRS)
  assert 10 < valid_count < 35
  np.testing.assert_equal(actual[:valid_count], expected[:valid_count])
  assert f'{paths[0]} after {valid_count} samples' in caplog.text
  os.truncate(paths[1], 5120)
  with pytest.raises(BarError, match=r'Too many shards.* 2 of 3'):
    data.open_source(f'{tmp_path}/*.{kind}')


def test_index_is_cached_until_shard_changes(tmp_path, monkeypatch):
  path = tmp_path / 'shards/a.tar'
  first = data.open_source(w.write_tar(path, PAIRS * 6))
  with monkeypatch.context() as patch:
    patch.delattr(tarfile, 'TarFile')
    assert data.open_source(str(path)).identity == first.identity
  assert os.listdir(path.parent) == ['a.tar']

  indexes = list((tmp_path / 'user_cache').rglob('*.npz'))
  assert indexes
  for index in indexes:
    os.truncate(index, 100)
  assert data.open_source(str(path)).identity == first.identity
  assert len(data.open_source(w.write_tar(path, PAIRS * 7))) == len(PAIRS) * 7


def test_token_tree_without_metadata_is_rejected(specs, tmp_path):
  shutil.copytree(f'{specs["npz"]}/train', tmp_path / 'tree')
  with pytest.raises(BarError, match='token_size'):
    data.open_source(f'{tmp_path}/tree')


@pytest.mark.parametrize(
  'name', ['a.zip', 'a.tar', 'a.parquet', 'a.npz', 'a.png', 'metadata.csv']
)
def test_git_lfs_pointer_is_named(tmp_path, name):
  pointer = 'version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n'
  files = {'b.png': PNG} if name == 'metadata.csv' else {}
  files |= {f'{copy}/{name}': pointer for copy in 'xy'}
  with pytest.raises(BarError, match='Git LFS pointer'):
    w.read_all_examples(w.write_files(tmp_path / 'data', files))


def test_url_with_query_is_rejected(tmp_path):
  with pytest.raises(BarError, match='AWS_ENDPOINT_URL'):
    data.open_source(f'file://{tmp_path}?endpoint_override=x')


def test_cache_key_without_modification_time_is_per_process(monkeypatch):
  info = types.SimpleNamespace(is_file=True, size=9, mtime_ns=None)
  monkeypatch.setattr(filesystem, '_get_remote_info', lambda url: info)
  key = filesystem.ByteRange('file:///a.tar').get_cache_key()
  monkeypatch.setattr(filesystem, '_PROCESS_START_NS', 1)
  assert filesystem.ByteRange('file:///a.tar').get_cache_key() != key


def test_job_logs_summary_once_with_actual_split_sizes(tmp_path, caplog):
  spec = w.write_class_directories(tmp_path / 'data', PAIRS * 2)
  w.write_files(tmp_path / 'data', {'notes.md': ''})
  caplog.set_level(logging.INFO, 'official_bar')

  with data.reuse_sources():
    train, validation = data.open_splits(spec)
    data.open_splits(spec, needs_labels=False)
    data.open_splits(w.write_cache(spec, tmp_path / 'tokens'))

  assert caplog.text.count('3 classes') == caplog.text.count('notes.md') == 1
  assert f'{len(train)} for training, and {len(validation)} held' in caplog.text
