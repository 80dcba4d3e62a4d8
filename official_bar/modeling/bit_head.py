"""The head that predicts a token's masked bits from its condition."""

import math

import tensorflow as tf

from official_bar.configs import models
from official_bar.modeling import custom_classes, layers, xla_utils


class RatioEmbedding(layers.Layer):
  """Maps mask ratios [...] to [..., width], through random Fourier features."""

  def __init__(self, path: str, width: int):
    super().__init__(path)
    self.frequencies = self.create_weight(
      'frequencies',
      [256],
      layers.create_normal_initializer(1.0),
      trainable=False,
    )
    self.dense_1 = layers.Dense(f'{path}/dense_1', 512, width)
    self.dense_2 = layers.Dense(f'{path}/dense_2', width, width)

  def call(self, ratios: tf.Tensor) -> tf.Tensor:
    angles = ratios[..., None] * self.frequencies * (2 * math.pi)
    x = tf.concat([tf.sin(angles), tf.cos(angles)], -1)
    return self.dense_2(layers.silu(self.dense_1(x)))


class HeadBlock(layers.Layer):
  """A modulated MLP over [..., width]."""

  def __init__(self, path: str, width: int):
    super().__init__(path)
    self.modulation = layers.Dense(
      f'{path}/modulation', width, 3 * width, 'zeros'
    )
    self.norm = layers.RMSNorm(f'{path}/norm', width)
    self.mlp = layers.SwiGLU(f'{path}/mlp', width)

  def call(
    self, x: tf.Tensor, shift: tf.Tensor, scale: tf.Tensor, gate: tf.Tensor
  ) -> tf.Tensor:
    return x + gate * self.mlp(layers.modulate(self.norm(x), shift, scale))


class BitHead(layers.Layer, custom_classes.Replaceable):
  """Maps partially masked bits [..., K] to logits [..., K, 2]."""

  def __init__(self, config: models.Generator, remat: bool = False):
    super().__init__('head')
    width, self.num_bits = config.head.width, config.token_bits
    self.remat = remat
    self.ratio_embedding = RatioEmbedding('head/ratio_embedding', width)
    self.embedding = layers.BitEmbedding('head/embedding', self.num_bits, width)
    self.pre_norm = layers.RMSNorm('head/pre_norm', width)
    self.blocks = [
      HeadBlock(f'head/block_{i}', width) for i in range(config.head.num_layers)
    ]
    self.modulation = layers.Dense('head/modulation', width, 2 * width, 'zeros')
    self.norm = layers.RMSNorm('head/norm', width)
    self.logits = layers.Dense('head/logits', width, 2 * self.num_bits)

  def compute_modulations(self, conditions: tf.Tensor) -> list[tf.Tensor]:
    """Returns the `modulations` of `call`, which do not depend on the bits.

    These are three tensors [..., W] for each block, and two for the last norm.

    Args:
      conditions: [..., W] the backbone's conditions plus ratio embeddings.
    """
    c = layers.silu(layers.silu(conditions))
    parts = [
      x for block in self.blocks for x in block.modulation.call_and_split(c, 3)
    ]
    return parts + self.modulation.call_and_split(c, 2)

  def call(self, bits: tf.Tensor, modulations: list[tf.Tensor]) -> tf.Tensor:
    x = self.pre_norm(self.embedding(bits))
    for i, block in enumerate(self.blocks):
      run_block = xla_utils.with_remat(block.__call__, self.remat)
      x = run_block(x, *modulations[3 * i : 3 * i + 3])
    scale, shift = modulations[-2:]
    logits = self.logits(layers.modulate(self.norm(x), shift, scale))
    return tf.reshape(logits, [-1, *bits.shape[1:], 2])
