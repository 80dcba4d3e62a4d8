"""Defines and reads the token cache, whose format is in docs/data.md."""

import math
import zlib
from collections.abc import Iterable
from typing import Annotated, Literal

import numpy as np
import pydantic

from official_bar.data.sources import disk_cache, filesystem, source
from official_bar.data.sources.scan_report import ScanReport
from official_bar.utils import format_version
from official_bar.utils.errors import BarError

MANIFEST = 'token_cache.json'
HASHES = 'hashes.bin'
CAPTIONS = 'captions.bin'
MAX_SHARDS = 64  # A reader keeps all of them open.
MAX_SHIFT = 8

_FORMAT_VERSION = 2
_MAX_MANIFEST_BYTES = 2**26
_ENTRY = np.dtype([('label', '<i4'), ('held_out', 'u1')])
_CRC_BYTES = 4
# The CRC-32 of any data that is followed by its own CRC-32.
_CRC_RESIDUE = 0x2144DF1C

Count = Annotated[int, pydantic.Field(ge=1, lt=2**31)]


def _append_crc(data: bytes, seed: int) -> bytes:
  return data + zlib.crc32(data, seed).to_bytes(_CRC_BYTES, 'little')


def _has_valid_crc(data: bytes, seed: int) -> bool:
  return zlib.crc32(data, seed) == _CRC_RESIDUE


class Manifest(pydantic.BaseModel, frozen=True, strict=True, extra='forbid'):
  """The description of a token cache, which determines all of its offsets.

  Attributes:
    version: The format version: 2 with `shift`, and otherwise 1.
    tokenizer: The tokenizer's fingerprint.
    data: A hash of the source's images, labels and splits.
    class_names: None if the source has only numbers.
    num_examples: The number of rows, including those of corrupt images.
    shard_size: The number of rows in each shard but the last.
    cells: The number of tokens of an image.
    bits: The number of bits of a token.
    views: 2 with mirror images, or 1.
    shift: The largest stored shift, in pixels.
  """

  version: Literal[1, 2]
  tokenizer: str
  data: str
  class_names: list[str] | None
  num_examples: Count
  shard_size: Count
  cells: Count
  bits: Count
  views: Literal[1, 2]
  shift: Annotated[int, pydantic.Field(ge=0, le=MAX_SHIFT)] = 0

  @property
  def num_shards(self) -> int:
    return math.ceil(self.num_examples / self.shard_size)

  @property
  def record_shape(self) -> tuple[int, int, int]:
    return self.views * (2 * self.shift + 1) ** 2, self.cells, self.bits

  @property
  def record_bytes(self) -> int:
    return math.ceil(math.prod(self.record_shape) / 8) + _CRC_BYTES

  def get_rows(self, shard: int) -> range:
    start = shard * self.shard_size
    return range(start, min(start + self.shard_size, self.num_examples))

  def to_json(self, indent: int | None = None) -> str:
    """Returns the manifest without default values, which version 1 lacks."""
    return self.model_dump_json(indent=indent, exclude_defaults=True)

  def compute_crc_seed(self) -> int:
    """Returns the seed that ties the cache's checksums to this manifest."""
    return zlib.crc32(self.to_json().encode())


def get_shard_path(directory: object, shard: int) -> str:
  return f'{directory}/shard-{shard:05d}.bin'


def read_manifest(directory: object) -> Manifest:
  path = f'{directory}/{MANIFEST}'
  size = min(filesystem.stat_file(path)[0], _MAX_MANIFEST_BYTES)
  try:
    return Manifest.model_validate_json(filesystem.read_bytes(path, size))
  except pydantic.ValidationError as error:
    for problem in error.errors():
      if problem['loc'] == ('version',) and problem['type'] != 'missing':
        format_version.check_version(problem['input'], _FORMAT_VERSION, path)
    raise BarError(
      f'{path} is corrupt. Tokenize into a new directory.'
    ) from None


def pack_shard(
  manifest: Manifest,
  shard: int,
  labels: np.ndarray,
  held_out: np.ndarray,
  packed_bits: np.ndarray,
) -> bytes:
  """Returns the content of a shard file.

  Args:
    manifest: The cache's manifest.
    shard: The shard's index.
    labels: Integers [n]; -1 for a corrupt image.
    held_out: Whether each row is in the validation split, [n].
    packed_bits: Each row's record, from `np.packbits`, [n, k].
  """
  seed = manifest.compute_crc_seed()
  entries = np.empty(len(labels), _ENTRY)
  entries['label'], entries['held_out'] = labels, held_out
  records = [
    _append_crc(bits.tobytes(), seed ^ row)
    for row, bits in zip(manifest.get_rows(shard), packed_bits, strict=True)
  ]
  return b''.join([*records, _append_crc(entries.tobytes(), seed ^ shard)])


def read_entries(
  directory: object, manifest: Manifest, shard: int
) -> np.ndarray | None:
  """Returns a shard's labels and splits; None if it is missing or corrupt."""
  path, count = get_shard_path(directory, shard), len(manifest.get_rows(shard))
  offset = count * manifest.record_bytes
  size = count * _ENTRY.itemsize + _CRC_BYTES
  if _get_file_size(path) != offset + size:
    return None
  data = filesystem.read_bytes(path, size, offset)
  if not _has_valid_crc(data, manifest.compute_crc_seed() ^ shard):
    return None
  entries = np.frombuffer(data, _ENTRY, count)
  class_count = len(manifest.class_names or ()) or source.MAX_CLASSES
  return entries if entries['label'].max() < class_count else None


def _get_file_size(path: str) -> int:
  return filesystem.stat_file(path)[0] if filesystem.exists(path) else 0


def _read_checked_file(path: str, manifest: Manifest) -> bytes | None:
  """Returns a file without its CRC; None if it is missing or corrupt."""
  if not (size := _get_file_size(path)):
    return None
  with filesystem.open_file(path) as file:
    data = file.read(size)
  is_valid = _has_valid_crc(data, manifest.compute_crc_seed())
  return data[:-_CRC_BYTES] if is_valid else None


def pack_hashes(manifest: Manifest, hashes: np.ndarray) -> bytes:
  """Returns the content of `HASHES`, given the hash of each row's image."""
  data = hashes.astype('<u8').tobytes()
  return _append_crc(data, manifest.compute_crc_seed())


def pack_captions(manifest: Manifest, captions: Iterable[str]) -> bytes:
  """Returns the content of `CAPTIONS`, given the caption of each row."""
  data = disk_cache.pack_strings(captions).tobytes()
  return _append_crc(data, manifest.compute_crc_seed())


def _read_hashes(directory: str, manifest: Manifest) -> np.ndarray:
  data = _read_checked_file(f'{directory}/{HASHES}', manifest)
  if data and len(data) == 8 * manifest.num_examples:
    return np.frombuffer(data, '<u8')
  # Substitutes that are distinct, and specific to this cache.
  first_hash = np.uint64(manifest.compute_crc_seed() << 32)
  return np.arange(manifest.num_examples, dtype=np.uint64) + first_hash


def _read_captions(directory: str, manifest: Manifest) -> list[str]:
  data = _read_checked_file(f'{directory}/{CAPTIONS}', manifest) or b''
  captions = disk_cache.unpack_strings(np.frombuffer(data, np.uint8))
  if len(captions) != manifest.num_examples:
    raise BarError(
      f'The token cache {directory} has no valid captions. To add them, repeat '
      'its `bar tokenize` command with --captions.'
    )
  return captions


def open_cache(directory: str, needs_captions: bool) -> source.ExampleStore:
  """Returns the rows of a finished cache, without those of corrupt images.

  Args:
    directory: The cache.
    needs_captions: Whether to load its captions.
  """
  manifest = read_manifest(directory)
  paths, shard_entries = [], []
  for shard in range(manifest.num_shards):
    paths.append(get_shard_path(directory, shard))
    if (entries := read_entries(directory, manifest, shard)) is None:
      raise BarError(
        f'{paths[-1]} is missing or corrupt. Repeat the `bar tokenize` command '
        'to finish the cache.'
      )
    shard_entries.append(entries)
  entries = np.concatenate(shard_entries)
  valid_rows = np.flatnonzero(entries['label'] >= 0).astype(np.int32)
  if not len(valid_rows):
    raise BarError(f'There are no usable examples in {directory}.')
  readers = [filesystem.open_reader(path) for path in paths]
  shape, seed = manifest.record_shape, manifest.compute_crc_seed()
  bit_count = math.prod(shape)
  shard_size, record_bytes = manifest.shard_size, manifest.record_bytes

  def read_record(index: int) -> np.ndarray:
    row = valid_rows.item(index)
    shard, record_index = divmod(row, shard_size)
    record = readers[shard](record_bytes, record_index * record_bytes)
    if not _has_valid_crc(record, seed ^ row):
      raise source.CorruptExampleError('its checksum is wrong')
    packed_bits = np.frombuffer(record, np.uint8)
    return np.unpackbits(packed_bits, count=bit_count).reshape(shape)

  def get_record_name(index: int) -> str:
    shard, record_index = divmod(valid_rows.item(index), shard_size)
    return f'record {record_index} of {paths[shard]}'

  report = ScanReport({'a token cache': None})
  report.record_skipped(
    'corrupt images',
    [f'row {row}' for row in np.flatnonzero(entries['label'] < 0)],
  )
  if filesystem.exists(f'{directory}/{CAPTIONS}'):
    report.caption_origin = CAPTIONS
  captions = None
  if needs_captions:
    all_captions = _read_captions(directory, manifest)
    captions = source.PackedStrings(all_captions[row] for row in valid_rows)
  return source.ExampleStore(
    labels=entries['label'][valid_rows],
    class_names=manifest.class_names,
    read=read_record,
    name=get_record_name,
    digest=source.compute_digest(manifest.data.encode(), valid_rows),
    report=report,
    hashes=_read_hashes(directory, manifest)[valid_rows],
    held_out=entries['held_out'][valid_rows] != 0,
    captions=captions,
    tokens=source.TokenFormat(
      cells=manifest.cells,
      bits=manifest.bits,
      has_flips=manifest.views == 2,
      fingerprint=manifest.tokenizer,
      max_shift=manifest.shift,
    ),
    threaded=filesystem.is_remote(directory),
  )
