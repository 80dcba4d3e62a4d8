"""Automatic activation bounds, from statistics collected in training.

A forward pass changes no state. Under `collect_statistics` it outputs sums,
which the step adds over micro-batches and replicas and passes to `update`.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

import tensorflow as tf

from official_bar.configs import quantization_resolver
from official_bar.modeling import layers

AUTO_BOUND_PATH_MARKER = '/auto_bound/'  # In the path of every variable here.
_collected_sums: contextvars.ContextVar[dict[str, tf.Tensor]] = (
  contextvars.ContextVar('collected_sums')
)


@contextlib.contextmanager
def collect_statistics(
  bounds: Sequence['AutoBound'],
) -> Iterator[dict[str, tf.Tensor]]:
  """Yields the sums of `bounds` by name, filled in as their layers run."""
  sums = {bound.name: tf.zeros([7, bound.channels]) for bound in bounds}
  token = _collected_sums.set(sums)
  try:
    yield sums
  finally:
    _collected_sums.reset(token)


class AutoBound(layers.Layer):
  """The bound [C] of one input: C is its last axis, or 1."""

  def __init__(
    self, path: str, operand: quantization_resolver.Operand, width: int
  ):
    super().__init__(path + AUTO_BOUND_PATH_MARKER[:-1])
    self.operand = operand
    self.channels = width if operand.granularity == 'per_channel' else 1
    # Means of x, |x|, x², the batch's maximum and its minimum.
    self.statistics = self.create_weight(
      'statistics', [5, self.channels], 'zeros', False
    )
    self.bound = self.create_weight('bound', [self.channels], 'zeros', False)
    # The number of updates in total, and since the statistics were cleared.
    self.counts = self.create_weight('counts', [2], 'zeros', False)

  def call(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the bound, and whether `x` is to be quantized yet."""
    if self.name in (sums := _collected_sums.get({})):
      sums[self.name] += self._compute_sums(tf.stop_gradient(x))
    has_started = self.counts[0] >= self.operand.start_step
    initial = self.operand.initial_bound
    return tf.where(
      has_started, self.bound, initial or 1.0
    ), has_started | bool(initial)

  def _compute_sums(self, x: tf.Tensor) -> tf.Tensor:
    """Returns [7, C]: the five statistics' sums, and their two counts."""
    x = tf.reshape(x, [-1, self.channels])
    is_counted = (
      x != 0 if self.operand.exclude_zeros else tf.ones_like(x, tf.bool)
    )
    count = tf.reduce_sum(tf.cast(is_counted, tf.float32), 0)
    has_values = tf.sign(count)
    return tf.stack(
      [
        *(tf.reduce_sum(value, 0) for value in (x, tf.abs(x), x * x)),
        has_values * tf.reduce_max(tf.where(is_counted, x, x.dtype.min), 0),
        has_values * tf.reduce_min(tf.where(is_counted, x, x.dtype.max), 0),
        count,
        has_values,
      ]
    )

  def update(self, sums: tf.Tensor) -> None:
    """Applies one step's `sums`. Call it in cross-replica context."""
    operand = self.operand
    updates, n = tf.unstack(self.counts + 1)
    batch = tf.math.divide_no_nan(sums[:5], tf.gather(sums, [5, 5, 5, 6, 6]))
    has_data = sums[6] > 0
    statistics = self.statistics + tf.where(
      has_data, (operand.ema_coeff or 1 / n) * (batch - self.statistics), 0.0
    )
    mean, magnitude, square, maximum, minimum = tf.unstack(statistics)
    deviation = tf.sqrt(tf.maximum(square - mean**2, 0))
    bound = (
      operand.fixed_bound
      + operand.mean_of_max_coeff * tf.maximum(tf.abs(maximum), tf.abs(minimum))
      + operand.stddev_coeff * tf.sqrt(square)
      + operand.absdev_coeff * magnitude
      + operand.cams_coeff
      * (tf.abs(mean) + operand.cams_stddev_coeff * deviation)
    )
    steps_since_start = updates - operand.start_step
    is_due = steps_since_start == 0
    if operand.update_freq:
      is_due = (steps_since_start >= 0) & (
        steps_since_start % operand.update_freq == 0
      )
    retention = tf.cast(~(is_due & operand.reset_stats), tf.float32)
    self.bound.assign(tf.where(is_due, bound, self.bound))
    self.statistics.assign(retention * statistics)
    self.counts.assign([updates, retention * n])
