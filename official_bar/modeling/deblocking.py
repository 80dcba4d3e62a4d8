"""An edge-preserving filter that removes the patch grid from decoded images.

In a flat area every cell has the same bits, so a small decoder repeats the same
error in every patch. A bilateral filter averages that pattern away.
"""

import tensorflow as tf

from official_bar.modeling import layers

# One pass of this radius leaves a visible part of a pattern with period 4.
_RADIUS, _PASS_COUNT = 3, 2
_MIN_SIGMA = 1e-4  # A weaker filter changes no 8-bit value, and could overflow.


def deblock_pixels(pixels: tf.Tensor, sigma: float) -> tf.Tensor:
  """Returns `pixels` [B, H, W, C] after a separable bilateral filter.

  Args:
    pixels: Values in [-1, 1], or beyond that where they are saturated.
    sigma: The standard deviation of the range kernel. Neighbors that differ by
      much more than this are not averaged. 0 returns `pixels` unchanged.
  """
  if sigma < _MIN_SIGMA:
    return pixels
  pixels = tf.clip_by_value(pixels, -1, 1)
  for axis in (2, 1) * _PASS_COUNT:
    pixels = _filter_axis(pixels, axis, sigma)
  return pixels


def _filter_axis(pixels: tf.Tensor, axis: int, sigma: float) -> tf.Tensor:
  paddings = [(_RADIUS, _RADIUS) if i == axis else (0, 0) for i in range(4)]
  padded = tf.pad(pixels, paddings, 'SYMMETRIC')
  correction, weight_sum = 0.0, 1.0  # The center has weight 1.
  for start in *range(_RADIUS), *range(_RADIUS + 1, 2 * _RADIUS + 1):
    difference = layers.slice_axis(padded, axis, start, pixels.shape[axis])
    difference -= pixels
    distance = tf.reduce_mean(tf.square(difference), -1, keepdims=True)
    weight = tf.exp(distance * (-0.5 / sigma**2))
    correction += weight * difference
    weight_sum += weight
  return pixels + correction / weight_sum
