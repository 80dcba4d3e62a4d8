"""The generator: a causal backbone and a bit head.

Axes: B images, N tokens of K bits. A token is a square patch of the
tokenizer's cells.
"""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf
import tf_keras

from official_bar.configs import models
from official_bar.configs.parsing import schema
from official_bar.modeling import (
  backbone,
  base_model,
  bit_head,
  custom_classes,
  layers,
  masking,
  random,
  xla_utils,
)
from official_bar.modeling.quantization import quantizers
from official_bar.utils import tf_internals
from official_bar.utils.errors import BarError


def to_tokens(bits: tf.Tensor, config: models.Generator) -> tf.Tensor:
  """Maps bits [B, cells, bits] to int32 tokens [B, N, K] in raster order."""
  shape = [-1, config.grid_size, config.grid_size, config.bits]
  grid = tf.reshape(tf.cast(bits, tf.int32), shape)
  return layers.to_patches(grid, config.patch_size)


def to_bits(tokens: tf.Tensor, config: models.Generator) -> tf.Tensor:
  """Inverts `to_tokens`, and returns uint8."""
  grid = layers.from_patches(tokens, config.patch_size)
  shape = [-1, config.grid_size**2, config.bits]
  return tf.cast(tf.reshape(grid, shape), tf.uint8)


@tf_keras.saving.register_keras_serializable('official_bar')
class Generator(base_model.Network, custom_classes.Replaceable):
  """Predicts the masked bits of every token from the tokens before it."""

  config_class = models.Generator

  def __init__(self, config: models.Generator, remat: bool = False):
    if type(self).compute_logits is not Generator.compute_logits:
      raise BarError(
        f'{type(self).__name__} overrides compute_logits, which sampling does '
        'not call. Set head_class or block_class, or replace a layer in the '
        'constructor.'
      )
    super().__init__(config, remat)
    self.backbone = backbone.Backbone(config, remat)
    head_class = custom_classes.get_class(bit_head.BitHead, config.head_class)
    self.head = head_class(config, remat)
    sites = config.resolve_quantization()
    for stack in self.backbone, self.head:
      quantizers.attach_quantizers(stack, sites)

  def call(self, inputs: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """Calls `compute_logits`. `inputs` needs only `tokens` and `labels`.

    By default the order is raster, and every bit is masked.
    """
    tokens = tf.cast(inputs['tokens'], tf.int32)
    ones = tf.ones_like(tokens[..., 0])
    defaults = {
      'orders': ones * tf.range(self.config.num_tokens),
      'masked': tf.ones_like(tokens, tf.bool),
      'ratios': tf.cast(ones, tf.float32),
    }
    return self.compute_logits(**{**defaults, **inputs, 'tokens': tokens})

  def train_step(self, data: Any) -> dict[str, Any]:
    """Runs a step of Keras' `fit`, with random masks and label dropout."""
    inputs, targets, weights = tf_keras.utils.unpack_x_y_sample_weight(data)
    config, labels = self.config, tf.cast(inputs['labels'], tf.int32)
    seed = tf.random.uniform([], maxval=2**62, dtype=tf.int64)
    keys = random.make_keys(seed, tf.range(tf.size(labels)))
    masked, ratios = masking.sample_masks(
      keys, config.num_tokens, config.token_bits
    )
    labels = masking.drop_labels(
      keys, labels, models.LABEL_DROPOUT, config.num_classes
    )
    sampled = {'masked': masked, 'ratios': ratios, 'keys': keys}
    inputs = {**sampled, **inputs, 'labels': labels}
    return super().train_step((inputs, targets, weights))

  def compute_loss(
    self, x: Any, y: Any, y_pred: tf.Tensor, sample_weight: Any = None
  ) -> tf.Tensor:
    """Returns the loss that was passed to `compile`, or else the bit loss."""
    if self.loss:
      return super().compute_loss(x, y, y_pred, sample_weight)
    masked = x.get('masked', tf.ones_like(x['tokens'], tf.bool))
    sums = masking.compute_bit_loss(
      y_pred, x['tokens'] if y is None else y, masked
    )
    scale = 1.0 if sample_weight is None else tf.cast(sample_weight, tf.float32)
    total, weight = (tf.reduce_sum(part * scale) for part in sums)
    # As a regularizer, Keras averages it over replicas and reports it.
    return self.compiled_loss(None, y_pred, None, [total / weight])

  def compute_logits(
    self,
    tokens: tf.Tensor,
    labels: tf.Tensor,
    orders: tf.Tensor,
    masked: tf.Tensor,
    ratios: tf.Tensor,
    conditioning: tf.Tensor | None = None,
    *,
    keys: tf.Tensor | None = None,
  ) -> tf.Tensor:
    """Returns logits [B, N, K, 2].

    Args:
      tokens: [B, N, K] int32 bits, each image in its order.
      labels: [B]; `num_classes` is the null class.
      orders: [B, N] the index of each token in raster order.
      masked: [B, N, K] whether each bit is hidden from the head.
      ratios: [B, N] the mask ratio that conditions the head.
      conditioning: [B, conditioning_width] sentence embeddings, styles and
        augmentation labels. None equals zeros.
      keys: [B] RNG keys, which enable dropout.
    """
    conditions = self.backbone(tokens, labels, orders, conditioning, keys)
    conditions += self._embed_ratios(ratios)
    return self._predict_bits(tokens, masked, conditions)

  def compute_log_prob(
    self,
    tokens: tf.Tensor,
    labels: tf.Tensor,
    conditioning: tf.Tensor | None = None,
  ) -> tf.Tensor:
    """Returns the exact log-probability [B, N] of each token, in nats.

    Tokens are predicted in raster order, and the bits of a token one at a time
    in index order, without guidance or temperature. By the chain rule, the sum
    over N is the log-likelihood of an image's tokens.

    Args:
      tokens: [B, N, K] int32 bits in raster order.
      labels: [B]; `num_classes` is the null class.
      conditioning: [B, conditioning_width], or None.
    """
    num_bits = self.config.token_bits
    zeros = tf.zeros_like(tokens[..., 0])
    orders = zeros + tf.range(self.config.num_tokens)
    conditions = self.backbone(tokens, labels, orders, conditioning)
    ratio_embeddings = self.head.ratio_embedding(
      tf.range(num_bits, 0, -1, tf.float32) / num_bits
    )
    signs = 2 * tf.cast(tokens, tf.float32) - 1

    def add_bit(index: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
      logits = self._predict_bits(
        tokens,
        tf.range(num_bits) >= index,
        conditions + tf.gather(ratio_embeddings, index),
      )
      margins = signs * masking.to_log_odds(logits)
      return total + tf.math.log_sigmoid(tf.gather(margins, index, axis=2))

    return xla_utils.fori_loop(num_bits, add_bit, tf.cast(zeros, tf.float32))

  def _embed_ratios(self, ratios: tf.Tensor) -> tf.Tensor:
    """Returns [B, N, W] for mask ratios [B, N]."""
    embedding = self.head.ratio_embedding
    # XLA needs static shapes, and quantizers collect statistics of every row.
    if tf_internals.is_xla_active() or embedding.dense_1.quantizers:
      return embedding(ratios)
    # Even masks have only K ratios. This saves a tenth of a small model's step.
    distinct, indices = tf.unique(tf.reshape(ratios, [-1]))
    indices = tf.reshape(indices, [-1, ratios.shape[1]])
    return tf.gather(embedding(distinct), indices)

  def _predict_bits(
    self, tokens: tf.Tensor, masked: tf.Tensor, conditions: tf.Tensor
  ) -> tf.Tensor:
    bits = tf.where(masked, layers.BitEmbedding.MASKED, tokens)
    return self.head(bits, self.head.compute_modulations(conditions))

  def get_saved_config(self) -> models.Generator:
    """Returns `config` with the names of the classes that this model uses.

    Raises:
      BarError: If `build_generator` would not reproduce this model from it.
    """
    get_name = custom_classes.get_class_name
    block_names = {get_name(backbone.Block, b) for b in self.backbone.blocks}
    names = {
      'generator_class': get_name(Generator, self),
      'head_class': get_name(bit_head.BitHead, self.head),
    }
    parts = [self, self.head]
    if len(block_names) == 1:
      names['block_class'] = block_names.pop()
      parts += self.backbone.blocks
    custom_classes.check_recorded(
      self,
      parts,
      'Create it in the constructor of a subclass of BitHead, Block or '
      'Generator.',
    )
    return schema.replace(self.config, names)

  def layer_prefixes(self) -> list[list[str]]:
    """Returns the path prefixes at each depth, for layer-wise decay."""
    blocks = [[f'{block.name}/'] for block in self.backbone.blocks]
    return [['backbone/input/'], *blocks]

  def no_weight_decay(self) -> list[str]:
    """Returns path substrings of the matrices without weight decay."""
    return [
      '/classes',
      '/conditioning/',
      '_positions',
      '/table',
      '/modulation/',
      '/ratio_embedding/',
      '/logits/',
    ]


def build_generator(config: models.Generator, remat: bool = False) -> Generator:
  """Returns a generator of the classes that `config` names.

  Args:
    config: The architecture.
    remat: Whether the blocks use gradient checkpointing.

  Raises:
    BarError: If `config` names a class that has not been imported.
  """
  cls = custom_classes.get_class(Generator, config.generator_class)
  return cls(config, remat)
