"""Calls the signatures of a StableHLO export, on JAX's default device."""

import functools
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np


@functools.cache
def _jit(function: Callable, *static_arguments: Any) -> Callable:
  compiled = jax.jit(functools.partial(function, *static_arguments))

  def call(*arrays: Any) -> Any:
    with jax.enable_x64(True):  # The noise is hashed from 64-bit counters.
      return compiled(*arrays)

  return call


class Runner:
  """The `Runner` of `sample.py`. Each program is compiled at its first call."""

  xp: Any = jnp
  has_static_shapes = True

  def __init__(self, directory: Path):
    self.directory = directory
    self.metadata = json.loads((directory / 'export.json').read_bytes())
    self.device = jax.devices()[0]
    self._executables: dict[tuple[str, int], Any] = {}
    self._weights: dict[tuple[str, str], jax.Array] = {}

  def read_weight(self, part: str, name: str) -> np.ndarray:
    """Returns one weight of the generator or of the tokenizer."""
    with np.load(self.directory / f'{part}.npz') as archive:
      # NumPy has no bfloat16, so such an array is stored as uint16.
      dtype = jnp.dtype(self.metadata['weights'][part][name]['dtype'])
      return archive[name].view(dtype)

  def compile(self, signature: str, batch_size: int) -> Any:
    """Returns the executable of `signature` for `batch_size` rows."""
    with zipfile.ZipFile(self.directory / 'programs.zip') as archive:
      text = archive.read(f'{signature}_{batch_size}.mlir').decode()
    backend = jax.extend.backend.get_backend()
    return backend.compile_and_load(text, [self.device])

  def get_batch_size(self, signature: str, row_count: int) -> int:
    sizes = self.metadata['signatures'][signature]['batch_sizes']
    if signature == 'step':  # The rows of a batch cannot be split.
      return min(size for size in sizes if size >= row_count)
    return max((size for size in sizes if size <= row_count), default=sizes[0])

  def call(self, signature: str, **inputs: Any) -> dict[str, Any]:
    spec = self.metadata['signatures'][signature]
    arguments = [inputs[name] for name in spec['inputs']]
    key = signature, len(arguments[0])
    if key not in self._executables:
      self._executables[key] = self.compile(*key)
    arguments = [
      x if isinstance(x, jax.Array) else jax.device_put(x, self.device)
      for x in arguments
    ]
    arguments += [self._get_weight(spec['part'], x) for x in spec['weights']]
    outputs = self._executables[key].execute(arguments)
    return dict(zip(spec['outputs'], outputs, strict=True))

  def _get_weight(self, part: str, name: str) -> jax.Array:
    if (part, name) not in self._weights:
      weight = self.read_weight(part, name)
      self._weights[part, name] = jax.device_put(weight, self.device)
    return self._weights[part, name]

  def init_kv_cache(self, prefixes: Any, indices: np.ndarray) -> Any:
    return self.call('init_kv_cache', prefix=prefixes.take(indices, 0))

  def step(self, kv_cache: Any, **inputs: Any) -> Any:
    # The program aliases the cache's buffers, so they are updated in place.
    kv_cache.update(self.call('step', **inputs, **kv_cache))
    return kv_cache.pop('conditions')

  def jit(self, function: Callable, *static_arguments: Any) -> Callable:
    return _jit(function, *static_arguments)
