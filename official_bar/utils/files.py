"""Paths, atomic writes and cache eviction."""

import contextlib
import math
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]

# Files and directories that operating systems and archivers create.
_SYSTEM_NAMES = frozenset(
  {
    '$recycle.bin',
    '@eadir',
    '__macosx',
    'desktop.ini',
    'lost+found',
    'system volume information',
    'thumbs.db',
  }
)
# The name of a staged directory once it is complete. It is stored on disk.
_COMMITTED = 'whole'


def expand_path(path: PathLike) -> Path:
  """Expands `~` in `path`. Unlike `Path.expanduser`, it accepts `~typo`."""
  return Path(os.path.expanduser(path))


def is_ignored_name(name: str) -> bool:
  """Returns whether a file or directory name is hidden or a system file's."""
  return name.startswith('.') or name.lower() in _SYSTEM_NAMES


def get_cache_directory() -> Path:
  """Returns the root of the package's caches."""
  root = os.environ.get('XDG_CACHE_HOME') or '~/.cache'
  return expand_path(root) / 'official_bar'


def get_hidden_sibling_path(path: Path, suffix: str) -> Path:
  """Returns the path `.NAME.suffix` beside `path`, or inside a directory.

  An existing directory may be a mount point or have a read-only parent, so the
  result is inside it, unless it already exists beside it.
  """
  path = path.resolve() if path.is_dir() else path.absolute()
  sibling = path.parent / f'.{path.name}.{suffix}'
  if path.is_dir() and not sibling.exists():
    return path / sibling.name
  return sibling


@contextlib.contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
  """Yields a staging path for a file or directory, then moves it to `path`.

  Readers see the old file or the new one, never a partial file. An existing
  directory is not replaced, since it may be a shell's working directory: the
  staged entries are moved into it.
  """
  path = Path(path)
  finalize_staged_write(path)
  staging_directory = get_hidden_sibling_path(path, 'partial')
  staging_directory.mkdir(parents=True)
  staged = staging_directory / f'new{path.suffix}'
  try:
    yield staged
    needs_merge = staged.is_dir() and path.is_dir()
    os.replace(staged, staging_directory / _COMMITTED if needs_merge else path)
  finally:
    finalize_staged_write(path)


def finalize_staged_write(path: Path) -> None:
  """Completes a committed write to `path`, and discards an uncommitted one."""
  staging_directory = get_hidden_sibling_path(path, 'partial')
  if path.is_dir() and (staging_directory / _COMMITTED).exists():
    for entry in sorted((staging_directory / _COMMITTED).iterdir()):
      if not (path / entry.name).is_file():
        os.replace(entry, path / entry.name)
  shutil.rmtree(staging_directory, ignore_errors=True)


def evict_oldest(
  directory: Path,
  *,
  max_count: float = math.inf,
  max_bytes: float = math.inf,
  in_use: Path | None = None,
) -> None:
  """Deletes the oldest entries of a cache until it is within its limits.

  The newest entry is always kept. File system errors are ignored, since
  another process may be evicting too.

  Args:
    directory: The cache. Each child that is not hidden is one entry, and its
      age is that of its modification time.
    max_count: The maximum number of entries.
    max_bytes: The maximum total size of the entries.
    in_use: An entry to mark as the newest first.
  """
  if in_use:
    with contextlib.suppress(OSError):
      now = time.time_ns()
      os.utime(in_use, ns=(now, now))
  entries = []
  for path in directory.glob('[!.]*'):
    with contextlib.suppress(OSError):
      size = _count_bytes(path) if max_bytes < math.inf else 0
      entries.append((path == in_use, path.lstat().st_mtime_ns, size, path))
  total_bytes = 0
  for index, (*_, size, path) in enumerate(sorted(entries, reverse=True)):
    total_bytes += size
    if index and (index >= max_count or total_bytes > max_bytes):
      _delete_entry(path)


def _count_bytes(path: Path) -> int:
  if path.is_dir() and not path.is_symlink():
    return sum(map(_count_bytes, path.iterdir()))
  return path.lstat().st_size


def _delete_entry(path: Path) -> None:
  with contextlib.suppress(OSError):
    if path.is_dir() and not path.is_symlink():
      # Renamed first, so that no reader finds a half-deleted entry.
      evicted = path.with_name(f'.{path.name}.evicted')
      shutil.rmtree(evicted, ignore_errors=True)
      shutil.rmtree(path.rename(evicted))
    else:
      path.unlink()
