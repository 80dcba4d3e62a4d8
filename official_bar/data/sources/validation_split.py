"""Selects validation examples, so that none is also a training example."""

import concurrent.futures
import hashlib
import os
from collections.abc import Callable

import numpy as np
import tqdm

from official_bar.data.sources import disk_cache, filesystem, source

_EXAMPLES_PER_VALIDATION_EXAMPLE = 20
_MAX_VALIDATION_COUNT = 5000
_ROWS_PER_TASK = 256


def map_rows(
  store: source.ExampleStore, name: str, process_row: Callable[[int], bytes]
) -> bytes:
  """Returns the joined results for every row, cached until a file changes.

  Args:
    store: The rows.
    name: Identifies `process_row` in the cache key, and in the progress bar.
    process_row: Returns a few bytes that depend only on a row's content.
  """
  row_count = len(store.labels)

  def process_chunk(start: int) -> bytes:
    rows = range(start, min(start + _ROWS_PER_TASK, row_count))
    results = b''.join(map(process_row, rows))
    progress.update(len(rows))
    return results

  def process_all_rows() -> disk_cache.Index:
    starts = range(0, row_count, _ROWS_PER_TASK)
    worker_count = None if store.threaded else 1
    with concurrent.futures.ThreadPoolExecutor(worker_count) as pool:
      results = b''.join(pool.map(process_chunk, starts))
    return {'rows': np.frombuffer(results, np.uint8).reshape(row_count, -1)}

  with tqdm.tqdm(
    desc=name, total=row_count, unit='image', leave=False, disable=None, delay=2
  ) as progress:
    if store.files is None:
      return process_all_rows()['rows'].tobytes()
    key = name, store.digest, _hash_file_stats(store.files)
    index = disk_cache.load_or_build_index(key, process_all_rows)
    return index['rows'].tobytes()


def hash_image(data: bytes | np.ndarray) -> bytes:
  """Returns 8 bytes that identify a file's content or an array's values."""
  return hashlib.sha256(data).digest()[:8]  # type: ignore[arg-type]


def get_image_hashes(store: source.ExampleStore) -> np.ndarray:
  """Returns a hash of each row's content, uint64 [N], computed once."""

  def hash_row(row: int) -> bytes:
    try:
      return hash_image(store.read(row))
    except source.CorruptExampleError:  # The loader reports it.
      return hash_image(b'')

  if store.hashes is None:
    hashes = map_rows(store, 'Hashing images', hash_row)
    store.hashes = np.frombuffer(hashes, '<u8')
  return store.hashes


def _hash_file_stats(paths: source.PackedStrings) -> str:
  """Returns a hash that changes when any of the files is written to."""
  root = filesystem.get_absolute_path(paths.prefix)
  hasher = hashlib.sha256(os.fsencode(root))
  for stat in filesystem.stat_files(paths):
    hasher.update(repr(stat).encode())
  return hasher.hexdigest()


def select_validation_rows(
  labels: np.ndarray, hashes: np.ndarray | None = None
) -> np.ndarray:
  """Returns a stratified validation mask, bool [N].

  The first example of each class always stays in training.

  Args:
    labels: Integers [N].
    hashes: From `get_image_hashes`, to keep duplicates in the same split.
  """
  hashes = np.arange(len(labels)) if hashes is None else hashes
  rows = np.sort(np.unique(hashes, return_index=True)[1])
  rows = rows[np.argsort(labels[rows], kind='stable')]
  # The first image of one class may have a duplicate in another class.
  first_hashes = hashes[np.unique(labels, return_index=True)[1]]
  candidates = rows[~np.isin(hashes[rows], first_hashes)]
  count = max(1, len(rows) // _EXAMPLES_PER_VALIDATION_EXAMPLE)
  count = min(count, _MAX_VALIDATION_COUNT, len(candidates))
  midpoints = (2 * np.arange(count) + 1) * len(candidates) // (2 * count)
  return np.isin(hashes, hashes[candidates[midpoints]])


def get_stratified_order(
  labels: np.ndarray, shuffle: bool = True
) -> np.ndarray:
  """Returns a permutation whose every prefix is a stratified sample.

  One example of each class comes first, and then classes keep their fractions.

  Args:
    labels: Integers [N].
    shuffle: Whether to shuffle within classes, with a fixed seed. This covers
      structure that the labels do not show, such as alternating image kinds.
  """
  rows = np.arange(len(labels))
  if shuffle:  # NumPy keeps raw bit streams stable between versions.
    rows = np.argsort(np.random.Philox(key=0).random_raw(len(labels)))
  _, classes, sizes = np.unique(
    labels[rows], return_inverse=True, return_counts=True
  )
  order_by_class = np.argsort(classes, kind='stable')
  ranks = np.argsort(order_by_class) - (np.cumsum(sizes) - sizes)[classes]
  return rows[np.argsort(ranks / sizes[classes], kind='stable')]
