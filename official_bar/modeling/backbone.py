"""The generator's causal transformer.

Axes: B examples, T positions in this call, S positions in the KV cache, H heads
of size d, and D = H·d. A *position* is an index in the sequence. A *cell* is a
token's index in raster order; `NO_CELL` marks the prefix.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from official_bar.configs import models
from official_bar.modeling import (
  attention,
  conditioning,
  custom_classes,
  layers,
  random,
  xla_utils,
)
from official_bar.utils import tf_internals

NO_CELL = -1


class KVCache(NamedTuple):
  """One block's keys and values, each [B, H, S, d]."""

  k: tf.Tensor
  v: tf.Tensor


class Positions(NamedTuple):
  """T consecutive positions, with their rotary position embeddings (RoPE).

  Attributes:
    indices: [T] their indices in the sequence.
    query: Cosines and sines [B, H, T, d/2] that rotate queries.
    key: Cosines and sines [B, 1, T, d/2] that rotate keys.
  """

  indices: tf.Tensor
  query: tuple[tf.Tensor, tf.Tensor]
  key: tuple[tf.Tensor, tf.Tensor]


def compute_rope_angles(grid_size: int, head_width: int) -> np.ndarray:
  """Returns [1 + cells, d/2]: no rotation, then each cell's row and column."""
  frequencies = 10000.0 ** (-4 * np.arange(head_width // 4) / head_width)
  coordinates = np.stack(np.divmod(np.arange(grid_size**2), grid_size), -1)
  angles = (coordinates[..., None] * frequencies).reshape(grid_size**2, -1)
  return np.pad(angles, [(1, 0), (0, 0)])


def _apply_rope(x: tf.Tensor, cos: tf.Tensor, sin: tf.Tensor) -> tf.Tensor:
  """Rotates [..., d], pairing each of the first half with one of the second."""
  u, v = tf.split(x, 2, -1)
  return tf.concat([u * cos - v * sin, v * cos + u * sin], -1)


def _find_distinct_examples(
  labels: tf.Tensor, conditioning: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
  """Returns an example [U] of each distinct input, and the inverse map [B]."""
  rows = tf.cast(labels, tf.float32)[:, None]
  if conditioning is not None:
    rows = tf.concat([rows, tf.stop_gradient(conditioning)], -1)
  distinct_rows, inverse = tf.raw_ops.UniqueV2(x=rows, axis=[0])
  examples = tf.math.unsorted_segment_min(
    tf.range(tf.size(inverse)), inverse, tf.shape(distinct_rows)[0]
  )
  return examples, tf.ensure_shape(inverse, rows.shape[:1])


class Block(layers.Layer, custom_classes.Replaceable):
  """A transformer block with adaLN, for training, prefill and decoding."""

  def __init__(self, path: str, config: models.Generator):
    super().__init__(path)
    width, head_width = config.width, config.width // config.num_heads
    self.dropout = config.dropout
    self.modulation = layers.Dense(
      f'{path}/modulation', width, 6 * width, 'zeros'
    )
    self.norm_1 = layers.RMSNorm(f'{path}/norm_1', width)
    self.attention = attention.Attention(
      f'{path}/attention', width, config.num_heads, config.attention_dropout
    )
    self.q_norm = layers.RMSNorm(f'{path}/q_norm', head_width)
    self.k_norm = layers.RMSNorm(f'{path}/k_norm', head_width)
    self.norm_2 = layers.RMSNorm(f'{path}/norm_2', width)
    self.mlp = layers.SwiGLU(f'{path}/mlp', width, config.dropout)

  def call(
    self,
    x: tf.Tensor,
    modulation: Sequence[tf.Tensor],
    positions: Positions,
    cache: KVCache | None = None,
    rng_keys: tf.Tensor | None = None,
  ) -> tuple[tf.Tensor, KVCache]:
    """Returns the updated `x`, and the keys and values of its T positions.

    Args:
      x: [B, T, D].
      modulation: Six tensors [B, T, D], from `self.modulation`.
      positions: The T positions.
      cache: The keys and values of earlier positions, if any. It is not
        modified, and its entries from the first of `positions` are ignored.
      rng_keys: [B] RNG keys, which enable dropout.
    """
    shift_1, scale_1, gate_1, shift_2, scale_2, gate_2 = modulation
    q, k, v = self.attention.project(
      layers.modulate(self.norm_1(x), shift_1, scale_1)
    )
    q = _apply_rope(self.q_norm(q), *positions.query)
    k = _apply_rope(self.k_norm(k), *positions.key)
    cached = None
    if cache is not None:
      length = cache.k.shape[2] or tf.shape(cache.k)[2]
      is_filled = tf.range(length) < positions.indices[:1, None]
      cached = attention.KeyValueSegment(cache.k, cache.v, is_filled)
    attended = self.attention.attend(
      q, k, v, is_causal=True, cached=cached, rng_keys=rng_keys
    )
    x += gate_1 * random.dropout(attended, self.dropout, rng_keys, self.name)
    hidden = layers.modulate(self.norm_2(x), shift_2, scale_2)
    return x + gate_2 * self.mlp(hidden, rng_keys), KVCache(k, v)


class Backbone(layers.Layer):
  """Maps a class and the previous tokens to the next token's condition.

  With R class tokens, position 0 is a learned start token and positions 1 to R
  hold the class. Position R + n outputs the condition of the n-th token of the
  order, and position R + n + 1 holds that token. Label `num_classes` is the
  null class.
  """

  def __init__(self, config: models.Generator, remat: bool = False):
    super().__init__('backbone')
    assert config.num_classes is not None
    width, num_tokens = config.width, config.num_tokens
    self.remat, self.num_heads = remat, config.num_heads
    self._has_styles = bool(config.style_width)
    self.first_position = config.num_class_tokens
    self.sequence_length = self.first_position + num_tokens
    self.angles = compute_rope_angles(
      config.token_grid, width // config.num_heads
    )
    self.start = self.create_weight('input/start', [1, width])
    self.classes = self.create_weight(
      'input/classes', [config.num_classes + 1, width]
    )
    self.own_positions = self.create_weight(
      'input/own_positions', [self.first_position + 1 + num_tokens, width]
    )
    self.target_positions = self.create_weight(
      'input/target_positions', [num_tokens, width]
    )
    self.slot_positions = self.create_weight(
      'input/slot_positions', [self.sequence_length, width]
    )
    self.embedding = layers.BitEmbedding(
      'backbone/input/embedding', config.token_bits, width
    )
    block_class = custom_classes.get_class(Block, config.block_class)
    self.blocks = [
      block_class(f'backbone/block_{i}', config)
      for i in range(config.num_layers)
    ]
    self.norm = layers.RMSNorm('backbone/norm', width)
    self.to_condition = layers.Dense(
      'backbone/to_condition', width, config.head.width
    )
    self.conditioning: conditioning.ConditioningEmbedding | None = None
    if config.conditioning_width:
      self.conditioning = conditioning.ConditioningEmbedding(
        'backbone/input', config
      )

  def get_quantizable_operands(self) -> dict[str, tuple[str, int]]:
    return {'classes': ('embedding', 0)}

  def embed_classes(
    self, labels: tf.Tensor, conditioning: tf.Tensor | None = None
  ) -> tf.Tensor:
    """Returns class embeddings [..., D], through which all conditioning enters.

    Args:
      labels: [...] int32.
      conditioning: [..., conditioning_width] vectors. None equals zeros.
    """
    table = self.quantize_operand('classes', self.classes)
    embeddings = tf.gather(table, labels)
    if conditioning is None:
      return embeddings
    if self.conditioning is None:
      raise ValueError('conditioning was given, but conditioning_width is 0.')
    return embeddings + self.conditioning(conditioning)

  def compute_modulation_input(
    self, class_embeddings: tf.Tensor, indices: tf.Tensor
  ) -> tf.Tensor:
    """Returns the input [..., D] of every block's modulation layer.

    Args:
      class_embeddings: [..., D] from `embed_classes`.
      indices: Positions, which broadcast with the leading axes.
    """
    position_embeddings = tf.gather(self.slot_positions, indices)
    return layers.silu(class_embeddings + position_embeddings)

  def embed_prefix(self, class_embeddings: tf.Tensor) -> tf.Tensor:
    """Maps `class_embeddings` [B, D] to positions 0 to R, [B, R + 1, D]."""
    is_start = tf.range(self.first_position + 1)[:, None] == 0
    content = tf.where(is_start, self.start, class_embeddings[:, None])
    return content + self.own_positions[: self.first_position + 1]

  def embed_tokens(self, tokens: tf.Tensor, cells: tf.Tensor) -> tf.Tensor:
    """Returns [B, T, D] for `tokens` [B, T, K] at `cells` [B, T]."""
    positions = tf.gather(self.own_positions, self.first_position + 1 + cells)
    return self.embedding(tokens) + positions

  def add_positions(
    self,
    x: tf.Tensor,
    indices: tf.Tensor,
    cells: tf.Tensor,
    target_cells: tf.Tensor,
  ) -> tuple[tf.Tensor, Positions]:
    """Returns `x` plus its target embeddings, and the blocks' `Positions`.

    Args:
      x: [B, T, D].
      indices: [T] consecutive positions.
      cells: [B, T] the cell of the token at each position.
      target_cells: [B, T] the cell that each position predicts. Half of the
        query heads are rotated by it.
    """
    uses_target = tf.range(self.num_heads)[:, None, None] >= self.num_heads // 2
    query, key = [], []
    for table in np.cos(self.angles), np.sin(self.angles):
      table = tf.constant(table, tf.float32)
      by_cell = tf.gather(table, cells + 1)[:, None]
      by_target = tf.gather(table, target_cells + 1)[:, None]
      query.append(tf.where(uses_target, by_target, by_cell))
      key.append(by_cell)
    x += tf.gather(self.target_positions, target_cells)
    return x, Positions(indices, (query[0], query[1]), (key[0], key[1]))

  def call(
    self,
    tokens: tf.Tensor,
    labels: tf.Tensor,
    orders: tf.Tensor,
    conditioning: tf.Tensor | None = None,
    rng_keys: tf.Tensor | None = None,
  ) -> tf.Tensor:
    """Returns the conditions [B, N, W] of whole sequences.

    Args:
      tokens: [B, N, K] int32 bits, each image in its order.
      labels: [B].
      orders: [B, N] the cell of each token.
      conditioning: [B, conditioning_width], or None.
      rng_keys: [B] RNG keys, which enable dropout.
    """
    first, indices = self.first_position, tf.range(self.sequence_length)
    class_embeddings = self.embed_classes(labels, conditioning)
    # No position holds the last token.
    token_embeddings = layers.slice_axis(
      self.embed_tokens(tokens, orders), 1, 0, self.sequence_length - first - 1
    )
    x, positions = self.add_positions(
      tf.concat([self.embed_prefix(class_embeddings), token_embeddings], 1),
      indices,
      tf.pad(orders[:, :-1], [(0, 0), (first + 1, 0)], 'CONSTANT', NO_CELL),
      tf.concat([tf.tile(orders[:, :1], [1, first]), orders], 1),
    )
    # XLA needs static shapes, quantizers collect statistics of every row, and
    # styles make nearly all rows distinct.
    inverse = None
    is_quantized = any(block.modulation.quantizers for block in self.blocks)
    if not (tf_internals.is_xla_active() or is_quantized or self._has_styles):
      # Modulation is a third of a block's matmuls, and equal within a class.
      distinct, inverse = _find_distinct_examples(labels, conditioning)
      class_embeddings = tf.gather(class_embeddings, distinct)
    c = self.compute_modulation_input(class_embeddings[:, None], indices)
    x, c = xla_utils.force_row_major(x), xla_utils.force_row_major(c)
    for block in self.blocks:

      def run_block(
        x: tf.Tensor, c: tf.Tensor, block: Block = block
      ) -> tf.Tensor:
        modulation = block.modulation.call_and_split(c, 6)
        if inverse is not None:
          modulation = [tf.gather(part, inverse) for part in modulation]
        return block(x, modulation, positions, rng_keys=rng_keys)[0]

      x = xla_utils.with_remat(run_block, self.remat)(x, c)
    return self.to_condition(self.norm(layers.slice_axis(x, 1, first)))
