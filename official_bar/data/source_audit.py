"""Counts the duplicate, transparent and unreadable images of a source."""

import enum

import numpy as np

from official_bar.data import images
from official_bar.data.sources import validation_split
from official_bar.data.sources.source import CorruptExampleError, ExampleStore


class _Status(enum.IntEnum):
  OPAQUE = 0
  TRANSPARENT = 1
  UNREADABLE = 2


def _is_transparent(store: ExampleStore, row: int) -> bool:
  return images.has_transparent_pixels(store.read(row))


def _read_statuses(store: ExampleStore) -> np.ndarray:
  """Returns the `_Status` of each row. Images without alpha are not decoded."""

  def read_status(row: int) -> bytes:
    try:
      return bytes([_Status(int(_is_transparent(store, row)))])
    except CorruptExampleError:
      return bytes([_Status.UNREADABLE])

  statuses = validation_split.map_rows(store, 'Checking images', read_status)
  return np.frombuffer(statuses, np.uint8)


def _describe_duplicates(store: ExampleStore, rows: np.ndarray) -> str:
  """Returns a line about the `rows` that repeat the bytes of an earlier one."""
  hashes = validation_split.get_image_hashes(store)[rows]
  _, first_indices, groups = np.unique(
    hashes, return_index=True, return_inverse=True
  )
  originals = rows[first_indices[groups]]
  duplicates = np.flatnonzero(originals != rows)
  if not len(duplicates):
    return 'Duplicates: 0.'
  copy, original = rows.item(duplicates[0]), originals.item(duplicates[0])
  conflict_count = (store.labels[originals] != store.labels[rows]).sum()
  return (
    f'Duplicates: {len(duplicates):,}'
    + f' ({conflict_count:,} in another class)' * bool(conflict_count)
    + f', such as {store.name(copy)}, a copy of {store.name(original)}.'
  )


def describe_content(store: ExampleStore) -> list[str]:
  """Reads every image of `store`, and returns indented lines of counts."""
  statuses = _read_statuses(store)
  readable_rows = np.flatnonzero(statuses != _Status.UNREADABLE)
  lines = [
    _describe_duplicates(store, readable_rows),
    f'Transparent images: {(statuses == _Status.TRANSPARENT).sum():,}.',
  ]
  unreadable_rows = np.flatnonzero(statuses == _Status.UNREADABLE).tolist()
  for row in unreadable_rows[:1]:
    try:
      _is_transparent(store, row)
    except CorruptExampleError as error:
      lines.append(
        f'Unreadable images: {len(unreadable_rows):,}, such as '
        f'{store.name(row)} ({error}).'
      )
  return [f'  {line}' for line in lines]
