"""Finds the pixels that an inpainting mask selects, however it was saved."""

import logging

import numpy as np
from PIL import Image

from official_bar.utils.errors import BarError

_log = logging.getLogger(__name__)
_NOISE_LEVEL = 24  # The error, of 255, that compression or resizing may add.
_MIN_CONTRAST = 64  # The difference between a stroke and its background.
_HINT = 'Pass a mask that is white where to inpaint and black elsewhere.'


def parse_mask(mask: np.ndarray, image: np.ndarray, name: str) -> np.ndarray:
  """Returns bool [H, W]: the pixels of `image` to regenerate.

  Args:
    mask: [h, w], nonzero at those pixels; or an image, uint8 [h, w, 3 or 4].
    image: uint8 [H, W, 3].
    name: The subject of an error message, such as `The mask`.
  """
  (h, w), (height, width) = mask.shape[:2], image.shape[:2]
  # Compares the aspect ratios. Resizing rounds a side by up to a pixel.
  if abs(w * height - h * width) > max(h + w, height + width):
    mismatch = f'{name} is {w}×{h} and the image {width}×{height}'
    if (h, w) == (width, height):
      raise BarError(f'{mismatch}. Rotate the mask to the shape of the image.')
    _log.warning('%s, so the mask is stretched over it.', mismatch)
  if mask.ndim == 2:
    selected = mask != 0
  else:
    resized = np.asarray(Image.fromarray(image).resize((w, h)), np.int16)
    selected = _parse_mask_image(mask.astype(np.int16), resized, name)
  if not selected.any():
    raise BarError(f'{name} selects nothing. {_HINT}')
  return resize_mask(selected, width, height)


def resize_mask(mask: np.ndarray, width: int, height: int) -> np.ndarray:
  """Returns `mask` as bool [height, width], keeping even thin strokes."""
  image = Image.fromarray(mask.astype(np.float32))
  return np.asarray(image.resize((width, height), Image.Resampling.BOX)) > 0


def _parse_mask_image(
  mask: np.ndarray, image: np.ndarray, name: str
) -> np.ndarray:
  """Returns the selection of an RGB or RGBA `mask` of `image`'s size."""
  color, alpha = mask[..., :3], mask[..., -1]
  if mask.shape[2] == 3 or alpha.min() > 255 - _NOISE_LEVEL:
    return _find_strokes(color, image, name)
  opaque = alpha > (alpha.min() + alpha.max()) / 2
  if not opaque.any():  # The alpha is uniform.
    return _find_strokes(color, image, name) & (alpha > 0)
  opaque_colors = color[opaque]
  equals_image = np.abs(opaque_colors - image[opaque]).mean() < _NOISE_LEVEL / 4
  is_uniform = np.ptp(opaque_colors, axis=0).max() < _MIN_CONTRAST
  if _contains_image(opaque_colors, image[opaque]) or (
    equals_image and not is_uniform
  ):
    return ~opaque  # A hole erased in a copy of the image.
  is_dark = opaque_colors.max(-1) < _MIN_CONTRAST
  if is_dark.any() and (opaque_colors.min(-1) > 255 - _MIN_CONTRAST).any():
    return _find_strokes(color * opaque[..., None], image, name)

  # One color remains: strokes on a transparent layer, or a layer with a hole.
  border = np.concatenate([opaque[0], opaque[-1], opaque[:, 0], opaque[:, -1]])
  coverage = [opaque.mean(), border.mean()]
  if max(coverage) < 0.5:
    return opaque
  is_light_on_black = opaque_colors.min() > 127 and not color[~opaque].any()
  if is_dark.all():
    if min(coverage) >= 0.5:
      return ~opaque
  elif min(coverage) <= 0.5 or is_light_on_black:
    return opaque
  elif equals_image:  # The image itself is uniform.
    return ~opaque
  raise BarError(
    f'{name} may mean its opaque part or its transparent part. {_HINT}'
  )


def _find_strokes(
  color: np.ndarray, image: np.ndarray, name: str
) -> np.ndarray:
  """Returns the strokes in `color`, on black, on white or on `image`."""
  if _contains_image(color, image):
    change = np.abs(color - image).max(-1)
    # Compression changes most pixels slightly. A brush does so only at edges.
    equal, slight, large = np.histogram(change, [0, 1, _NOISE_LEVEL, 256])[0]
    is_lossless = slight < min(equal, large) / 4
    return change > (0 if is_lossless else 2 * _NOISE_LEVEL)
  histogram = np.bincount((color >> 4).reshape(-1, 3) @ [256, 16, 1])
  frequencies = np.sort(histogram)[::-1] / histogram.sum()
  if frequencies[:4].sum() < 0.6 or frequencies[:32].sum() < 0.8:
    raise BarError(f'{name} looks like another image, not a mask. {_HINT}')
  level, min_channel = color.max(-1), color.min(-1)
  is_saturated = level - min_channel > _MIN_CONTRAST
  white_count = (min_channel > 255 - _NOISE_LEVEL).sum()
  if is_saturated.any() and white_count > (level < _NOISE_LEVEL).sum():
    level = 255 - min_channel
  low, high = level.min(), level.max()
  if high - low >= _MIN_CONTRAST:
    # A dark saturated color is a stroke too, unless it is the background.
    is_dark_stroke = is_saturated & (level > low + _MIN_CONTRAST)
    return (level > (low + high) / 2) | is_dark_stroke
  return level > (low if 1 < high < 128 else 0)  # Such as the values 0 and 1.


def _contains_image(color: np.ndarray, image: np.ndarray) -> bool:
  """Returns whether much of `color` equals `image`, and not by chance."""
  # Masks are black and white, so agreement on those colors proves nothing.
  margin = 2 * _NOISE_LEVEL
  is_midtone = (image.max(-1) > margin) & (image.min(-1) < 255 - margin)
  matches = image[is_midtone & (np.abs(color - image).max(-1) <= _NOISE_LEVEL)]
  if len(matches) <= is_midtone.sum() / 4:
    return False
  return bool(np.ptp(matches, axis=0).max() > margin)
