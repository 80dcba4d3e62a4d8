"""Opens the named arrays of NumPy, IDX, CIFAR, pickle and HDF5 files."""

import contextlib
import functools
import io
import math
import os
import pickle
import struct
import zipfile
from collections.abc import Callable
from typing import IO, Any, Protocol

import numpy as np

from official_bar.data import images
from official_bar.data.sources import disk_cache, file_types
from official_bar.data.sources.filesystem import ByteRange
from official_bar.data.sources.formats import zip_archive
from official_bar.utils.errors import BarError

_IDX_DTYPES = {8: 'u1', 9: 'i1', 11: '>i2', 12: '>i4', 13: '>f4', 14: '>f8'}
_CIFAR_IMAGE_BYTES = 3 * 32 * 32
_MAX_PICKLE_DEPTH = 2


class Array(Protocol):
  """An array that is read on demand: `array[...]` or `array[index]`."""

  @property
  def shape(self) -> tuple[int, ...]: ...

  @property
  def dtype(self) -> np.dtype: ...

  def __getitem__(self, index: Any) -> Any: ...


class _RawArray:
  """An array that is stored as raw bytes at an offset of a file."""

  def __init__(
    self,
    header: tuple[tuple[int, ...], bool, np.dtype],
    offset: int,
    size: int,
    open_content: Callable[[], ByteRange],
    read_content: Callable[[], bytes] | None = None,
  ):
    """Creates the array, and checks that its file is complete.

    Args:
      header: The shape, whether it is in Fortran order, and the dtype.
      offset: The offset of the values in the file.
      size: The size of the file.
      open_content: Returns the file for random access.
      read_content: Returns the whole file, if that is cheaper than opening it.
    """
    self.shape, self._is_fortran, self.dtype = header
    self._offset = offset
    self._open_content = functools.cache(open_content)
    self._read_content = read_content or (lambda: open_content().read(size))
    expected_size = offset + math.prod(self.shape) * self.dtype.itemsize
    if size < expected_size and not self.dtype.hasobject:
      raise ValueError(f'it has {size:,} bytes; expected {expected_size:,}')

  def _read_all(self) -> np.ndarray:
    count, data = math.prod(self.shape), self._read_content()
    values = np.frombuffer(data, self.dtype, count, self._offset)
    return values.reshape(self.shape, order='F' if self._is_fortran else 'C')

  @functools.cached_property
  def _fortran_values(self) -> np.ndarray:
    """All values, since no row of a Fortran-order array is contiguous."""
    return self._read_all()

  def __getitem__(self, index: Any) -> np.ndarray:
    if index is ...:
      return self._read_all()
    if self._is_fortran:
      return self._fortran_values[index]
    size = math.prod(self.shape[1:]) * self.dtype.itemsize
    data = self._open_content().read(size, self._offset + index * size)
    return np.frombuffer(data, self.dtype).reshape(self.shape[1:])


def _read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
  if np.lib.format.read_magic(file) == (1, 0):
    return np.lib.format.read_array_header_1_0(file)
  return np.lib.format.read_array_header_2_0(file)


def _open_npy(content: ByteRange) -> dict[str, Array]:
  header = _read_npy_header(file := content.open(read_ahead=False))
  return {'': _RawArray(header, file.tell(), content.size, lambda: content)}


def _open_npz(content: ByteRange, location: str) -> dict[str, Array]:
  def open_member(name: str) -> ByteRange:
    limit = disk_cache.DecompressionLimit(location, content.size)
    listing = zip_archive.list_members(content, limit, location)
    return listing.open_container(listing.paths.index(name), location)

  def read_member(name: str) -> bytes:
    with zipfile.ZipFile(content.open(read_ahead=False)) as archive:
      return archive.read(name)

  arrays: dict[str, Array] = {}
  with zipfile.ZipFile(content.open(read_ahead=False)) as archive:
    limit = disk_cache.DecompressionLimit(location, content.size)
    limit.check_size(sum(member.file_size for member in archive.infolist()))
    for member in archive.infolist():
      if (name := member.filename).endswith('.npy'):
        with archive.open(member) as file:
          arrays[name.removesuffix('.npy')] = _RawArray(
            _read_npy_header(file),
            file.tell(),
            member.file_size,
            functools.partial(open_member, name),
            functools.partial(read_member, name),
          )
  return arrays


def _open_idx(content: ByteRange, location: str) -> dict[str, Array]:
  limit = disk_cache.DecompressionLimit(location, content.size)
  content = disk_cache.decompress(content, limit) or content
  zero, type_code, rank = struct.unpack('>HBB', content.read(4))
  if zero or type_code not in _IDX_DTYPES:
    raise ValueError('it does not start with an IDX header')
  shape = struct.unpack(f'>{rank}I', content.read(4 * rank, 4))
  header = shape, False, np.dtype(_IDX_DTYPES[type_code])
  return {'': _RawArray(header, 4 + 4 * rank, content.size, lambda: content)}


def _open_hdf5(content: ByteRange, location: str) -> dict[str, Array]:
  import h5py

  if not content.is_local_file:
    limit = disk_cache.DecompressionLimit(location, content.size)
    content = disk_cache.copy_to_local_file(content, limit)
  arrays: dict[str, Array] = {}

  def add_dataset(name: str, item: Any) -> None:
    # External and virtual datasets would read other files.
    is_dataset = isinstance(item, h5py.Dataset) and item.shape is not None
    if is_dataset and not item.external and not item.is_virtual:
      is_text = h5py.check_string_dtype(item.dtype)
      arrays[name] = np.array(item[...], bytes) if is_text else item

  h5py.File(content.path, 'r', locking=False).visititems(add_dataset)
  return arrays


class _PickledCall:
  """Records the arguments and state of a call in a pickle, and runs nothing."""

  args: tuple[Any, ...] = ()
  state: Any = None

  def __init__(self, *args: Any):
    self.args = args

  def __setstate__(self, state: Any) -> None:
    self.state = state


class _InertUnpickler(pickle.Unpickler):
  """Loads built-in values, and replaces every global with `_PickledCall`."""

  def find_class(self, module: str, name: str) -> Any:
    if module.partition('.')[0] != 'numpy' and module != '_codecs':
      raise pickle.UnpicklingError(
        f'it refers to {module}.{name}, and only NumPy arrays are loaded'
      )
    return type(name, (_PickledCall,), {})


def _decode_pickled_text(value: Any) -> str:
  return value.decode() if isinstance(value, bytes) else str(value)


def _rebuild_array(value: Any) -> np.ndarray:
  """Returns an array, a scalar or a list from `_InertUnpickler` as an array."""
  if isinstance(value, list | tuple):
    return np.array([_rebuild_value(item) for item in value])
  return np.asarray(_rebuild_value(value))


def _rebuild_value(value: Any) -> Any:
  if not isinstance(value, _PickledCall):
    return value
  kind, is_fortran = type(value).__name__, False
  if kind == 'encode':  # Protocol 2 stores bytes as Latin-1 text.
    return value.args[0].encode('latin-1')
  if kind == 'scalar':
    (dtype, data), shape = value.args, ()
  elif kind == '_frombuffer':
    data, dtype, shape, order = value.args[:4]
    is_fortran = order == 'F'
  else:
    shape, dtype, is_fortran, data = value.state[-4:]
  if isinstance(data, list):  # An array of objects, such as strings.
    return _rebuild_array(data)
  byte_order, code = map(_decode_pickled_text, (dtype.state[1], dtype.args[0]))
  values = np.frombuffer(_rebuild_value(data), byte_order + code)
  return values.reshape(shape, order='F' if is_fortran else 'C')


def _flatten_pickle(value: Any, name: str = '') -> dict[str, Array]:
  """Returns the arrays in nested dictionaries and tuples, by their paths."""
  if isinstance(value, tuple):
    value = {f'arr_{i}': item for i, item in enumerate(value)}
  if not isinstance(value, dict):
    with contextlib.suppress(ValueError):  # A ragged list is not an array.
      return {name.lstrip('/'): _rebuild_array(value)}
    return {}
  arrays: dict[str, Array] = {}
  if name.count('/') < _MAX_PICKLE_DEPTH:
    for key, item in value.items():
      key = _decode_pickled_text(_rebuild_value(key))
      arrays |= _flatten_pickle(item, f'{name}/{key}')
  return arrays


def _open_pickle(content: ByteRange) -> dict[str, Array]:
  images.check_file_size(content.size)
  file = io.BytesIO(content.read(content.size))
  # CIFAR's pickles are from Python 2, whose strings are bytes.
  return _flatten_pickle(_InertUnpickler(file, encoding='bytes').load())


def _open_cifar(content: ByteRange, name: str) -> dict[str, Array]:
  if not name.endswith(('.bin', '.txt')):
    return _open_pickle(content)
  images.check_file_size(content.size)
  data = content.read(content.size)
  if name.endswith('.txt'):
    return {'label_names': np.array(data.split())}
  keys = ['labels'] if 'batch' in name else ['coarse_labels', 'fine_labels']
  record_size = len(keys) + _CIFAR_IMAGE_BYTES
  records = np.frombuffer(data, np.uint8).reshape(-1, record_size)
  labels = {key: records[:, i] for i, key in enumerate(keys)}
  return {'data': records[:, len(keys) :], **labels}


def open_arrays(content: ByteRange, location: str) -> dict[str, Array]:
  """Returns a file's arrays by name. A file of one array names it ''.

  No code is run from the file.

  Args:
    content: The file.
    location: Its path, which determines its format.
  """
  file_format = file_types.get_array_format(location)
  try:
    if file_format == 'NumPy':
      is_npz = location.lower().endswith('.npz')
      return _open_npz(content, location) if is_npz else _open_npy(content)
    if file_format == 'IDX':
      return _open_idx(content, location)
    if file_format == 'HDF5':
      return _open_hdf5(content, location)
    if file_format == 'CIFAR':
      return _open_cifar(content, os.path.basename(location))
    return _open_pickle(content)
  except BarError:
    raise
  except Exception as error:  # Each parser has its own exception types.
    cause = ' '.join(str(error).split()) or type(error).__name__
    raise BarError(
      f'Cannot read {location} as a {file_format} file: {cause}. If it is '
      'truncated, copy it again. Otherwise, save its arrays with '
      'np.savez(path, images=..., labels=...).'
    ) from None
