"""Turns the editor's brush strokes into a mask at the image's own size."""

from collections.abc import Sequence
from typing import Annotated

import pydantic
from PIL import Image, ImageDraw

_Fraction = Annotated[float, pydantic.Field(ge=-1, le=2)]


class Stroke(pydantic.BaseModel):
  """A polyline, in fractions of the image's longer side."""

  width: Annotated[float, pydantic.Field(gt=0, le=1)]
  points: Annotated[
    list[tuple[_Fraction, _Fraction]], pydantic.Field(min_length=1)
  ]


def draw_mask(strokes: Sequence[Stroke], size: tuple[int, int]) -> Image.Image:
  """Returns a mask of `size` (width, height) that is white under `strokes`."""
  mask = Image.new('L', size)
  canvas = ImageDraw.Draw(mask)
  scale = max(size)
  for stroke in strokes:
    # Pillow's coordinates are pixel indices, so they refer to pixel centers.
    points = [
      (round(x * scale - 0.5), round(y * scale - 0.5)) for x, y in stroke.points
    ]
    width = max(1, round(stroke.width * scale))
    canvas.line(points, 255, width)
    canvas.point(points, 255)
    for point in points:
      canvas.circle(point, (width - 1) / 2, 255)
  return mask
