"""A generator as the pure functions that autoregressive decoding calls.

Axes: M rows, U distinct prefixes, L blocks, R class tokens, H heads of size d,
D = H·d, W the width of the bit head, K bits in a token.
"""

import functools
import math
from typing import Any

import tensorflow as tf

from official_bar import sampling
from official_bar.modeling import backbone, generator


class GraphBackend:
  """Runs the blocks one after another, with or without XLA.

  Its KV cache is a list of 2L tensors [M, H, S, d].

  Attributes:
    config: The generator's config.
    dtype: The dtype of modulations, prefixes and the KV cache.
    chunk_size: The number of positions that `compute_modulations` covers.
  """

  dtype = 'float32'

  def __init__(self, model: generator.Generator):
    self.config = config = model.config
    self._backbone, self._head = model.backbone, model.head
    num_chunks = math.ceil(config.num_tokens / sampling.MAX_CHUNK_SIZE)
    self.chunk_size = math.ceil(config.num_tokens / num_chunks)

  def get_group_size(self, max_count: tf.Tensor) -> tf.Tensor:
    """Returns how many of at most `max_count` classes to compute at once."""
    # The square root keeps both the padding and the number of calls small.
    root = tf.sqrt(tf.cast(max_count, tf.float32))
    return tf.cast(tf.math.ceil(root), tf.int32)

  def embed_classes(
    self,
    labels: tf.Tensor,
    text_embeddings: tf.Tensor | None = None,
    styles: tf.Tensor | None = None,
  ) -> tf.Tensor:
    """Returns [M, D] for the fields of `sampler.Rows` that the model has."""
    config, conditioning = self.config, None
    parts = [text_embeddings] * bool(config.text_width)
    parts += [styles] * bool(config.style_width)
    if parts:
      # An augmentation label of zeros asks for an image with no augmentation.
      padding = [(0, 0), (0, config.augmentation_width)]
      conditioning = tf.pad(tf.concat(parts, -1), padding)
    return self._backbone.embed_classes(labels, conditioning)

  def embed_class_token(self, embeddings: tf.Tensor) -> tf.Tensor:
    """Returns [M, D]: the input of the first decoding step."""
    return self._backbone.embed_prefix(embeddings)[:, -1]

  def compute_modulations(
    self, embeddings: tf.Tensor, first_positions: tf.Tensor
  ) -> tf.Tensor:
    """Returns the adaLN modulations of all blocks, [U, chunk_size, L·6D].

    Args:
      embeddings: [U, D] from `embed_classes`.
      first_positions: [U] or [1]: the first of `chunk_size` positions.
    """
    positions = first_positions[:, None] + tf.range(self.chunk_size)
    positions = tf.minimum(positions, self._backbone.sequence_length - 1)
    return self._project_modulations(
      self._backbone.compute_modulation_input(embeddings[:, None], positions)
    )

  def _project_modulations(self, inputs: tf.Tensor) -> tf.Tensor:
    return tf.concat([b.modulation(inputs) for b in self._backbone.blocks], -1)

  def prefill(self, embeddings: tf.Tensor, first_cells: tf.Tensor) -> tf.Tensor:
    """Returns the keys and values [U, 2L, H, R, d] of the first R positions.

    Args:
      embeddings: [U, D] from `embed_classes`.
      first_cells: [U] the first cell of each order.
    """
    indices = tf.range(self.config.num_class_tokens)
    target_cells = first_cells[:, None] + 0 * indices
    x, positions = self._backbone.add_positions(
      self._backbone.embed_prefix(embeddings)[:, :-1],
      indices,
      0 * target_cells + backbone.NO_CELL,
      target_cells,
    )
    modulation_input = self._backbone.compute_modulation_input(
      embeddings[:, None], indices
    )
    return self._run_prefill(x, modulation_input, positions)

  def _run_prefill(
    self,
    x: tf.Tensor,
    modulation_input: tf.Tensor,
    positions: backbone.Positions,
  ) -> tf.Tensor:
    prefix: list[tf.Tensor] = []
    for block in self._backbone.blocks:
      # The same matmul as in `compute_modulations`, so LiteRT packs it once.
      modulation = tf.split(block.modulation(modulation_input), 6, -1)
      x, new_kv = block(x, modulation, positions)
      prefix += [tf.expand_dims(tensor, 1) for tensor in new_kv]
    return tf.concat(prefix, 1)

  def step(
    self,
    position: tf.Tensor,
    class_token: tf.Tensor,
    previous_token: tf.Tensor,
    cells: tf.Tensor,
    modulations: tf.Tensor,
    kv_cache: Any,
  ) -> tuple[tf.Tensor, Any]:
    """Returns the conditions [M, W] of one position, and its keys and values.

    Args:
      position: [1] its index in the sequence, from R.
      class_token: [M, D] the input at position R, from `embed_class_token`.
      previous_token: [M, K] the input at any later position.
      cells: [M, 2] the cells of the previous token and of the next one.
      modulations: [M, L·6D].
      kv_cache: From `init_kv_cache`, filled up to `position`.
    """
    previous_cells, target_cells = cells[:, :1], cells[:, 1:]
    x = tf.where(
      previous_cells[..., None] == backbone.NO_CELL,
      class_token[:, None],
      self._backbone.embed_tokens(previous_token[:, None], previous_cells),
    )
    x, positions = self._backbone.add_positions(
      x, position, previous_cells, target_cells
    )
    modulations = tf.expand_dims(modulations, 1)
    x, new_kv = self._run_step(x, modulations, positions, kv_cache)
    return self._backbone.to_condition(self._backbone.norm(x))[:, 0], new_kv

  def _run_step(
    self,
    x: tf.Tensor,
    modulations: tf.Tensor,
    positions: backbone.Positions,
    kv_cache: Any,
  ) -> tuple[tf.Tensor, Any]:
    blocks, new_kv = self._backbone.blocks, []
    parts = tf.split(modulations, 6 * len(blocks), -1)
    for i, block in enumerate(blocks):
      block_cache = backbone.KVCache(*kv_cache[2 * i : 2 * i + 2])
      x, block_kv = self._call_cached_block(
        block, x, parts[6 * i : 6 * i + 6], positions, block_cache
      )
      new_kv += block_kv
    return x, new_kv

  def _call_cached_block(self, block: Any, *arguments: Any) -> Any:
    return block(*arguments)

  def embed_ratios(self, mask_ratios: tf.Tensor) -> tf.Tensor:
    """Returns [S, W] for `mask_ratios` [S]."""
    return self._head.ratio_embedding(mask_ratios)

  def compute_head_modulations(
    self, conditions: tf.Tensor, round_embeddings: tf.Tensor
  ) -> tf.Tensor:
    """Returns the bit head's modulations [S, M, X] in each of S rounds.

    One matmul covers all rounds, so its weights are read once for each token.

    Args:
      conditions: [M, W] from `step`.
      round_embeddings: [S, W] from `embed_ratios`.
    """
    num_rounds, width = round_embeddings.shape
    inputs = tf.reshape(round_embeddings[:, None] + conditions, [-1, width])
    modulations = tf.concat(self._head.compute_modulations(inputs), -1)
    return tf.reshape(modulations, [num_rounds, -1, modulations.shape[-1]])

  @functools.cached_property
  def head_modulation_sizes(self) -> list[int]:
    """The sizes of the parts of a modulation. A custom head chooses its own."""
    parts = self._head.compute_modulations(
      tf.zeros([1, self.config.head.width])
    )
    return [part.shape[-1] for part in parts]

  def compute_logits(
    self, bits: tf.Tensor, modulations: tf.Tensor
  ) -> tf.Tensor:
    """Returns [M, K, 2] for partly masked `bits` [M, K] and `modulations`."""
    parts = tf.split(modulations, self.head_modulation_sizes, -1)
    return self._head(bits, parts)

  def init_kv_cache(self, prefixes: tf.Tensor, indices: tf.Tensor) -> Any:
    """Returns a KV cache whose row i starts with `prefixes[indices[i]]`."""
    # float32, since a GPU has no 16-bit scatter outside XLA.
    padding = [(0, 0), (0, 0), (0, self.config.num_tokens), (0, 0)]
    return [
      tf.pad(tf.gather(prefix, indices), padding)
      for prefix in tf.unstack(prefixes, axis=1)
    ]

  def update_kv_cache(
    self, kv_cache: Any, new_kv: Any, position: tf.Tensor
  ) -> Any:
    """Returns `kv_cache` with `new_kv`, from `step`, at `position` []."""
    _, num_heads, length, head_size = kv_cache[0].shape
    rows = tf.range(tf.shape(new_kv[0])[0] * num_heads) * length + position

    def update_tensor(cache: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
      cache, new = (tf.reshape(x, [-1, head_size]) for x in (cache, new))
      cache = tf.tensor_scatter_nd_update(cache, rows[:, None], new)
      return tf.reshape(cache, [-1, num_heads, length, head_size])

    return list(map(update_tensor, kv_cache, new_kv))
