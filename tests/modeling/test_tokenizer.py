import numpy as np
import pytest
import tensorflow as tf
from scipy import signal

from official_bar.configs.parsing import schema
from official_bar.modeling import tokenizer
from official_bar.modeling.losses import pixel_losses
from tests import fixtures


@pytest.mark.parametrize('overlap', [1, 3])
def test_overlapping_cells_are_a_strided_convolution(overlap):
  config = schema.replace(
    fixtures.make_tokenizer_config(), {'overlap': overlap}
  )
  encoder, window = tokenizer.Encoder(config), config.window
  pixels = tf.random.stateless_normal([2, 16, 16, 3], [0, 0])
  kernel = tf.reshape(encoder.embedding.patches.kernel, [window, window, 3, -1])
  padding = [[0, 0], *[[overlap] * 2] * 2, [0, 0]]
  cells = tf.nn.conv2d(pixels, kernel, config.patch_size, padding)
  positions = encoder.embedding(tf.zeros([1, 4 * window, 4 * window, 3]))

  expected, _ = encoder.vit(tf.reshape(cells, [2, 16, -1]) + positions)

  np.testing.assert_allclose(
    encoder.compute_features(pixels), expected, atol=1e-5
  )


def test_clipping_applies_only_to_overshoot_of_saturated_values():
  real, fake = [1.0, -1.0, 1.0, 0.5, -1.0], [1.5, -2.0, 0.5, 3.0, 2.0]

  actual = pixel_losses.clip_saturated_pixels(
    tf.constant(real), tf.constant(fake)
  )

  assert actual.numpy().tolist() == [1.0, -1.0, 0.5, 3.0, 2.0]


def test_texture_loss_prefers_other_detail_to_none():
  real, other = (
    tf.random.stateless_normal([1, 16, 16, 3], [0, n]) for n in (0, 1)
  )

  losses = [
    pixel_losses.compute_texture_loss(real, x) for x in (real, other, 0 * real)
  ]

  assert losses[0] == 0 and losses[1] < losses[2] / 2


def test_texture_loss_follows_its_definition():
  real, fake = np.random.default_rng(0).normal(size=[2, 2, 9, 9, 4])

  def compute_contrast(x):
    gradients = [np.diff(x, axis=2)[:, 1:], np.diff(x, axis=1)[:, :, 1:]]
    box = np.full([1, 3, 3, 1], 1 / 9)
    squares = np.square(np.concatenate(gradients, -1))
    return np.sqrt(signal.convolve(squares, box, 'valid') + 1e-4)

  actual = pixel_losses.compute_texture_loss(np.float32(real), np.float32(fake))

  expected = np.abs(compute_contrast(real) - compute_contrast(fake))
  np.testing.assert_allclose(actual, expected.mean((1, 2, 3)), rtol=1e-5)


def test_rgba_round_trips_for_every_value_and_alpha():
  value, alpha = np.mgrid[:256, :256].astype(np.uint8)
  images = np.stack([value, 255 - value, value // 2, alpha], -1)

  pixels = tokenizer.to_pixels(images)

  expected = np.where(alpha[..., None] == 0, 0, images)
  np.testing.assert_array_equal(tokenizer.to_images(pixels), expected)
  opacity = alpha[..., None] / 255
  np.testing.assert_allclose(
    (tokenizer.composite_over_white(pixels) + 1) * 127.5,
    images[..., :3] * opacity + 255 * (1 - opacity),
    atol=1e-3,
  )


def test_rgba_bits_ignore_color_of_transparent_pixels():
  model = fixtures.make_tiny_tokenizer(channels=4, overlap=1)
  images = np.random.default_rng(0).integers(0, 256, [2, 16, 16, 4], np.uint8)
  images[:, :8, :, 3] = 0
  recolored, opaque = images.copy(), images.copy()
  recolored[:, :8, :, :3], opaque[..., 3] = 7, 255

  bits = model.encoder.encode(images).numpy()

  np.testing.assert_array_equal(model.encoder.encode(recolored), bits)
  assert np.any(model.encoder.encode(opaque) != bits)
  assert model.decoder.decode(bits).shape == images.shape
