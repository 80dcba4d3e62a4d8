"""An exponential moving average (EMA) of the weights."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
import tf_keras
from official.modeling.optimization import ema_optimizer

from official_bar.optimization.base_optimizer import GroupedOptimizer, Pairs
from official_bar.optimization.parameter_groups import index_by_path
from official_bar.optimization.update_chunking import UpdateChunker


class Ema(ema_optimizer.ExponentialMovingAverage):
  """Wraps an optimizer, and averages the weights that it updates.

  After n updates, the next one uses the decay `min(decay, (1 + n) / (10 + n))`.
  The first uses 0, so that the average of a short run is not stale. Model
  Garden's trainer evaluates the average of any optimizer of the parent class.
  The parent's own average starts at zero, and its swap perturbs the weights.
  """

  def __init__(self, optimizer: GroupedOptimizer, decay: float) -> None:
    super().__init__(optimizer, average_decay=decay)
    self.optimizer, self._decay = optimizer, decay
    self._extended = tf.distribute.get_strategy().extended
    self._updates = self.add_weight('updates', [], tf.int64, trainable=False)
    self._tracked_variables: Sequence[tf.Variable] = ()

  def track_variables(self, variables: Sequence[tf.Variable]) -> None:
    """Creates the averages. Call it in the variables' strategy scope."""
    self._tracked_variables = variables
    for variable in variables:
      self.add_slot(variable, 'average', variable.read_value())

  def shadow_copy(self, model: tf_keras.Model) -> None:
    self.track_variables(self._tracked_variables or model.trainable_variables)

  def get_state(self) -> dict[str, tf.Variable]:
    """Returns 'updates', their count, and each 'average/PATH'."""
    return {'updates': self._updates} | {
      f'average/{path}': self.get_slot(variable, 'average')
      for path, variable in index_by_path(self._tracked_variables).items()
    }

  def reset(self) -> None:
    """Sets the averages to the current weights."""
    self._apply_to_pairs(
      lambda average, weight: average.assign(weight, read_value=False)
    )

  def apply_gradients(self, grads_and_vars: Pairs, **options: Any) -> None:
    pairs = list(grads_and_vars)
    if not self._tracked_variables:
      with tf.init_scope():
        self.track_variables([variable for _, variable in pairs])
    self.optimizer.apply_gradients(pairs, **options)
    ema_optimizer.maybe_merge_call(
      self.update_average, tf.distribute.get_strategy()
    )

  def update_average(self, strategy: tf.distribute.Strategy) -> None:
    count = tf.cast(self._updates, tf.float32)
    blend_weight = tf.where(
      count > 0, tf.maximum(1 - self._decay, 9 / (10 + count)), 1.0
    )
    chunker = UpdateChunker()

    def update_pair(average: tf.Variable, weight: tf.Variable) -> Any:
      return chunker.run_update(
        average,
        lambda: tf.raw_ops.ResourceApplyGradientDescent(
          var=average.handle,
          alpha=tf.cast(blend_weight, average.dtype),
          delta=average - weight,
        ),
      )

    self._apply_to_pairs(update_pair)
    self._extended.update(
      self._updates, lambda v: v.assign_add(1, read_value=False), group=False
    )

  def swap_weights(self) -> None:
    """Exchanges weights and averages, bit for bit, after the first update."""

    def swap_pair(average: tf.Variable, weight: tf.Variable) -> None:
      weight_value = weight.read_value()
      weight.assign(average)
      average.assign(weight_value)

    if self._updates.numpy():
      self._apply_to_pairs(swap_pair)

  @contextlib.contextmanager
  def use_averages(self) -> Iterator[None]:
    """Gives the model the averaged weights within a block."""
    self.swap_weights()
    try:
      yield
    finally:
      self.swap_weights()

  def _apply_to_pairs(
    self, apply: Callable[[tf.Variable, tf.Variable], Any]
  ) -> None:
    """Calls `apply(average, weight)` on each device's copy of each pair."""
    for variable in self._tracked_variables:
      self._extended.update(
        self.get_slot(variable, 'average'), apply, args=(variable,), group=False
      )
