"""Decodes images of more than 8 bits per channel, and infers their white level.

Pillow clips such grayscale images, drops the low byte of such color images, and
supports few of the sample types of TIFF.
"""

import dataclasses
import functools
import io
import logging
from typing import Any

import numpy as np
from PIL import ExifTags, Image

_TIFF_SIGNATURES = (b'II*\0', b'MM\0*', b'II+\0', b'MM\0+')
# Floats in [0, 1] overshoot that range when they are resized.
MAX_FLOAT_OVERSHOOT = 1.5
_MIN_FLOAT_PEAK = 32
_MAX_BYTES_PER_PIXEL = 16
_PNG_BIT_DEPTH = slice(24, 25)  # Its byte in the header.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class HighBitDepthImage:
  """The samples and metadata of an image with more than 8 bits per channel.

  Attributes:
    values: [H, W, C]: gray or RGB, optionally followed by alpha.
    profile: The ICC profile.
    orientation: The EXIF orientation.
    is_negative: Whether 0 is white, as in many X-rays.
  """

  values: np.ndarray
  profile: bytes | None = None
  orientation: int = 1
  is_negative: bool = False

  def _split_alpha(self) -> list[np.ndarray]:
    """Returns the color channels, and zero or one alpha channel."""
    return np.split(self.values, [1 if self.values.shape[2] < 3 else 3], 2)

  @functools.cached_property
  def white_level(self) -> int:
    return infer_white_level(self._split_alpha()[0])

  def to_8_bits(self, min_white_level: int = 0) -> Image.Image:
    """Returns an 8-bit image with the same profile and orientation."""
    color, alpha = self._split_alpha()
    white_level = max(self.white_level, min_white_level)
    if white_level not in (1, 255, 2**16 - 1):
      _log_bit_depth(white_level)
    pixels = scale_to_uint8(color, white_level)
    if self.is_negative:
      pixels = ~pixels
    if alpha.size:
      alpha = scale_to_uint8(alpha, infer_white_level(alpha))
      pixels = np.dstack([pixels, alpha])
    image = Image.fromarray(pixels if pixels.shape[2] > 1 else pixels[..., 0])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = self.orientation
    image.info = {'icc_profile': self.profile, 'exif': exif.tobytes()}
    return image


def from_tiff(data: bytes, max_pixels: int) -> HighBitDepthImage | None:
  """Returns the first page of a high-bit-depth gray or RGB TIFF, or None.

  Args:
    data: The content of an image file of any format.
    max_pixels: Larger images raise `Image.DecompressionBombError`.
  """
  if not data.startswith(_TIFF_SIGNATURES):
    return None
  import tifffile

  with tifffile.TiffFile(io.BytesIO(data)) as file:
    page: Any = file.pages.first
    color_count = {0: 1, 1: 1, 2: 3}.get(page.photometric)
    if not color_count or page.is_reduced or np.max(page.bitspersample) <= 8:
      return None
    if (
      page.imagewidth * page.imagelength > max_pixels
      or page.nbytes > _MAX_BYTES_PER_PIXEL * max_pixels
    ):
      raise Image.DecompressionBombError
    planes = page.asarray(squeeze=False)[:, 0]  # [planes, H, W, samples]
    has_alpha = page.extrasamples[:1] in ((1,), (2,))
    return HighBitDepthImage(
      np.concatenate(planes, 2)[..., : color_count + has_alpha],
      page.iccprofile,
      int(page.tags.valueof('Orientation', 1)),
      is_negative=page.photometric == 0,
    )


def from_image(
  image: Image.Image, data: bytes = b''
) -> HighBitDepthImage | None:
  """Returns the full-depth samples of `image`, or None if it has 8 bits.

  Args:
    image: An image that Pillow has loaded.
    data: The content of its file, if there is one.
  """
  if image.mode[0] in 'IF':
    values = np.atleast_3d(np.asarray(image))
  elif image.format == 'PNG' and data[_PNG_BIT_DEPTH] == b'\x10':
    import imagecodecs

    values = imagecodecs.png_decode(data)
  else:
    return None
  orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
  return HighBitDepthImage(values, image.info.get('icc_profile'), orientation)


def infer_white_level(values: np.ndarray) -> int:
  """Returns the value that represents white.

  Sensors use 10, 12 or 14 bits of 16, and arrays of any dtype may hold 0 to
  255. Files do not record this, so the smallest even bit depth that holds all
  `values` is used.

  Raises:
    ValueError: The range of `values` matches no convention.
  """
  low, peak = values.min(), values.max()
  is_float = values.dtype.kind == 'f'
  if is_float and 1 - MAX_FLOAT_OVERSHOOT < low <= peak < MAX_FLOAT_OVERSHOOT:
    return 1
  is_in_range = 0 <= low <= float(peak) < 2**32
  if not is_in_range or (is_float and peak < _MIN_FLOAT_PEAK):
    raise ValueError(
      f'its values range from {low:g} to {peak:g}, so its black and white '
      'levels are unknown; scale them to 0 to 255'
    )
  # 8-bit values are widened to 16 bits by multiplying them by 257.
  is_widened = 255 < int(peak) < 2**16 and not (values % 257).any()
  bits = 16 if is_widened else max(8, int(peak).bit_length())
  white_level = 2 ** (bits + bits % 2) - 1
  if is_float:
    return white_level
  return min(white_level, np.iinfo(values.dtype).max)


def scale_to_uint8(
  values: np.ndarray, white_level: int, black_level: int = 0
) -> np.ndarray:
  """Maps `values` from [`black_level`, `white_level`] to [0, 255], clipping."""
  scale = 255 / (white_level - black_level)
  scaled = np.rint((values.astype(np.float32) - black_level) * scale)
  return scaled.clip(0, 255).astype(np.uint8)


@functools.cache  # Logs once for each level.
def _log_bit_depth(white_level: int) -> None:
  _log.info(
    'Images that use %d bits per channel are read with white at %d.',
    white_level.bit_length(),
    white_level,
  )
