"""The accelerator's decoding backend with an int8 KV cache.

At a large batch, reading the KV cache takes half of the sampling time. XLA
fuses the dequantization into attention, which then reads half of the bytes.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from official_bar.modeling import backbone
from official_bar.sampling import xla_backend

_MAX_MAGNITUDE = 127


class Int8Backend(xla_backend.XlaBackend):
  """Its KV cache is int8 keys and values, and then their scales [L·M, H, S, 1].

  A token attends to its own key and value before they are quantized.
  """

  def init_kv_cache(self, prefixes: tf.Tensor, indices: tf.Tensor) -> Any:
    integers, scales = _quantize(prefixes)
    return [
      *super().init_kv_cache(integers, indices),
      *super().init_kv_cache(scales, indices),
    ]

  def update_kv_cache(
    self, kv_cache: Any, new_kv: Any, position: tf.Tensor
  ) -> Any:
    integers, scales = zip(*map(_quantize, new_kv), strict=True)
    return super().update_kv_cache(kv_cache, [*integers, *scales], position)

  def _to_block_cache(self, slices: Sequence[tf.Tensor]) -> backbone.KVCache:
    k, v, k_scales, v_scales = (tf.cast(x, tf.float32) for x in slices)
    return backbone.KVCache(k * k_scales, v * v_scales)


def _quantize(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
  """Returns int8 [..., d] and float32 scales [..., 1] for vectors `x`."""
  x = tf.cast(x, tf.float32)
  scales = tf.reduce_max(tf.abs(x), -1, keepdims=True) / _MAX_MAGNITUDE
  return tf.cast(tf.round(tf.math.divide_no_nan(x, scales)), tf.int8), scales
