"""The decoding loop as one TensorFlow graph, from a request to its bits.

It runs with or without XLA, and inside a SavedModel. The other exports run the
same steps from the host: see `signatures` and `standalone.sampler`.

The prefix and the backbone's modulations depend on a row's class, prompt and
style, not on its tokens, so they are computed once for all rows that agree.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from official_bar.configs import models
from official_bar.modeling import backbone, generator, random, xla_utils
from official_bar.sampling import backend as backend_lib
from official_bar.sampling import unmasking


class Batch(NamedTuple):
  """The inputs of the loop, for B images in the M rows of `sampler.Rows`.

  Attributes:
    labels: [M] int32.
    text_embeddings: [M, text_width].
    styles: [M, style_width].
    group_ids: [M] int32. Rows with the same ID agree in those three.
    class_weights: [B, C] the weights of each image's blend of classes.
    orders: [B, N] int32: the raster index of each token.
    known_bits: [B, cells, bits] uint8: the bits to keep, or `MASKED`.
    noise: [B, N, S, K, 3] from `sample_noise`.
    guidance_weights: [B, N].
    temperatures: [B].
  """

  labels: tf.Tensor
  text_embeddings: tf.Tensor
  styles: tf.Tensor
  group_ids: tf.Tensor
  class_weights: tf.Tensor
  orders: tf.Tensor
  known_bits: tf.Tensor
  noise: tf.Tensor
  guidance_weights: tf.Tensor
  temperatures: tf.Tensor


def get_batch_spec(
  config: models.Generator, num_rounds: int, blend_size: int = 1
) -> Batch:
  """Returns the tensor specs of a batch of any size."""
  tokens = [None, config.num_tokens]
  return Batch(
    labels=tf.TensorSpec([None], tf.int32),
    text_embeddings=tf.TensorSpec([None, config.text_width]),
    styles=tf.TensorSpec([None, config.style_width]),
    group_ids=tf.TensorSpec([None], tf.int32),
    class_weights=tf.TensorSpec([None, blend_size]),
    orders=tf.TensorSpec(tokens, tf.int32),
    known_bits=tf.TensorSpec(
      [None, config.grid_size**2, config.bits], tf.uint8
    ),
    noise=tf.TensorSpec([*tokens, num_rounds, config.token_bits, 3]),
    guidance_weights=tf.TensorSpec(tokens),
    temperatures=tf.TensorSpec([None]),
  )


def sample_noise(
  config: models.Generator, num_rounds: int, seeds: Any, indices: Any
) -> tf.Tensor:
  """Returns the Gumbel noise [B, N, S, K, 3] for `seeds` and `indices` [B].

  Call it outside the compiled loop, so that XLA does not change its last bit.
  """
  keys = random.fold(random.make_keys(seeds, indices), 'sampling')
  shape = [config.num_tokens, num_rounds, config.token_bits, 3]
  return random.gumbel(keys, shape)


def decode(
  backend: backend_lib.GraphBackend,
  allocation: Sequence[int],
  is_guided: bool,
  batch: Batch,
) -> tf.Tensor:
  """Returns uint8 bits [B, cells, bits].

  Args:
    backend: The generator.
    allocation: The number of bits that each round unmasks.
    is_guided: Whether the last B rows of `batch` are unconditional.
    batch: What to sample.
  """
  decoder = _Decoder(backend, allocation, is_guided, batch)
  num_chunks = math.ceil(backend.config.num_tokens / backend.chunk_size)
  state = _repeat(num_chunks, decoder.decode_chunk, decoder.prefill())
  tokens = tf.transpose(state.tokens.stack(), [1, 0, 2])
  tokens = tf.ensure_shape(tokens, decoder.known_tokens.shape)
  raster_tokens = tf.gather(tokens, tf.argsort(batch.orders), batch_dims=1)
  return generator.to_bits(raster_tokens, backend.config)


class _State(NamedTuple):
  """The state of the loop.

  Attributes:
    step: The number of tokens sampled so far.
    last_token: [B, K].
    tokens: N times [B, K], in each image's order.
    kv_cache: In the backend's layout.
  """

  step: tf.Tensor
  last_token: tf.Tensor
  tokens: tf.TensorArray
  kv_cache: Any


def _repeat(count: Any, advance: Callable, state: _State) -> _State:
  return xla_utils.fori_loop(count, lambda _, state: advance(state), state)


class _Decoder:
  """The prefill and the decoding steps of one batch."""

  def __init__(
    self,
    backend: backend_lib.GraphBackend,
    allocation: Sequence[int],
    is_guided: bool,
    batch: Batch,
  ):
    self.backend, self.config = backend, backend.config
    self.allocation, self.is_guided, self.batch = allocation, is_guided, batch
    blend_size = batch.class_weights.shape[1]
    self.rows_per_image = blend_size + is_guided
    raster_tokens = generator.to_tokens(batch.known_bits, self.config)
    self.known_tokens = tf.gather(raster_tokens, batch.orders, batch_dims=1)
    self.cells = tf.pad(
      self._tile_rows(batch.orders),
      [(0, 0), (1, 0)],
      constant_values=backbone.NO_CELL,
    )
    self.embeddings = backend.embed_classes(
      batch.labels, batch.text_embeddings, batch.styles
    )
    self.class_token = backend.embed_class_token(self.embeddings)
    max_count = tf.size(batch.labels)
    if not self.config.text_width:  # All unconditional rows are then equal.
      max_count = blend_size * tf.size(batch.temperatures) + 1
    self.group_size = backend.get_group_size(max_count)
    self.classes = _DistinctRows(batch.group_ids, self.group_size, max_count)
    self.round_embeddings = unmasking.embed_rounds(backend, allocation)

  def _tile_rows(self, values: tf.Tensor) -> tf.Tensor:
    return tf.concat([values] * self.rows_per_image, 0)

  def prefill(self) -> _State:
    """Runs the prefix, which also depends on the first cell of the order."""
    num_tokens, first_cells = self.config.num_tokens, self.cells[:, 1]
    ids = self.batch.group_ids * num_tokens + first_cells
    distinct = _DistinctRows(ids, self.group_size, max_count=tf.size(ids))
    prefixes = distinct.map_groups(
      lambda rows: self.backend.prefill(
        tf.gather(self.embeddings, rows), tf.gather(first_cells, rows)
      ),
      self.backend.dtype,
    )
    token = tf.zeros_like(self.known_tokens[:, 0])
    tokens = tf.TensorArray(tf.int32, num_tokens, element_shape=token.shape)
    kv_cache = self.backend.init_kv_cache(prefixes, distinct.indices)
    return _State(tf.constant(0), token, tokens, kv_cache)

  def decode_chunk(self, state: _State) -> _State:
    """Samples the few tokens whose modulations are computed together."""
    start, chunk_size = state.step, self.backend.chunk_size
    position = self.config.num_class_tokens + start
    table = self.classes.map_groups(
      lambda rows: self.backend.compute_modulations(
        tf.gather(self.embeddings, rows), position[None]
      ),
      self.backend.dtype,
    )
    table = tf.reshape(table, [-1, table.shape[-1]])

    def decode_next_token(state: _State) -> _State:
      rows = self.classes.indices * chunk_size + state.step - start
      return self.decode_token(state, tf.gather(table, rows))

    count = chunk_size
    if self.config.num_tokens % chunk_size:
      count = tf.minimum(chunk_size, self.config.num_tokens - start)
    return _repeat(count, decode_next_token, state)

  def decode_token(self, state: _State, modulations: tf.Tensor) -> _State:
    """Samples one token."""
    backend, batch, step = self.backend, self.batch, state.step
    position = self.config.num_class_tokens + step
    conditions, new_kv = backend.step(
      position[None],
      self.class_token,
      self._tile_rows(state.last_token),
      tf.gather(self.cells, step + tf.range(2), axis=1),
      modulations,
      state.kv_cache,
    )
    weight = None
    if self.is_guided:
      weight = tf.gather(batch.guidance_weights, step, axis=1)
    sampled = unmasking.sample_token(
      backend,
      conditions,
      self.round_embeddings,
      self.allocation,
      tf.gather(batch.noise, step, axis=1),
      batch.temperatures,
      weight,
      batch.class_weights,
    )
    known = tf.gather(self.known_tokens, step, axis=1)
    token = tf.where(known == unmasking.MASKED, sampled, known)
    kv_cache = backend.update_kv_cache(state.kv_cache, new_kv, position)
    return _State(step + 1, token, state.tokens.write(step, token), kv_cache)


class _DistinctRows:
  """The first row with each distinct ID, in shapes that do not depend on them.

  New labels therefore change a loop's trip count, and never cause a compile.

  Attributes:
    indices: [M] the index of each row's result in the output of `map_groups`.
  """

  def __init__(
    self, ids: tf.Tensor, group_size: tf.Tensor, max_count: tf.Tensor
  ):
    """Splits at most `max_count` distinct `ids` into groups of `group_size`."""
    row_count = tf.size(ids)
    rows = tf.range(row_count)
    first = tf.reduce_min(tf.where(ids[:, None] == ids, rows, row_count), 1)
    is_first = tf.cast(first == rows, tf.int32)
    self.indices = tf.gather(tf.cumsum(is_first, exclusive=True), first)
    self._num_groups, self._max_groups = (
      (count + group_size - 1) // group_size
      for count in (tf.reduce_sum(is_first), max_count)
    )
    first_rows = tf.math.unsorted_segment_sum(
      rows * is_first, self.indices, self._max_groups * group_size
    )
    self._groups = tf.reshape(first_rows, [self._max_groups, group_size])

  def map_groups(self, function: Callable, dtype: str) -> tf.Tensor:
    """Concatenates `function(rows)`, which has `dtype`, over the groups."""
    shapes = []

    def run_group(i: tf.Tensor, results: tf.TensorArray) -> tf.TensorArray:
      result = function(self._groups[i])
      shapes.append(result.shape[1:])
      return results.write(i, result)

    empty = tf.TensorArray(dtype, self._max_groups)
    results = xla_utils.fori_loop(self._num_groups, run_group, empty)
    return tf.reshape(results.stack(), [-1, *shapes[0]])
