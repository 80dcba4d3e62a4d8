"""The experiment of `bar finetune`, and the values that suit a base model."""

import dataclasses
import math
from typing import Annotated

from annotated_types import Gt
from official.core import exp_factory

from official_bar.configs import generator, models, training
from official_bar.configs.parsing import overrides, schema
from official_bar.configs.parsing.overrides import FlatConfig

BATCH_SIZE = 32
_MAX_SMALL_WIDTH = 128  # As from `bar fit` on a CPU.
_EPOCHS = 50
_MIN_STEPS, _MAX_STEPS = 300, 20_000
_LEARNING_RATE = 'trainer.optimizer_config.learning_rate'


@dataclasses.dataclass
class FinetuneTask(generator.GeneratorTask):
  """Fine-tunes the generator of `init_checkpoint`.

  Attributes:
    distilled_guidance_scale: For a distilled model, which samples without
      guidance: the guidance scale to build into the classes of the data.
    balance_null_class: Whether the data's examples lose their label so seldom
      that each of its classes is as frequent in the null class as a replayed
      class. `bar finetune` sets it.
  """

  distilled_guidance_scale: Annotated[float, Gt(1)] | None = None
  balance_null_class: bool = False


def derive_model_values(base_model: models.Model) -> FlatConfig:
  """Returns the architecture and the sampling config of `base_model`."""
  assert base_model.generator is not None
  sampling = schema.to_dict(base_model.sampling)
  task = {
    'model': schema.to_dict(base_model.generator) | {'num_classes': None},
    'sampling': sampling,
    'preview_sampling': sampling,
    'augmentation_labels': bool(base_model.generator.augmentation_width),
  }
  return overrides.flatten({'task': task})


def get_peak_learning_rate(width: int, rank: int | None) -> float:
  """Returns the learning rate for a generator, with or without LoRA."""
  learning_rate = min(0.128 / width, 2e-3)  # 1e-4 for BAR-L.
  return min(10 * learning_rate, 5e-3) if rank else learning_rate


def plan_learning(width: int, rank: int | None) -> FlatConfig:
  """Returns the learning rate and the masks that suit a generator."""
  learning_rate = get_peak_learning_rate(width, rank)
  # A small generator otherwise underfits a new class.
  if is_small := width <= _MAX_SMALL_WIDTH:
    learning_rate = max(learning_rate, min(0.32 / width, 4e-3))
  return {
    f'{_LEARNING_RATE}.base_rate': learning_rate,
    'task.even_masks': is_small,
  }


def get_default_steps(
  example_count: int, replay_fraction: float, replayed_class_count: int
) -> int:
  """Returns the length of a run that replays that many classes."""
  steps = math.ceil(_EPOCHS * example_count / BATCH_SIZE)
  steps = min(max(steps, _MIN_STEPS), _MAX_STEPS)
  if not (replay_fraction and replayed_class_count):
    return steps
  return max(
    round(steps / (1 - replay_fraction)),
    math.ceil(replayed_class_count / (BATCH_SIZE * replay_fraction)),
  )


def build_schedule(steps: int) -> FlatConfig:
  """Returns the values that follow from the length `steps`."""
  return {
    'trainer.train_steps': steps,
    'trainer.summary_interval': min(50, math.ceil(steps / 20)),
    'trainer.preview_interval': math.ceil(steps / 4),
    'trainer.validation_interval': math.ceil(steps / 4),
    f'{_LEARNING_RATE}.warmup_steps': steps // 20,
    # Random orders preserve inpainting and reduce overfitting. The last
    # quarter matches the raster order of sampling.
    'task.randomness_anneal_start': steps // 2,
    'task.randomness_anneal_end': 3 * steps // 4,
  }


@exp_factory.register_config_factory('bar_finetune')
def bar_finetune() -> training.Experiment:
  """Fine-tunes a generator. The base model is task.init_checkpoint."""
  values = build_schedule(2000) | {
    'task.train_data.global_batch_size': BATCH_SIZE,
    'trainer.max_to_keep': 2,
    f'{_LEARNING_RATE}.base_rate': 1e-4,
    f'{_LEARNING_RATE}.end_rate': 0.0,
  }
  config = training.Experiment(task=FinetuneTask())
  return config.replace(**overrides.unflatten(values))
