"""Samples one token: classifier-free guidance, and the unmasking rounds.

Axes: B images, C classes in a blend, S rounds, K bits.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from official_bar.modeling import layers, random, xla_utils
from official_bar.sampling import backend as backend_lib
from official_bar.sampling.standalone import sampler
from official_bar.utils import tf_internals

MASKED = layers.BitEmbedding.MASKED


def embed_rounds(
  backend: backend_lib.GraphBackend, allocation: Sequence[int]
) -> tf.Tensor:
  """Returns [S, W]: the embedding of each round's mask ratio."""
  mask_ratios = sampler.compute_mask_ratios(allocation)
  return backend.embed_ratios(tf.constant(mask_ratios))


def sample_token(
  backend: backend_lib.GraphBackend,
  conditions: tf.Tensor,
  round_embeddings: tf.Tensor,
  allocation: Sequence[int],
  noise: tf.Tensor,
  temperature: tf.Tensor,
  weight: tf.Tensor | None,
  class_weights: tf.Tensor | None = None,
) -> tf.Tensor:
  """Returns the bits of one token, int32 [B, K].

  Args:
    backend: The generator.
    conditions: [rows, W] from the backbone: B rows for each class of the blend
      and then, with guidance, B unconditional rows.
    round_embeddings: [S, W] from `embed_rounds`.
    allocation: The number of bits that each round unmasks.
    noise: [B, S, K, 3], as in `unmask_bits`.
    temperature: [B], in the first round.
    weight: [B] guidance weights, or None if there are no unconditional rows.
    class_weights: [B, C]; None is a single class.
  """
  blend_size = 1 if class_weights is None else class_weights.shape[1]
  rows_per_image = blend_size + (weight is not None)
  modulations = backend.compute_head_modulations(conditions, round_embeddings)
  bit_counts, temperature_factors = sampler.compute_round_schedule(allocation)

  def run_round(index: tf.Tensor, bits: tf.Tensor) -> tf.Tensor:
    row_logits = backend.compute_logits(
      tf.concat([bits] * rows_per_image, 0), tf.gather(modulations, index)
    )
    parts = tf.split(row_logits, rows_per_image)
    logits = parts[0]
    if blend_size > 1:
      logits = blend_logits(tf.stack(parts[:blend_size], 1), class_weights)
    if weight is not None:
      logits = apply_guidance(logits, parts[-1], weight)
    return unmask_bits(
      bits,
      logits,
      tf.gather(noise, index, axis=1),
      temperature * tf.gather(temperature_factors, index),
      tf.gather(bit_counts, index),
    )

  # In a loop, the bit head is traced and compiled once for all rounds.
  all_masked = tf.zeros_like(noise[:, 0, :, 0], tf.int32) + MASKED
  return xla_utils.fori_loop(len(allocation), run_round, all_masked)


def blend_logits(logits: tf.Tensor, class_weights: tf.Tensor) -> tf.Tensor:
  """Returns the mean [B, K, 2] of `logits` [B, C, K, 2] by `class_weights`."""
  # Differences from the first class leave a single class's logits exact.
  differences = logits - logits[:, :1]
  weighted = tf.expand_dims(tf.expand_dims(class_weights, -1), -1) * differences
  return logits[:, 0] + tf.reduce_sum(weighted, 1)


def apply_guidance(
  logits: tf.Tensor, negative_logits: tf.Tensor, weight: tf.Tensor
) -> tf.Tensor:
  """Extrapolates from `negative_logits` to `logits` [B, K, 2] by `weight`."""
  return negative_logits + weight[:, None, None] * (logits - negative_logits)


def unmask_bits(
  bits: tf.Tensor,
  logits: tf.Tensor,
  noise: tf.Tensor,
  temperature: tf.Tensor,
  bit_count: tf.Tensor,
) -> tf.Tensor:
  """Returns `bits` with the `bit_count` most confident masked bits sampled.

  A bit with a non-finite logit stays masked, so that callers can detect it.

  Args:
    bits: [B, K] int32.
    logits: [B, K, 2].
    noise: [B, K, 3] Gumbel noise: for the value 0, the value 1 and the rank.
    temperature: [B] the scale of the noise.
    bit_count: How many bits to unmask.
  """
  logit_0, logit_1 = tf.unstack(logits, 2, -1)
  noise_0, noise_1, rank_noise = tf.unstack(
    temperature[:, None, None] * noise, 3, -1
  )
  is_one = logit_1 + noise_1 > logit_0 + noise_0
  confidence = tf.where(is_one, logit_1, logit_0) + rank_noise
  is_candidate = (bits == MASKED) & (tf.abs(confidence) < np.inf)
  ranks = _compute_ranks(tf.where(is_candidate, confidence, -np.inf))
  is_sampled = is_candidate & (ranks < bit_count)
  return tf.where(is_sampled, tf.cast(is_one, tf.int32), bits)


def _compute_ranks(scores: tf.Tensor) -> tf.Tensor:
  """Returns int32 [B, K]: 0 for the highest score. Ties go to the first."""
  if tf_internals.is_xla_active():
    return random.compute_ranks(scores)
  # Only XLA fuses those K² comparisons. `top_k` is a stable sort.
  size = scores.shape[-1]
  order = tf.math.top_k(scores, size).indices
  return tf.math.top_k(-order, size).indices
