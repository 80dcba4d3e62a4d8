"""The learning rate schedule."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tf_keras


@tf_keras.saving.register_keras_serializable('official_bar')
@dataclasses.dataclass(eq=False)
class Schedule(tf_keras.optimizers.schedules.LearningRateSchedule):
  """A warm-up from 0 to the peak, a decay, and a cool-down to 0.

  Model Garden's warm-up ends on a decay that has already begun, below the peak.
  Here the decay spans only the steps between warm-up and cool-down. The fields
  are those of `configs.optimization.LearningRate`, in steps.
  """

  type: str
  peak_rate: float
  end_rate: float
  train_steps: int
  warmup: int
  cooldown: int
  boundaries: Sequence[int]
  step_factor: float

  def __post_init__(self) -> None:
    with tf.init_scope():
      self._lengths = tf.Variable(
        [self.train_steps, self.cooldown], dtype=tf.float32, trainable=False
      )

  def resize(self, train_steps: int, cooldown: int) -> None:
    """Changes the two lengths, also in graphs that are already traced."""
    self.train_steps, self.cooldown = train_steps, cooldown
    self._lengths.assign([train_steps, cooldown])

  def __call__(self, step: tf.Tensor) -> tf.Tensor:
    """Returns the learning rate of the update after `step` earlier ones."""
    step = tf.cast(step, tf.float32)
    train_steps, cooldown = tf.unstack(self._lengths.read_value())
    rate = self._compute_decay(step, train_steps - self.warmup - cooldown)
    if self.warmup:
      rate *= tf.minimum(step / self.warmup, 1.0)
    remaining = tf.math.divide_no_nan(train_steps - step, cooldown)
    return rate * tf.where(cooldown > 0, tf.clip_by_value(remaining, 0, 1), 1)

  def get_config(self) -> dict[str, Any]:
    return dataclasses.asdict(self)

  def _compute_decay(self, step: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    if self.type == 'step':
      drops = sum(tf.cast(step >= b, tf.float32) for b in self.boundaries)
      return tf.maximum(self.peak_rate * self.step_factor**drops, self.end_rate)
    # A decay of length 0 stays at the peak.
    progress = tf.math.divide_no_nan(step - self.warmup, length)
    progress = tf.clip_by_value(progress, 0, 1)
    factor = 1 - progress
    if self.type == 'cosine':
      factor = (1 + tf.cos(math.pi * progress)) / 2
    return self.end_rate + (self.peak_rate - self.end_rate) * factor
