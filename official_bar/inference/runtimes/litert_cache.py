"""The disk cache of LiteRT conversions and of XNNPACK's packed weights.

Packed weights are memory-mapped, so a model starts at once and is in memory
once. Each entry is a directory named by a hash of all that it depends on.
"""

import contextlib
import functools
import hashlib
import logging
import os
import platform
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from official_bar.configs.parsing import schema
from official_bar.inference.runtimes import base
from official_bar.utils import files, hardware, outputs
from official_bar.utils.errors import BarError
from official_bar.weights import model_directory

if TYPE_CHECKING:
  from official_bar.sampling.standalone.litert_runner import Network

LIMIT_VARIABLE = 'BAR_LITERT_CACHE_GB'
_DEFAULT_LIMIT_GB = 20
_MAX_ENTRIES = 100
_MIN_FREE_BYTES = 2 * 10**9
# The weights of a smaller file are packed in less time than its hash takes.
_MIN_PACKED_BYTES = 32 * 2**20
_MAX_WRITE_SECONDS = 3600
_MODEL_FILENAME = 'model.tflite'
_PACKED_FILENAME = 'weights.xnnpack'
_SIZES_FILENAME = 'sizes.txt'
# The code whose operations a conversion records.
_CONVERTED_PACKAGES = 'modeling', 'sampling', 'inference/runtimes'
_STDERR_LOCK = threading.Lock()
_log = logging.getLogger(__name__)


def _get_root() -> Path:
  return files.get_cache_directory() / 'litert'


def _get_limit_bytes() -> float:
  value = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT_GB
  with contextlib.suppress(ValueError):
    if float(value) >= 0:
      return float(value) * 1e9
  raise BarError(f'{LIMIT_VARIABLE} must be a number from 0, got {value!r}.')


def _can_store(num_bytes: float) -> bool:
  """Returns whether the cache is writable and can hold `num_bytes`."""
  existing = next(p for p in (_get_root(), *_get_root().parents) if p.exists())
  if num_bytes >= _get_limit_bytes() or not os.access(existing, os.W_OK):
    return False
  # Entries can be evicted, and may be the very ones that are needed.
  free_bytes = shutil.disk_usage(existing).free + _count_cached_bytes()
  return existing.is_dir() and free_bytes > num_bytes + _MIN_FREE_BYTES


def _count_cached_bytes() -> int:
  with contextlib.suppress(OSError):  # Another process may be evicting.
    return sum(path.stat().st_size for path in _get_root().glob('[!.]*/*'))
  return 0


def can_store_conversion(directory: model_directory.ModelDirectory) -> bool:
  """Returns whether the cache can hold all the networks of `directory`."""
  count = sum(map(directory.count_parameters, model_directory.PARTS))
  return _can_store(_estimate_entry_bytes(count))


def _estimate_entry_bytes(num_parameters: int) -> int:
  return 2 * 4 * num_parameters  # float32, as converted and as packed.


def open_conversion(
  directory: model_directory.ModelDirectory, name: str
) -> 'Network':
  """Opens the `generator`, `encoder` or `decoder` of a model in LiteRT."""
  part = 'generator' if name == 'generator' else 'tokenizer'
  config = getattr(directory, f'{part}_config')
  num_rounds = None
  if name == 'generator':
    metadata = base.build_metadata(config, directory.config.sampling)
    num_rounds = metadata['num_rounds']

  def convert(entry: Path) -> Path:
    _log.info(
      'Converting the %s for LiteRT. Later runs read it from %s.',
      name,
      _get_root(),
    )
    from official_bar.inference.runtimes import litert_converter

    litert_converter.convert_networks(
      directory, [name], entry / _MODEL_FILENAME
    )
    return entry / _MODEL_FILENAME

  key = (
    name,
    directory.get_weights_fingerprint(part),
    schema.to_dict(config),
    num_rounds,
    _hash_converted_code(),
  )
  count = directory.count_parameters(part, '' if name == part else name)
  entry = _get_entry(key, _estimate_entry_bytes(count), convert)
  return _open_network(entry / _MODEL_FILENAME, entry / _PACKED_FILENAME)


def open_exported_part(
  directory: model_directory.ModelDirectory, part: str
) -> 'Network':
  """Opens the `generator` or `tokenizer` of a LiteRT export."""
  path = model_directory.get_litert_path(directory.path, part)
  # float16 weights are packed as float32.
  num_bytes = 2 * path.stat().st_size
  if path.stat().st_size < _MIN_PACKED_BYTES or not _can_store(num_bytes):
    return _open_network(path)
  key = (directory.get_weights_fingerprint(part),)
  entry = _get_entry(key, num_bytes, lambda _: path)
  return _open_network(path, entry / _PACKED_FILENAME)


def _open_network(path: Path, packed_path: Path | None = None) -> 'Network':
  from official_bar.sampling.standalone import litert_runner

  try:
    with _discard_stderr():  # No option stops LiteRT announcing its delegate.
      return litert_runner.Network(path, packed_path, _count_physical_cores)
  except (OSError, RuntimeError, ValueError) as error:
    raise base.build_corrupt_file_error(path) from error


def _count_physical_cores() -> int:
  # XNNPACK's threads spin, so two on one core would slow each other.
  count = hardware.count_cpus()
  return min(count, psutil.cpu_count(logical=False) or count)


@contextlib.contextmanager
def _discard_stderr() -> Iterator[None]:
  with _STDERR_LOCK, open(os.devnull, 'w') as null, open(os.dup(2), 'w') as old:
    os.dup2(null.fileno(), 2)
    try:
      yield
    finally:
      os.dup2(old.fileno(), 2)


def _get_entry(
  key: tuple[object, ...], num_bytes: int, get_model: Callable[[Path], Path]
) -> Path:
  """Returns the entry of `key`. A missing or truncated one is written first.

  Args:
    key: What the model file depends on.
    num_bytes: An upper bound of the entry's size.
    get_model: Returns the model file, which it may write into the new entry.
  """
  import ai_edge_litert

  key += ai_edge_litert.__version__, _describe_processor()
  entry = _get_root() / hashlib.sha256(repr(key).encode()).hexdigest()[:32]

  def write_entry(staged: Path) -> None:
    staged.mkdir()
    _delete_abandoned_writes()
    # The limit and the disk must both leave space for the new entry.
    free_bytes = shutil.disk_usage(staged).free - _MIN_FREE_BYTES
    max_bytes = min(_get_limit_bytes(), free_bytes + _count_cached_bytes())
    files.evict_oldest(_get_root(), max_bytes=max_bytes - num_bytes)
    _open_network(get_model(staged), staged / _PACKED_FILENAME)
    for path in staged.iterdir():
      with path.open('rb') as file:
        os.fsync(file.fileno())  # A power cut must not leave zeros as weights.
    (staged / _SIZES_FILENAME).write_text(_describe_sizes(staged))

  if entry.exists() and not _is_valid_entry(entry):
    shutil.rmtree(entry, ignore_errors=True)
  outputs.get_or_create_cached(entry, write_entry, _is_valid_entry)
  files.evict_oldest(
    _get_root(),
    max_count=_MAX_ENTRIES,
    max_bytes=_get_limit_bytes(),
    in_use=entry,
  )
  return entry


def _delete_abandoned_writes() -> None:
  """Deletes what killed processes left, which eviction does not count."""
  for path in _get_root().glob('.*.partial'):
    with contextlib.suppress(OSError):
      if time.time() - path.stat().st_mtime > _MAX_WRITE_SECONDS:
        shutil.rmtree(path)


def _describe_sizes(entry: Path) -> str:
  paths = entry / _MODEL_FILENAME, entry / _PACKED_FILENAME
  return ' '.join(str(path.exists() and path.stat().st_size) for path in paths)


def _is_valid_entry(entry: Path) -> bool:
  with contextlib.suppress(OSError, ValueError):
    return (entry / _SIZES_FILENAME).read_text() == _describe_sizes(entry)
  return False


def _describe_processor() -> str:
  """Returns what decides XNNPACK's kernels, and so the layout of weights."""
  with contextlib.suppress(OSError), open('/proc/cpuinfo') as lines:
    for line in lines:
      if line.startswith(('flags', 'Features')):
        return line
  return f'{platform.machine()} {platform.processor()}'


@functools.cache
def _hash_converted_code() -> str:
  digest, root = hashlib.sha256(), Path(__file__).parents[2]
  for package in _CONVERTED_PACKAGES:
    for path in sorted((root / package).rglob('*.py')):
      digest.update(path.read_bytes())
  return digest.hexdigest()
