"""The generator's training objective: orders, masks and the bit loss."""

import tensorflow as tf

from official_bar.modeling import random

VISIBLE_WEIGHT = 0.1


def compute_order_ratio(
  step: tf.Tensor | int, start: tf.Tensor | int, end: tf.Tensor | int
) -> tf.Tensor:
  """Returns the fraction of random orders: 1 until `start`, 0 from `end`."""
  steps_left = tf.cast(end - step, tf.float32)
  duration = tf.maximum(tf.cast(end - start, tf.float32), 1)
  return tf.clip_by_value(steps_left / duration, 0, 1)


def sample_orders(keys: tf.Tensor, size: int, ratio: tf.Tensor) -> tf.Tensor:
  """Returns [B, size]: random with probability `ratio`, else raster."""
  shuffled = random.uniform(random.fold(keys, 'shuffled'), [1]) < ratio
  orders = random.permutation(random.fold(keys, 'order'), size)
  return tf.where(shuffled, orders, tf.range(size))


def drop_labels(
  keys: tf.Tensor, labels: tf.Tensor, rate: float | tf.Tensor, null_label: int
) -> tf.Tensor:
  """Returns `labels` [B], each the null class with probability `rate`."""
  dropped = random.uniform(random.fold(keys, 'label')) < rate
  return tf.where(dropped, null_label, labels)


def sample_masks(
  keys: tf.Tensor, num_tokens: int, num_bits: int, is_even: bool = False
) -> tuple[tf.Tensor, tf.Tensor]:
  """Returns which bits are masked [B, N, K], and the mask ratios [B, N].

  Args:
    keys: [B] RNG keys.
    num_tokens: N.
    num_bits: K.
    is_even: Whether each number of masked bits is equally likely. The ratio is
      then exactly that number over K, as in sampling. Otherwise the ratio is
      logit-normal and not rounded, as in the authors' code.
  """
  ratio_keys = random.fold(keys, 'ratio')
  if is_even:
    draws = random.uniform(ratio_keys, [num_tokens])
    ratios = tf.math.ceil(draws * num_bits) / num_bits
  else:
    ratios = 1 - tf.sigmoid(0.8 * random.normal(ratio_keys, [num_tokens]))
  ratios = tf.clip_by_value(ratios, 1 / num_bits, 1)
  counts = tf.cast(tf.round(num_bits * ratios), tf.int32)
  ranks = random.permutation(random.fold(keys, 'mask'), num_tokens, num_bits)
  return ranks < counts[..., None], ratios


def to_log_odds(logits: tf.Tensor) -> tf.Tensor:
  """Maps `logits` [..., 2] to the log-odds [...] that each bit is 1."""
  for_zero, for_one = tf.unstack(logits, 2, -1)
  return for_one - for_zero


def compute_bit_loss(
  logits: tf.Tensor,
  tokens: tf.Tensor,
  masked: tf.Tensor,
  visible_weight: float = VISIBLE_WEIGHT,
) -> tuple[tf.Tensor, tf.Tensor]:
  """Returns each image's weighted cross-entropy [B] and its weight [B].

  The loss of a batch is the sum of the first over the sum of the second.

  Args:
    logits: [B, N, K, 2].
    tokens: [B, N, K] target bits.
    masked: [B, N, K] whether each bit was masked.
    visible_weight: The weight of an unmasked bit; a masked bit has weight 1.
  """
  entropy = tf.nn.sigmoid_cross_entropy_with_logits(
    tf.cast(tokens, tf.float32), to_log_odds(logits)
  )
  weights = tf.where(masked, 1.0, visible_weight)
  return (
    tf.reduce_mean(entropy * weights, [1, 2]),
    tf.reduce_mean(weights, [1, 2]),
  )


def compute_bit_accuracy(
  logits: tf.Tensor, tokens: tf.Tensor, masked: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
  """Returns the fractions [B] of correct masked bits, and of masked bits."""
  is_correct = (to_log_odds(logits) > 0) == (tokens == 1)
  return (
    tf.reduce_mean(tf.cast(is_correct & masked, tf.float32), [1, 2]),
    tf.reduce_mean(tf.cast(masked, tf.float32), [1, 2]),
  )
