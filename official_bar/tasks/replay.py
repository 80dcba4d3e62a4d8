"""Generative replay: preserves the classes that the training data lacks.

A fraction of the examples are samples of the base model. Their targets are the
base model's logits and not the sampled bits: sampling sharpens a distribution,
so a model that is trained on its own bits loses diversity.
"""

import logging
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from official_bar.configs import models
from official_bar.modeling import conditioning
from official_bar.sampling.standalone import sampler
from official_bar.tasks import generated_samples
from official_bar.tasks.train_step import Batch, Mean
from official_bar.utils.errors import BarError
from official_bar.weights import model_directory

if TYPE_CHECKING:
  from official_bar.tasks import generator as generator_task

_log = logging.getLogger(__name__)
_USES_PER_SAMPLE = 4
_MAX_SAMPLE_COUNT = 8192  # Unless there are more classes than this.


class Replay:
  """Mixes samples of a base model into batches, and computes their loss."""

  def __init__(
    self,
    base_model: model_directory.ModelDirectory,
    config: models.Generator,
    bits: np.ndarray,
    labels: np.ndarray,
    styles: np.ndarray,
    fraction: float,
    has_targets: bool = True,
  ):
    """Initializes the replay set.

    Args:
      base_model: The model that generated the samples.
      config: Of the generator that is trained.
      bits: uint8 [n, cells, bits].
      labels: int32 [n].
      styles: [n, style_width] the style vectors of the samples.
      fraction: Of the training examples that are replaced by samples.
      has_targets: False leaves the loss of the samples to the task.
    """
    self._base_model, self._fraction = base_model, fraction
    self._has_targets, self._class_count = has_targets, len(np.unique(labels))
    self._bits, self._labels = tf.constant(bits), tf.constant(labels)
    self._config, self._styles = config, tf.constant(styles)

  def load_teacher(self, dtype: str) -> None:
    """Loads the base generator in `dtype`, for `replace_losses`."""
    if self._has_targets:
      self._teacher = self._base_model.load_generator(dtype)

  def mix_batch(self, batch: Batch) -> Batch:
    """Returns `batch` with replayed examples, marked by `is_replayed` [B].

    They are evenly spaced by `position` and take the samples in order, so that
    every class is replayed equally often.
    """
    position = tf.cast(batch['position'], tf.float64)
    index, next_index = (
      tf.cast(value * self._fraction, tf.int64)
      for value in (position, position + 1)
    )
    is_replayed, index = next_index > index, index % self._labels.shape[0]
    mixed = {
      'label': tf.where(
        is_replayed, tf.gather(self._labels, index), batch['label']
      ),
      'bits': tf.where(
        is_replayed[:, None, None], tf.gather(self._bits, index), batch['bits']
      ),
    }
    if self._has_targets:
      mixed['is_replayed'] = is_replayed
    if 'conditioning' in batch:
      vectors = conditioning.replace_parts(
        tf.zeros_like(batch['conditioning']),
        self._config,
        style=tf.gather(self._styles, index),
      )
      mixed['conditioning'] = tf.where(
        is_replayed[:, None], vectors, batch['conditioning']
      )
    return {**batch, **mixed}

  def compute_dropout_factors(
    self, is_replayed: tf.Tensor, class_count: int
  ) -> tf.Tensor:
    """Returns factors [B] on label dropout that weight all classes equally.

    Otherwise the null class would learn the few classes of the data as much as
    all others together, and guidance would hardly steer toward them.

    Args:
      is_replayed: bool [B], from `mix_batch`.
      class_count: The classes of the new model.
    """
    data_class_count = class_count - self._class_count
    replayed_share = self._fraction / self._class_count
    factor = replayed_share * data_class_count / (1 - self._fraction)
    return tf.where(is_replayed, 1.0, min(factor, 1.0))

  def replace_losses(
    self,
    losses: Mean,
    inputs: Mapping[str, tf.Tensor],
    logits: tf.Tensor,
    is_replayed: tf.Tensor,
  ) -> Mean:
    """Returns `losses`, with a distillation loss for the replayed examples.

    Args:
      losses: The loss of each example against its own bits.
      inputs: The arguments from which the generator computed `logits`.
      logits: [B, N, K, 2].
      is_replayed: bool [B], from `mix_batch`.
    """
    targets = self._teacher.compute_logits(
      **to_base_inputs(inputs, self._config, self._teacher.config)
    )
    divergence = compute_divergence(targets, logits, inputs['masked'])
    return losses._replace(
      total=tf.where(is_replayed, divergence.total, losses.total)
    )


def to_base_inputs(
  inputs: Mapping[str, tf.Tensor],
  config: models.Generator,
  base_config: models.Generator,
) -> dict[str, tf.Tensor]:
  """Converts the `inputs` of a generator of `config` for its base model."""
  # The null class has the last label in both models.
  labels = tf.minimum(inputs['labels'], base_config.num_classes)
  result = {**inputs, 'labels': labels}
  if (vectors := result.pop('conditioning', None)) is not None:
    vectors = conditioning.convert_vectors(vectors, config, base_config)
  return result if vectors is None else result | {'conditioning': vectors}


def compute_divergence(
  target_logits: tf.Tensor, logits: tf.Tensor, masked: tf.Tensor
) -> Mean:
  """Returns each example's KL divergence from the target, over masked bits.

  Args:
    target_logits: [B, N, K, 2]. They get no gradient.
    logits: [B, N, K, 2].
    masked: bool [B, N, K].
  """
  target, actual = (x[..., 1] - x[..., 0] for x in (target_logits, logits))
  target = tf.stop_gradient(target)
  cross_entropy, entropy = (
    tf.nn.sigmoid_cross_entropy_with_logits(tf.sigmoid(target), log_odds)
    for log_odds in (actual, target)
  )
  weights = tf.cast(masked, tf.float32)
  return Mean(
    tf.reduce_mean((cross_entropy - entropy) * weights, [1, 2]),
    tf.reduce_mean(weights, [1, 2]),
  )


def find_missing_classes(
  base_class_count: int, source_labels: np.ndarray, label_map: list[int]
) -> np.ndarray:
  """Returns the base model's labels, int32 [n], that have no training example.

  Args:
    base_class_count: The number of classes of the base model.
    source_labels: The label of each training example.
    label_map: The model's label for each of the data's.
  """
  present = np.take(label_map, np.unique(source_labels))
  return np.setdiff1d(np.arange(base_class_count), present).astype(np.int32)


def build_replay(
  task: 'generator_task.GeneratorTask', has_targets: bool = True
) -> Replay | None:
  """Samples the replay set of a task, or returns None if it needs none.

  Args:
    task: Has the base model, the data and the length of the run.
    has_targets: See `Replay`.
  """
  config = task.task_config
  if not config.replay:
    return None
  missing_labels = find_missing_classes(
    len(task.start.config.class_names),
    task.train_source.labels,
    task.classes[1],
  )
  if not (class_count := len(missing_labels)):
    return None
  steps = task.experiment.trainer.train_steps
  examples_per_step = config.train_data.global_batch_size * config.replay
  if steps * examples_per_step < class_count:
    raise BarError(
      f'{steps} steps replay {int(steps * examples_per_step)} examples, but '
      f'the data lacks {class_count} classes of the base model. Train for at '
      f'least {math.ceil(class_count / examples_per_step)} steps, or drop '
      'those classes with --drop_classes (task.replay=null).'
    )
  count = min(steps * examples_per_step / _USES_PER_SAMPLE, _MAX_SAMPLE_COUNT)
  labels = np.tile(missing_labels, max(int(count / class_count), 1))
  _log.info(
    'Replaying %d classes of the base model from %d of its samples.',
    class_count,
    len(labels),
  )
  # Unguided samples are the more diverse, so they cover more of each class.
  bits = generated_samples.generate_cached_samples(
    task.start, labels, config.seed, task.logging_dir, guidance_scale=1.0
  )
  styles = sampler.sample_styles(
    config.seed, np.arange(len(labels)), task.generator_config.style_width
  )
  return Replay(
    task.start,
    task.generator_config,
    bits,
    labels,
    styles,
    config.replay,
    has_targets,
  )
