"""Converts image arrays of any common layout and dtype to uint8 RGB or RGBA."""

import enum
import math

import numpy as np

from official_bar.data import high_bit_depth

Color = tuple[int, int, int]

WHITE: Color = 255, 255, 255
BLACK: Color = 0, 0, 0

_CHANNEL_COUNTS = 1, 2, 3, 4


class ArrayLayout(enum.Enum):
  """The meaning of an array's axes."""

  IMAGE = '[H, W] or [H, W, C]'
  CHANNELS_LAST = '[N, H, W] or [N, H, W, C]'
  CHANNELS_FIRST = '[N, C, H, W]'
  FLAT_GRAY = '[N, S * S]'
  FLAT_PLANAR = '[N, 3 * S * S]'


def infer_layout(shape: tuple[int, ...]) -> ArrayLayout | None:
  """Returns the layout of unflattened images of `shape`, or None if none."""
  if not all(shape):
    return None
  if len(shape) == 2 or (len(shape) == 3 and shape[2] in _CHANNEL_COUNTS):
    return ArrayLayout.IMAGE
  if len(shape) == 3 or (len(shape) == 4 and shape[3] in _CHANNEL_COUNTS):
    return ArrayLayout.CHANNELS_LAST
  if len(shape) == 4 and shape[1] in _CHANNEL_COUNTS:
    return ArrayLayout.CHANNELS_FIRST
  return None


def to_channels_last(values: np.ndarray, layout: ArrayLayout) -> np.ndarray:
  """Returns one image, or one row of a batch in `layout`, as [H, W, C]."""
  if layout in (ArrayLayout.FLAT_GRAY, ArrayLayout.FLAT_PLANAR):
    channels = 3 if layout is ArrayLayout.FLAT_PLANAR else 1
    size = math.isqrt(values.size // channels)
    return values.reshape(channels, size, size).transpose(1, 2, 0)
  if layout is ArrayLayout.CHANNELS_FIRST:
    return values.transpose(1, 2, 0)
  return np.atleast_3d(values)


def infer_value_range(values: np.ndarray) -> tuple[int, int]:
  """Returns the black and white levels of a sample of a data set's `values`.

  Raises:
    ValueError: The range of `values` matches no convention.
  """
  if values.dtype == bool:
    return 0, 1
  limit = high_bit_depth.MAX_FLOAT_OVERSHOOT
  low, peak = float(values.min()), float(values.max())
  if values.dtype.kind == 'f' and -limit < low <= 1 - limit and peak < limit:
    return -1, 1
  if (low, peak) == (0, 1):  # Binarized images.
    return 0, 1
  return 0, high_bit_depth.infer_white_level(values)


def expand_channels(pixels: np.ndarray) -> np.ndarray:
  """Returns gray [..., 1] as RGB and gray with alpha [..., 2] as RGBA."""
  channels = pixels.shape[-1]
  if channels > 2:
    return pixels
  return pixels.take([0, 0, 0, 1][: 2 + channels], axis=-1)


def add_alpha(pixels: np.ndarray) -> np.ndarray:
  """Returns uint8 RGB or RGBA `pixels` as RGBA, [..., 4]."""
  if pixels.shape[-1] == 4:
    return pixels
  return np.concatenate([pixels, np.full_like(pixels[..., :1], 255)], -1)


def composite_pixels(
  pixels: np.ndarray, background: Color = WHITE
) -> np.ndarray:
  """Returns uint8 RGB, [..., 3].

  Args:
    pixels: uint8 RGB, or RGBA with straight alpha, [..., 3 or 4].
    background: The color behind transparent pixels.
  """
  if pixels.shape[-1] != 4:
    return pixels
  alpha = pixels[..., 3:].astype(np.uint16)
  backdrop = np.array(background, np.uint16) * (255 - alpha)
  return ((pixels[..., :3] * alpha + backdrop + 127) // 255).astype(np.uint8)
