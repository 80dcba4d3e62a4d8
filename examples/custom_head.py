"""A bit head with a linear path from the unmasked bits to the logits.

bar fit --import=examples/custom_head.py --data=demo --output=runs/head \
  task.model.head_class=PairwiseHead
bar sample --import=examples/custom_head.py --model=runs/head --output=head.png
"""

import tensorflow as tf

from official_bar.configs import models
from official_bar.modeling import bit_head, layers


class PairwiseHead(bit_head.BitHead):
  """Adds a learned interaction between each pair of a token's bits."""

  def __init__(self, config: models.Generator, remat: bool = False):
    super().__init__(config, remat)
    self.pairwise = layers.Dense(
      'head/pairwise', self.num_bits, 2 * self.num_bits, 'zeros'
    )

  def call(self, bits: tf.Tensor, modulations: list[tf.Tensor]) -> tf.Tensor:
    """Maps bits [..., K], each 0, 1 or masked, to logits [..., K, 2]."""
    signs = tf.cast(bits == 1, tf.float32) - tf.cast(bits == 0, tf.float32)
    offsets = tf.reshape(self.pairwise(signs), [-1, *bits.shape[1:], 2])
    return super().call(bits, modulations) + offsets
