"""Computes the style vectors on which a generator trains.

A style vector summarizes an image in its first principal components. They are
whitened within the image's class, so sampling can draw them from N(0, I).
Guidance then sharpens a sample toward its own style, and not toward the most
typical image of its class.

Axes: n examples, F features, Z = `style_width`.
"""

import functools

import numpy as np
import tensorflow as tf

from official_bar.configs import models
from official_bar.modeling import generator, random

_MAX_EXAMPLE_COUNT, _MAX_FEATURE_VALUES = 8192, 2**26
_POWER_ITERATIONS = 6
# The standard deviation of styles in training. Sampling's is 1, which avoids
# the extremes, as the truncation trick of GANs does.
STANDARD_DEVIATION = 1.1


def get_example_count(config: models.Generator) -> int:
  """Returns how many examples a `StyleEncoder` should get at most."""
  return min(
    _MAX_EXAMPLE_COUNT, _MAX_FEATURE_VALUES // config.style_feature_count + 2
  )


def compute_features(bits: tf.Tensor, config: models.Generator) -> tf.Tensor:
  """Maps `bits` [n, cells, bits] to features [n, F].

  They are the bits, for the layout, and the Hamming distances between adjacent
  cells, for the amount of texture.
  """
  size, count = config.grid_size, bits.shape[0]
  grid = tf.reshape(tf.cast(bits, tf.float32), [count, size, size, config.bits])
  distances = [
    tf.reduce_sum(tf.abs(difference), -1) / config.bits**0.5
    for difference in (
      grid[:, 1:] - grid[:, :-1],
      grid[:, :, 1:] - grid[:, :, :-1],
    )
  ]
  return tf.concat([tf.reshape(x, [count, -1]) for x in (grid, *distances)], 1)


def compute_basis(features: np.ndarray, width: int) -> np.ndarray:
  """Returns [F, width]: the principal axes of `features` [n, F].

  They are scaled so that the projections have a total variance of 1, divided
  in proportion to the singular values. Axes beyond the data's rank are zero.
  """
  centered = features - features.mean(0)
  # Randomized SVD. scipy's `svds` fails where the rank is below `width`.
  subspace = np.random.default_rng(0).random([len(centered), 2 * width], 'f')
  for _ in range(_POWER_ITERATIONS):
    subspace = np.linalg.qr(centered @ (centered.T @ subspace)).Q
  _, values, axes = np.linalg.svd(subspace.T @ centered, full_matrices=False)
  rank = min(int(np.sum(values > 1e-3 * values[0])), width)
  scales = np.sqrt(len(centered) / (values[:rank] * values[:rank].sum()))
  return np.pad(axes[:rank].T * scales, [(0, 0), (0, width - rank)])


class StyleEncoder:
  """Maps an image's bits and class to a style vector."""

  def __init__(
    self,
    model: generator.Generator,
    bits: np.ndarray,
    labels: np.ndarray,
    noise: float,
  ):
    """Initializes the encoder.

    Args:
      model: The generator. It stores the basis, so that a style keeps its
        meaning in fine-tuning and distillation.
      bits: uint8 [n, cells, bits], a sample of the training images.
      labels: [n] their labels.
      noise: The norm of the noise on the projections.
    """
    assert model.backbone.conditioning is not None
    self._config = model.config
    self._basis = model.backbone.conditioning.style_basis
    self._bits, self._labels = bits, labels
    self._noise_variance = noise**2 / model.config.style_width

  def _compute_example_features(self) -> np.ndarray:
    return compute_features(tf.constant(self._bits), self._config).numpy()

  def initialize_basis(self) -> None:
    """Sets the model's basis to the principal axes of the examples."""
    features = self._compute_example_features()
    self._basis.assign(compute_basis(features, self._config.style_width))

  @functools.cached_property
  def _class_statistics(self) -> tuple[np.ndarray, np.ndarray]:
    """The means [C, Z] and whitening matrices [C, Z, Z] of noisy projections.

    They are computed when the first step is traced: only then has either driver
    restored the basis. A class without examples gets those of all examples.
    """
    with tf.init_scope():
      projections = self._compute_example_features() @ self._basis.numpy()
    means, covariances = [], []
    for label in range(self._config.num_classes):
      rows = projections[self._labels == label]
      rows = rows if len(rows) else projections
      means.append(rows.mean(0))
      covariances.append(np.atleast_2d(np.cov(rows.T, bias=True)))
    values, axes = np.linalg.eigh(covariances)
    scales = (np.maximum(values, 0) + self._noise_variance)[:, None] ** -0.5
    scales *= STANDARD_DEVIATION
    return np.array(means, 'f'), (axes * scales @ axes.mT).astype('f')

  def encode(
    self, bits: tf.Tensor, labels: tf.Tensor, keys: tf.Tensor
  ) -> tf.Tensor:
    """Returns [B, Z] for `bits` [B, cells, bits], `labels` and RNG `keys`."""
    means, matrices = (tf.gather(x, labels) for x in self._class_statistics)
    projections = tf.matmul(compute_features(bits, self._config), self._basis)
    noise = random.normal(random.fold(keys, 'style_noise'), means.shape[1:])
    return tf.linalg.matvec(
      matrices, projections - means + self._noise_variance**0.5 * noise
    )
