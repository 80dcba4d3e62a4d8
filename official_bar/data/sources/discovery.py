"""Classifies the files of a directory or an archive, and indexes the images."""

import collections
import enum
import functools
import os
import re
from collections.abc import Sequence

import tqdm

from official_bar.data import images
from official_bar.data.sources import (
  dataset_index,
  disk_cache,
  file_types,
  filesystem,
)
from official_bar.data.sources.dataset_index import DatasetIndex, FileListing
from official_bar.data.sources.formats import (
  arrays,
  columnar,
  npz_tree,
  tar_archive,
  tfrecord,
  zip_archive,
)
from official_bar.data.sources.labels import companions, sidecars, tables
from official_bar.data.sources.source import CorruptExampleError
from official_bar.utils import files
from official_bar.utils.errors import BarError, format_list

# Files that are not worth opening to see whether they are images.
_NON_IMAGE_EXTENSIONS = {'xml', 'xmp', 'md', 'html', 'yaml', 'pt', 'mat', 'py'}
_MAX_ARCHIVE_DEPTH = 3
# As many images as may illustrate a data set that is stored in another format.
_MAX_ILLUSTRATIONS = 10


class _Kind(enum.IntEnum):
  IMAGE = enum.auto()
  SIDECAR = enum.auto()
  ARRAY = enum.auto()
  ARCHIVE = enum.auto()
  HIDDEN = enum.auto()
  DANGLING_LINK = enum.auto()
  OTHER = enum.auto()


FileGroups = dict[_Kind, list[int]]


def _classify_files(root: str, listing: FileListing) -> FileGroups:
  """Returns the indices into `listing.paths` of each kind of file."""
  is_hidden_directory = functools.cache(
    lambda directory: any(map(files.is_ignored_name, directory.split('/')))
  )
  groups = collections.defaultdict(list)
  for i, path in enumerate(listing.paths):
    directory, _, name = path.rpartition('/')
    extension = images.get_extension(name)
    if is_hidden_directory(directory) or files.is_ignored_name(name):
      kind = _Kind.HIDDEN
    elif extension in images.EXTENSIONS:
      kind = _Kind.IMAGE
    elif extension in sidecars.EXTENSIONS and name != 'batches.meta.txt':
      kind = _Kind.SIDECAR
    elif file_types.get_array_format(name):
      kind = _Kind.ARRAY
    elif file_types.get_archive_type(name) and name != 'metadata.parquet':
      kind = _Kind.ARCHIVE
    elif (
      extension in _NON_IMAGE_EXTENSIONS
      or extension in tables.EXTENSIONS
      or listing.is_tar
    ):
      kind = _Kind.OTHER
    else:
      kind = _classify_by_content(root, listing, i)
    groups[kind].append(i)
  return groups


def _classify_by_content(root: str, listing: FileListing, i: int) -> _Kind:
  path = f'{root}/{listing.paths[i]}'
  if listing.archive:
    try:
      return _Kind.IMAGE if images.is_image(listing.read(i)) else _Kind.OTHER
    except CorruptExampleError:
      return _Kind.OTHER
  if filesystem.is_remote(path) or os.path.isfile(path):  # Never read a pipe.
    return _Kind.IMAGE if images.is_image(path) else _Kind.OTHER
  return _Kind.OTHER if os.path.exists(path) else _Kind.DANGLING_LINK


class _Collector:
  """Adds the images of one directory tree or archive to a `DatasetIndex`.

  Loose images, arrays and archives may hold the same data, so it reads one of
  these kinds, and reports the others as skipped.
  """

  def __init__(self, index: DatasetIndex, listing: FileListing, prefix: str):
    self._index, self._listing, self._prefix = index, listing, prefix
    self._groups = _classify_files(index.root, listing)

  def collect(
    self, limit: disk_cache.DecompressionLimit | None, depth: int
  ) -> None:
    index, listing, groups = self._index, self._listing, self._groups
    self._separate_tables()
    image_count = len(index.paths)
    used_arrays = self._collect_arrays()
    self._select_images_or_archives(depth)
    used_images = self._collect_images()
    archives = groups[_Kind.ARCHIVE]
    if listing.archive:
      image_count = len(index.paths) - image_count
      location = index.get_location(self._prefix)
      index.shards[location] = image_count, listing.is_truncated
    else:
      used_files = [*used_arrays, *used_images, *archives]
      index.disk_files += [listing.paths[i] for i in used_files]
    self._collect_documents()
    self._skip_group(_Kind.DANGLING_LINK, 'dangling links')
    self._skip_group(_Kind.HIDDEN, 'hidden or system files')
    index.report.record_non_utf8(
      [self._prefix + path for path in listing.non_utf8_paths]
    )
    _check_single_dataset(list(map(self._get_path, archives)))
    for i in tqdm.tqdm(
      archives, 'Indexing', leave=False, unit='file', disable=None, delay=2
    ):
      self._collect_archive(i, limit, depth + 1)

  def _get_path(self, i: int) -> str:
    return self._prefix + self._listing.paths[i]

  def _skip_group(self, kind: _Kind, description: str) -> None:
    paths = list(map(self._get_path, self._groups.pop(kind, [])))
    self._index.report.record_skipped(description, paths)

  def _get_range(self, i: int) -> filesystem.ByteRange:
    location = self._index.get_location(self._get_path(i))
    return self._listing.open_container(i, location)

  def _separate_tables(self) -> None:
    """Moves Parquet and Arrow files without images out of the archives."""
    for i in self._groups.pop(_Kind.ARCHIVE, []):
      path = self._get_path(i)
      archive_type = file_types.get_archive_type(path)
      is_table = archive_type in columnar.TYPES and not columnar.has_images(
        self._get_range(i), self._index.get_location(path)
      )
      self._groups[_Kind.OTHER if is_table else _Kind.ARCHIVE].append(i)

  def _collect_arrays(self) -> list[int]:
    """Indexes the array files if they are the data, and returns those used."""
    index, listing, groups = self._index, self._listing, self._groups
    candidates, image_count = (
      groups.pop(_Kind.ARRAY, []),
      len(groups[_Kind.IMAGE]),
    )
    npz_files = [i for i in candidates if listing.paths[i].endswith('.npz')]
    used_files = []
    if len(npz_files) > 9 * image_count and npz_tree.has_tokens(
      listing, npz_files
    ):
      index.has_tokens = True
      groups[_Kind.OTHER] += groups[_Kind.IMAGE]
      groups[_Kind.IMAGE] = npz_files
      groups[_Kind.SIDECAR] = [
        i for i in groups[_Kind.SIDECAR] if listing.paths[i] != 'metadata.json'
      ]
      candidates = sorted(set(candidates) - set(npz_files))
    elif candidates and image_count <= _MAX_ILLUSTRATIONS:
      used_files = arrays.add_images(
        index,
        self._prefix,
        listing,
        candidates,
        min_count=_MAX_ILLUSTRATIONS * image_count,
        is_beside_archives=bool(groups[_Kind.ARCHIVE]),
      )
    if used_files:
      self._skip_group(_Kind.IMAGE, 'images beside the arrays')
      self._skip_group(_Kind.ARCHIVE, 'archives beside the arrays')
    groups[_Kind.OTHER] += set(candidates) - set(used_files)
    return used_files

  def _select_images_or_archives(self, depth: int) -> None:
    """Keeps one kind: an archive is often left beside its extracted files."""
    archives = self._groups[_Kind.ARCHIVE]
    archive_types = {
      file_types.get_archive_type(self._listing.paths[i]) for i in archives
    }
    has_records = bool(archive_types - {'tar', 'zip'})
    max_skipped_images = max(len(archives), has_records * _MAX_ILLUSTRATIONS)
    if (
      len(self._groups[_Kind.IMAGE]) > max_skipped_images
      or depth == _MAX_ARCHIVE_DEPTH
    ):
      self._skip_group(_Kind.ARCHIVE, 'archives beside the images')
    elif archives:
      self._skip_group(_Kind.IMAGE, 'images beside the archives')

  def _collect_images(self) -> list[int]:
    """Indexes the image files with their sidecars, and returns those used."""
    index, listing = self._index, self._listing
    image_files = companions.remove_companions(
      index, self._prefix, listing.paths, self._groups[_Kind.IMAGE]
    )
    samples = sidecars.read_samples(
      index, self._prefix, listing, image_files, self._groups[_Kind.SIDECAR]
    )
    self._groups[_Kind.OTHER] += samples.unused_sidecars
    read_file, used_files = listing.read, samples.image_files
    index.add_images(
      self._prefix,
      [listing.paths[i] for i in used_files.tolist()],
      lambda row: read_file(used_files.item(row)),
      labels=samples.labels,
      captions=samples.captions,
    )
    return used_files.tolist()

  def _collect_documents(self) -> None:
    """Keeps the remaining files that may be tables, and skips the rest."""
    for i in sorted(self._groups.pop(_Kind.OTHER, [])):
      if tables.may_be_table(path := self._get_path(i)):
        self._index.documents[path] = functools.partial(self._listing.read, i)
      else:
        self._groups[_Kind.OTHER].append(i)
    self._skip_group(_Kind.OTHER, dataset_index.OTHER_FILES)

  def _collect_archive(
    self, i: int, limit: disk_cache.DecompressionLimit | None, depth: int
  ) -> None:
    index, content = self._index, self._get_range(i)
    archive_type = file_types.get_archive_type(self._get_path(i))
    prefix = f'{self._get_path(i)}/'
    location = index.get_location(prefix)
    limit = limit or disk_cache.DecompressionLimit(location, content.size)
    limit.add_bytes(content.size)  # Links in a tar may repeat one archive.
    index.report.file_counts[str(archive_type)] += 1
    if archive_type in columnar.TYPES:
      columnar.add_images(index, prefix, content, limit)
    elif archive_type == 'TFRecord':
      shard = tfrecord.open_shard(content, limit, index.options, location)
      tfrecord.add_images(index, prefix, shard)
    else:
      if archive_type == 'zip':
        listing = zip_archive.list_members(content, limit, location)
      else:
        listing = tar_archive.list_members(content, limit)
      _Collector(index, listing, prefix).collect(limit, depth)


def collect_images(index: DatasetIndex, listing: FileListing) -> None:
  """Adds the images in `listing`, or those in its archives, to `index`."""
  _Collector(index, listing, '').collect(None, 0)


def _check_single_dataset(paths: Sequence[str]) -> None:
  """Rejects archives that are likely to hold the same images twice."""
  examples = {file_types.get_archive_type(path): path for path in paths}
  if len(examples) > 1 and examples.keys() != {'tar', 'zip'}:
    raise BarError(
      f'The data mixes {" and ".join(map(str, examples))} files '
      f'({format_list(examples.values())}). Pass a pattern that matches one '
      'kind.'
    )
  # Hugging Face keeps each configuration of a data set in its own directory.
  pattern = r'train(/data)?[-/]0+(-.*)?\.(parquet|arrow)$'
  first_shards = [path for path in paths if re.search(pattern, path)]
  if len(first_shards) > 1:
    raise BarError(
      f'The data holds several data sets, or versions of one '
      f'({format_list(first_shards, 4)}). Pass the directory of one.'
    )
