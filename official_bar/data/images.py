"""Decodes image files to RGB or RGBA, and composites, pads and crops them."""

import contextlib
import dataclasses
import io
import os
from collections.abc import Callable, Iterator

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageOps

from official_bar.data import color_profiles, high_bit_depth, image_arrays
from official_bar.data.high_bit_depth import HighBitDepthImage
from official_bar.data.image_arrays import BLACK, WHITE, Color
from official_bar.data.pillow_scope import PILLOW_SCOPE
from official_bar.data.sources import filesystem
from official_bar.data.sources.source import CorruptExampleError
from official_bar.utils.errors import BarError
from official_bar.utils.files import PathLike

MAX_PIXELS = 120_000_000
MAX_FILE_BYTES = 2**29
EXTENSIONS = frozenset(
  {'jpg', 'jpeg', 'jpe', 'jfif', 'png', 'webp', 'bmp', 'gif', 'tif', 'tiff'}
  | {'avif', 'heic', 'heif', 'hif', 'pbm', 'pgm', 'ppm', 'pnm', 'jp2', 'j2k'}
)

# Pillow supports many more formats, and runs Ghostscript for some.
_FORMATS = (
  *('JPEG', 'PNG', 'WEBP', 'BMP', 'GIF', 'TIFF'),
  *('AVIF', 'HEIF', 'PPM', 'JPEG2000'),
)
_MAX_RESIZED_ASPECT_RATIO = 16
_BICUBIC = Image.Resampling.BICUBIC
# An image is blank unless this fraction of its visible area differs from the
# background by this much.
_MIN_CONTRAST_FRACTION, _MIN_CONTRAST = 0.02, 16


@dataclasses.dataclass(frozen=True)
class Crop:
  """How an image is cropped to a square.

  The default is ADM's crop, which the published tokens and scores use. With
  `resize_shorter_edge` or `random_crop`, it is that of the authors' WebDataset
  loader: one antialiased bicubic resize, then the crop.

  Attributes:
    size: The width and height of the square.
    resize_shorter_edge: The shorter edge before the crop. None is `size`.
    random_crop: Whether training crops at a random position.
    random_flip: Whether training mirrors half of the images.
    random_shift: The maximum number of pixels by which training shifts a crop.
    channels: 3 for RGB, with transparent images composited over a background,
      or 4 for RGBA with straight alpha.
  """

  size: int
  resize_shorter_edge: int | None = None
  random_crop: bool = False
  random_flip: bool = False
  random_shift: int | None = None
  channels: int = 3

  def __post_init__(self) -> None:
    if self.shorter_edge < self.size:
      raise BarError(
        f'resize_shorter_edge ({self.shorter_edge}) must be at least the '
        f'image size ({self.size}).'
      )
    if self.channels not in (3, 4):
      raise BarError(f'channels is {self.channels}; expected 3 or 4.')

  @property
  def shorter_edge(self) -> int:
    return self.resize_shorter_edge or self.size

  @property
  def is_adm(self) -> bool:
    return self.resize_shorter_edge is None and not self.random_crop

  def to_central_crop(self) -> 'Crop':
    """Returns the largest central crop with the same resize method."""
    shorter_edge = None if self.is_adm else self.size
    return Crop(self.size, shorter_edge, channels=self.channels)


def get_extension(name: str) -> str:
  return name.rpartition('.')[2].lower() if '.' in name else ''


def has_image_extension(name: str) -> bool:
  return get_extension(name) in EXTENSIONS


def is_image(path_or_data: str | bytes) -> bool:
  """Returns whether a file has the header of a supported image format."""
  try:
    with (
      PILLOW_SCOPE,
      io.BytesIO(path_or_data)
      if isinstance(path_or_data, bytes)
      else filesystem.open_file(path_or_data) as file,
    ):
      return not _is_raw_preview(Image.open(file, formats=_FORMATS))
  except Exception:
    return False


def _is_raw_preview(image: Image.Image) -> bool:
  """Pillow opens a camera's raw file as a TIFF of its thumbnail."""
  tags = getattr(image, 'tag_v2', {})
  return bool(tags.get(ExifTags.Base.NewSubfileType, 0) & 1)


def check_file_size(size: int) -> None:
  """Raises `CorruptExampleError` if `size` bytes exceed the limit."""
  if size > MAX_FILE_BYTES:
    raise CorruptExampleError(f'it is larger than {MAX_FILE_BYTES >> 20} MB')


def read_file(path: str) -> bytes:
  """Returns the content of `path`.

  Raises:
    CorruptExampleError: The file is missing, unreadable or too large.
    OSError: The disk or the network failed.
  """
  try:
    size, _ = filesystem.stat_file(path)
    check_file_size(size)
    return filesystem.read_bytes(path, size)
  except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
    raise CorruptExampleError(error.strerror) from None


@contextlib.contextmanager
def _convert_decoder_errors() -> Iterator[None]:
  """Applies the Pillow settings, and raises errors as `CorruptExampleError`."""
  try:
    with PILLOW_SCOPE:
      yield
  except Image.UnidentifiedImageError:
    formats = ', '.join(_FORMATS)
    raise CorruptExampleError(f'its format is none of {formats}') from None
  except Image.DecompressionBombError:
    reason = f'it has more than {MAX_PIXELS:,} pixels'
    raise CorruptExampleError(reason) from None
  except Exception as error:  # Each decoder has its own exception types.
    raise CorruptExampleError(' '.join(str(error).split())) from None


def _open_image(data: bytes) -> Image.Image:
  if data.startswith(filesystem.LFS_SIGNATURE):
    raise CorruptExampleError(filesystem.LFS_MESSAGE)
  image = Image.open(io.BytesIO(data), formats=_FORMATS)
  if image.width * image.height > MAX_PIXELS:
    raise Image.DecompressionBombError
  if _is_raw_preview(image):
    raise CorruptExampleError(
      'it is a raw file, and only its preview is readable'
    )
  return image


def open_header(data: bytes) -> Image.Image:
  """Parses the header of the image file `data`, and decodes no pixels."""
  with _convert_decoder_errors():
    return _open_image(data)


def _load_first_frame(data: bytes) -> Image.Image | HighBitDepthImage:
  if tiff := high_bit_depth.from_tiff(data, MAX_PIXELS):
    return tiff
  image = _open_image(data)
  image.load()
  return high_bit_depth.from_image(image, data) or image


def _normalize_image(image: Image.Image | HighBitDepthImage) -> Image.Image:
  """Returns `image` upright in 8-bit sRGB: RGBA if it has transparency."""
  if isinstance(image, HighBitDepthImage):
    image = image.to_8_bits()
  if image.info:  # The EXIF lookup is slower than decoding a tiny PNG.
    with contextlib.suppress(Exception):  # The pixels are valid without EXIF.
      ImageOps.exif_transpose(image, in_place=True)
  return drop_opaque_alpha(color_profiles.convert_to_srgb(image))


def drop_opaque_alpha(image: Image.Image) -> Image.Image:
  """Returns an RGBA `image` as RGB if all of its pixels are opaque."""
  if image.mode == 'RGBA' and image.getchannel('A').getextrema()[0] == 255:
    return image.convert('RGB')
  return image


def get_white_level(data: bytes) -> tuple[np.dtype, int] | None:
  """Returns the dtype and white level of `data`, or None if it has 8 bits."""
  with _convert_decoder_errors():
    image = _load_first_frame(data)
    if isinstance(image, HighBitDepthImage):
      return image.values.dtype, image.white_level
    return None


def decode_image(
  data: bytes, get_min_white_level: Callable[[np.dtype], int] = lambda _: 0
) -> Image.Image:
  """Returns the image as a viewer shows it: RGBA if transparent, else RGB.

  Args:
    data: The content of an image file.
    get_min_white_level: Returns a lower bound for the white level of
      high-bit-depth images of a dtype.
  """
  with _convert_decoder_errors():
    image = _load_first_frame(data)
    if not isinstance(image, HighBitDepthImage):
      return _normalize_image(image)
  # This reads other files, whose I/O errors must not mark this one as corrupt.
  min_white_level = get_min_white_level(image.values.dtype)
  with _convert_decoder_errors():
    return _normalize_image(image.to_8_bits(min_white_level))


def decode_as_published(data: bytes) -> Image.Image:
  """Returns RGB as the authors and ADM decode it, ignoring EXIF and ICC."""
  with _convert_decoder_errors():
    return _open_image(data).convert('RGB')


def has_transparent_pixels(data: bytes | np.ndarray) -> bool:
  """Returns whether a file, or uint8 [H, W, C], has a non-opaque pixel."""
  if isinstance(data, np.ndarray):
    return data.shape[-1] == 4 and data[..., 3].min() < 255
  # Pillow cannot open the header of every TIFF that `decode_image` reads.
  with contextlib.suppress(CorruptExampleError):
    if not open_header(data).has_transparency_data:
      return False
  return decode_image(data).mode == 'RGBA'


def composite_over_background(
  image: Image.Image, background: Color = WHITE
) -> Image.Image:
  """Returns an RGB or RGBA `image` as RGB, over the color `background`."""
  if image.mode == 'RGB':
    return image
  composite = Image.new('RGB', image.size, background)
  composite.paste(image, mask=image)
  return composite


def is_blank(image: Image.Image, background: Color) -> bool:
  """Returns whether an RGBA `image` is invisible over `background`."""
  difference = ImageChops.difference(
    composite_over_background(image, background),
    Image.new('RGB', image.size, background),
  )
  histograms = np.reshape(difference.histogram(), (3, 256))
  contrast_area = histograms[:, _MIN_CONTRAST:].sum(1).max()
  visible_area = np.dot(image.getchannel('A').histogram(), range(256)) / 255
  return contrast_area <= _MIN_CONTRAST_FRACTION * visible_area


def select_background(image: Image.Image) -> Color:
  """Returns white, or black if `image` would be invisible over white."""
  return BLACK if image.mode == 'RGBA' and is_blank(image, WHITE) else WHITE


def pad_to_square(
  image: Image.Image, size: int, color: Color | None = WHITE
) -> Image.Image:
  """Returns all of `image`, resized and centered in a square.

  Args:
    image: RGB, or also RGBA if `color` is None.
    size: The width and height of the result.
    color: The color of the padding. None is transparent.
  """
  scale = size / max(image.size)
  width, height = (max(1, round(length * scale)) for length in image.size)
  square = Image.new('RGB' if color else 'RGBA', (size, size), color or 0)
  corner = (size - width) // 2, (size - height) // 2
  square.paste(image.resize((width, height), _BICUBIC), corner)
  return square


def crop_square(
  image: Image.Image | np.ndarray, crop: Crop, x: float = 0.5, y: float = 0.5
) -> np.ndarray:
  """Returns a square of `image` with the same channels, uint8 [S, S, ...].

  Args:
    image: An image, or its uint8 pixels. Alpha is premultiplied for resizing.
    crop: The size and the resize method.
    x: The horizontal position of a random crop, in [0, 1).
    y: Its vertical position.
  """
  size, edge = crop.size, crop.shorter_edge
  if isinstance(image, np.ndarray):
    if image.shape[:2] == (size, size) and edge == size:
      return image
    image = Image.fromarray(image)
  if crop.is_adm:
    while min(image.size) >= 2 * size:
      half_size = image.width // 2, image.height // 2
      image = image.resize(half_size, Image.Resampling.BOX)
  shorter_edge = min(image.size)

  def locate_crop(length: int, position: float) -> tuple[int, int]:
    """Returns the resized length of an axis, and the crop's offset on it."""
    # The two published methods round differently, which changes the pixels.
    if crop.is_adm:
      resized = round(length * (size / shorter_edge))
      return resized, (resized - size) // 2
    resized = edge * length // shorter_edge
    if crop.random_crop:
      return resized, int(position * (resized - size + 1))
    return resized, round((resized - size) / 2)

  width, left = locate_crop(image.width, x)
  height, top = locate_crop(image.height, y)
  box = left, top, left + size, top + size
  if max(width, height) <= _MAX_RESIZED_ASPECT_RATIO * edge:
    return np.asarray(image.resize((width, height), _BICUBIC).crop(box))
  # Enlarging all of a narrow image could take gigabytes, so resize only the
  # crop. The rounding differs slightly.
  scales = [image.width / width, image.height / height] * 2
  source_box = np.minimum(np.multiply(box, scales), image.size * 2)
  return np.asarray(image.resize((size, size), _BICUBIC, tuple(source_box)))


def read_full_image(source: PathLike | Image.Image) -> Image.Image:
  """Returns a file or an open image as RGB, or RGBA if it has transparency."""
  try:
    with _convert_decoder_errors():
      if isinstance(source, Image.Image):
        image = high_bit_depth.from_image(source) or source.copy()
      else:
        image = _load_first_frame(read_file(os.path.expanduser(source)))
      return _normalize_image(image)
  except CorruptExampleError as error:
    raise BarError(f'Cannot read {source}: {error}.') from None


def read_image(path: PathLike | Image.Image, crop: Crop) -> np.ndarray:
  """Returns the central square of an image, uint8 [S, S, `crop.channels`].

  Args:
    path: An image file, or an open image.
    crop: The size, the resize method and the channels.
  """
  image = read_full_image(path)
  if crop.channels == 4:
    return image_arrays.add_alpha(crop_square(image, crop))
  composite = composite_over_background(image, select_background(image))
  return crop_square(composite, crop)
