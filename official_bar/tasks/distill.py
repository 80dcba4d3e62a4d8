"""Guidance distillation: a student learns its teacher's guided logits."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from official.core import task_factory

from official_bar import data
from official_bar.configs import distill, models
from official_bar.configs.parsing import schema
from official_bar.modeling import conditioning, generator
from official_bar.sampling.standalone import sampler
from official_bar.tasks import (
  base,
  generated_samples,
  memory_planner,
  warm_start,
)
from official_bar.tasks import generator as generator_task
from official_bar.tasks import replay as replay_lib
from official_bar.utils.errors import BarError, format_list

_MAX_VALIDATION_SAMPLE_COUNT = 500


@task_factory.register_task_cls(distill.DistillTask)
class DistillTask(generator_task.GeneratorTask):
  """The null class learns the teacher's, so guidance can still be added."""

  provenance_action = 'distill'
  needs_init_checkpoint = True

  @property
  def input_path(self) -> str:
    return self.task_config.train_data.input_path

  def open_splits(self) -> tuple[data.Source, data.Source]:
    config = self.task_config
    if not config.init_checkpoint:
      raise BarError('Set task.init_checkpoint to the model to distill.')
    self._check_captions()
    if self.input_path:
      return super().open_splits()
    if config.validation_data.input_path:
      raise BarError(
        'task.validation_data.input_path needs task.train_data.input_path.'
      )
    class_count = len(self.start.config.class_names)
    if not self.resume_state:
      self._check_class_coverage(class_count)
    count = config.num_samples + min(
      config.num_samples // 20 + 1, _MAX_VALIDATION_SAMPLE_COUNT
    )
    labels = np.arange(count) % class_count
    bits = generated_samples.generate_cached_samples(
      self.start, labels, config.seed, self.logging_dir
    )
    source = generated_samples.build_source(self.start, bits, labels)
    train_rows, validation_rows = np.split(
      np.arange(count), [config.num_samples]
    )
    return source.take(train_rows), source.take(validation_rows)

  def _check_captions(self) -> None:
    has_text = bool(self.start.generator_config.text_width)
    has_captions = self.task_config.train_data.captions
    if has_captions and not has_text:
      raise BarError(
        'The teacher takes no prompts, so it cannot be distilled on captions. '
        'Add them with `bar finetune --captions` first.'
      )
    if has_text and not (has_captions and self.input_path):
      raise BarError(
        'The teacher takes prompts, and its student would follow them without '
        'guidance. Pass images with captions: --data and --captions.'
      )

  def _check_class_coverage(self, class_count: int) -> None:
    """Raises an error unless every class of the teacher will be trained."""
    config = self.task_config
    if config.num_samples < class_count:
      raise BarError(
        f'task.num_samples is {config.num_samples}; expected at least one for '
        f'each of the {class_count} classes of the teacher.'
      )
    steps = self.experiment.trainer.train_steps
    batch_size = config.train_data.global_batch_size
    if steps * batch_size < class_count:
      raise BarError(
        f'trainer.train_steps is {steps}; expected at least '
        f'{math.ceil(class_count / batch_size)}, to train each of the '
        f'{class_count} classes of the teacher.'
      )

  @functools.cached_property
  def classes(self) -> tuple[list[str], list[int]]:
    teacher_names, source = self.start.config.class_names, self.train_source
    mode = self.task_config.match_classes
    if mode == 'auto' and source.store.class_names is None:
      mode = 'index'  # A student has no new classes, so nothing is ambiguous.
    names, labels = warm_start.match_classes(teacher_names, source, mode)
    if new_names := names[len(teacher_names) :]:
      raise BarError(
        f'The teacher has no class {format_list(new_names)}. Fine-tune it on '
        'the data first, or distill without data.'
      )
    missing = replay_lib.find_missing_classes(len(names), source.labels, labels)
    if self.input_path and missing.size and not self.task_config.replay:
      raise BarError(
        f'task.replay is {self.task_config.replay}, so the student would not '
        f'learn the classes that the data lacks: '
        f'{format_list([names[label] for label in missing])}. Set it above 0.'
      )
    return names, labels

  @functools.cached_property
  def replay(self) -> replay_lib.Replay | None:
    return replay_lib.build_replay(self, has_targets=False)

  @functools.cached_property
  def model_config(self) -> models.Model:
    teacher = self.start.config
    scale = max(teacher.sampling.guidance_scale, 1.0)
    scale *= teacher.distilled_guidance_scale or 1.0
    return schema.replace(
      super().model_config, {'distilled_guidance_scale': scale}
    )

  def footprint(self, *sources: data.Source) -> memory_planner.Footprint:
    footprint = super().footprint(*sources)
    if self.task_config.replay:
      return footprint  # It counts a teacher already.
    frozen_count = footprint.low_precision_parameters
    teacher_count = (
      memory_planner.count_parameters(footprint.shapes) + frozen_count
    )
    return footprint._replace(
      low_precision_parameters=frozen_count + teacher_count
    )

  def build_model(self) -> generator.Generator:
    dtype = self.experiment.runtime.mixed_precision_dtype
    self._teacher = self.start.load_generator(dtype)
    return super().build_model()

  def example_losses(self, labels: Any, logits: tf.Tensor) -> base.Mean:
    """Returns the KL divergence from the teacher's guided distribution."""
    config, sampling = self._teacher.config, self.start.config.sampling
    inputs = replay_lib.to_base_inputs(labels, self.generator_config, config)
    null_inputs = drop_conditions(inputs, config)
    inputs = {
      name: tf.concat([value, null_inputs[name]], 0)
      for name, value in inputs.items()
    }
    conditional, null = tf.split(self._teacher.compute_logits(**inputs), 2)
    weights = compute_guidance_weights(sampling.guidance_scale, config)
    guided = null + weights * (conditional - null)
    # At the sampling temperature, the loss weights what decides the samples.
    temperature = max(sampling.temperature, 1.0)
    return replay_lib.compute_divergence(
      guided / temperature, logits / temperature, labels['masked']
    )


def drop_conditions(
  inputs: Mapping[str, tf.Tensor], config: models.Generator
) -> dict[str, tf.Tensor]:
  """Returns the generator's `inputs` with no class, text or style."""
  null_inputs = {**inputs, 'labels': 0 * inputs['labels'] + config.num_classes}
  if 'conditioning' in inputs:
    null_inputs['conditioning'] = conditioning.to_unconditional(
      inputs['conditioning'], config
    )
  return null_inputs


def compute_guidance_weights(
  scale: float, config: models.Generator
) -> tf.Tensor:
  """Returns [N, 1, 1]: the guidance weight of each token, as in sampling."""
  progress = tf.range(config.num_tokens, dtype=tf.float32) / config.num_tokens
  weights = sampler.compute_guidance(float(scale), progress, config.style_width)
  return weights[:, None, None]
