"""Lists files on a disk: a whole directory tree, or a selection."""

import re
from collections.abc import Iterator
from pathlib import Path

from official_bar.data import images
from official_bar.data.sources import filesystem, source
from official_bar.data.sources.dataset_index import (
  DatasetIndex,
  FileListing,
  find_non_utf8,
)
from official_bar.utils import files, outputs


def walk_files(directory: str, prefix: str = '') -> Iterator[str]:
  """Yields `prefix` plus each relative path. Hidden directories end in /."""
  directory_names, file_names = filesystem.list_directory(directory or '/')
  yield from (prefix + name for name in file_names)
  for name in directory_names:
    if files.is_ignored_name(name):
      yield f'{prefix}{name}/'
    else:
      yield from walk_files(f'{directory}/{name}', f'{prefix}{name}/')


def list_files(root: str, paths: list[str]) -> FileListing:
  """Returns a listing of `paths`, which are relative to `root`."""
  get_path = source.PackedStrings(paths, f'{root}/')
  return FileListing(
    paths,
    read=lambda i: images.read_file(get_path(i)),
    get_range=lambda i: filesystem.ByteRange(get_path(i)),
    non_utf8_paths=find_non_utf8(paths),
  )


def split_common_root(paths: list[str]) -> tuple[str, list[str]]:
  """Returns the directory that holds all `paths`, and the relative paths."""
  paths = [filesystem.get_absolute_path(path) for path in paths]
  root = paths[0].rpartition('/')[0]
  for path in min(paths), max(paths):
    while root and not path.startswith(f'{root}/'):
      root = root.rpartition('/')[0]
  return root, [path[len(root) + 1 :] for path in paths]


def remove_outputs(index: DatasetIndex, paths: list[str]) -> list[str]:
  """Returns `paths` without directories that `bar` wrote, and reports those."""
  markers = [*outputs.RUN_MARKERS, *outputs.TOKEN_CACHE_MARKERS]
  pattern = '|'.join(re.escape(x).replace(r'\*', '[^/]*') for x in markers)
  suffixes = tuple(marker.rpartition('*')[2] for marker in markers)
  output_directories = {
    match[1]
    for path in paths
    if path.endswith(suffixes)  # Much faster than the pattern.
    and (match := re.fullmatch(f'(.*/)(?:{pattern})', path))
  }
  paths = _exclude_directories(paths, output_directories)
  if index.options.reads_labels and not filesystem.is_remote(index.root):
    first_files = {path.rpartition('/')[0]: path for path in reversed(paths)}
    sample_directories = {
      f'{directory}/'
      for directory, path in first_files.items()
      if directory
      and path.endswith('.png')
      and outputs.has_png_marker(Path(index.get_location(path)))
    }
    # Generated samples are valid data, unless they are among real images.
    real_paths = _exclude_directories(paths, sample_directories)
    if sample_directories and sum(map(is_data_file, real_paths)) > 1:
      output_directories |= sample_directories
      paths = real_paths
  outermost_directories = [
    directory
    for directory in sorted(output_directories)
    if _exclude_directories([directory], output_directories - {directory})
  ]
  index.report.record_skipped(
    'directories that bar wrote', outermost_directories
  )
  return paths


def _exclude_directories(paths: list[str], directories: set[str]) -> list[str]:
  if not (prefixes := tuple(directories)):
    return paths
  return [path for path in paths if not path.startswith(prefixes)]


def is_data_file(path: str) -> bool:
  extension = images.get_extension(path)
  return extension in images.EXTENSIONS or extension in (
    'tar',
    'zip',
    'parquet',
  )
