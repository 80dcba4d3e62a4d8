import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st
from scipy import ndimage

from official_bar.modeling import random, resize_matrices, vit
from official_bar.modeling.losses import discriminator, pixel_losses
from official_bar.weights import pretrained
from tests import fixtures

SIZES = st.integers(1, 40)


def make_noise(*shape, seed=0):
  return np.float32(np.random.default_rng(seed).uniform(-1, 1, shape))


@hypothesis.given(SIZES, SIZES)
def test_resize_preserves_constants_and_is_identity_at_equal_size(
  input_size, output_size
):
  for resize in (
    resize_matrices.build_bilinear_matrix,
    resize_matrices.build_bicubic_matrix,
    resize_matrices.build_area_matrix,
  ):
    np.testing.assert_allclose(
      resize(input_size, output_size).sum(1), 1, atol=1e-6
    )
    np.testing.assert_allclose(
      resize(input_size, input_size), np.eye(input_size), atol=1e-6
    )


@hypothesis.given(SIZES, SIZES)
def test_bilinear_matrix_matches_tensorflow(input_size, output_size):
  image = make_noise(1, input_size, input_size, 2)
  np.testing.assert_allclose(
    vit.resize_grid(
      image, resize_matrices.build_bilinear_matrix(input_size, output_size)
    ),
    tf.image.resize(image, [output_size, output_size]),
    atol=2e-5,
  )


def test_adaptive_pooling_counts_shared_pixel_fully():
  np.testing.assert_allclose(
    resize_matrices.build_area_matrix(5, 3) @ [1, 2, 4, 8, 16],
    [3 / 2, 14 / 3, 12],
    rtol=1e-6,
  )


def test_view_is_any_crop_or_pooled_image():
  image = make_noise(2, 6, 6, 3)
  views = {
    (y, x): image[:, y : y + 4, x : x + 4] for y in range(3) for x in range(3)
  }
  views['pooled'] = vit.resize_grid(
    image, resize_matrices.build_area_matrix(6, 4)
  )
  view = tf.function(lambda key: discriminator.sample_view(image, 4, key))

  sampled_names = []
  for key in random.make_keys(0, tf.range(200)):
    actual = view(key)
    [name] = [n for n, v in views.items() if np.allclose(actual, v, atol=1e-6)]
    sampled_names.append(name)

  assert set(sampled_names) == set(views)
  assert 80 < sampled_names.count('pooled') < 120


def test_spectral_conv_is_circular_and_normalized():
  conv = discriminator.SpectralConv('conv', 3, 4, 9)
  kernel, x = conv.kernel.numpy()[0], make_noise(2, 3, 3)
  for _ in range(300):
    conv.vector.assign(conv.run_power_iteration()[0])

  sigma = np.linalg.norm(kernel.reshape(-1, 4), 2)
  expected = sum(np.roll(x, 4 - i, 1) @ kernel[i] for i in range(9)) / sigma
  np.testing.assert_allclose(conv(x), expected + conv.bias, atol=1e-3)


def test_gradient_passes_through_spectral_norm():
  conv = discriminator.SpectralConv('conv', 3, 4, 1)
  before = conv.vector.numpy()
  with tf.GradientTape() as tape:
    loss = tf.reduce_sum(conv(make_noise(2, 5, 3)) ** 2)
  gradient = tape.gradient(loss, conv.kernel)

  # Scaling the kernel changes nothing, so its gradient is orthogonal to it.
  assert abs(np.vdot(gradient, conv.kernel)) < 1e-4 < np.abs(gradient).max()
  np.testing.assert_array_equal(conv.vector, before)


def test_discriminator_reads_expected_blocks_and_normalizes_by_group():
  heads = fixtures.randomize_weights(discriminator.Discriminator(4, 12, 2))
  states = list(make_noise(13, 4, 6, 4))
  full_batch = heads(states)

  assert heads.layer_indices == (0, 3, 6, 9, 12)
  assert full_batch.shape == (4, 25)
  np.testing.assert_allclose(
    heads([x[2:] for x in states]), full_batch[2:], atol=1e-5
  )
  regrouped = heads([x[1:3] for x in states])
  assert not np.allclose(regrouped, full_batch[1:3], atol=1e-3)


def test_convnext_distance_is_per_image_and_has_a_gradient(parts):
  network = pretrained.load_convnext(parts['convnext'])
  real = make_noise(2, 40, 40, 3)
  fake = tf.stack([real[0], -real[1]])
  with tf.GradientTape() as tape:
    tape.watch(fake)
    distance = network.compute_distance(real, fake, 36)

  assert distance[0] < 1e-10 < distance[1]
  assert np.abs(tape.gradient(distance, fake)[1]).max() > 0


@pytest.mark.parametrize('size', [4, 20])
def test_pixel_scores_follow_their_definitions(size):
  real = make_noise(2, size, size, 3)
  fake = real / 2 + make_noise(2, size, size, 3, seed=1) / 4
  a, b = (np.float64(real) + 1) / 2, (np.float64(fake) + 1) / 2

  def blur(x):
    return ndimage.gaussian_filter(x, 1.5, mode='mirror', radius=5, axes=(1, 2))

  means, squares = blur(a) * blur(b), blur(a) ** 2 + blur(b) ** 2
  ssim = (2 * means + 1e-4) * (2 * (blur(a * b) - means) + 9e-4)
  ssim /= (squares + 1e-4) * (blur(a**2 + b**2) - squares + 9e-4)
  mse = np.mean((a - b) ** 2, (1, 2, 3))
  expected = {
    'mae': np.mean(abs(a - b), (1, 2, 3)),
    'mse': mse,
    'psnr': -10 * np.log10(mse),
    'ssim': ssim.mean((1, 2, 3)),
  }
  scores = pixel_losses.compute_pixel_scores(
    tf.constant(real), tf.constant(fake)
  )
  for name, value in expected.items():
    np.testing.assert_allclose(scores[name], value, rtol=1e-4)


def test_bit_usage_is_fraction_of_varying_bits():
  assert pixel_losses.compute_bit_usage(
    np.array([0.5, 0.5, 0, 1])
  ) == pytest.approx(0.5)
