"""Calls the signatures of a LiteRT export, on a CPU."""

import functools
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import compiled_model, environment

_ALIGNMENT = 64
# The operators of a smaller network are too short to gain from threads, which
# would stall each other on a busy machine.
_MIN_THREADED_BYTES = 4 * 2**20
# The KV cache grows by this many positions, so a step reads few empty ones.
_KV_CACHE_INCREMENT = 32
# Larger batches of these signatures take more memory, and are no faster.
_MAX_BATCH_SIZES = {'prefill': 4, 'modulate': 8}


def allocate(shape: Sequence[int], dtype: Any = np.float32) -> np.ndarray:
  """Returns an array of zeros that LiteRT can use without a copy."""
  size = math.prod(shape) * np.dtype(dtype).itemsize
  # XNNPACK may read a little past the end of a tensor.
  memory = np.zeros(size + 2 * _ALIGNMENT, np.uint8)
  start = -memory.ctypes.data % _ALIGNMENT
  return memory[start : start + size].view(dtype).reshape(shape)


def _count_cpus() -> int:
  if hasattr(os, 'sched_getaffinity'):
    return len(os.sched_getaffinity(0))
  return os.cpu_count() or 1


@functools.cache
def _get_environment() -> environment.Environment:
  severity = environment.LogSeverity.SILENT  # Errors are raised too.
  return environment.Environment.create(min_logger_severity=severity)


def _wrap_arrays(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
  wrap = compiled_model.TensorBuffer.create_from_host_memory
  return {name: wrap(array) for name, array in arrays.items()}


class _Binding(NamedTuple):
  """The arrays of one signature, which are reused until a shape changes."""

  shapes: dict[str, tuple[int, ...]]
  inputs: Mapping[str, np.ndarray]
  outputs: Mapping[str, np.ndarray]
  input_buffers: dict[str, Any]
  output_buffers: dict[str, Any]


class Network:
  """One `.tflite` file. Its signatures take inputs of any size."""

  def __init__(
    self,
    path: Path,
    weight_cache: Path | None = None,
    count_threads: Callable[[], int] = _count_cpus,
  ):
    """Opens `path`.

    Args:
      path: The file.
      weight_cache: A file in which XNNPACK keeps its packed weights.
      count_threads: Returns the number of threads for a large network.
    """
    is_large = path.stat().st_size >= _MIN_THREADED_BYTES
    options = compiled_model.CpuOptions(
      num_threads=count_threads() if is_large else 1,
      xnnpack_weight_cache_path=str(weight_cache or ''),
    )
    self._model = compiled_model.CompiledModel.from_file(
      str(path),
      environment=_get_environment(),
      options=compiled_model.Options(cpu_options=options),
    )
    self._bindings: dict[str, _Binding] = {}

  def call(
    self,
    signature: str,
    inputs: Mapping[str, np.ndarray],
    kv_cache: Mapping[str, np.ndarray] | None = None,
  ) -> dict[str, np.ndarray]:
    """Returns the outputs for `inputs` and for `kv_cache`, from `allocate`."""
    kv_cache = kv_cache or {}
    shapes = {name: x.shape for name, x in {**inputs, **kv_cache}.items()}
    # Left out during the call, so that a failed one is never trusted.
    binding = self._bindings.pop(signature, None)
    if binding is None or binding.shapes != shapes:
      binding = self._bind_buffers(signature, shapes, inputs)
    for name, value in inputs.items():
      binding.inputs[name][...] = value
    input_buffers = binding.input_buffers | _wrap_arrays(kv_cache)
    self._model.run_by_name(signature, input_buffers, binding.output_buffers)
    self._bindings[signature] = binding
    return {name: array.copy() for name, array in binding.outputs.items()}

  def _bind_buffers(
    self,
    signature: str,
    shapes: dict[str, tuple[int, ...]],
    inputs: Mapping[str, np.ndarray],
  ) -> _Binding:
    for name, shape in shapes.items():
      self._model.resize_input_tensor_by_name(signature, name, shape, False)
    details = self._model.get_output_tensor_details(signature)
    inputs = {name: allocate(x.shape, x.dtype) for name, x in inputs.items()}
    outputs = {
      name: allocate(x['shape'], x['dtype']) for name, x in details.items()
    }
    return _Binding(
      shapes, inputs, outputs, _wrap_arrays(inputs), _wrap_arrays(outputs)
    )


class Runner:
  """The `Runner` of `sample.py`. It is not thread-safe."""

  xp: Any = np
  has_static_shapes = False

  def __init__(self, directory: Path):
    self.metadata = json.loads((directory / 'export.json').read_bytes())
    self._open_part = functools.cache(
      lambda part: Network(directory / f'{part}.tflite')
    )

  def get_network(self, signature: str) -> Network:
    is_tokenizer = signature in ('encode', 'decode')
    return self._open_part('tokenizer' if is_tokenizer else 'generator')

  def get_batch_size(self, signature: str, row_count: int) -> int:
    return min(row_count, _MAX_BATCH_SIZES.get(signature, row_count))

  def call(self, signature: str, **inputs: Any) -> dict[str, Any]:
    return self.get_network(signature).call(signature, inputs)

  def init_kv_cache(self, prefixes: Any, indices: np.ndarray) -> Any:
    # Keys are [M, H, S, d] and values [M, H, d, S]. Both are then the left
    # operand of their matmul, which XNNPACK reads without packing it first.
    kv_cache = {}
    for layer in range(prefixes.shape[1] // 2):
      kv_cache[f'keys_{layer}'] = prefixes[indices, 2 * layer]
      values = prefixes[indices, 2 * layer + 1]
      kv_cache[f'values_{layer}'] = values.swapaxes(2, 3)
    return kv_cache

  def step(self, kv_cache: Any, **inputs: Any) -> Any:
    [position] = inputs['position']
    if position == kv_cache['keys_0'].shape[2]:
      self._grow_kv_cache(kv_cache, int(position))
    outputs = self.get_network('step').call('step', inputs, kv_cache)
    new_kv = outputs['new_kv']
    for layer in range(len(kv_cache) // 2):
      kv_cache[f'keys_{layer}'][:, :, position] = new_kv[:, :, 2 * layer]
      kv_cache[f'values_{layer}'][..., position] = new_kv[:, :, 2 * layer + 1]
    return outputs['conditions']

  def _grow_kv_cache(self, kv_cache: Any, length: int) -> None:
    total = self.metadata['num_class_tokens'] + self.metadata['num_tokens']
    # One array at a time, so that the whole cache is never in memory twice.
    for name, old in kv_cache.items():
      shape = list(old.shape)
      axis = 2 if name.startswith('keys') else 3
      shape[axis] = min(length + _KV_CACHE_INCREMENT, total)
      kv_cache[name] = allocate(shape)
      kv_cache[name][tuple(map(slice, old.shape))] = old

  def jit(self, function: Callable, *static_arguments: Any) -> Callable:
    return functools.partial(function, *static_arguments)
