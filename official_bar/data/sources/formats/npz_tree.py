"""Reads the authors' pretokenized data: class directories of NPZ files."""

import contextlib
import dataclasses
import functools
import io
import json
import os
import zipfile
from collections.abc import Sequence

import numpy as np

from official_bar.data import images
from official_bar.data.sources import filesystem, source
from official_bar.data.sources.dataset_index import FileListing
from official_bar.utils.errors import BarError

_MAX_ARRAY_BYTES = 2**24
_PROBE_FILE_COUNT = 8
_VIEW_NAMES = 'tokens.npy', 'tokens_flip.npy'


def has_tokens(listing: FileListing, npz_files: Sequence[int]) -> bool:
  """Returns whether the `npz_files` of `listing` hold tokens, not images."""
  if listing.archive:
    return False
  for i in npz_files[:_PROBE_FILE_COUNT]:
    with contextlib.suppress(zipfile.BadZipFile, OSError):
      file = listing.get_range(i).open(read_ahead=False)
      if _VIEW_NAMES[0] in zipfile.ZipFile(file).namelist():
        return True
  return False


@functools.lru_cache(maxsize=8)
def _parse_dtype(header: bytes) -> np.dtype:
  """Parses a `.npy` header once. `np.load` would parse it for each file."""
  np.lib.format.read_magic(file := io.BytesIO(header))
  shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
  if is_fortran and len(shape) > 1:
    raise ValueError('The array is in Fortran order.')
  return dtype


def _read_flat_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
  if archive.getinfo(name).file_size > _MAX_ARRAY_BYTES:
    raise ValueError(f'{name} is larger than {_MAX_ARRAY_BYTES} bytes.')
  data = archive.read(name)
  header_size = 10 + int.from_bytes(data[8:10], 'little')
  dtype = _parse_dtype(data[:header_size])
  return np.frombuffer(data, dtype, offset=header_size)


def _read_views(path: str) -> np.ndarray:
  """Returns the bits of an image and its mirror image, uint8 [2, count]."""
  data = images.read_file(path)
  try:
    archive = zipfile.ZipFile(io.BytesIO(data))
    views = np.array([_read_flat_array(archive, name) for name in _VIEW_NAMES])
    bits = views.astype(bool)
  except Exception:  # zipfile, zlib and NumPy each have their own types.
    raise source.CorruptExampleError(
      'it has no readable tokens and tokens_flip'
    ) from None
  if not views.size or not (views.dtype == bool or (views == bits).all()):
    raise source.CorruptExampleError('its tokens are not bits')
  return bits.view(np.uint8)


def _read_token_size(root: str) -> int:
  path = f'{root}/metadata.json'
  if os.path.basename(root) == 'train':
    path = os.path.join(os.path.dirname(root), 'metadata.json')
  try:
    bits = json.loads(images.read_file(path))['token_size']
  except (source.CorruptExampleError, ValueError, LookupError, TypeError):
    bits = None
  if not isinstance(bits, int) or bits < 1:
    raise BarError(
      f'{root} holds NPZ files of tokens, but {path} does not give their '
      '"token_size". The authors\' script writes it when it finishes.'
    )
  return bits


def to_token_store(
  root: str, file_store: source.ExampleStore
) -> source.ExampleStore:
  """Returns the tokens of `file_store`, whose rows are NPZ files in `root`."""
  bits = _read_token_size(root)
  for row in range(len(file_store.labels)):
    with contextlib.suppress(source.CorruptExampleError):
      cells = max(1, _read_views(file_store.name(row)).shape[1] // bits)
      break
  else:
    raise BarError(f'No NPZ file in {root} can be read.')

  def read_tokens(row: int) -> np.ndarray:
    views = _read_views(file_store.name(row))
    if views.shape[1] != cells * bits:
      raise source.CorruptExampleError(
        f'it does not hold {cells} cells of {bits} bits'
      )
    return views.reshape(2, cells, bits)

  file_store.report.add_note("the authors' NPZ files of tokens")
  return dataclasses.replace(
    file_store,
    read=read_tokens,
    tokens=source.TokenFormat(cells, bits),
    # Parsing holds the GIL, so threads help only with remote reads.
    threaded=filesystem.is_remote(root),
  )
