"""VGG16's features, and the LPIPS and Gram distances between them."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from official_bar.modeling import layers, resize_matrices, vit
from official_bar.modeling.losses import pixel_losses
from official_bar.modeling.pretrained_vit import normalize_for_imagenet

DEPTHS = (2, 2, 3, 3, 3)
WIDTHS = (64, 128, 256, 512, 512)


class VGG(layers.Layer):
  """The convolutions of VGG16."""

  def __init__(self) -> None:
    super().__init__('vgg')
    self.stages: list[list[tuple[tf.Variable, tf.Variable]]] = []
    inputs = 3
    for i, (depth, width) in enumerate(zip(DEPTHS, WIDTHS, strict=True)):
      stage = []
      for j in range(depth):
        path = f'stage_{i}/conv_{j}'
        kernel = self.create_weight(f'{path}/kernel', [3, 3, inputs, width])
        stage.append((kernel, self.create_weight(f'{path}/bias', [width])))
        inputs = width
      self.stages.append(stage)

  def call(self, pixels: tf.Tensor) -> list[list[tf.Tensor]]:
    """Returns the ReLU outputs of each stage, for pixels [B, H, H, 3]."""
    x, outputs = normalize_for_imagenet(pixels), []
    for i, stage in enumerate(self.stages):
      x, relus = _max_pool(x) if i else x, []
      for kernel, bias in stage:
        x = tf.nn.relu(self.conv(x, kernel) + bias)
        relus.append(x)
      outputs.append(relus)
    return outputs

  def compute_lpips(
    self,
    real: tf.Tensor,
    fake: tf.Tensor,
    channel_weights: Sequence[np.ndarray],
  ) -> tf.Tensor:
    """Returns LPIPS [B], given each stage's `channel_weights`."""

    def normalize(x: tf.Tensor) -> tf.Tensor:
      return tf.math.l2_normalize(x, -1, epsilon=1e-20)

    return sum(
      pixel_losses.reduce_per_image(
        tf.reduce_sum(
          tf.square(normalize(a[-1]) - normalize(b[-1])) * weights, -1
        )
      )
      for a, b, weights in zip(
        self(real), self(fake), channel_weights, strict=True
      )
    )

  def compute_gram_distance(
    self, real: tf.Tensor, fake: tf.Tensor, size: int
  ) -> tf.Tensor:
    """Returns the Gram distance [B], with both resized to `size`."""

    def compute_distance(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
      difference = self._compute_gram_matrix(a) - self._compute_gram_matrix(b)
      return pixel_losses.reduce_per_image(tf.square(difference))

    matrix = resize_matrices.build_bilinear_matrix(real.shape[1], size)
    features = [self(vit.resize_grid(x, matrix)) for x in (real, fake)]
    total = 0.0
    for a, b in zip(*features, strict=True):
      # The authors' ReLUs work in place, so each convolution's output is
      # also that of its ReLU.
      total += 2 * sum(map(compute_distance, a, b))
      total += compute_distance(_max_pool(a[-1]), _max_pool(b[-1]))
    return total

  def _compute_gram_matrix(self, x: tf.Tensor) -> tf.Tensor:
    _, height, width, channels = x.shape
    # Scaled before the matmul, whose sums would overflow float16.
    x = tf.reshape(x, [-1, height * width, channels])
    x = tf.transpose(x, [0, 2, 1]) / math.sqrt(height * width * channels)
    return self.matmul(x, x, transpose_b=True)


def _max_pool(x: tf.Tensor) -> tf.Tensor:
  return tf.nn.max_pool2d(x, 2, 2, 'VALID')
