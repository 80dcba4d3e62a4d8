import numpy as np
import pytest
from PIL import Image


@pytest.fixture(scope='session')
def images_with_split(tmp_path_factory):
  """Smooth color images: 16 to train on, and 16 in `val`."""
  root, rng = (
    tmp_path_factory.mktemp('images_with_split'),
    np.random.default_rng(0),
  )
  for i in range(32):
    directory = root / ('train' if i < 16 else 'val') / 'blurs'
    directory.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(rng.integers(0, 256, [2, 2, 3], np.uint8))
    image.resize((40, 40)).save(directory / f'{i}.png')
  return root
