import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import official_bar
from official_bar.configs.parsing import schema
from official_bar.modeling import deblocking
from official_bar.weights import model_directory
from tests import fixtures


def test_patch_grid_is_removed_and_edges_stay_sharp():
  clean = np.full([1, 24, 24, 4], -0.5, np.float32)
  clean[:, 7:18, 5:19] = 0.5
  error = np.random.default_rng(0).normal(0, 0.02, [4, 4, 4]).astype('f')
  grid = np.tile(error - error.mean((0, 1)), [6, 6, 1])

  actual = deblocking.deblock_pixels(clean + grid, 0.05)

  assert np.std(actual - clean) < np.std(grid) / 4
  assert np.abs(actual - clean).max() < np.abs(grid).max() / 2


@given(
  seed=st.integers(0, 2**32),
  sigma=st.floats(0, 1),
  size=st.integers(3, 9),
  channels=st.integers(3, 4),
)
def test_filter_keeps_the_range_and_commutes_with_flips(
  seed, sigma, size, channels
):
  shape = 2, size, size, channels
  pixels = np.random.default_rng(seed).uniform(-0.2, 0.2, shape).astype('f')

  actual = np.asarray(deblocking.deblock_pixels(pixels, sigma))

  assert np.all(actual.max((1, 2)) <= pixels.max((1, 2)) + 1e-6)
  assert np.all(actual.min((1, 2)) >= pixels.min((1, 2)) - 1e-6)
  flipped = deblocking.deblock_pixels(pixels[::-1, ::-1, ::-1], sigma)
  np.testing.assert_allclose(flipped, actual[::-1, ::-1, ::-1], atol=1e-5)


@pytest.mark.parametrize('xla', [False, True])
def test_config_key_smooths_decoded_images_and_keeps_the_tokens(tmp_path, xla):
  path = fixtures.write_model(tmp_path)
  plain = official_bar.load(path, xla=xla)
  bits = plain.sample_bits([0, 1])
  model_directory.write_config(
    path, schema.replace(plain.config, {'tokenizer': {'deblocking': 0.5}})
  )

  filtered = official_bar.load(path, xla=xla)

  before, after = (
    np.abs(np.diff(model.decode(bits).astype(int), axis=1)).mean()
    for model in (plain, filtered)
  )
  assert after < 0.8 * before
  assert (
    filtered.directory.get_tokenizer_fingerprint()
    == plain.directory.get_tokenizer_fingerprint()
  )
  assert filtered.fingerprint != plain.fingerprint
