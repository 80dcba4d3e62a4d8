"""Fine-tunes a generator, and keeps a distilled one free of guidance."""

import functools
from typing import Any

import tensorflow as tf
from official.core import task_factory

from official_bar.configs import finetune, models
from official_bar.configs.parsing import schema
from official_bar.modeling import conditioning, generator
from official_bar.tasks import base, distill
from official_bar.tasks import generator as generator_task


@task_factory.register_task_cls(finetune.FinetuneTask)
class FinetuneTask(generator_task.GeneratorTask):
  """A generator task that can train the guided logits directly.

  A distilled model samples with one forward pass, so its logits must include
  guidance: `logits = null + weight * (conditional - null)`. This task solves
  that for `conditional`, and fits the result to the data, which is
  guidance-free training (Chen et al., 2025, arXiv 2501.15420).
  """

  @functools.cached_property
  def model_config(self) -> models.Model:
    scale = self.task_config.distilled_guidance_scale
    return schema.replace(
      super().model_config, {'distilled_guidance_scale': scale}
    )

  def build_model(self) -> generator.Generator:
    self._generator = super().build_model()
    return self._generator

  def get_label_dropout(self, batch: base.Batch) -> float | tf.Tensor:
    rate = super().get_label_dropout(batch)
    if not (self.replay and self.task_config.balance_null_class):
      return rate
    return rate * self.replay.compute_dropout_factors(
      batch['is_replayed'], len(self.classes[0])
    )

  def example_losses(self, labels: Any, logits: tf.Tensor) -> base.Mean:
    if scale := self.task_config.distilled_guidance_scale:
      config = self._generator.config
      null_logits = tf.stop_gradient(
        self._generator.compute_logits(
          **distill.drop_conditions(labels, config)
        )
      )
      weights = distill.compute_guidance_weights(scale, config)
      # Examples of the null class are fitted as they are.
      is_null = labels['labels'] == config.num_classes
      if config.text_width:
        text = conditioning.split_vectors(labels['conditioning'], config).text
        is_null &= ~conditioning.is_present(text)
      weights = tf.where(is_null[:, None, None, None], 1.0, weights)
      logits = null_logits + (logits - null_logits) / weights
    return super().example_losses(labels, logits)
