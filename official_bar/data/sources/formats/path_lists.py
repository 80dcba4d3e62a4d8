"""Reads a text file or a table that lists image paths, and perhaps labels."""

import itertools
import os

from official_bar.data import images
from official_bar.data.sources import discovery, filesystem, source
from official_bar.data.sources.dataset_index import DatasetIndex
from official_bar.data.sources.formats import directory
from official_bar.data.sources.labels import table_parser, tables
from official_bar.data.sources.source_options import SourceOptions
from official_bar.utils.errors import BarError

EXTENSIONS = frozenset({'txt', 'lst', 'list', 'flist', 'csv', 'tsv', 'jsonl'})

_PROBE_PATH_COUNT = 32


def _resolve_paths(list_path: str, names: list[str]) -> list[str]:
  """Returns absolute paths, from the base directory that has the most files.

  The base is the list's directory, the working directory, or the list's parent.
  """

  def join_paths(base: str, names: list[str]) -> list[str]:
    return [
      name
      if filesystem.is_remote(name)
      else os.path.join(base, os.path.expanduser(name))
      for name in names
    ]

  def count_existing(base: str) -> int:
    paths = join_paths(base, names[:_PROBE_PATH_COUNT])
    return sum(map(filesystem.exists, paths))

  list_directory = os.path.dirname(filesystem.get_absolute_path(list_path))
  bases = list_directory, '', os.path.dirname(list_directory)
  paths = join_paths(max(bases, key=count_existing), names)
  return [filesystem.get_absolute_path(path) for path in paths]


def build_index(list_path: str, options: SourceOptions) -> DatasetIndex:
  """Returns the index of the images that the file `list_path` lists."""
  try:
    data = images.read_file(list_path)
  except source.CorruptExampleError as error:
    raise BarError(f'Cannot read {list_path}: {error}.') from None
  table = table_parser.parse_table(data, list_path, options)
  if not table or not table.files:
    raise BarError(
      f'{list_path} lists no images. Write a path on each line, or in a column '
      'called file_name.'
    )
  paths = _resolve_paths(list_path, table.files)
  unique_paths = dict.fromkeys(paths)
  stats = filesystem.stat_files(unique_paths)
  existing_paths = list(itertools.compress(unique_paths, stats))
  if not existing_paths:
    raise BarError(
      f'No file that {list_path} lists exists, such as {paths[0]}. Paths are '
      'relative to its directory or to the working directory. If it only '
      'labels the images beside it, pass their directory.'
    )
  root, relative_paths = directory.split_common_root(existing_paths)
  index = DatasetIndex(root, options)
  index.report.add_note('a list of paths')
  index.has_explicit_paths = True
  discovery.collect_images(index, directory.list_files(root, relative_paths))
  index.fields |= dict.fromkeys(table.columns)
  index.has_image_field |= table.file_column == options.image
  row_by_path = {index.get_location(p): i for i, p in enumerate(index.paths)}
  rows, name = list(map(row_by_path.get, paths)), os.path.basename(list_path)
  tables.apply_captions(index, name, rows, table)
  if labels := table.get_labels(options, guess=True):
    tables.apply_labels(index, name, rows, table, labels)
  else:
    tables.apply_splits(index, name, rows, table.get_splits(options))
    missing_paths = unique_paths.keys() - set(existing_paths)
    tables.report_missing(
      index, table, [p for p in paths if p in missing_paths]
    )
  return index
