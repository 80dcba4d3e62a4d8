"""Captions in each storage format, in content hashes and in token caches."""

import io
import json
import tempfile

import numpy as np
import pyarrow.parquet
import pytest
import tensorflow as tf
from hypothesis import given

from official_bar import BarError, data
from official_bar.data import in_memory
from tests.data import layouts
from tests.data import writers as w

IDS = range(1, 7)
PNGS = {i: w.encode_image(layouts.make_image(i)) for i in IDS}
CAPTIONS = {i: f'a café, number {i}' for i in IDS}
IMAGES = {f'{i}.png': png for i, png in PNGS.items()}


def make_sidecars(name, content='{}'):
  return {name.format(i): content.format(CAPTIONS[i]).encode() for i in IDS}


def make_table(header, row):
  return '\n'.join([header, *(row.format(i, CAPTIONS[i]) for i in IDS)])


def encode_parquet():
  columns = {'image': [*PNGS.values()], 'text': [*CAPTIONS.values()]}
  pyarrow.parquet.write_table(pyarrow.table(columns), buffer := io.BytesIO())
  return buffer.getvalue()


def read_captions(source):
  pixels = np.concatenate(list(data.iterate_images(source, 4, 64)))
  image_ids = map(layouts.identify_image, pixels)
  return dict(zip(image_ids, source.captions, strict=True))


TEXT_FILES = IMAGES | make_sidecars('{}.txt')
DATASETS = {
  'text files': TEXT_FILES,
  'text files from Windows': IMAGES | make_sidecars('{}.txt', '\ufeff{}\r\n'),
  'full name': IMAGES | make_sidecars('{}.png.caption'),
  'JSON files': IMAGES | make_sidecars('{}.json', '{{"caption": "{}"}}'),
  'caption directory': IMAGES | make_sidecars('captions/{}.txt'),
  'shard': {'0.tar': w.encode_tar(sorted(TEXT_FILES.items()))},
  'CSV': IMAGES | {'metadata.csv': make_table('file_name,text', '{}.png,"{}"')},
  'CSV named txt': IMAGES
  | {'captions.txt': make_table('image,caption', '{}.png,"{}"')},
  'list': IMAGES | {'captions.txt': make_table('', '{}.png\t{}')},
  'JSON Lines': IMAGES
  | {
    'metadata.jsonl': make_table(
      '', '{{"file_name": "{}.png", "caption": ["{}", "other"]}}'
    )
  },
  'JSON mapping': IMAGES
  | {'captions.json': json.dumps({f'{i}.png': CAPTIONS[i] for i in IDS})},
  'Parquet': {'a.parquet': encode_parquet()},
}


@pytest.mark.parametrize('name', DATASETS)
def test_captions_are_read_or_announced(tmp_path, caplog, name):
  spec = w.write_files(tmp_path / 'data', DATASETS[name])

  source = data.open_source(spec, needs_captions=True)
  assert read_captions(source) == CAPTIONS
  assert len(source.class_names) == 1
  assert not caplog.text

  assert data.open_source(spec).captions is None
  assert 'Found captions' in caplog.text


def test_tfrecord_captions_are_read(tmp_path):
  with tf.io.TFRecordWriter(spec := f'{tmp_path}/0.tfrecord') as writer:
    for i in IDS:
      features = (example := tf.train.Example()).features.feature
      features['png'].bytes_list.value.append(PNGS[i])
      features['txt'].bytes_list.value.append(CAPTIONS[i].encode())
      writer.write(example.SerializeToString())
  assert read_captions(data.open_source(spec, needs_captions=True)) == CAPTIONS


def test_captions_in_memory_are_read():
  pairs = [(layouts.make_image(i), CAPTIONS[i]) for i in IDS]
  spec = in_memory.materialize_source(pairs)
  assert read_captions(data.open_source(spec, needs_captions=True)) == CAPTIONS


def test_file_names_are_captions_on_request(tmp_path):
  files = {'red_car_001.png': PNGS[1], 'Apollo 13 (2).png': PNGS[2]}
  spec = data.add_source_options(
    w.write_files(tmp_path / 'data', files), caption='filenames'
  )
  source = data.open_source(spec, needs_captions=True)
  assert read_captions(source) == {1: 'red car', 2: 'Apollo 13'}


@pytest.mark.parametrize(
  ('files', 'suffix', 'message'),
  [
    (IMAGES, '', 'has no captions'),
    (IMAGES | make_sidecars('{}.txt', '0 .5 .5 .1 .1'), '', 'has no captions'),
    (TEXT_FILES | {'3.txt': 'café'.encode('cp1252')}, '', '3.txt is not UTF-8'),
    (DATASETS['CSV'], '::caption=title', "no caption field 'title'"),
    (DATASETS['Parquet'], '::caption=filenames', 'needs image files'),
    (
      IMAGES | {'a.csv': make_table('file,prompt,description', '{}.png,a,b')},
      '',
      'Any of description, prompt could be the caption',
    ),
  ],
)
def test_unusable_captions_error_names_cause(tmp_path, files, suffix, message):
  spec = w.write_files(tmp_path / 'data', files) + suffix
  with pytest.raises(BarError, match=message):
    data.open_source(spec, needs_captions=True)


def test_edited_caption_changes_only_hashes_that_use_it(tmp_path):
  def compute_hashes():
    cache = w.write_cache(spec, tmp_path / 'tokens', needs_captions=True)
    return [
      data.compute_content_hash(data.open_source(path, needs_captions=needed))
      for needed in (False, True)
      for path in (spec, cache)
    ]

  spec = w.write_files(tmp_path / 'data', TEXT_FILES)
  before = compute_hashes()
  w.write_files(tmp_path / 'data', {'3.txt': 'edited'})
  is_changed = np.not_equal(compute_hashes(), before)

  assert is_changed.tolist() == [False, False, True, True]


def test_cache_without_captions_is_rejected(tmp_path):
  spec = w.write_files(tmp_path / 'data', TEXT_FILES)
  cache = w.write_cache(spec, tmp_path / 'tokens')
  with pytest.raises(BarError, match=r'bar tokenize.* --captions'):
    data.open_source(cache, needs_captions=True)


@given(layouts.dataset_layouts())
def test_each_token_row_has_its_own_image_label_and_caption(layout):
  def encode_id(images):
    image_ids = np.array([[layouts.identify_image(x)] for x in images], 'u1')
    return np.unpackbits(image_ids, 1)[:, None]

  with tempfile.TemporaryDirectory() as root, data.reuse_sources():
    spec = layout.write(f'{root}/data')
    # A tokenizer stage fills the image cache first, with unlabeled images too.
    unlabeled = data.open_source(spec, needs_labels=False)
    list(data.iterate_images(unlabeled, w.IMAGE_SIZE, 64))
    w.write_cache(spec, f'{root}/tokens', layout.has_captions, encode=encode_id)
    cache = data.open_source(
      f'{root}/tokens', needs_captions=layout.has_captions
    )
    ids = [np.packbits(cache.store.read(row)[0]).item() for row in cache.rows]

  names = [cache.class_names[label] for label in cache.labels]
  assert dict(zip(ids, names, strict=True)) == layout.labels
  assert dict(zip(ids, cache.captions or [], strict=False)) == layout.captions
  if layout.validation_ids:
    assert set(np.array(ids)[cache.store.held_out]) == layout.validation_ids
