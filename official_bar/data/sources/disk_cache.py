"""Caches indexes and extracted archives in the user's cache directory."""

import bz2
import contextlib
import gzip
import hashlib
import lzma
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from official_bar.data.sources.filesystem import ByteRange
from official_bar.utils import files, outputs
from official_bar.utils.errors import BarError

# A file may expand to `MAX_RATIO` times its size plus `GRACE_BYTES`. Images are
# already compressed, so real archives stay far below that.
MAX_RATIO, GRACE_BYTES = 100, 2**27
CHUNK_BYTES = 2**20

_MIN_FREE_DISK_BYTES = 2**28
_MIN_CACHED_ROWS = 256  # A smaller index is as fast to build as to load.
_INDEX_VERSION = 3

Index = dict[str, np.ndarray]


def _hash_key(key: object) -> str:
  return hashlib.sha256(ascii(key).encode()).hexdigest()[:16]


def load_or_build_index(key: object, build: Callable[[], Index]) -> Index:
  """Returns the result of `build`, from the cache if it is there.

  Args:
    key: All that the result depends on, as values with a stable `repr`.
    build: Returns arrays, of which the first has one element for each row.
  """
  name = f'{_hash_key((_INDEX_VERSION, key))}.npz'
  path = files.get_cache_directory() / 'indexes' / name
  # Treat any read error as a cache miss.
  with contextlib.suppress(Exception), np.load(path) as file:
    return dict(file)
  index = build()
  if len(next(iter(index.values()))) >= _MIN_CACHED_ROWS:
    # Skip the write if the disk is full or another process holds the lock.
    with (
      contextlib.suppress(OSError, BarError),
      outputs.create_output(path, is_directory=False, overwrite=True) as staged,
    ):
      np.savez(staged, allow_pickle=False, **index)
  return index


def pack_strings(strings: Iterable[str]) -> np.ndarray:
  """Returns `strings` as NUL-terminated UTF-8 in one uint8 array."""
  joined = '\0'.join([*strings, '']).encode(errors='surrogatepass')
  return np.frombuffer(joined, np.uint8)


def unpack_strings(packed: np.ndarray) -> list[str]:
  return packed.tobytes().decode(errors='surrogatepass').split('\0')[:-1]


class DecompressionLimit:
  """Limits the extracted size of one file, including its nested archives."""

  def __init__(self, location: str, size: int):
    self._location, self._size, self._total_bytes = location, size, 0

  def check_size(self, size: int, compressed_size: int | None = None) -> None:
    """Raises `BarError` if `size` extracted bytes exceed the limit.

    Args:
      size: The extracted size.
      compressed_size: The bytes that it came from. None is the whole file.
    """
    if size > GRACE_BYTES + MAX_RATIO * (compressed_size or self._size):
      raise BarError(
        f'{self._location} expands to more than {MAX_RATIO} times its size, '
        'which is the limit. If you trust it, extract it yourself.'
      )

  def add_bytes(self, size: int) -> None:
    """Counts `size` more extracted bytes, and checks the total."""
    self._total_bytes += size
    self.check_size(self._total_bytes)


def extract_cached(
  archive: ByteRange,
  member: object,
  iterate_chunks: Callable[[], Iterable[bytes]],
  limit: DecompressionLimit,
) -> ByteRange:
  """Returns a cached file with the content of an archive's member.

  Args:
    archive: The compressed data. A change to it replaces the cached file.
    member: Identifies the content within `archive`.
    iterate_chunks: Yields the content, on a cache miss.
    limit: Bounds its size.
  """
  location, version = archive.get_cache_key()
  stem = _hash_key((location, member))
  directory = files.get_cache_directory() / 'unpacked'
  path = directory / f'{stem}-{_hash_key(version)}'

  def write_file(staged_path: Path) -> None:
    for stale_path in directory.glob(f'{stem}-*'):
      stale_path.unlink()
    free_bytes = shutil.disk_usage(directory).free - _MIN_FREE_DISK_BYTES
    with staged_path.open('wb') as file:
      for chunk in iterate_chunks():
        limit.add_bytes(len(chunk))
        if file.tell() > free_bytes:
          raise BarError(
            f'There is not enough space to extract {archive.path} in '
            f'{directory}. Set XDG_CACHE_HOME to a directory on a larger disk.'
          )
        file.write(chunk)

  outputs.get_or_create_cached(path, write_file, Path.exists)
  return ByteRange(os.fspath(path))


def copy_to_local_file(
  content: ByteRange, limit: DecompressionLimit
) -> ByteRange:
  """Returns a cached copy of `content`, for libraries that need a path."""

  def iterate_chunks() -> Iterator[bytes]:
    for offset in range(0, content.size, CHUNK_BYTES):
      yield content.read(CHUNK_BYTES, offset)

  return extract_cached(content, 'copy', iterate_chunks, limit)


def _open_zstandard(file: BinaryIO) -> Any:
  import pyarrow

  return pyarrow.CompressedInputStream(file, 'zstd')


_OPENER_BY_SIGNATURE: dict[bytes, Callable[[BinaryIO], Any]] = {
  b'\x1f\x8b\x08': gzip.open,
  b'BZh': bz2.open,
  b'\xfd7zXZ\0': lzma.open,
  b'\x28\xb5\x2f\xfd': _open_zstandard,
}


def decompress(
  content: ByteRange, limit: DecompressionLimit
) -> ByteRange | None:
  """Returns `content` decompressed, up to any corruption.

  Args:
    content: gzip, bzip2, xz or Zstandard data. Other data gives None.
    limit: Bounds the result's size.
  """
  header = content.read(8)
  openers = [
    opener
    for signature, opener in _OPENER_BY_SIGNATURE.items()
    if header.startswith(signature)
  ]
  if not openers:
    return None

  def iterate_chunks() -> Iterator[bytes]:
    compressed_file, size = content.open(), 0
    with openers[0](compressed_file) as file:
      # Unlike `read`, `read1` returns the data that precedes a truncation.
      read_chunk = getattr(file, 'read1', file.read)
      try:
        while chunk := read_chunk(CHUNK_BYTES):
          size += len(chunk)
          limit.check_size(size, compressed_file.tell())
          yield chunk
      except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, 'errno', None):  # An I/O error, not corrupt data.
          raise

  return extract_cached(content, None, iterate_chunks, limit)
