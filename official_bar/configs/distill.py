"""The experiment of `bar distill`, and the values that suit a teacher."""

import dataclasses
from typing import Any

from official.core import exp_factory

from official_bar.configs import finetune, generator, models, training
from official_bar.configs.parsing import overrides
from official_bar.configs.types import Count


@dataclasses.dataclass
class DistillTask(generator.GeneratorTask):
  """Trains a copy of `init_checkpoint` to predict its guided logits.

  Attributes:
    num_samples: The number of teacher samples to train on, where
      `train_data.input_path` is empty. Each class needs at least one.
  """

  num_samples: Count = 50_000


def derive_student_config(teacher: models.Model, spec: str) -> dict[str, Any]:
  """Returns the nested task values for a student.

  Args:
    teacher: The config of the teacher.
    spec: Its name or path.
  """
  assert teacher.generator is not None
  allocation = teacher.sampling.get_allocation(teacher.generator.token_bits)
  sampling = {
    'guidance_scale': 1.0,
    'temperature': teacher.sampling.temperature,
    'tokens_allocation': [
      sum(allocation[i : i + 2]) for i in range(0, len(allocation), 2)
    ],
  }
  values = overrides.unflatten(finetune.derive_model_values(teacher))['task']
  return values | {
    'init_checkpoint': spec,
    'tokenizer': spec,
    'replay': 0.5,  # Applies where the data lacks classes of the teacher.
    'sampling': sampling,
    'preview_sampling': sampling,
  }


@exp_factory.register_config_factory('bar_distill')
def bar_distill() -> training.Experiment:
  """A student that needs no guidance. Its teacher is task.init_checkpoint."""
  task = {
    'train_data': {'global_batch_size': finetune.BATCH_SIZE},
    'even_masks': True,
    'randomness_anneal_start': 2500,
    'randomness_anneal_end': 5000,
  }
  learning_rate = {'base_rate': 1e-4, 'end_rate': 0.0, 'warmup_steps': 100}
  trainer = {
    'train_steps': 10_000,
    'optimizer_config': {'learning_rate': learning_rate},
  }
  config = training.Experiment(task=DistillTask())
  return config.replace(task=task, trainer=trainer)
