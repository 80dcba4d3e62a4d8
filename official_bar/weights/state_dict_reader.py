"""Reads tensors from PyTorch and safetensors files, without PyTorch.

A `torch.save` file is a zip of raw storages and a pickle that describes views
of them. The unpickler here knows only tensors and plain containers, so a file
cannot run code.
"""

import collections
import functools
import io
import json
import math
import pickle
import pickletools
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors

from official_bar.utils import files, hub
from official_bar.utils.errors import BarError
from official_bar.weights import variable_io

# The description of BAR-L's 500 tensors takes 0.1 MB.
MAX_PICKLE_BYTES = 16 * 2**20

_STORAGES = {
  'DoubleStorage': np.float64,
  'FloatStorage': np.float32,
  'HalfStorage': np.float16,
  'BFloat16Storage': ml_dtypes.bfloat16,
  'LongStorage': np.int64,
  'IntStorage': np.int32,
  'ByteStorage': np.uint8,
  'BoolStorage': np.bool_,
}


class StateDict(Mapping[str, np.ndarray]):
  """A file's tensors by key, each read as float32 on demand.

  Attributes:
    path: The file.
    shapes: Each tensor's shape, known without reading it.
  """

  def __init__(
    self,
    path: Path,
    shapes: dict[str, tuple[int, ...]],
    read: Callable[[str], np.ndarray],
  ):
    self.path, self._read = path, read
    # torch.compile and DistributedDataParallel put these in front of keys.
    self._keys = {_strip_wrapper_prefixes(key): key for key in shapes}
    self.shapes = {key: shapes[stored] for key, stored in self._keys.items()}

  def __getitem__(self, key: str) -> np.ndarray:
    stored = self._keys[key]
    try:
      value = np.asarray(self._read(stored), np.float32)
    except Exception as error:  # Corruption raises many exception types.
      raise _make_corruption_error(self.path, error) from error
    return variable_io.check_finite(value, key, self.path)

  def __contains__(self, key: object) -> bool:
    return key in self.shapes

  def __iter__(self) -> Iterator[str]:
    return iter(self.shapes)

  def __len__(self) -> int:
    return len(self.shapes)


def open_state_dict(path: files.PathLike) -> StateDict:
  """Opens `path`, a `torch.save` state dict or a safetensors file."""
  path = files.expand_path(path)
  hub.check_not_lfs_pointer(path)
  with path.open('rb') as file:
    is_zip = file.read(4) == b'PK\x03\x04'
  try:
    return _open_torch(path) if is_zip else _open_safetensors(path)
  except BarError:
    raise
  except Exception as error:  # As above.
    raise _make_corruption_error(path, error) from error


def _make_corruption_error(path: Path, error: Exception) -> BarError:
  return BarError(
    f'{path} is not a complete PyTorch or safetensors file '
    f'({json.dumps(str(error)[:100])}). Download or copy it again.'
  )


def _strip_wrapper_prefixes(key: str) -> str:
  while key.startswith(('_orig_mod.', 'module.')):
    key = key.partition('.')[2]
  return key


def _open_safetensors(path: Path) -> StateDict:
  file = safetensors.safe_open(path, 'numpy', backend='pread')
  shapes = {k: tuple(file.get_slice(k).get_shape()) for k in file.offset_keys()}
  return StateDict(path, shapes, file.get_tensor)


class _TensorView(NamedTuple):
  """A tensor, as the pickle describes it."""

  storage: tuple[Any, ...]  # ('storage', type name, key, device, length)
  offset: int
  shape: tuple[int, ...]
  strides: tuple[int, ...]


class _TensorUnpickler(pickle.Unpickler):
  def __init__(self, content: bytes, path: Path):
    super().__init__(io.BytesIO(content))
    self._path = path

  def find_class(self, module: str, name: str) -> Any:
    if module == 'torch' and name in _STORAGES:
      return name
    match module, name:
      case 'collections', 'OrderedDict':
        return collections.OrderedDict
      case 'torch._utils', '_rebuild_tensor_v2':
        return lambda *fields: _TensorView(*fields[:4])
      case 'torch._utils', '_rebuild_parameter':
        return lambda tensor, *_: tensor
    raise BarError(
      f'{self._path} holds {f"{module}.{name}"!r}, which is not a tensor. '
      'Save a plain state dict: torch.save(model.state_dict(), path).'
    )

  def persistent_load(self, pid: Any) -> Any:
    return pid


def _open_torch(path: Path) -> StateDict:
  archive = zipfile.ZipFile(path)
  if any(i.compress_type != zipfile.ZIP_STORED for i in archive.infolist()):
    raise BarError(f'{path} is a compressed archive. Unpack it first.')
  [entry] = [n for n in archive.namelist() if n.endswith('/data.pkl')]
  if archive.getinfo(entry).file_size > MAX_PICKLE_BYTES:
    raise BarError(
      f'{path} is not a state dict: its pickle has over {MAX_PICKLE_BYTES:,} '
      'bytes.'
    )
  content = archive.read(entry)
  # The unpickler allocates what lengths and memo indices ask for.
  for opcode, argument, _ in pickletools.genops(content):
    if opcode.name.endswith('PUT') and int(argument or 0) > len(content):
      raise ValueError('a memo index is out of range')
  views = _TensorUnpickler(content, path).load()
  if not isinstance(views, dict) or not all(
    isinstance(k, str) and isinstance(v, _TensorView) for k, v in views.items()
  ):
    raise BarError(
      f'{path} holds more than tensors by name. Save a plain state dict: '
      'torch.save(model.state_dict(), path).'
    )
  root = entry.removesuffix('data.pkl')

  @functools.lru_cache(1)  # Views of one storage come together.
  def read_storage(key: str, kind: str) -> np.ndarray:
    return np.frombuffer(archive.read(f'{root}data/{key}'), _STORAGES[kind])

  def read_tensor(name: str) -> np.ndarray:
    view = views[name]
    flat = read_storage(view.storage[2], view.storage[1])
    if math.prod(view.shape) > flat.size:
      raise ValueError(f'{name} is larger than its storage')
    strides = [stride * flat.itemsize for stride in view.strides]
    # This constructor rejects a view that exceeds its buffer.
    return np.ndarray(
      view.shape,
      flat.dtype,
      flat.view(np.uint8).data,
      view.offset * flat.itemsize,
      strides,
    )

  shapes = {k: tuple(map(int, view.shape)) for k, view in views.items()}
  return StateDict(path, shapes, read_tensor)
