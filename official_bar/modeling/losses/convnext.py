"""The ConvNeXt classifier, and the distance between its logits."""

from collections.abc import Sequence

import tensorflow as tf
from PIL import Image

from official_bar.modeling import layers, vit
from official_bar.modeling.losses import pixel_losses
from official_bar.modeling.pretrained_vit import normalize_for_imagenet

_EPSILON = 1e-6


class Block(layers.Layer):
  """A residual block over [B, H, W, width]."""

  def __init__(self, path: str, width: int):
    super().__init__(path)
    self.kernel = self.create_weight('conv/kernel', [7, 7, 1, width])
    self.bias = self.create_weight('conv/bias', [width], 'zeros')
    self.norm = layers.LayerNorm(f'{path}/norm', width, _EPSILON)
    self.dense_1 = layers.Dense(f'{path}/dense_1', width, 4 * width)
    self.dense_2 = layers.Dense(f'{path}/dense_2', 4 * width, width)
    self.scale = self.create_weight('scale', [width], 'ones')

  def call(self, x: tf.Tensor) -> tf.Tensor:
    # Not `self.conv`: a grouped convolution has no gradient on a CPU.
    kernel = tf.transpose(self.kernel, [0, 1, 3, 2])
    y = tf.nn.depthwise_conv2d(x, kernel, [1, 1, 1, 1], 'SAME') + self.bias
    y = self.norm(y)
    return x + self.dense_2(tf.nn.gelu(self.dense_1(y))) * self.scale


class Stage(layers.Layer):
  """Downsamples by merging patches, then applies blocks."""

  def __init__(
    self, path: str, inputs: int, width: int, depth: int, is_stem: bool
  ):
    super().__init__(path)
    self.is_stem, self.stride = is_stem, 4 if is_stem else 2
    self.merge = layers.Dense(f'{path}/merge', self.stride**2 * inputs, width)
    self.norm = layers.LayerNorm(
      f'{path}/norm', width if is_stem else inputs, _EPSILON
    )
    self.blocks = [Block(f'{path}/block_{i}', width) for i in range(depth)]

  def call(self, x: tf.Tensor) -> tf.Tensor:
    x = (
      self.norm(self._merge_patches(x))
      if self.is_stem
      else self._merge_patches(self.norm(x))
    )
    for block in self.blocks:
      x = block(x)
    return x

  def _merge_patches(self, x: tf.Tensor) -> tf.Tensor:
    grid_size = x.shape[1] // self.stride
    cropped = x[:, : grid_size * self.stride, : grid_size * self.stride]
    x = self.merge(layers.to_patches(cropped, self.stride))
    return tf.reshape(x, [-1, grid_size, grid_size, x.shape[-1]])


class ConvNeXt(layers.Layer):
  """Maps pixels [B, H, H, 3] in [-1, 1] to logits [B, classes]."""

  def __init__(
    self, widths: Sequence[int], depths: Sequence[int], num_classes: int
  ):
    super().__init__('convnext')
    self.stages = [
      Stage(f'convnext/stage_{i}', *sizes, is_stem=i == 0)
      for i, sizes in enumerate(zip([3, *widths], widths, depths, strict=False))
    ]
    self.norm = layers.LayerNorm('convnext/norm', widths[-1], _EPSILON)
    self.head = layers.Dense('convnext/head', widths[-1], num_classes)

  def call(self, pixels: tf.Tensor) -> tf.Tensor:
    x = normalize_for_imagenet(pixels)
    for stage in self.stages:
      x = stage(x)
    return self.head(self.norm(tf.reduce_mean(x, [1, 2])))

  def compute_distance(
    self, real: tf.Tensor, fake: tf.Tensor, size: int
  ) -> tf.Tensor:
    """Returns the logits' mean squared difference [B], at `size` pixels."""
    matrix = vit.build_resize_matrix(
      real.shape[1], size, Image.Resampling.BICUBIC
    )
    a, b = (self(vit.resize_grid(x, matrix)) for x in (real, fake))
    return pixel_losses.reduce_per_image(tf.square(a - b))
