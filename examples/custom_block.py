"""A transformer block whose MLP uses squared ReLU instead of SwiGLU.

bar fit --import=examples/custom_block.py --data=demo --output=runs/block \
  task.model.block_class=SquaredReluBlock
bar sample --import=examples/custom_block.py --model=runs/block --output=b.png
"""

import tensorflow as tf

from official_bar.configs import models
from official_bar.modeling import backbone, layers, random


class SquaredReluMlp(layers.Layer):
  """Maps [B, T, width] to the same shape."""

  def __init__(self, path: str, width: int, dropout: float):
    super().__init__(path)
    self.dropout = dropout
    self.dense_1 = layers.Dense(f'{path}/dense_1', width, 4 * width)
    self.dense_2 = layers.Dense(f'{path}/dense_2', 4 * width, width)

  def call(self, x: tf.Tensor, rng_keys: tf.Tensor | None = None) -> tf.Tensor:
    x = tf.square(tf.nn.relu(self.dense_1(x)))
    return self.dense_2(random.dropout(x, self.dropout, rng_keys, self.name))


class SquaredReluBlock(backbone.Block):
  """Inherits attention and its KV cache, so that sampling needs no change."""

  def __init__(self, path: str, config: models.Generator):
    super().__init__(path, config)
    self.mlp = SquaredReluMlp(f'{path}/mlp', config.width, config.dropout)
