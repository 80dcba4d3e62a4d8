"""Rounding to low-precision formats, with straight-through gradients."""

import tensorflow as tf

from official_bar.configs import quantization_resolver

_EPSILON = 2.0**-23


def compute_scale(
  bound: tf.Tensor, operand: quantization_resolver.Operand
) -> tf.Tensor:
  """Returns the factor that maps `bound` to the end of the format's range."""
  prec, bound = operand.prec, tf.stop_gradient(bound)
  if isinstance(prec, int):
    return _get_integer_limit(prec, operand) / (bound + _EPSILON)
  return (
    1 / _floor_to_power_of_two(bound) if prec.is_scaled else tf.ones_like(bound)
  )


def round_to_format(
  y: tf.Tensor, operand: quantization_resolver.Operand
) -> tf.Tensor:
  """Rounds scaled values. The gradient is 1, or 0 where they are clipped."""
  prec = operand.prec
  if not isinstance(prec, int):
    max_value = 2.0**prec.exp_max * (2 - 2.0**-prec.sig_bits)
    y = tf.clip_by_value(y, -max_value, max_value)
    step = _floor_to_power_of_two(y) * 2.0**-prec.sig_bits
    underflows = tf.abs(y) < 2.0**prec.exp_min
    return _apply_straight_through(
      y, tf.where(underflows, 0.0, tf.round(y / step) * step)
    )
  limit = _get_integer_limit(prec, operand)
  if operand.input_distribution == 'positive':
    return tf.clip_by_value(
      _apply_straight_through(y, tf.floor(y)), 0, limit - 1
    )
  if operand.half_shift:
    y = tf.clip_by_value(y, 2**-7 - limit, limit - 2**-7)
    return _apply_straight_through(y, tf.floor(y) + 0.5)
  y = tf.clip_by_value(y, -limit, limit)
  return _apply_straight_through(y, tf.floor(y + 0.5))


def _get_integer_limit(
  prec: int, operand: quantization_resolver.Operand
) -> float:
  if operand.input_distribution == 'positive':
    return 2.0**prec
  return (
    2.0 ** (prec - 1) if operand.half_shift else 2.0 ** (prec - 1) - 1 or 0.25
  )


def _floor_to_power_of_two(x: tf.Tensor) -> tf.Tensor:
  """Returns 2^floor(log2 |x|) exactly, and a tiny power for 0."""
  exponent = tf.bitwise.bitwise_and(tf.bitcast(x, tf.int32), 0x7F800000)
  return tf.maximum(tf.bitcast(exponent, tf.float32), 2.0**-100)


def _apply_straight_through(y: tf.Tensor, rounded: tf.Tensor) -> tf.Tensor:
  return tf.stop_gradient(rounded) + (y - tf.stop_gradient(y))
