"""Decodes image files inside a SavedModel, where there is only TensorFlow."""

import tensorflow as tf


def decode_images(files: tf.Tensor, size: int, channels: int = 3) -> tf.Tensor:
  """Returns uint8 [B, size, size, channels]: the center crop of each file.

  Args:
    files: [B] the bytes of PNG, JPEG, GIF or BMP files.
    size: The height and width of the result.
    channels: 4 keeps straight alpha, and 3 composites over white.
  """
  color, alpha = _decode_premultiplied(files, size, 'bicubic')
  pixels = color + 255 * (1 - alpha)
  if channels == 4:
    straight_color = tf.where(alpha >= 0.5 / 255, color / alpha, 0.0)
    pixels = tf.concat([straight_color, 255 * alpha], -1)
  return tf.saturate_cast(tf.round(pixels), tf.uint8)


def decode_masks(files: tf.Tensor, size: int) -> tf.Tensor:
  """Returns bool [B, size, size]: the bright part of each mask in `files`."""
  brightness = tf.reduce_max(_decode_premultiplied(files, size, 'area')[0], -1)
  peaks = tf.reduce_max(brightness, [1, 2], keepdims=True)
  check = tf.debugging.Assert(
    tf.reduce_all(peaks > 0), ['a mask in mask_bytes selects nothing']
  )
  with tf.control_dependencies([check]):
    return brightness > peaks / 2


def _decode_premultiplied(
  files: tf.Tensor, size: int, method: str
) -> tuple[tf.Tensor, tf.Tensor]:
  """Returns color times alpha [B, size, size, 3], and alpha from 0 to 1."""

  def decode_file(file: tf.Tensor) -> tf.Tensor:
    pixels = tf.io.decode_image(file, expand_animations=False)
    pixels = tf.cast(tf.ensure_shape(pixels, [None] * 3), tf.float32)
    # The channels are gray or RGB, and then perhaps alpha.
    channels = tf.shape(pixels)[2]
    color_indices = tf.range(3) * tf.cast(channels > 2, tf.int32)
    alpha = tf.where(channels % 2 == 0, pixels[..., -1:] / 255, 1.0)
    color = alpha * tf.gather(pixels, color_indices, axis=2)
    crop_size = tf.reduce_min(tf.shape(pixels)[:2])
    square = tf.image.resize_with_crop_or_pad(
      tf.concat([color, alpha], -1), crop_size, crop_size
    )
    square = tf.image.resize(square, [size, size], method, antialias=True)
    return tf.ensure_shape(square, [size, size, 4])

  spec = tf.TensorSpec([size, size, 4])
  pixels = tf.map_fn(decode_file, files, fn_output_signature=spec)
  return pixels[..., :3], pixels[..., 3:]
