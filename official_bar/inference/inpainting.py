"""Inpainting geometry: from an image of any size to the model's, and back."""

from typing import Any

import numpy as np
from PIL import Image

from official_bar.configs import models
from official_bar.data import image_arrays, images
from official_bar.inference import mask_parsing, validation
from official_bar.sampling.standalone import sampler
from official_bar.utils.errors import BarError

SIDES = 'top', 'bottom', 'left', 'right'
_FILE_TYPES = validation.IMAGE_FILE_TYPES
_CHANNEL_SHAPES = ((), (1,), (2,), (3,), (4,))


class InpaintingInput:
  """An image, its mask, and the square crop of both that the model sees.

  The crop is the image's largest square, centered on the mask where possible.
  For a longer mask it grows, and edge padding makes it square.

  Attributes:
    marked: bool [H, W]: the pixels to regenerate.
    square: uint8 [S, S, channels]: the model's input.
    hole: bool [S, S]: the pixels of `square` to regenerate.
  """

  def __init__(self, image: Any, mask: Any, size: int, channels: int = 3):
    """Parses the mask, and crops and resizes both.

    Args:
      image: An array, a PIL image or a path. See `Model.inpaint`.
      mask: Likewise, or None to select the transparent pixels of `image`.
      size: The model's image size, S.
      channels: The model's channels. With 4, the result always has alpha.
    """
    self._pixels = _read_pixels(image, 'The image')
    composite = np.asarray(
      images.composite_over_background(Image.fromarray(self._pixels))
    )
    self.marked = _select_pixels(mask, self._pixels, composite)
    if channels == 4:
      self._pixels = image_arrays.add_alpha(self._pixels)

    self._window = _select_window(self.marked)
    shape = self.marked[self._window].shape
    height, width = (max(1, round(n * size / max(shape))) for n in shape)
    top, left = (size - height) // 2, (size - width) // 2
    self._unpadded = np.s_[top : top + height, left : left + width]
    padding = [(span.start, size - span.stop) for span in self._unpadded]
    crop = (self._pixels if channels == 4 else composite)[self._window]
    hole = mask_parsing.resize_mask(self.marked[self._window], width, height)
    self.square = np.pad(
      _resize_pixels(crop, width, height), [*padding, (0, 0)], 'edge'
    )
    self.hole = np.pad(hole, padding, 'edge')

  def paste(self, generated: np.ndarray) -> np.ndarray:
    """Returns the image with its masked pixels from `generated` [S, S, C]."""
    square = np.where(self.hole[..., None], generated, self.square)
    result = self._pixels.copy()
    window, marked = result[self._window], self.marked[self._window]
    patch = _resize_pixels(square[self._unpadded], *marked.shape[::-1])
    window[marked] = 255  # An RGB model's pixels are opaque.
    window[marked, : patch.shape[2]] = patch[marked]
    return result


def prepare_inputs(
  images: Any, masks: Any, config: models.Tokenizer, count: int
) -> list[InpaintingInput]:
  """Returns one input for all `count` labels, or one for each.

  Args:
    images: One image, or `count` of them.
    masks: Likewise.
    config: Gives the model's image size and channels.
    count: The number of labels.
  """
  images, masks = _to_batch(images), _to_batch(masks)
  if not {len(images), len(masks)} <= {1, count or 1}:
    raise BarError(
      'Pass one image and one mask, or one of each for every label; got '
      f'{len(images)} images and {len(masks)} masks for {count} labels.'
    )
  return [
    InpaintingInput(
      images[i % len(images)],
      masks[i % len(masks)],
      config.image_size,
      config.channels,
    )
    for i in range(max(len(images), len(masks)))
  ]


def get_masked_tokens(
  holes: np.ndarray, config: models.Generator
) -> np.ndarray:
  """Returns bool [B, N]: the tokens that `holes` [B, S, S] overlap."""
  grid, side = config.token_grid, holes.shape[1] // config.token_grid
  is_masked = holes.reshape(-1, grid, side, grid, side).any((2, 4))
  return is_masked.reshape(-1, config.num_tokens)


def build_inpainting_inputs(
  is_masked: np.ndarray, bits: np.ndarray, config: models.Generator
) -> tuple[np.ndarray, np.ndarray]:
  """Returns the known bits, and token orders with the known tokens first.

  Args:
    is_masked: bool [B, N]: the tokens to regenerate.
    bits: [B, cells, bits] of the input images.
    config: The generator's.
  """
  tokens = sampler.to_tokens(bits, config.patch_size)
  known_tokens = np.where(is_masked[..., None], sampler.MASKED, tokens)
  orders = np.argsort(is_masked, kind='stable')
  return sampler.to_bits(known_tokens, config.patch_size), orders


def pad_for_outpainting(
  image: Any, **margins: int
) -> tuple[np.ndarray, np.ndarray]:
  """Returns `image` padded with its edge pixels, and the mask of the padding.

  Args:
    image: An array, a PIL image or a path.
    **margins: The pixels to add on some of `SIDES`.
  """
  pixels = _read_pixels(image, 'The image')
  # The model then sees at least as much as it adds.
  max_margin = min(pixels.shape[:2]) // 2
  widths = [margins.get(side, 0) for side in SIDES]
  is_valid = all(width in range(max_margin + 1) for width in widths)
  if margins.keys() - SIDES or not any(widths) or not is_valid:
    raise BarError(
      f'Pass some of {", ".join(SIDES)}, in pixels, up to {max_margin} (half '
      f'of the shorter side); got {margins}. To go further, extend the result.'
    )
  padding = np.reshape(widths, [2, 2]).astype(int)
  mask = np.pad(np.zeros(pixels.shape[:2], bool), padding, constant_values=True)
  return np.pad(pixels, [*padding, (0, 0)], 'edge'), mask


def to_pil_image(image: Any) -> Image.Image:
  """Returns an array, a PIL image or a path as an RGB or RGBA PIL image."""
  return Image.fromarray(_read_pixels(image, 'The image'))


def _to_batch(value: Any) -> Any:
  """Returns a sequence of images, given one image, a list or a batch array."""
  single_types = (*_FILE_TYPES, type(None))
  if isinstance(value, single_types):
    return [value]
  # A nested list may be one image, whose rows are at most 4 channels deep.
  if isinstance(value, list | tuple) and any(
    isinstance(x, single_types) or np.shape(x)[1:] > (4,) for x in value[:1]
  ):
    return value
  array = validation.to_array(value)
  # [B, H, W] differs from [H, W, C] in a last axis of more than 4.
  return [array] if array.shape[2:] in _CHANNEL_SHAPES else array


def _read_pixels(value: Any, name: str) -> np.ndarray:
  """Returns uint8 [H, W, 3], or [H, W, 4] for an image with alpha."""
  if isinstance(value, _FILE_TYPES):
    return np.asarray(images.read_full_image(value))
  array = validation.to_array(value)
  is_image = array.ndim > 1 and array.shape[2:] in _CHANNEL_SHAPES
  if array.dtype != np.uint8 or not is_image or not array.size:
    raise BarError(
      f'{name} must be uint8 [H, W] or [H, W, C], a PIL image or a path, not '
      f'{array.dtype} {list(array.shape)}.'
    )
  return image_arrays.expand_channels(np.atleast_3d(array))


def _select_pixels(
  mask: Any, pixels: np.ndarray, composite: np.ndarray
) -> np.ndarray:
  """Returns bool [H, W] for `mask`. `composite` is `pixels` without alpha."""
  is_path = isinstance(mask, _FILE_TYPES) and not isinstance(mask, Image.Image)
  name = f'The mask {mask}' if is_path else 'The mask'
  if mask is None:
    name = 'No mask was given, and the transparency of the image'
    alpha = pixels[..., 3:]
    mask = (alpha < alpha.max(initial=0)).any(-1)
  return mask_parsing.parse_mask(_read_mask(mask, name), composite, name)


def _read_mask(value: Any, name: str) -> np.ndarray:
  """Returns a numeric array [h, w], or an image as `_read_pixels` does."""
  if isinstance(value, _FILE_TYPES):
    return _read_pixels(value, name)
  array = validation.to_array(value)
  is_finite = array.dtype.kind in 'buif' and np.isfinite(array).all()
  if not is_finite or not array.size or array.ndim < 2:
    raise BarError(
      f'{name} must be [H, W] finite numbers, a PIL image or a path, not '
      f'{array.dtype} {list(array.shape)}.'
    )
  if array.ndim == 3 and (array.shape[2] == 1 or array.dtype != np.uint8):
    return np.abs(array[..., :3]).max(-1)
  return array if array.ndim == 2 else _read_pixels(array, name)


def _select_window(mask: np.ndarray) -> tuple[slice, ...]:
  """Returns the rows and columns of the image that the model sees."""
  spans = [np.flatnonzero(mask.any(axis))[[0, -1]] for axis in (1, 0)]
  side = max(min(mask.shape), *(last + 1 - first for first, last in spans))
  starts = [
    max(0, min((first + last + 1 - side) // 2, length - side))
    for (first, last), length in zip(spans, mask.shape, strict=True)
  ]
  return tuple(slice(start, start + side) for start in starts)


def _resize_pixels(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
  image = Image.fromarray(pixels)
  return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))
