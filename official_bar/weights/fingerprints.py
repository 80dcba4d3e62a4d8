"""Content hashes of open weight files and of model configs."""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from official_bar.configs import models
from official_bar.configs.parsing import schema, yaml_io
from official_bar.utils import files

_CHUNK_BYTES = 2**22
# Hashing less than this is as fast as looking the hash up.
_MIN_CACHED_BYTES = 2**25
# A file that changed more recently could change again with the same timestamp.
_MIN_CACHED_AGE_SECONDS = 3
_MAX_CACHED_HASHES = 256
_HASH_LENGTH = 64

# The keys of format version 1, by section. Scores and plans store fingerprints,
# so a later key enters the hash only if its value is not the default.
_V1_CONFIG_KEYS = {
  '': 'format_version runtime class_names generator tokenizer sampling',
  'generator': 'width num_layers num_heads grid_size bits patch_size '
  'num_classes num_class_tokens dropout attention_dropout head quantization',
  'tokenizer': 'image_size patch_size overlap bits position_grid encoder '
  'decoder align_layer align_width quantization',
  'sampling': 'guidance_scale temperature tokens_allocation',
}


def serialize_config(config: models.Model) -> bytes:
  """Returns the YAML of `config` that its fingerprint hashes."""
  values = schema.to_dict(config)
  for name, v1_keys in _V1_CONFIG_KEYS.items():
    section = getattr(config, name) if name else config
    section_values = values[name] if name else values
    for key in set(section_values or ()) - set(v1_keys.split()):
      if getattr(section, key) == getattr(type(section), key, None):
        del section_values[key]
  return yaml_io.dump(values).encode()


def iterate_chunks(file: BinaryIO) -> Iterator[bytes]:
  """Yields the content of `file` without seeking, so threads can share it."""
  offset = 0
  while chunk := os.pread(file.fileno(), _CHUNK_BYTES, offset):
    offset += len(chunk)
    yield chunk


def _compute_hash(header: bytes, open_files: Sequence[BinaryIO]) -> str:
  digest = hashlib.sha256(header)
  for file in open_files:
    for chunk in iterate_chunks(file):
      digest.update(chunk)
  return digest.hexdigest()


def hash_files(header: bytes, open_files: Sequence[BinaryIO]) -> str:
  """Returns the SHA-256 of `header` followed by the content of `open_files`.

  Gigabytes take seconds to hash, so the result is cached on disk under each
  file's inode, size and timestamps, as Git's index does.
  """
  stats = [os.fstat(file.fileno()) for file in open_files]
  if sum(stat.st_size for stat in stats) < _MIN_CACHED_BYTES or any(
    time.time() - stat.st_ctime < _MIN_CACHED_AGE_SECONDS for stat in stats
  ):
    return _compute_hash(header, open_files)
  identities = [
    (x.st_dev, x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in stats
  ]
  key = hashlib.sha256(header + repr(identities).encode()).hexdigest()
  entry = files.get_cache_directory() / 'fingerprints' / key
  with contextlib.suppress(OSError, ValueError):
    if len(cached := entry.read_text('ascii')) == _HASH_LENGTH:
      return cached
  result = _compute_hash(header, open_files)
  with contextlib.suppress(OSError):  # The cache may be read-only or full.
    entry.parent.mkdir(parents=True, exist_ok=True)
    entry.write_text(result, 'ascii')
    files.evict_oldest(entry.parent, max_count=_MAX_CACHED_HASHES)
  return result
