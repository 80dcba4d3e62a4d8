"""Validation holds no training image, and subsets are stratified."""

import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from official_bar import BarError, data
from official_bar.data.sources import validation_split
from tests.data import writers as w

PAIRS = w.make_examples(60)
LABELS = st.lists(st.integers(0, 5), min_size=1, max_size=200).map(np.array)


def read_images(source):
  return [source.store.read(row) for row in source.rows.tolist()]


@given(LABELS)
def test_slice_is_small_and_keeps_every_class_in_training(labels):
  held_out = validation_split.select_validation_rows(labels)
  assert set(labels[~held_out]) == set(labels)
  assert held_out.sum() <= max(1, len(labels) / 20)
  assert held_out.any() == (len(set(labels)) < len(labels))


@given(LABELS, st.integers(0, 99))
def test_slice_keeps_duplicates_together(labels, seed):
  hashes = np.random.default_rng(seed).integers(0, 30, len(labels))
  held_out = validation_split.select_validation_rows(labels, hashes)
  assert set(labels[~held_out]) == set(labels)
  assert not set(hashes[held_out]) & set(hashes[~held_out])


def test_slice_is_capped_and_stratified():
  labels = np.arange(128_000) % 1000
  assert set(
    np.bincount(labels[validation_split.select_validation_rows(labels)])
  ) == {5}


@given(LABELS, st.integers(1, 200))
def test_every_prefix_of_order_is_stratified(labels, count):
  order = validation_split.get_stratified_order(labels)
  assert sorted(order) == list(range(len(labels)))
  prefix, sizes = labels[order[:count]], np.bincount(labels)
  assert len(set(prefix)) == min(count, len(set(labels)))
  expected_counts = sizes * len(prefix) / len(labels)
  assert (
    abs(np.bincount(prefix, minlength=len(sizes)) - expected_counts).max() < 6
  )


def test_order_without_labels_is_shuffled():
  half = validation_split.get_stratified_order(np.zeros(400, int))[:200]
  assert np.bincount(half % 4).min() > 35


def test_duplicated_dataset_is_split_by_content(tmp_path):
  train, validation = data.open_splits(
    w.write_class_directories(tmp_path, PAIRS * 2)
  )
  assert (len(train), len(validation)) == (114, 6)
  assert not set(read_images(train)) & set(read_images(validation))


@pytest.mark.parametrize('cached', [False, True])
@pytest.mark.parametrize(
  'validation_path', ['', 'data', 'data/', 'data/val', 'all']
)
def test_validation_excludes_training_images(
  tmp_path, caplog, cached, validation_path
):
  w.write_class_directories(tmp_path / 'data/train', PAIRS[::2])
  w.write_class_directories(tmp_path / 'data/val', [*PAIRS[1::2], PAIRS[0]])
  w.write_class_directories(tmp_path / 'all', PAIRS)
  spec = f'{tmp_path}/data'
  spec = w.write_cache(spec, tmp_path / 'tokens') if cached else spec

  train, validation = data.open_splits(
    spec, validation_path and f'{tmp_path}/{validation_path}'
  )

  assert len(train) == len(validation) == 30
  assert validation.labels[:3].sum() == 0 + 1 + 2
  assert 'also training images' in caplog.text
  if not validation.has_tokens:
    assert set(read_images(validation)) == {png for png, _ in PAIRS[1::2]}


def test_fully_duplicated_validation_split_is_replaced_by_slice(tmp_path):
  w.write_class_directories(tmp_path / 'train', PAIRS)
  w.write_class_directories(tmp_path / 'val', PAIRS)
  train, validation = data.open_splits(str(tmp_path))
  assert (
    len({*read_images(train), *read_images(validation)}) == len(train) + 3 == 60
  )


def test_validation_on_only_training_images_is_rejected(tmp_path):
  w.write_class_directories(tmp_path / 'train', PAIRS[:50])
  w.write_class_directories(tmp_path / 'val', PAIRS[50:])
  with pytest.raises(BarError, match=r'Every image in .* is a training image'):
    data.open_splits(str(tmp_path), f'{tmp_path}/train')


def test_content_hash_detects_edit_and_ignores_copy(tmp_path):
  spec = w.write_class_directories(
    tmp_path / 'a', PAIRS * 5
  )  # Enough rows to cache hashes.
  before = data.compute_content_hash(data.open_source(spec))
  copy = str(shutil.copytree(spec, tmp_path / 'b'))
  assert data.compute_content_hash(data.open_source(copy)) == before

  path = tmp_path / 'a/cat/0001.png'
  times = path.stat()
  path.write_bytes(path.read_bytes()[::-1])
  os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
  assert data.compute_content_hash(data.open_source(spec)) != before
