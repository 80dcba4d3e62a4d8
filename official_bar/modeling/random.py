"""Stateless random numbers with one RNG key for each example.

TensorFlow's stateless ops take one seed for a whole tensor, and give different
numbers under XLA. Here each row has a uint64 key, and its numbers are the
SplitMix64 stream of that key. They do not depend on the batch size, the number
of replicas or the compiler.
"""

import math
import zlib
from collections.abc import Sequence

import tensorflow as tf

from official_bar.modeling import xla_utils


def _to_uint64(value: int) -> tf.Tensor:
  return tf.constant(value, tf.uint64)


_GAMMA = 0x9E3779B97F4A7C15


def _mix_bits(x: tf.Tensor) -> tf.Tensor:
  def apply_xorshift(x: tf.Tensor, shift: int) -> tf.Tensor:
    return tf.bitwise.bitwise_xor(
      x, tf.bitwise.right_shift(x, _to_uint64(shift))
    )

  x = apply_xorshift(x, 30) * _to_uint64(0xBF58476D1CE4E5B9)
  x = apply_xorshift(x, 27) * _to_uint64(0x94D049BB133111EB)
  return apply_xorshift(x, 31)


def fold(keys: tf.Tensor, data: tf.Tensor | int | str) -> tf.Tensor:
  """Returns new keys that depend on `keys` and `data`, which broadcast."""
  if isinstance(data, str):
    data = zlib.crc32(data.encode())
  data = tf.convert_to_tensor(data, dtype_hint=tf.int64)
  return _mix_bits(
    keys + (tf.cast(data, tf.uint64) + _to_uint64(1)) * _to_uint64(_GAMMA)
  )


def make_keys(seed: tf.Tensor | int, index: tf.Tensor | int) -> tf.Tensor:
  """Returns the keys of the examples at `index`, under `seed`."""
  return fold(fold(_to_uint64(0), seed), index)


def uniform(keys: tf.Tensor, shape: Sequence[int] = ()) -> tf.Tensor:
  """Returns [B, *shape] in the open interval (0, 1), for `keys` [B]."""
  # Counters are added axis by axis: all at once, they would become a constant
  # as large as the result.
  state = fold(keys, 'uniform') + _to_uint64(_GAMMA)
  for axis, size in enumerate(shape):
    stride = _to_uint64(math.prod(shape[axis + 1 :]) * _GAMMA % 2**64)
    state = state[..., None] + tf.cast(tf.range(size), tf.uint64) * stride
  # 23 bits and a half fit a float32 exactly, so 0 and 1 cannot occur.
  top = tf.cast(
    tf.bitwise.right_shift(_mix_bits(state), _to_uint64(41)), tf.int32
  )
  return (tf.cast(top, tf.float32) + 0.5) / 2**23


def normal(keys: tf.Tensor, shape: Sequence[int] = ()) -> tf.Tensor:
  """Returns standard normal [B, *shape], by the Box-Muller transform."""
  radius = tf.sqrt(-2 * tf.math.log(uniform(fold(keys, 'radius'), shape)))
  return radius * tf.cos(2 * math.pi * uniform(fold(keys, 'angle'), shape))


def gumbel(keys: tf.Tensor, shape: Sequence[int] = ()) -> tf.Tensor:
  """Returns standard Gumbel [B, *shape]."""
  return -tf.math.log(-tf.math.log(uniform(keys, shape)))


def compute_ranks(scores: tf.Tensor) -> tf.Tensor:
  """Returns int32 [..., K]: 0 for the highest score; ties go to the first."""
  index = tf.range(tf.shape(scores)[-1])
  rows, columns = scores[..., :, None], scores[..., None, :]
  # No score is compared with itself: XLA may compute it twice, with different
  # rounding.
  before, after = index < index[:, None], index > index[:, None]
  is_higher = (before & (columns >= rows)) | (after & (columns > rows))
  return tf.reduce_sum(tf.cast(is_higher, tf.int32), -1)


def permutation(keys: tf.Tensor, *shape: int) -> tf.Tensor:
  """Returns int32 [B, *shape]: random permutations along the last axis."""
  # tf.argsort would give XLA a dynamic shape, which a TPU rejects. Unless the
  # scores are materialized, XLA hashes them again for each comparison.
  return compute_ranks(xla_utils.force_row_major(uniform(keys, shape)))


def dropout(
  x: tf.Tensor,
  rate: float,
  keys: tf.Tensor | None,
  site: str,
  width: int | None = None,
) -> tf.Tensor:
  """Applies dropout to `x` [B, ...].

  Args:
    x: The activations.
    rate: The probability of zeroing an element.
    keys: [B] RNG keys. None disables dropout.
    site: A name that gives this call its own random stream.
    width: The size of the last axis without its padding, if it is padded.
  """
  if keys is None or not rate:
    return x
  shape = [*x.shape[1:-1], width or x.shape[-1]]
  mask = uniform(fold(keys, site), shape) >= rate
  if padding := x.shape[-1] - mask.shape[-1]:
    mask = tf.pad(mask, [(0, 0)] * (x.shape.rank - 1) + [(0, padding)])
  return tf.where(mask, x / (1 - rate), 0.0)
