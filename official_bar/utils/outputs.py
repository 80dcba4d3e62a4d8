"""Locks output paths and writes them atomically.

A crash, a full disk or a concurrent process cannot corrupt an output. There are
three kinds: `create_output` writes a new file or directory atomically,
`lock_resumable_directory` guards a directory that a later job can continue, and
`get_or_create_cached` fills a cache entry once.
"""

import contextlib
import errno
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
from PIL import Image, PngImagePlugin

from official_bar.utils import files
from official_bar.utils.errors import BarError, format_list

# Glob patterns, any of which identifies a directory that this package wrote.
RUN_MARKERS = ('starts.jsonl', 'logs/train-*.lock')
TOKEN_CACHE_MARKERS = ('token_cache.json',)

_PNG_MARKER_KEY = 'official_bar'
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

InputPaths = Iterable[files.PathLike | None]


def detect_output_kind(directory: files.PathLike) -> str | None:
  """Returns `run`, `tokens` or `images` if `bar` wrote `directory`."""
  directory = Path(directory)
  for kind, markers in ('run', RUN_MARKERS), ('tokens', TOKEN_CACHE_MARKERS):
    if has_marker(directory, markers):
      return kind
  first_file = next(_iterate_files(directory), None)
  if first_file and first_file.parent == directory:
    return 'images' if has_png_marker(first_file) else None
  return None


def has_marker(directory: Path, markers: Iterable[str]) -> bool:
  """Returns whether any glob pattern of `markers` matches in `directory`."""
  return any(any(directory.glob(marker)) for marker in markers)


def build_png_marker(name: str) -> PngImagePlugin.PngInfo:
  """Returns the metadata that marks the PNG file `name` as an output."""
  metadata = PngImagePlugin.PngInfo()
  metadata.add_text(_PNG_MARKER_KEY, ascii(name))
  return metadata


def has_png_marker(path: Path) -> bool:
  """Returns whether this package wrote the image under its current name."""
  try:
    with Image.open(path, formats=['PNG']) as image:
      return image.info.get(_PNG_MARKER_KEY) == ascii(path.name)
  except (OSError, ValueError, Image.DecompressionBombError):
    return False


def check_not_input(targets: Iterable[Path], inputs: InputPaths) -> None:
  """Raises if any of `targets` is one of `inputs`, or is inside one.

  Paths are compared by inode, so links and `..` cannot hide an input.
  """
  input_by_inode = {_get_inode(path): path for path in inputs if path}
  input_by_inode.pop(None, None)
  for target in targets if input_by_inode else ():
    resolved = Path(os.path.realpath(files.expand_path(target)))
    if _get_inode(resolved) in input_by_inode:
      raise BarError(f'{target} is an input. Choose another output.')
    # An atomic write replaces a symbolic link, so its own directory counts too.
    directory = Path(os.path.realpath(files.expand_path(target).parent))
    is_link = files.expand_path(target).is_symlink()
    link_parents = [directory, *directory.parents] if is_link else []
    for parent in *resolved.parents, *link_parents:
      if enclosing := input_by_inode.get(_get_inode(parent)):
        raise BarError(
          f'{target} is inside {enclosing}, which is an input. Choose an '
          'output outside it.'
        )


def check_checkpoint_path(directory: Path) -> None:
  """Raises if TensorFlow could not read checkpoints back from `directory`."""
  if re.search(r'[*?[\]\\\ud800-\udfff]', str(directory.absolute())):
    raise BarError(
      f'Cannot write to {directory.absolute()}: TensorFlow reads checkpoint '
      'paths as glob patterns. Choose a UTF-8 path with none of * ? [ ] \\.'
    )


@contextlib.contextmanager
def lock_output(
  path: Path,
  *,
  is_directory: bool,
  overwrite: bool | None = None,
  inputs: InputPaths = (),
) -> Iterator[None]:
  """Validates and locks an output for `files.write_atomically` to write.

  Args:
    path: The output path.
    is_directory: Whether the output is a directory.
    overwrite: Whether it may exist; None for a command without that option.
    inputs: The paths that the command reads.
  """
  _check_path_type(path, is_directory)
  check_not_input([path], inputs)
  with _hold_lock(files.get_hidden_sibling_path(path, 'lock'), path):
    files.finalize_staged_write(path)
    _check_not_existing(path, overwrite)
    yield


def check_output(path: Path, **options: Any) -> None:
  """Raises now, before slow work, if `lock_output(path, **options)` would."""
  with lock_output(path, **options):
    pass


@contextlib.contextmanager
def create_output(
  path: Path,
  *,
  is_directory: bool,
  overwrite: bool | None = None,
  inputs: InputPaths = (),
) -> Iterator[Path]:
  """Yields a staged file or directory, which then becomes `path`.

  The arguments are those of `lock_output`.
  """
  with (
    lock_output(
      path, is_directory=is_directory, overwrite=overwrite, inputs=inputs
    ),
    files.write_atomically(path) as staged,
  ):
    if is_directory:
      staged.mkdir()
    yield staged
    # Other programs ignore the lock, and hours may have passed.
    _check_not_existing(path, overwrite)


@contextlib.contextmanager
def lock_resumable_directory(
  directory: Path,
  description: str,
  markers: Iterable[str],
  *,
  lock: str = '.lock',
  names: Sequence[str] = (),
  inputs: InputPaths = (),
) -> Iterator[None]:
  """Locks a directory that is written in place and can be resumed.

  Args:
    directory: The output directory.
    description: Its name in error messages, such as `a token cache`.
    markers: Glob patterns, any of which shows that such a job created it.
    lock: The lock file's path within it. Jobs that may share the directory
      have different locks.
    names: Glob patterns of all that the job writes, if the directory may also
      contain other files.
    inputs: The paths that the job reads.
  """
  _check_path_type(directory, is_directory=True)
  check_not_input([directory], inputs)

  def list_job_files() -> list[Path]:
    return [path for name in names for path in directory.glob(name)]

  first_files = itertools.islice(_iterate_files(directory), 1)
  conflicts = list_job_files() if names else list(first_files)
  if conflicts and not has_marker(directory, markers):
    relative_paths = sorted(path.relative_to(directory) for path in conflicts)
    raise BarError(
      f'{directory} already exists and is not {description}. The job would '
      f'overwrite or mix with {format_list(relative_paths, 3)} there. Choose '
      'another directory.'
    )
  # Among other files, the lock file stays as the marker of the job's files.
  with _hold_lock(
    directory / lock, directory, should_keep=lambda: bool(list_job_files())
  ):
    yield


def get_or_create_cached(
  path: Path,
  write: Callable[[Path], None],
  is_valid: Callable[[Path], bool],
) -> Path:
  """Returns `path`, after this or a concurrent process has written it.

  Args:
    path: The cache entry.
    write: Writes the entry to the staging path that it receives.
    is_valid: Returns whether the entry exists and is usable.
  """
  if not is_valid(path):
    lock_path = files.get_hidden_sibling_path(path, 'lock')
    with _hold_lock(lock_path, path, blocking=True):
      if not is_valid(path):
        with files.write_atomically(path) as staged:
          write(staged)
  return path


def _get_inode(path: files.PathLike) -> tuple[int, int] | None:
  with contextlib.suppress(OSError):
    status = os.stat(os.path.expanduser(path))
    return status.st_dev, status.st_ino
  return None


def _iterate_files(directory: Path) -> Iterator[Path]:
  """Yields the files at any depth, except lock files and ignored names."""
  if not directory.is_dir():
    return
  with os.scandir(directory) as entries:
    for entry in entries:
      if files.is_ignored_name(entry.name) or entry.name.endswith('.lock'):
        continue
      if entry.is_dir(follow_symlinks=False):
        yield from _iterate_files(directory / entry.name)
      else:
        yield directory / entry.name


def _check_not_existing(path: Path, overwrite: bool | None) -> None:
  if not overwrite and (path.is_file() or any(_iterate_files(path))):
    hint = '' if overwrite is None else ', or give --overwrite'
    raise BarError(f'{path} already exists. Choose another output{hint}.')


def _check_path_type(path: Path, is_directory: bool) -> None:
  """Raises if `path` is remote, or it or a parent has the wrong file type."""
  if ':/' in str(path):  # `Path` keeps one slash of `gs://`.
    raise BarError(
      f'Cannot write to {path}. Write to a local or mounted directory, and '
      'copy from there.'
    )
  existing = next(filter(os.path.lexists, [path, *path.parents]))
  expects_directory = is_directory or existing != path
  if not (existing.is_dir() if expects_directory else existing.is_file()):
    expected = 'directory' if expects_directory else 'file'
    raise BarError(
      f'{existing} already exists, and is not a {expected}. Choose another '
      'output.'
    )


@contextlib.contextmanager
def _hold_lock(
  lock_path: Path,
  output: Path,
  blocking: bool = False,
  should_keep: Callable[[], bool] = lambda: False,
) -> Iterator[None]:
  """Holds the lock of `output`, then deletes it unless `should_keep()`."""
  new_directories = list(
    itertools.takewhile(lambda path: not path.exists(), lock_path.parents)
  )
  lock = None
  try:
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(lock_path).acquire(blocking=blocking)
    with lock:
      try:
        yield
      finally:
        # A process that has the deleted file open notices, and creates another.
        if not should_keep():
          lock_path.unlink(missing_ok=True)
  except filelock.Timeout:
    raise BarError(
      f'Another job is using {output}. Wait for it, or choose another output.'
    ) from None
  except BarError:
    raise
  except Exception as error:
    # TensorFlow and safetensors report a full disk with their own error types.
    messages = map(os.strerror, _DISK_FULL_ERRNOS)
    reasons = [message for message in messages if message in str(error)]
    if isinstance(error, OSError) and not lock:
      reasons = [str(error.strerror)]
    if not reasons:
      raise
    raise BarError(f'Cannot write {output}: {reasons[0]}.') from error
  finally:
    for directory in new_directories:
      with contextlib.suppress(OSError):  # It is not empty.
        directory.rmdir()
