"""BAR's generator with another loss: label smoothing on its bits.

python train.py --import=examples/smoothed.py --experiment=bar_demo_smoothed \
  task.tokenizer=demo task.smoothing=0.05
"""

import dataclasses
from typing import Any

import tensorflow as tf
from official.core import exp_factory, task_factory

from official_bar.configs import demo, generator, training
from official_bar.configs.parsing import schema
from official_bar.configs.types import Fraction
from official_bar.tasks import base
from official_bar.tasks.generator import GeneratorTask


@dataclasses.dataclass
class SmoothedConfig(generator.GeneratorTask):
  """The generator's config with one more field.

  Attributes:
    smoothing: The fraction of each target that goes to the opposite bit.
  """

  smoothing: Fraction = 0.1


@task_factory.register_task_cls(SmoothedConfig)
class SmoothedTask(GeneratorTask):
  def example_losses(self, labels: Any, logits: tf.Tensor) -> base.Mean:
    target_loss = super().example_losses(labels, logits)
    opposite_loss = super().example_losses(labels, logits[..., ::-1])
    smoothing = self.task_config.smoothing
    total = (
      1 - smoothing
    ) * target_loss.total + smoothing * opposite_loss.total
    return base.Mean(total, target_loss.weight)


@exp_factory.register_config_factory('bar_demo_smoothed')
def bar_demo_smoothed() -> training.Experiment:
  """The demo's generator, with label smoothing."""
  recipe = schema.to_dict(demo.bar_demo())
  return training.Experiment(task=SmoothedConfig()).replace(**recipe)
