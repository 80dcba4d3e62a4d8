"""Reads local files, and URLs such as gs:// through Apache Arrow.

`tf.io.gfile` is unsuitable for random access: it fetches 64 MB for any read
from gs://. Arrow requests only the needed bytes.
"""

import errno
import fnmatch
import functools
import glob
import io
import os
import re
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

from official_bar.utils import files
from official_bar.utils.errors import BarError

LFS_SIGNATURE = b'version https://git-lfs.github.com/spec/'
LFS_MESSAGE = 'it is a Git LFS pointer; run `git lfs pull` to download the file'

_MAX_LFS_POINTER_BYTES = 1024
_RETRY_SECONDS = 60  # Arrow's default is 15 minutes.
_REMOTE_BUFFER_BYTES = 2**22
# Replaces the modification time where a file system provides none, so that no
# other process trusts what this one caches.
_PROCESS_START_NS = time.time_ns()

# A file's size, and timestamps that change when it is written.
FileStat = tuple[int, tuple[int, ...]]


def is_remote(path: str) -> bool:
  return '://' in path


@functools.cache
def _open_filesystem(bucket_url: str) -> tuple[Any, str]:
  """Returns the file system of `scheme://bucket/`, and the bucket's path."""
  from pyarrow import fs

  query = f'?retry_limit_seconds={_RETRY_SECONDS}'
  try:
    is_gcs = bucket_url.startswith('gs:')
    return fs.FileSystem.from_uri(bucket_url + query * is_gcs)
  except ValueError as error:
    raise BarError(f'Cannot read from {bucket_url}: {error}.') from None


def _resolve_url(url: str) -> tuple[Any, str]:
  """Returns the Arrow file system of `url`, and the path within it."""
  if query := re.search(r'\?\w+=.*', url):
    raise BarError(
      f'{url} has the query {query[0]!r}, which is not supported. For an '
      'S3-compatible store, set AWS_ENDPOINT_URL in the environment.'
    )
  scheme, _, rest = url.partition('://')
  bucket, slash, key = rest.partition('/')
  filesystem, root = _open_filesystem(f'{scheme}://{bucket}/')
  return filesystem, root.rstrip('/') + slash + key


def _get_remote_info(url: str) -> Any:
  filesystem, key = _resolve_url(url)
  return filesystem.get_file_info(key)


def _list_remote_infos(url: str) -> list[Any]:
  from pyarrow import fs

  filesystem, key = _resolve_url(url)
  return filesystem.get_file_info(fs.FileSelector(key))


def _to_file_stat(info: Any) -> FileStat:
  return info.size, (info.mtime_ns or _PROCESS_START_NS,)


class ByteRange:
  """A file, or a range of its bytes. It keeps no local descriptor open.

  Attributes:
    path: The file.
    offset: The start of the range.
    size: The length of the range.
  """

  def __init__(self, path: str, offset: int = 0, size: int | None = None):
    self.path, self.offset = path, offset
    self.size = stat_file(path)[0] if size is None else size

  @functools.cached_property
  def _read_at(self) -> Callable[[int, int], bytes]:
    if is_remote(self.path):
      return open_reader(self.path)
    return functools.partial(read_bytes, self.path)

  @property
  def is_local_file(self) -> bool:
    """Whether the range starts a local file, which libraries can open."""
    return not self.offset and not is_remote(self.path)

  def read(self, size: int, offset: int = 0) -> bytes:
    """Returns up to `size` bytes, from `offset` within the range."""
    size = min(size, self.size - offset)
    return self._read_at(size, self.offset + offset) if size > 0 else b''

  def open(self, read_ahead: bool = True) -> BinaryIO:
    """Returns the range as a file. `read_ahead` saves remote requests."""
    if read_ahead and is_remote(self.path):
      return io.BufferedReader(_ByteRangeFile(self), _REMOTE_BUFFER_BYTES)
    return io.BufferedReader(_ByteRangeFile(self))

  def get_subrange(self, offset: int, size: int) -> 'ByteRange':
    size = max(0, min(size, self.size - offset))
    return ByteRange(self.path, self.offset + offset, size)

  def get_cache_key(self) -> tuple[object, object]:
    """Returns the range's location, and a version that changes on writes."""
    location = get_absolute_path(self.path), self.offset
    return location, (self.size, stat_file(self.path))


class _ByteRangeFile(io.RawIOBase):
  """A read-only file over a `ByteRange`."""

  def __init__(self, content: ByteRange):
    self._content, self._position = content, 0

  def readable(self) -> bool:
    return True

  def seekable(self) -> bool:
    return True

  def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
    position = offset + (0, self._position, self._content.size)[whence]
    if position < 0:
      raise OSError(errno.EINVAL, 'Invalid offset', self._content.path)
    self._position = position
    return position

  def readinto(self, buffer: Any) -> int:
    data = self._content.read(len(buffer), self._position)
    buffer[: len(data)] = data
    self._position += len(data)
    return len(data)


def check_not_lfs_pointer(content: ByteRange, location: str) -> None:
  """Raises `BarError` if `content`, the file `location`, is an LFS pointer."""
  is_small = content.size <= _MAX_LFS_POINTER_BYTES
  if is_small and content.read(len(LFS_SIGNATURE)) == LFS_SIGNATURE:
    raise BarError(f'Cannot read {location}: {LFS_MESSAGE}.')


def get_absolute_path(path: str) -> str:
  return path if is_remote(path) else os.path.abspath(path)


def open_file(path: str) -> BinaryIO:
  if is_remote(path):
    return ByteRange(path).open(read_ahead=False)
  return open(path, 'rb')


def read_bytes(path: str, size: int, offset: int = 0) -> bytes:
  """Returns up to `size` bytes of the file `path`, from `offset`."""
  if is_remote(path):
    return open_reader(path)(size, offset) if size else b''
  descriptor = os.open(path, os.O_RDONLY)
  try:
    return os.pread(descriptor, size, offset)
  finally:
    os.close(descriptor)


def open_reader(path: str) -> Callable[[int, int], bytes]:
  """Returns a `read_bytes(size, offset)` that keeps the file `path` open."""
  if is_remote(path):
    filesystem, key = _resolve_url(path)
    return filesystem.open_input_file(key).read_at
  descriptor = os.open(path, os.O_RDONLY)
  read_at = functools.partial(os.pread, descriptor)
  weakref.finalize(read_at, os.close, descriptor).atexit = False
  return read_at


def stat_file(path: str) -> FileStat:
  """Returns the size and the timestamps of the file `path`."""
  if not is_remote(path):
    stat = os.stat(path)
    # Programs that edit in place often restore mtime, but cannot set ctime.
    return stat.st_size, (stat.st_mtime_ns, stat.st_ctime_ns)
  info = _get_remote_info(path)
  if not info.is_file:
    raise FileNotFoundError(errno.ENOENT, 'No such file', path)
  return _to_file_stat(info)


def stat_files(paths: Iterable[str]) -> Iterator[FileStat | None]:
  """Yields each `stat_file`, or None. It lists a remote directory once."""

  @functools.cache
  def stat_directory(url: str) -> dict[str, FileStat]:
    infos = _list_remote_infos(url) if is_directory(url) else []
    return {info.base_name: _to_file_stat(info) for info in infos}

  for path in paths:
    if is_remote(path):
      directory, _, name = path.rpartition('/')
      yield stat_directory(directory).get(name)
      continue
    try:
      yield stat_file(path)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
      yield None


def exists(path: str) -> bool:
  if is_remote(path):
    return _get_remote_info(path).type.name != 'NotFound'
  return os.path.exists(path)


def is_directory(path: str) -> bool:
  if is_remote(path):
    return _get_remote_info(path).type.name == 'Directory'
  return os.path.isdir(path)


def expand_glob(pattern: str) -> list[str]:
  """Returns the sorted matches of `pattern`, without hidden or system files."""
  if is_remote(pattern):
    paths = _expand_remote_glob(pattern)
  else:
    paths = glob.glob(pattern, recursive=True)
  return sorted(
    path for path in paths if not files.is_ignored_name(os.path.basename(path))
  )


def _expand_remote_glob(pattern: str) -> list[str]:
  parent, _, name_pattern = pattern.rpartition('/')
  is_glob = re.search(r'[*?[]', parent)
  return [
    f'{directory}/{name}'
    for directory in (_expand_remote_glob(parent) if is_glob else [parent])
    if is_directory(directory)
    for names in list_directory(directory)
    for name in fnmatch.filter(names, name_pattern)
  ]


def list_directory(path: str) -> tuple[list[str], list[str]]:
  """Returns the sorted names of the subdirectories, and of the other files."""
  directory_names: list[str] = []
  file_names: list[str] = []
  if is_remote(path):
    for info in _list_remote_infos(path):
      (file_names if info.is_file else directory_names).append(info.base_name)
  else:
    for entry in os.scandir(path):
      if not entry.is_dir():
        file_names.append(entry.name)
      elif not (entry.is_symlink() and _is_symlink_cycle(entry.path)):
        directory_names.append(entry.name)
  return sorted(directory_names), sorted(file_names)


def _is_symlink_cycle(link: str) -> bool:
  """Returns whether `link` points to one of its own ancestors."""
  path = os.path.abspath(link)
  while (parent := os.path.dirname(path)) != path:
    if os.path.samefile(parent, link):
      return True
    path = parent
  return False
