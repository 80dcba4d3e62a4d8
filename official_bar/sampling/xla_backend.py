"""The decoding backend for accelerators, which scans the blocks under XLA.

The program holds one block, so it is cheap to compile the step for several
lengths of the KV cache. A token then reads little more than the filled part.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from official_bar.modeling import backbone, generator, scan_layers
from official_bar.sampling import backend
from official_bar.utils import tf_internals

_MAX_CACHE_LENGTHS = 4
_MIN_LENGTH_INCREMENT = 16


class XlaBackend(backend.GraphBackend):
  """Its KV cache is two tensors, the keys and the values, each [L·M, H, S, d].

  The constructor casts, pads and stacks the kernels once for all tokens. Call
  it inside the compiled function, unless the weights will never change.
  """

  def __init__(self, model: generator.Generator):
    super().__init__(model)
    blocks, head = model.backbone.blocks, model.head
    self.dtype = head.compute_dtype
    self._blocks = scan_layers.ScannedBlocks(blocks)
    self._backbone = _with_compute_tensors(model.backbone)
    self._head = _with_compute_tensors(head).with_overrides(
      blocks=list(map(_with_compute_tensors, head.blocks))
    )
    self._modulation = _concatenate_dense([b.modulation for b in blocks])

  def get_group_size(self, max_count: tf.Tensor) -> tf.Tensor:
    # On an accelerator, a small matmul takes as long as a large one.
    return tf.maximum(super().get_group_size(max_count), (max_count + 3) // 4)

  def _project_modulations(self, inputs: tf.Tensor) -> tf.Tensor:
    return tf.cast(self._modulation(inputs), self.dtype)

  def _run_prefill(
    self,
    x: tf.Tensor,
    modulation_input: tf.Tensor,
    positions: backbone.Positions,
  ) -> tf.Tensor:
    def call_block(_: tf.Tensor, block: Any, x: tf.Tensor) -> Any:
      modulation = block.modulation.call_and_split(modulation_input, 6)
      return block(x, modulation, positions)

    _, new_kv = self._scan_blocks(x, call_block)
    num_layers, shape = self.config.num_layers, new_kv[0].shape[1:]
    prefix = tf.stack(
      [tf.reshape(part, [num_layers, -1, *shape]) for part in new_kv], 1
    )
    prefix = tf.reshape(prefix, [2 * num_layers, -1, *shape])
    return tf.transpose(prefix, [1, 0, 2, 3, 4])

  def _run_step(
    self,
    x: tf.Tensor,
    modulations: tf.Tensor,
    positions: backbone.Positions,
    kv_cache: Any,
  ) -> tuple[tf.Tensor, Any]:
    config, row_count = self.config, tf.shape(x)[0]
    shape = [-1, 1, config.num_layers, 6 * config.width]
    modulations = tf.reshape(modulations, shape)

    def call_block(length: int, i: tf.Tensor, block: Any, x: tf.Tensor) -> Any:
      start, slices = [i * row_count, 0, 0, 0], []
      for tensor in kv_cache:
        size = [row_count, config.num_heads, length, tensor.shape[-1]]
        slices.append(tf_internals.dynamic_slice(tensor, start, size))
        slices[-1].set_shape([x.shape[0], *size[1:]])
      modulation = tf.cast(tf.gather(modulations, i, axis=2), tf.float32)
      attention = block.attention.with_overrides(matmul=_multiply_single_query)
      block = block.with_overrides(attention=attention)
      return block(
        x, tf.split(modulation, 6, -1), positions, self._to_block_cache(slices)
      )

    def run_shortest_length(lengths: Sequence[int]) -> Any:
      if len(lengths) == 1:
        return self._scan_blocks(x, functools.partial(call_block, lengths[0]))
      # For tf.switch_case, TensorFlow would allocate each cache in host memory
      # to test whether it is a constant.
      half = len(lengths) // 2
      return tf.cond(
        positions.indices[0] <= lengths[half - 1],
        lambda: run_shortest_length(lengths[:half]),
        lambda: run_shortest_length(lengths[half:]),
      )

    increment = max(
      math.ceil(config.num_tokens / _MAX_CACHE_LENGTHS), _MIN_LENGTH_INCREMENT
    )
    lengths = range(
      self._backbone.sequence_length, config.num_class_tokens, -increment
    )
    return run_shortest_length(lengths[::-1])

  def _to_block_cache(self, slices: Sequence[tf.Tensor]) -> backbone.KVCache:
    """Returns the keys and values in one block's `slices` of the KV cache."""
    return backbone.KVCache(*slices)

  def _scan_blocks(
    self, x: tf.Tensor, call_block: Callable
  ) -> tuple[tf.Tensor, Any]:
    """Returns `x` after all blocks, and the keys and values [L·M, H, T, d]."""
    config, row_count = self.config, tf.shape(x)[0]
    shape = [config.num_heads, x.shape[1], config.width // config.num_heads]
    zeros = tf.zeros([config.num_layers * row_count, *shape], self.dtype)

    def run_block(i: tf.Tensor, block: Any, state: Any) -> Any:
      x, new_kv = call_block(i, block, state[0])
      return x, [
        _update_slice(stacked, new, i * row_count, axis=0)
        for stacked, new in zip(state[1], new_kv, strict=True)
      ]

    return self._blocks.run(run_block, (x, [zeros, zeros]))

  def init_kv_cache(self, prefixes: tf.Tensor, indices: tf.Tensor) -> Any:
    _, num_tensors, *shape = prefixes.shape
    flat_prefixes = tf.reshape(prefixes, [-1, math.prod(shape)])
    key_rows = indices * num_tensors + tf.range(0, num_tensors, 2)[:, None]
    padding = [(0, 0), (0, 0), (0, self.config.num_tokens), (0, 0)]
    return [
      tf.pad(tf.reshape(tf.gather(flat_prefixes, rows), [-1, *shape]), padding)
      for rows in (key_rows, key_rows + 1)
    ]

  def update_kv_cache(
    self, kv_cache: Any, new_kv: Any, position: tf.Tensor
  ) -> Any:
    return [
      _update_slice(cache, new, position, axis=2)
      for cache, new in zip(kv_cache, new_kv, strict=True)
    ]


def _with_compute_tensors(layer: Any) -> Any:
  return layer.with_parameters(**layer.get_compute_tensors())


def _update_slice(
  array: tf.Tensor, update: tf.Tensor, index: tf.Tensor, axis: int
) -> tf.Tensor:
  """Returns `array` with `update` at `index` of `axis`, written in place."""
  start = [index if i == axis else 0 for i in range(array.shape.rank)]
  update = tf.cast(update, array.dtype)
  return tf_internals.dynamic_update_slice(array, update, start)


def _multiply_single_query(
  a: tf.Tensor, b: tf.Tensor, transpose_b: bool = False
) -> tf.Tensor:
  """Computes `Layer.matmul` for an `a` of one row, as a reduction.

  For a matmul, XLA would copy the whole KV cache into another layout.
  """
  a, b = tf.cast(a[..., 0, :], tf.float32), tf.cast(b, tf.float32)
  if transpose_b:
    return tf.reduce_sum(a[..., None, :] * b, -1)[..., None, :]
  return tf.reduce_sum(a[..., None] * b, -2, keepdims=True)


def _concatenate_dense(dense_layers: list[Any]) -> Any:
  """Returns one dense layer whose outputs are those of all `dense_layers`."""
  tensors = tf.nest.map_structure(
    lambda *parts: tf.concat(parts, -1),
    *(dense.get_compute_tensors() for dense in dense_layers),
  )
  return dense_layers[0].with_parameters(**tensors)


def scan_vit_blocks(network: Any) -> Any:
  """Returns a copy of an encoder or decoder whose blocks run in one loop."""
  blocks = [scan_layers.ScannedBlocks(network.vit.blocks)]
  return network.with_overrides(vit=network.vit.with_overrides(blocks=blocks))
