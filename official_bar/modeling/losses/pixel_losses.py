"""Pixel-space losses and scores of reconstructions, and bit usage."""

import math

import numpy as np
import tensorflow as tf
from scipy import stats

from official_bar.modeling import layers


def reduce_per_image(x: tf.Tensor) -> tf.Tensor:
  """Returns [B]: the mean over every axis but the first."""
  return tf.reduce_mean(x, list(range(1, x.shape.rank)))


def round_to_uint8_levels(pixels: tf.Tensor) -> tf.Tensor:
  """Rounds `pixels` to the nearest values that 8 bits can represent."""
  return tf.round((tf.clip_by_value(pixels, -1, 1) + 1) * 127.5) / 127.5 - 1


def clip_saturated_pixels(real: tf.Tensor, fake: tf.Tensor) -> tf.Tensor:
  """Clips `fake` where it overshoots a saturated value of `real`."""
  return tf.where((tf.abs(real) >= 1) & (real * fake > 1), real, fake)


def compute_texture_loss(real: tf.Tensor, fake: tf.Tensor) -> tf.Tensor:
  """Returns [B]: the difference in local contrast of pixels [B, H, H, C]."""
  difference = _compute_local_contrast(real) - _compute_local_contrast(fake)
  return tf.reduce_mean(tf.abs(difference), [0, 1, 2, 3])


def _compute_local_contrast(pixels: tf.Tensor) -> tf.Tensor:
  """Returns [2, H - 3, H - 3, C, B]: the RMS gradient in each 3×3 window."""
  # Slices are far faster on a CPU than pooling, if the inner axes are long.
  x = tf.transpose(pixels, [1, 2, 3, 0])
  size = x.shape[0] - 1
  center, left, above = (
    tf.slice(x, [row, column, 0, 0], [size, size, -1, -1])
    for row, column in ((1, 1), (1, 0), (0, 1))
  )
  squares = tf.square(tf.stack([center - left, center - above]))
  for axis in 1, 2:
    squares = tf.add_n(
      [layers.slice_axis(squares, axis, start, size - 2) for start in range(3)]
    )
  return tf.sqrt(squares / 9 + 1e-4)


def compute_pixel_scores(
  real: tf.Tensor, fake: tf.Tensor
) -> dict[str, tf.Tensor]:
  """Returns scores [B] for pixels [B, H, H, 3], scaled to [0, 1]."""
  real, fake = (real + 1) / 2, (fake + 1) / 2
  mse = reduce_per_image(tf.square(real - fake))
  # Reflection gives each pixel a full window, as in the authors' scores.
  indices = np.pad(np.arange(real.shape[1]), 5, 'reflect')
  padded = [
    tf.gather(tf.gather(x, indices, axis=1), indices, axis=2)
    for x in (real, fake)
  ]
  return {
    'mae': reduce_per_image(tf.abs(real - fake)),
    'mse': mse,
    'psnr': -10 * tf.math.log(mse + 1e-10) / math.log(10),
    'ssim': tf.image.ssim(*padded, max_val=1.0),
  }


def compute_bit_usage(frequencies: np.ndarray) -> float:
  """Returns the mean entropy of bits that are set with `frequencies`.

  It is 1 where every bit is set half of the time, and 0 where none varies.
  """
  frequencies = np.clip(frequencies, 0, 1)
  return float(np.mean(stats.entropy([frequencies, 1 - frequencies], base=2)))
