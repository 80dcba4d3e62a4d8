"""Image grids, PNG and GIF files, and output directories of PNG files."""

import contextlib
import functools
import importlib.util
import io
import math
import mimetypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from official_bar.utils import files, outputs
from official_bar.utils.errors import BarError, format_list

Images = np.ndarray | Sequence[np.ndarray]
PngText = Mapping[str, str] | None

_MIN_CAPTIONED_WIDTH = 84  # Smaller tiles are enlarged so that captions fit.
_CAPTION_HEIGHT = 16
_GAP = 2
_GIF_FRAME_MILLISECONDS = 120


@functools.cache
def _load_font() -> ImageFont.FreeTypeFont:
  """Returns Matplotlib's font, since Pillow's has no accented letters."""
  package = importlib.util.find_spec('matplotlib')  # Importing it is slow.
  assert package and package.origin
  path = Path(package.origin).parent / 'mpl-data/fonts/ttf/DejaVuSans.ttf'
  return ImageFont.truetype(path, 11)


def to_pil_image(pixels: np.ndarray) -> Image.Image:
  """Converts uint8 [H, W] or [H, W, C], with 1 to 4 channels."""
  return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def make_grid(
  images: Images,
  columns: int | None = None,
  captions: Sequence[str] | None = None,
) -> np.ndarray:
  """Returns `images` tiled into one image: RGBA if they have alpha, else RGB.

  Args:
    images: uint8 [n, H, W] or [n, H, W, C].
    columns: Tiles per row. By default 10, or more for over 100 images.
    captions: Text above the first tiles, so one row of them heads the columns.
  """
  images = np.asarray(images)
  count, captions = len(images), captions or []
  columns = min(count, columns or max(10, math.isqrt(count)))
  if captions:
    zoom = math.ceil(_MIN_CAPTIONED_WIDTH / images.shape[2])
    images = images.repeat(zoom, 1).repeat(zoom, 2)
  height, width = images.shape[1:3]
  has_alpha = images.shape[3:] in ((2,), (4,))
  mode, background = ('RGBA', 0) if has_alpha else ('RGB', 'white')
  rows = []
  for start in range(0, count, columns):
    top = _CAPTION_HEIGHT if start < len(captions) else 0
    row_size = columns * (width + _GAP) - _GAP, top + height + _GAP
    row = Image.new(mode, row_size, background)
    for index in range(start, min(start + columns, count)):
      left = (index - start) * (width + _GAP)
      if index < len(captions):
        row.paste(_render_caption(captions[index], width), (left, 0))
      row.paste(to_pil_image(images[index]).convert(mode), (left, top))
    rows.append(np.asarray(row))
  return np.concatenate(rows)[:-_GAP]


def _render_caption(text: str, width: int) -> Image.Image:
  caption = Image.new('RGB', (width, _CAPTION_HEIGHT), 'white')
  visible_text = ' '.join(text.split())[:width]
  ImageDraw.Draw(caption).text((2, 1), visible_text, 'black', _load_font())
  return caption


def encode_png(
  image: np.ndarray,
  text: PngText = None,
  chunks: PngImagePlugin.PngInfo | None = None,
) -> bytes:
  """Returns a PNG file.

  Args:
    image: uint8 [H, W] or [H, W, C].
    text: Text chunks by keyword.
    chunks: Further chunks, to which `text` is added.
  """
  chunks = chunks or PngImagePlugin.PngInfo()
  for keyword, value in (text or {}).items():
    chunks.add_text(keyword, value)
  buffer = io.BytesIO()
  to_pil_image(image).save(buffer, 'PNG', pnginfo=chunks)
  return buffer.getvalue()


def save_png(
  path: files.PathLike, image: np.ndarray, text: PngText = None
) -> None:
  """Writes `encode_png(image, text)` to `path` atomically."""
  with files.write_atomically(path) as staged:
    staged.write_bytes(encode_png(image, text))


def encode_gif(frames: Images) -> bytes:
  """Returns a looping GIF file of the uint8 `frames` [n, H, W, C].

  GIF has one bit of alpha, so a pixel below half opacity becomes transparent.
  """
  frames = np.asarray(frames)
  if frames.shape[3:] == (4,):
    is_opaque = frames[..., 3:] >= 128
    frames = is_opaque * (frames | np.array([0, 0, 0, 255], np.uint8))
  first, *others = map(to_pil_image, frames)
  buffer = io.BytesIO()
  first.save(
    buffer,
    'GIF',
    save_all=True,
    append_images=others,
    duration=_GIF_FRAME_MILLISECONDS,
    loop=0,
    disposal=2,  # Keeps a frame from showing through the next.
  )
  return buffer.getvalue()


@contextlib.contextmanager
def create_image_directory(
  path: Path, overwrite: bool, inputs: outputs.InputPaths
) -> Iterator[Callable[..., None]]:
  """Yields `save(filename, image, text=None)`. The files appear on success.

  Args:
    path: The output directory.
    overwrite: Whether all the images of an earlier output are replaced. Files
      that are not images stay, and any other image is an error.
    inputs: The paths that the caller reads.
  """
  inputs = list(inputs)

  def list_replaced_files() -> list[Path]:
    image_files = [
      file
      for file in sorted(path.glob('[!.]*'))
      if (mimetypes.guess_type(file)[0] or '').startswith('image/')
    ]
    outputs.check_not_input(image_files, inputs)
    if unmarked := [
      x.name for x in image_files if not outputs.has_png_marker(x)
    ]:
      raise BarError(
        f'{path} holds images that are not an earlier output '
        f'({format_list(unmarked, 3)}). Move them, or choose another output.'
      )
    return image_files

  def save(filename: str, image: np.ndarray, text: PngText = None) -> None:
    marker = outputs.build_png_marker(filename)
    (staged / filename).write_bytes(encode_png(image, text, marker))

  with outputs.create_output(
    path, is_directory=True, overwrite=overwrite, inputs=inputs
  ) as staged:
    list_replaced_files()  # Raises before the work starts.
    yield save
    for file in list_replaced_files() if overwrite else ():
      file.unlink()
