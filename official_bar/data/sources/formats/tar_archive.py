"""Reads tar files, compressed or not, through a cached index."""

import contextlib
import functools
import tarfile
from typing import Any, BinaryIO

import numpy as np

from official_bar.data import images
from official_bar.data.sources import disk_cache
from official_bar.data.sources.dataset_index import FileListing, find_non_utf8
from official_bar.data.sources.filesystem import ByteRange

_MAX_HEADER_BYTES = 2**20


class _HeaderReader:
  """Limits reads, because tarfile allocates whatever size a header claims."""

  def __init__(self, file: BinaryIO):
    self._file, self.seek, self.tell = file, file.seek, file.tell

  def read(self, size: int) -> bytes:
    if not 0 <= size <= _MAX_HEADER_BYTES:
      raise tarfile.ReadError
    return self._file.read(size)


def _scan_headers(content: ByteRange) -> disk_cache.Index:
  """Returns each file's name, offset and size, up to any corruption."""
  names, extents, is_truncated, end = [], [], True, 0
  extent_by_name: dict[str, tuple[int, int]] = {}
  file: Any = _HeaderReader(content.open())
  parse_errors = ValueError, OverflowError, LookupError, RecursionError
  with contextlib.suppress(tarfile.TarError, *parse_errors):
    archive = tarfile.TarFile(fileobj=file)
    while member := archive.next():
      # tarfile keeps every header, at about 600 bytes each.
      archive.members.clear()  # type: ignore[attr-defined]
      extent = member.offset_data, member.size
      if not 0 <= member.size <= content.size - member.offset_data:
        raise tarfile.ReadError
      end = sum(extent) + -member.size % tarfile.BLOCKSIZE
      if not member.isdir():
        extent_by_name[member.name] = extent
        names.append('/'.join(p for p in member.name.split('/') if p != '.'))
        # `tar` stores a repeated file as a hard link.
        extents.append(extent_by_name.get(member.linkname, extent))
    # tarfile treats a missing or corrupt header as the end of the archive.
    end_marker = bytes(tarfile.BLOCKSIZE)
    is_truncated = content.read(tarfile.BLOCKSIZE, end) != end_marker
  return {
    'extents': np.array(extents, np.int64).reshape(-1, 2),
    'names': disk_cache.pack_strings(name.replace('\0', '') for name in names),
    'is_truncated': np.array(is_truncated),
  }


def list_members(
  content: ByteRange, limit: disk_cache.DecompressionLimit
) -> FileListing:
  """Returns the files in the tar `content`, decompressed within `limit`."""
  # The first member's name could look like a compression signature.
  if content.read(5, 257) != b'ustar':
    content = disk_cache.decompress(content, limit) or content
  index = disk_cache.load_or_build_index(
    ('tar', content.get_cache_key()), functools.partial(_scan_headers, content)
  )
  extents, open_buffered = index['extents'], functools.cache(content.open)

  def read_member(i: int) -> bytes:
    offset, size = extents[i].tolist()
    images.check_file_size(size)
    return content.read(size, offset)

  def read_buffered(i: int) -> bytes:
    offset, size = extents[i].tolist()
    images.check_file_size(size)
    open_buffered().seek(offset)
    return open_buffered().read(size)

  paths = disk_cache.unpack_strings(index['names'])
  return FileListing(
    paths,
    read=read_member,
    get_range=lambda i: content.get_subrange(*extents[i].tolist()),
    archive=content,
    read_sequentially=read_buffered,
    is_truncated=bool(index['is_truncated']),
    non_utf8_paths=find_non_utf8(paths),
  )
