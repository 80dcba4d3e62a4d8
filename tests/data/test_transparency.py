"""RGBA crops, the detection of transparency, and background colors."""

import numpy as np
import pytest
from PIL import Image

from official_bar import BarError, data
from official_bar.data import image_arrays
from tests.data import writers as w

RGBA = np.random.default_rng(0).integers(0, 256, (8, 8, 4), np.uint8)
SHAPE = np.pad(np.full((4, 4), 255, np.uint8), 2)
WHITE_ICON = np.dstack([np.full((8, 8, 3), 255, np.uint8), SHAPE])


@pytest.fixture
def open_images(tmp_path):
  def open_images(images, suffix=''):
    files = {f'{i:03d}.png': image for i, image in enumerate(images)}
    return data.open_source(w.write_files(tmp_path / 'data', files) + suffix)

  return open_images


def read_crops(source, size=8, channels=3):
  return next(data.iterate_images(source, size, 64, channels=channels))


def test_rgba_crops_keep_straight_alpha(open_images):
  source = open_images([RGBA, RGBA[..., :3]])
  batch = w.read_all_examples(source, data.Crop(8, channels=4))
  opaque = np.dstack([RGBA[..., :3], SHAPE | 255])
  np.testing.assert_equal(batch['image'], [RGBA, opaque])


def test_resizing_does_not_mix_in_hidden_colors(open_images):
  icon = np.where(SHAPE[..., None], [255, 0, 0, 255], [0, 255, 0, 0])
  (crop,) = read_crops(open_images([icon.astype(np.uint8)]), 5, channels=4)
  assert len(np.unique(crop[..., 3])) > 2
  assert not crop[crop[..., 3] > 0, 1].any()


def test_rgba_padding_is_transparent(open_images):
  source = open_images([RGBA[2:6]], '::square=pad')
  (crop,) = read_crops(source, channels=4)
  np.testing.assert_equal(crop, np.pad(RGBA[2:6], [(2, 2), (0, 0), (0, 0)]))


@pytest.mark.parametrize(
  ('images', 'suffix', 'expected'),
  [
    ([RGBA] + [RGBA[..., :3]] * 9, '', True),
    ([Image.fromarray(WHITE_ICON).quantize(2)], '', True),
    ([RGBA] + [RGBA[..., :3]] * 120, '', False),
    ([RGBA | np.uint8([0, 0, 0, 255])], '', False),
    ([RGBA], '::background=white', False),
  ],
)
def test_has_transparency(open_images, images, suffix, expected):
  source = open_images(map(w.encode_image, images), suffix)
  assert data.has_transparency(source) == expected


@pytest.mark.parametrize(
  ('suffix', 'color'),
  [('', (255, 255, 255)), ('::background=#336699', (0x33, 0x66, 0x99))],
)
def test_rgb_crops_are_composited(open_images, suffix, color):
  alpha = RGBA[..., 3:] / 255
  expected = np.rint(RGBA[..., :3] * alpha + np.array(color) * (1 - alpha))
  np.testing.assert_equal(read_crops(open_images([RGBA], suffix))[0], expected)
  np.testing.assert_equal(image_arrays.composite_pixels(RGBA, color), expected)


def test_white_icon_is_composited_over_black(open_images, caplog):
  crops = read_crops(open_images([WHITE_ICON]))
  np.testing.assert_equal(crops[0], np.dstack([SHAPE] * 3))
  assert caplog.text.count('over black') == 1


@pytest.mark.parametrize(
  ('image', 'suffix', 'message'),
  [
    (WHITE_ICON, '::background=white', 'blank over the background #ffffff'),
    (WHITE_ICON & 0, '', 'fully transparent'),
  ],
)
def test_blank_images_are_rejected(open_images, image, suffix, message):
  with pytest.raises(BarError, match=message):
    read_crops(open_images([image] * 3, suffix))


def test_background_is_part_of_content_hash_and_token_cache(
  open_images, tmp_path
):
  black, gray = (
    open_images([RGBA], f'::background={name}') for name in ('black', 'gray')
  )
  assert data.compute_content_hash(black) != data.compute_content_hash(gray)
  w.write_cache(black.spec, tmp_path / 'tokens')
  with pytest.raises(BarError, match='other data'):
    w.write_cache(gray.spec, tmp_path / 'tokens')
