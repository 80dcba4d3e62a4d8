"""What a task does only under Model Garden's driver, `train_lib`."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

import tensorflow as tf
import tf_keras

from official_bar.configs import training
from official_bar.configs.parsing import schema
from official_bar.utils.errors import BarError, format_list
from official_bar.weights import model_directory

if TYPE_CHECKING:
  from official_bar.tasks import base

_log = logging.getLogger(__name__)


class _ForeignCheckpointDetector(tf.train.experimental.PythonState):
  """Rejects a checkpoint of `train.py`, of which nothing else would load."""

  def serialize(self) -> str:
    return ''

  def deserialize(self, record: str) -> None:
    if record:
      raise BarError(
        "model_dir is a run of this project's train.py, and only that can read "
        'its checkpoints. Choose another, and set task.init_checkpoint to it.'
      )


def create_optimizer(
  task: 'base.Task', model: tf_keras.Model, optimizer_config: object
) -> tf_keras.optimizers.legacy.Optimizer:
  """Builds the training step, and adds its state to the driver's checkpoints.

  Args:
    task: The task that built `model`.
    model: The model to train.
    optimizer_config: The `trainer.optimizer_config` of the task's experiment.
  """
  config = schema.replace(training.get_experiment(optimizer_config), {})
  expected_dtype = task.experiment.runtime.mixed_precision_dtype
  if (
    config.task != task.task_config
    or config.runtime.mixed_precision_dtype != expected_dtype
  ):
    raise BarError(
      'The task was created with another config than optimizer_config belongs '
      'to. Call get_task on config.task after the last change.'
    )
  _check_supported(config)
  tf.config.experimental.enable_tensor_float_32_execution(
    config.runtime.enable_tf32
  )
  _log.warning(
    "Model Garden's driver writes no previews, and saves only at "
    'trainer.checkpoint_interval.'
  )
  step = task.create_train_step(model, config=config)
  optimizers = {
    name: learner.optimizer for name, learner in step.learners.items()
  }
  # Assigning the attribute would make Keras count these as weights.
  vars(model)['checkpoint_items'] = {
    'bar': [optimizers, step.get_counters(), task.get_extra_state()],
    'record': _ForeignCheckpointDetector(),
  }
  return optimizers['model']


def _check_supported(config: training.Experiment) -> None:
  """Rejects the config values that the driver would ignore."""
  trainer, runtime = config.trainer, config.runtime
  replica_count = tf.distribute.get_strategy().num_replicas_in_sync
  gpu_count = runtime.resolve_num_gpus(
    len(tf.config.get_visible_devices('GPU'))
  )
  is_set = {
    'trainer.early_stop_steps': trainer.early_stop_steps,
    'trainer.enable_wandb': trainer.enable_wandb,
    'trainer.resume': not trainer.resume,
    'runtime.num_cpus': runtime.num_cpus not in (1, replica_count),
    'runtime.worker_hosts': runtime.worker_hosts
    and 'TF_CONFIG' not in os.environ,
    # It would put the update of every replica under XLA too.
    'runtime.enable_xla': runtime.enable_xla and gpu_count,
  }
  if unsupported := [key for key, value in is_set.items() if value]:
    raise BarError(
      f"Model Garden's driver does not support {format_list(unsupported)}. "
      "Keep the default, or use this project's train.py."
    )


def finish_evaluation(
  task: 'base.Task', model: tf_keras.Model, metrics: dict[str, float], step: int
) -> dict[str, float]:
  """Adds scores to `metrics` and exports the model.

  The end of an evaluation is the only time at which the driver calls the task
  while the model holds the EMA weights.
  """
  if tf.distribute.get_strategy().extended.should_checkpoint:
    if task.task_config.scoring.extractor:
      metrics = metrics | task.compute_scores(model)
    if task.logging_dir and step > 0:
      path = Path(task.logging_dir, model_directory.RUN_SUBDIR)
      task.export_model(model, path, step)
  # The driver's own `validation_loss` is a mean of batch means.
  return metrics | {'validation_loss': metrics['loss']}
