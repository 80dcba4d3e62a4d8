import io

import numpy as np
import pytest
from PIL import Image, ImageSequence

from official_bar.utils import image_io

RGBA = np.random.default_rng(0).integers(256, size=(3, 4, 4, 4), dtype=np.uint8)


@pytest.mark.parametrize('images', [RGBA[..., 0], RGBA[..., :1]])
def test_grid_of_grayscale_images_is_rgb(images):
  grid = image_io.make_grid(images)

  np.testing.assert_array_equal(grid[:, 6:10], RGBA[1, ..., :1].repeat(3, 2))


def test_grid_keeps_alpha_under_opaque_captions():
  grid = image_io.make_grid(RGBA, captions=['a', 'two\nlines'])

  np.testing.assert_array_equal(grid[16::21, :84:21], RGBA[0])
  assert (grid[:16, :84, 3] == 255).all() and not grid[:, 84:86].any()


def test_gif_keeps_each_frame_and_its_transparency():
  with Image.open(io.BytesIO(image_io.encode_gif(RGBA))) as gif:
    frames = np.stack([x.convert('RGBA') for x in ImageSequence.Iterator(gif)])

  is_opaque = RGBA[..., 3] >= 128
  np.testing.assert_array_equal(frames[..., 3] == 255, is_opaque)
  np.testing.assert_array_equal(frames[is_opaque, :3], RGBA[is_opaque, :3])
