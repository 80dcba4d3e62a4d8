import io

import numpy as np
import pytest
from PIL import Image, ImageFilter

from official_bar import BarError
from official_bar.data import images
from official_bar.inference import mask_parsing
from tests.data import writers as w

HOLE = np.zeros((48, 64), bool)
HOLE[:16, 16:48] = True
_COARSE = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
PHOTO = np.asarray(Image.fromarray(_COARSE).resize((64, 48)))
DRAWING = np.where(PHOTO[..., :1] > 127, 255, 0).astype(np.uint8).repeat(3, 2)
ALPHA = HOLE.astype(np.uint8) * 255


def paint_hole(color, background, hole=HOLE):
  return np.where(hole[..., None], color, background).astype(np.uint8)


def parse_encoded_mask(mask, image=PHOTO, **options):
  content = io.BytesIO(w.encode_image(mask, **options))
  pixels = np.asarray(images.read_full_image(Image.open(content)))
  return mask_parsing.parse_mask(pixels, image, 'The mask')


TWO_COLORS = paint_hole([255, 255, 0], [0, 0, 0])
TWO_COLORS[:16, 16:24] = 0, 100, 0
KINDS = {
  'white': ALPHA,
  'one bit': HOLE,
  '0 and 1': HOLE.astype(np.uint8),
  '0 and 1, deep': HOLE.astype(np.uint16),
  'dark gray': ALPHA // 4,
  'red': paint_hole([255, 0, 0], [0, 0, 0]),
  'navy': paint_hole([0, 0, 128], [0, 0, 0]),
  'two colors': TWO_COLORS,
  'red on white': paint_hole([255, 0, 0], [255, 255, 255]),
  'a color map': paint_hole([253, 231, 36], [68, 1, 84]),
  'red on the image': paint_hole([255, 0, 0], PHOTO),
  'white on the image': paint_hole([255, 255, 255], PHOTO),
  'white on solid black': paint_hole([255] * 4, [0, 0, 0, 255]),
  'white on a transparent layer': paint_hole([255] * 4, [255, 255, 255, 0]),
  'black on a transparent layer': paint_hole([0, 0, 0, 255], [0] * 4),
  'faint red on a transparent layer': paint_hole([255, 0, 0, 80], [0] * 4),
  'erased from black': paint_hole([0] * 4, [0, 0, 0, 255]),
  'erased from the image': np.dstack([PHOTO, ~ALPHA]),
  'smaller': ALPHA[::4, ::4],
  'larger': ALPHA.repeat(3, 0).repeat(3, 1),
  'another shape': ALPHA.repeat(3, 1),
}


@pytest.mark.parametrize('kind', KINDS)
def test_every_kind_of_mask_selects_the_hole(kind):
  np.testing.assert_equal(parse_encoded_mask(KINDS[kind]), HOLE)


def test_hole_erased_in_a_black_and_white_image_is_selected():
  erased = np.dstack([DRAWING, ~ALPHA])
  np.testing.assert_equal(parse_encoded_mask(erased, DRAWING), HOLE)


@pytest.mark.parametrize('kind', ['white', 'red', 'red on the image'])
def test_jpeg_noise_selects_nothing_far_from_the_strokes(kind):
  selected = parse_encoded_mask(KINDS[kind], format='JPEG')
  assert selected[:15, 17:47].all()
  assert (
    not selected[18:].any()
    and selected[:, :14].sum() + selected[:, 50:].sum() == 0
  )


def test_jpeg_with_a_uniform_background_is_not_taken_as_lossless():
  screenshot = np.pad(PHOTO, [(0, 96), (0, 128), (0, 0)], constant_values=255)
  hole = np.pad(HOLE, [(0, 96), (0, 128)])
  selected = parse_encoded_mask(
    paint_hole([255, 0, 0], screenshot, hole), screenshot, format='JPEG'
  )
  assert selected[:15, 17:47].all() and not selected[18:46, :62].any()


def test_soft_edge_is_thresholded_at_its_midpoint():
  soft = Image.fromarray(ALPHA).filter(ImageFilter.GaussianBlur(2))
  np.testing.assert_equal(parse_encoded_mask(soft)[4], HOLE[4])


def test_thin_stroke_survives_downsampling():
  stroke = np.zeros((480, 640), np.uint8)
  stroke[:, 101] = 255
  assert np.flatnonzero(parse_encoded_mask(stroke).all(0)).tolist() == [10]


@pytest.mark.parametrize(
  ('mask', 'message'),
  [
    (0 * ALPHA, 'selects nothing'),
    (0 * ALPHA + 12, 'selects nothing'),
    (paint_hole([255, 255, 255, 0], [255, 255, 255, 0]), 'selects nothing'),
    (PHOTO, 'selects nothing'),
    (~PHOTO[::-1], 'another image'),
    (PHOTO[::-1, :, 0], 'another image'),
    (
      paint_hole([255, 255, 255, 0], [255] * 4),
      'opaque part or its transparent part',
    ),
  ],
)
def test_empty_or_ambiguous_mask_is_rejected(mask, message):
  with pytest.raises(BarError, match=message):
    parse_encoded_mask(mask)
