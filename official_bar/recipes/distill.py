"""`bar distill`: trains a copy of a model to sample without guidance."""

import gc
import math
import time
from typing import ClassVar

from official_bar.configs import distill as distill_config
from official_bar.configs import finetune as finetune_config
from official_bar.configs import fit as fit_config
from official_bar.configs import training
from official_bar.configs.parsing import overrides as overrides_lib
from official_bar.configs.parsing.overrides import FlatConfig
from official_bar.configs.types import Count
from official_bar.inference import model as model_lib
from official_bar.inference import sampling_job
from official_bar.recipes import base, finetune, plan_file
from official_bar.utils import hardware
from official_bar.utils.errors import BarError

_NUM_SAMPLES = 'task.num_samples'
_BATCH_SIZE = 'task.train_data.global_batch_size'
_LEARNING_RATE = 'trainer.optimizer_config.learning_rate'
_SAMPLING_TIME_FRACTION = 0.2
_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 32, 200_000
_EPOCHS = 4  # Over the teacher's samples, where the user sets the length.
_SMALL_MODEL_MINUTES, _LARGE_MODEL_MINUTES = 5, 120
_ESTIMATED_STEPS_PER_MINUTE = 1200


class DistillRecipe(finetune.BaseModelRecipe):
  """Distills a generator on its own samples or on data, in a time budget."""

  name = 'distill'
  experiments: ClassVar = {'generator': 'bar_distill'}
  finalization_factor = 0.7

  def build_length(self, name: str, steps: int, first_step: int) -> FlatConfig:
    values = super().build_length(name, steps, first_step)
    if not first_step:
      values[f'{_LEARNING_RATE}.warmup_steps'] = min(steps // 25, 20)
    return values

  def create_stages(
    self, runtime: training.Runtime
  ) -> dict[str, plan_file.Stage]:
    if self.spec and _NUM_SAMPLES in self.overrides:
      raise BarError(f'{_NUM_SAMPLES} has no effect with data. Remove one.')
    is_large = hardware.is_large_model(
      self.base_model.count_parameters('generator')
    )
    self.minutes = minutes = self.minutes or (
      _LARGE_MODEL_MINUTES if is_large else _SMALL_MODEL_MINUTES
    )
    steps = self.get_requested_steps('generator') or max(
      int(_ESTIMATED_STEPS_PER_MINUTE * minutes), 50
    )
    task = distill_config.derive_student_config(
      self.base_model.config, self.model_spec
    )
    values = {
      **overrides_lib.flatten({'task': task}),
      **fit_config.build_schedule('generator', steps),
      'trainer.validation_interval': None,
      'trainer.checkpoint_minutes': min(max(minutes / 10, 1), 30),
      'trainer.max_to_keep': 2,
      f'{_LEARNING_RATE}.type': 'linear',
    }
    if not self.spec:
      values['task.train_data.random_flip'] = False
    values |= self.plan_device_values(values)
    values[f'{_LEARNING_RATE}.base_rate'] = values[
      f'{_LEARNING_RATE}.end_rate'
    ] = finetune_config.get_peak_learning_rate(
      self.generator_config.width, values[finetune.RANK]
    )
    batch_size = self.get_override('generator', _BATCH_SIZE, Count | None)
    batch_size = batch_size or finetune_config.BATCH_SIZE
    if not self.spec and _NUM_SAMPLES not in self.overrides:
      values[_NUM_SAMPLES] = self._plan_sample_count(batch_size, is_large)
    stage = self.create_stage('generator', values)
    stage.planned_steps = 0  # The size of the student is not a choice.
    stage.min_steps = self._get_min_steps(stage, batch_size)
    if stage.is_timed:
      stage.update_settings({base.TRAIN_STEPS: max(steps, stage.min_steps)})
    return {'generator': stage}

  def _get_min_steps(self, stage: plan_file.Stage, batch_size: int) -> int:
    """Returns a length at which every class has been trained."""
    if not self.spec:
      return math.ceil(stage.values[_NUM_SAMPLES] / batch_size)
    fraction = stage.values[finetune.REPLAY] or 1.0
    class_count = len(self.base_model.config.class_names)
    return math.ceil(class_count / (batch_size * fraction))

  def _plan_sample_count(self, batch_size: int, is_large: bool) -> int:
    """Returns a number of teacher samples that is equal for every class."""
    class_count = len(self.base_model.config.class_names)
    if steps := self.get_requested_steps('generator'):
      count = steps * batch_size / _EPOCHS  # No measurement, to be repeatable.
      min_count = min(_MIN_SAMPLE_COUNT, steps * batch_size)
    else:
      assert self.minutes
      rate = _measure_sampling_rate(model_lib.Model(self.base_model), is_large)
      gc.collect()  # Frees the sampler's weights.
      count = 60 * self.minutes * _SAMPLING_TIME_FRACTION * rate
      min_count = _MIN_SAMPLE_COUNT
      if class_count > max(count, min_count):
        minutes = class_count / rate / 60 / _SAMPLING_TIME_FRACTION
        raise BarError(
          f'minutes is {self.minutes:g}, which leaves time for {int(count)} '
          f'samples of the teacher, but it has {class_count} classes. On this '
          f'device, one sample of each needs --minutes={math.ceil(minutes)}.'
        )
    count = min(max(count, min_count), _MAX_SAMPLE_COUNT)
    return max(int(count / class_count), 1) * class_count


def _measure_sampling_rate(teacher: model_lib.Model, is_large: bool) -> float:
  """Returns the images per second at which `teacher` samples bits."""
  is_slow = is_large and not teacher.device.is_accelerator
  labels = sampling_job.cycle_labels(
    teacher, 4 if is_slow else teacher.default_batch_size
  )
  for _ in range(1 if is_slow else 2):  # The first call compiles.
    start_time = time.monotonic()
    teacher.sample_bits(labels)
  return len(labels) / (time.monotonic() - start_time)
