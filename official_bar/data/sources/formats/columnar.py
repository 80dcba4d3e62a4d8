"""Reads Parquet and Arrow files of images, from Hugging Face or img2dataset.

One image cannot be read without its row group or record batch. So a file's
images are extracted into the cache when the first one is read.
"""

import contextlib
import itertools
import json
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from official_bar.data import images
from official_bar.data.sources import disk_cache, file_types
from official_bar.data.sources.dataset_index import DatasetIndex
from official_bar.data.sources.filesystem import ByteRange
from official_bar.data.sources.labels import captions, label_values
from official_bar.utils.errors import BarError

TYPES = 'Parquet', 'Arrow'

_BATCH_ROWS = 32
_OFFSET = np.dtype('<i8')


class _ParquetTable:
  """Column access to a Parquet file."""

  def __init__(self, content: ByteRange):
    from pyarrow import parquet

    self._file = parquet.ParquetFile(
      content.open(read_ahead=False),
      buffer_size=disk_cache.CHUNK_BYTES,
      pre_buffer=False,
    )
    self.schema = self._file.schema_arrow
    metadata = self._file.metadata
    self._groups = [*map(metadata.row_group, range(metadata.num_row_groups))]
    self.uncompressed_size = sum(x.total_byte_size for x in self._groups)

  def iterate_values(
    self, column: str, groups: list[int] | None = None
  ) -> Iterator[Any]:
    for batch in self._file.iter_batches(
      _BATCH_ROWS, groups, [column], use_threads=False
    ):
      yield from batch.column(0).to_pylist()

  def find_images(self, column: str) -> list[bool]:
    """Returns which rows have an image. Statistics save most of the reads."""
    leaves = [leaf.path for leaf in self._file.schema]
    leaf = leaves.index(column if column in leaves else f'{column}.bytes')
    has_image = list[bool]()
    for number, group in enumerate(self._groups):
      statistics = group.column(leaf).statistics
      if statistics is not None and statistics.null_count == 0:
        has_image += [True] * group.num_rows
      else:
        values = self.iterate_values(column, [number])
        has_image += [_get_bytes(value) is not None for value in values]
    return has_image


class _ArrowTable:
  """Column access to an Arrow IPC file, as `save_to_disk` writes it."""

  def __init__(self, content: ByteRange):
    self._content, self.uncompressed_size = content, content.size
    self.schema = self._open_reader().schema

  def _open_reader(self) -> Any:
    import pyarrow

    file: Any = self._content.open(read_ahead=False)
    if self._content.is_local_file:  # Unread columns then cost nothing.
      file = pyarrow.memory_map(self._content.path)
    if self._content.read(6) == b'ARROW1':
      return pyarrow.ipc.open_file(file)
    return pyarrow.ipc.open_stream(file)

  def _iterate_arrays(self, column: str) -> Iterator[Any]:
    batches = reader = self._open_reader()
    if hasattr(reader, 'get_batch'):
      batches = map(reader.get_batch, range(reader.num_record_batches))
    for batch in batches:
      batch.validate(full=True)
      yield batch.column(column)

  def iterate_values(self, column: str) -> Iterator[Any]:
    for array in self._iterate_arrays(column):
      yield from (value.as_py() for value in array)

  def find_images(self, column: str) -> list[bool]:
    return [_get_bytes(x) is not None for x in self.iterate_values(column)]


@contextlib.contextmanager
def _open_table(
  content: ByteRange, location: str
) -> Iterator[_ParquetTable | _ArrowTable]:
  """Yields the table, and raises any read error as `BarError`."""
  file_type = file_types.get_archive_type(location)
  try:
    yield (_ParquetTable if file_type == 'Parquet' else _ArrowTable)(content)
  except BarError:
    raise
  except (ValueError, OSError, NotImplementedError) as error:
    cause = str(error).partition('\n')[0]
    raise BarError(
      f'{location} is truncated, or is not in {file_type} format ({cause}). '
      'Copy it again.'
    ) from None


def _get_bytes(value: Any) -> bytes | None:
  """Unwraps Hugging Face's `{'bytes': ..., 'path': ...}`."""
  return value['bytes'] if isinstance(value, dict) else value


def _list_image_columns(schema: Any) -> list[str]:
  from pyarrow import types

  def is_binary(dtype: Any) -> bool:
    if types.is_struct(dtype) and dtype.get_field_index('bytes') >= 0:
      dtype = dtype.field('bytes').type
    return types.is_binary(dtype) or types.is_large_binary(dtype)

  return [field.name for field in schema if is_binary(field.type)]


def has_images(content: ByteRange, location: str) -> bool:
  """Returns whether the file `location` has an image column to read."""
  name = os.path.basename(location)
  if name.startswith('cache-') and name.endswith('.arrow'):
    return False  # `Dataset.map` leaves such copies beside the data.
  with _open_table(content, location) as table:
    return bool(_list_image_columns(table.schema))


def _read_class_names(schema: Any) -> dict[str, list[str]]:
  """Returns the class names of each Hugging Face `ClassLabel` column."""
  metadata = json.loads((schema.metadata or {}).get(b'huggingface', '{}'))
  features = metadata.get('info', {}).get('features') or {}
  return {
    name: feature.get('names') or []
    for name, feature in features.items()
    if isinstance(feature, dict) and feature.get('_type') == 'ClassLabel'
  }


class _ImageColumn:
  """Reads a column from a cached file: the images, then their offsets."""

  def __init__(
    self,
    content: ByteRange,
    column: str,
    count: int,
    limit: disk_cache.DecompressionLimit,
    location: str,
  ):
    self._content, self._column, self._count = content, column, count
    self._limit, self._location = limit, location
    self._lock = threading.Lock()
    self._cached_file: ByteRange | None = None

  def _iterate_chunks(self) -> Iterator[bytes]:
    sizes = [0]
    with _open_table(self._content, self._location) as table:
      for image in map(_get_bytes, table.iterate_values(self._column)):
        if image is not None:
          sizes.append(len(image))
          yield image
    yield np.cumsum(sizes, dtype=_OFFSET).tobytes()

  def __call__(self, index: int) -> bytes:
    with self._lock:
      self._cached_file = file = self._cached_file or disk_cache.extract_cached(
        self._content, self._column, self._iterate_chunks, self._limit
      )
    position = file.size - _OFFSET.itemsize * (self._count + 1 - index)
    offsets = file.read(2 * _OFFSET.itemsize, position)
    start, end = np.frombuffer(offsets, _OFFSET).tolist()
    images.check_file_size(end - start)
    return file.read(end - start, start)


def add_images(
  index: DatasetIndex,
  prefix: str,
  content: ByteRange,
  limit: disk_cache.DecompressionLimit,
) -> None:
  """Adds the rows of a Parquet or Arrow file to `index`.

  Args:
    index: The source's index.
    prefix: The file's path in the index, with a trailing slash.
    content: The file.
    limit: Bounds its extracted size.
  """
  location, options = index.get_location(prefix), index.options
  with _open_table(content, location) as table:
    limit.check_size(table.uncompressed_size)
    image_columns = _list_image_columns(table.schema)
    image_column = options.select_image_field(location, image_columns)
    fields = [name for name in table.schema.names if name not in image_columns]
    class_names = _read_class_names(table.schema)
    label_column = options.select_label_field(location, fields, [*class_names])
    caption_column = options.select_caption_field(location, fields)
    has_image = disk_cache.load_or_build_index(
      ('columnar', content.get_cache_key(), image_column),
      lambda: {'rows': np.array(table.find_images(image_column), bool)},
    )['rows']

    def read_column(column: str | None) -> list[Any]:
      values = table.iterate_values(column) if column else ()
      return list(itertools.compress(values, has_image))

    labels = read_column(label_column)
    texts = read_column(caption_column if options.needs_captions else None)
  rows = np.flatnonzero(has_image).tolist()
  index.add_images(
    prefix,
    [f'row {row}' for row in rows],
    _ImageColumn(content, image_column, len(rows), limit, location),
    labels=[label_values.parse_label(label, location) for label in labels],
    captions=[captions.parse_caption(text, location) for text in texts],
  )
  index.has_image_field = True
  if label_column:
    index.allows_unlabeled = True
    index.report.add_note(f'labels in the column {label_column}')
  if label_column in class_names:
    names = dict(enumerate(class_names[label_column]))
    index.add_class_numbers(location, names)
  if caption_column:
    index.report.caption_origin = f'the column {caption_column}'
  index.fields |= dict.fromkeys(fields)
  index.report.record_skipped(
    'rows that hold no image',
    [f'{prefix}row {row}' for row in np.flatnonzero(~has_image)],
  )
