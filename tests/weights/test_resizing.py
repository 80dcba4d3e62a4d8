import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import official_bar
from official_bar.modeling import tokenizer
from official_bar.weights import model_directory, resizing
from tests.export import exports


@pytest.fixture(scope='module')
def source(tmp_path_factory):
  """An RGBA model of 24 px, with overlapping patches of 4 px."""
  # Only the pretrained base is resized, and it has no styles.
  path = tmp_path_factory.mktemp('source')
  exports.write_source_model(path, style_width=0)
  model = model_directory.ModelDirectory(path)
  assert model.tokenizer_config.position_grid != 6
  return model


def write_resized(source, path, image_size, channels):
  config = resizing.resize_config(source.config, image_size, channels)
  for part, arrays in resizing.resize_weights(source, config).items():
    model_directory.write_weights(path, part, arrays)
  model_directory.write_config(path, config)
  return model_directory.ModelDirectory(path)


def test_rgb_encoder_equals_the_rgba_one_on_opaque_images(source, tmp_path):
  images = np.random.default_rng(0).integers(256, size=(3, 24, 24, 4))
  images[..., 3] = 255

  rgb = write_resized(source, tmp_path, 24, 3)

  np.testing.assert_allclose(
    rgb.load_encoder()(tokenizer.to_pixels(images[..., :3])),
    source.load_encoder()(tokenizer.to_pixels(images)),
    atol=1e-5,
  )


def test_rgb_decoder_is_exact_if_color_needs_three_channels(source, tmp_path):
  rgba = write_resized(source, tmp_path / 'rgba', 24, 4)
  arrays = {x: rgba.read('tokenizer', x) for x in rgba.get_shapes('tokenizer')}
  conv = arrays['decoder/conv/kernel']
  conv[:, :, 0, :3] = conv[:, :, 1, :3] - 2 * conv[:, :, 3, :3]
  model_directory.write_weights(rgba.path, 'tokenizer', arrays)
  rgba = model_directory.ModelDirectory(rgba.path)
  codes = np.float32(np.random.default_rng(0).choice([-1, 1], (2, 36, 6)))

  rgb = write_resized(rgba, tmp_path / 'rgb', 24, 3)

  np.testing.assert_allclose(
    rgb.load_decoder()(codes)[0],
    rgba.load_decoder()(codes)[0][..., :3],
    atol=1e-4,
  )


def test_resized_model_samples_at_its_size(source, tmp_path):
  write_resized(source, tmp_path, 12, 3)

  assert official_bar.load(tmp_path, False).sample([0]).shape == (1, 12, 12, 3)


@hypothesis.settings(max_examples=10)
@hypothesis.given(st.integers(1, 12))
def test_positions_are_interpolated_after_the_prefix(source, grid_size):
  config = resizing.resize_config(source.config, 4 * grid_size, 4)
  name = 'backbone/input/own_positions'
  old = source.read('generator', name)

  new = resizing.resize_weights(source, config)['generator'][name]

  np.testing.assert_array_equal(new[: -(grid_size**2)], old[:-36])
  cells = new[-(grid_size**2) :]
  assert np.all(cells >= old[-36:].min(0) - 1e-6)
  assert np.all(cells <= old[-36:].max(0) + 1e-6)
  assert np.array_equal(new, old) == (grid_size == 6)
