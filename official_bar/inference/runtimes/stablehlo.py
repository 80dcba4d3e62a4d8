"""Runs a StableHLO export under JAX."""

import math
import threading
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from official_bar.inference import execution_plan
from official_bar.inference.runtimes import base
from official_bar.sampling.standalone import sampler
from official_bar.utils import hardware
from official_bar.utils.errors import BarError
from official_bar.weights import model_directory

try:
  import jax

  from official_bar.sampling.standalone import jax_runner
except ImportError as import_error:
  raise BarError(
    f'A stablehlo export needs JAX ({import_error}). Install '
    '`official_bar[jax]` and, for a GPU, `jax[cuda13]`.'
  ) from import_error

_READ_ERRORS = OSError, KeyError, ValueError, zipfile.BadZipFile


class _Runner(jax_runner.Runner):
  """Names a corrupt file, and reports the long compilations."""

  def __init__(self, directory: Path, on_compile: Callable[[str, int], None]):
    try:
      super().__init__(directory)
    except _READ_ERRORS as error:
      path = directory / base.METADATA_FILENAME
      raise base.build_corrupt_file_error(path) from error
    self._on_compile = on_compile

  def read_weight(self, part: str, name: str) -> np.ndarray:
    try:
      return super().read_weight(part, name)
    except (*_READ_ERRORS, EOFError) as error:
      path = self.directory / f'{part}.npz'
      raise base.build_corrupt_file_error(path) from error

  def compile(self, signature: str, batch_size: int) -> Any:
    self._on_compile(signature, batch_size)
    try:
      return super().compile(signature, batch_size)
    except _READ_ERRORS as error:
      path = self.directory / 'programs.zip'
      raise base.build_corrupt_file_error(path) from error


class StableHloRuntime(base.Runtime):
  """Pads each batch to one of the sizes that were exported."""

  def __init__(
    self,
    directory: model_directory.ModelDirectory,
    plan: execution_plan.ExecutionPlan,
  ):
    super().__init__(directory, plan, _find_device())
    config, device = directory.generator_config, self.device

    def log_compilation(signature: str, size: int) -> None:
      if signature == 'step':
        base.log_compilation('sampler', size // 2, config, device)
      elif signature in ('encode', 'decode'):
        base.log_compilation(f'{signature}r', size, config, device)

    self._runner = _Runner(directory.path, log_compilation)
    self._row_counts = self._runner.metadata['signatures']['step'][
      'batch_sizes'
    ]
    self._lock = threading.Lock()  # Threads must not load the weights twice.

  @property
  def activation_dtype(self) -> str:
    return self._runner.metadata['kv_cache_dtype']

  @property
  def weight_bytes(self) -> int:
    return sum(
      math.prod(spec['shape']) * jax.numpy.dtype(spec['dtype']).itemsize
      for specs in self._runner.metadata['weights'].values()
      for spec in specs.values()
    )

  def list_batch_sizes(self, max_size: int) -> list[int]:
    sizes = [row_count // 2 for row_count in self._row_counts]
    return [size for size in sizes if size <= max_size] or sizes[:1]

  def is_out_of_memory(self, error: Exception) -> bool:
    return isinstance(error, MemoryError) or 'RESOURCE_EXHAUSTED' in str(error)

  def sample(self, request: sampler.Request, batch_size: int) -> np.ndarray:
    blend_size, max_rows = request.labels.shape[1], self._row_counts[-1]
    max_blend_size = min(self._runner.metadata['blend_size'], max_rows - 1)
    if blend_size > max_blend_size:
      raise BarError(
        f'A blend has {blend_size} classes, but the programs of '
        f'{self.directory.path} take at most {max_blend_size}.'
      )
    return super().sample(
      request, min(batch_size, max_rows // (blend_size + 1))
    )

  def sample_batch(self, request: sampler.Request) -> np.ndarray:
    with self._lock:
      return sampler.sample_bits(self._runner, request)

  def encode_batch(self, images: np.ndarray) -> np.ndarray:
    with self._lock:
      return sampler.map_rows(self._runner, 'encode', images=images)['bits']

  def decode_batch(self, bits: np.ndarray) -> np.ndarray:
    with self._lock:
      return sampler.map_rows(self._runner, 'decode', bits=bits)['images']


def _find_device() -> hardware.Device:
  device = jax.devices()[0]
  if device.platform == 'cpu':
    return hardware.get_cpu_device()
  memory = (device.memory_stats() or {}).get('bytes_limit', math.inf)
  return hardware.Device(
    device.platform.upper(), memory, name=device.device_kind
  )
