"""Validates a run directory, then builds and runs the trainer in it."""

import contextlib
import dataclasses
import gc
import json
import logging
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from official_bar import data, optimization
from official_bar.configs import training
from official_bar.configs.parsing import overrides
from official_bar.tasks import base
from official_bar.training import (
  dry_run,
  model_exporter,
  resume,
  run_metadata,
)
from official_bar.training import trainer as trainer_lib
from official_bar.utils import files, hardware, outputs, progress
from official_bar.utils.errors import BarError
from official_bar.weights import checkpoints, model_directory

_log = logging.getLogger(__name__)


def list_input_paths(config: training.Experiment) -> list[Path]:
  """Returns the local data and model paths that a run reads."""
  task = config.task
  data_specs = (
    task.train_data.input_path,
    task.validation_data.input_path,
    task.scoring.reference,
  )
  paths = [
    path
    for spec in filter(None, data_specs)
    for path in data.list_input_paths(spec)
  ]
  for spec in filter(None, [task.init_checkpoint, task.get('tokenizer')]):
    path = files.expand_path(spec)
    paths.append(model_directory.find_model_directory(path) or path)
  return paths


def is_finished(
  config: training.Experiment, store: checkpoints.CheckpointStore, mode: str
) -> bool:
  """Returns whether a training job has nothing to write. It only reads."""
  model_dir, last_step = store.directory, config.trainer.last_step
  if max(store.list_steps(), default=0) < last_step:
    return False
  store.read_newest(checkpoints.CheckpointReader.verify)
  step = store.list_steps()[-1]
  if step != last_step:
    return step > last_step
  evaluated_steps = [x['step'] for x in checkpoints.read_evaluations(model_dir)]
  return (
    not (model_dir / run_metadata.UNFINISHED_MARKER).exists()
    and (model_dir / model_directory.RUN_SUBDIR).exists()
    and ('eval' not in mode or step in evaluated_steps)
    and bool(params := _read_params(model_dir))
    and not resume.diff_configs(overrides.unflatten(params), config)
  )


def _read_params(model_dir: Path) -> overrides.FlatConfig:
  """Returns the config of the latest training job; empty if there was none."""
  path = model_dir / run_metadata.PARAMS_FILE
  params = overrides.read_file(path) if path.exists() else {}
  return {key: value for key, value in params.items() if key != 'experiment'}


def check_run(
  task: base.Task,
  store: checkpoints.CheckpointStore,
  mode: str,
  check_resume: bool,
) -> bool:
  """Opens the inputs and checks them against the run directory. It only reads.

  Args:
    task: A new task, which gets the `ResumeState` of the newest checkpoint.
    store: The run's checkpoints.
    mode: As for `launch.run`.
    check_resume: As for `launch.run`.

  Returns:
    Whether the inputs differ from the checkpoint's, despite which it resumes.
  """
  config, model_dir = task.experiment, store.directory
  checkpoint = store.read_newest(lambda checkpoint: checkpoint)
  if mode == 'eval' and not checkpoint:
    raise BarError(
      f'{model_dir} has no checkpoint to evaluate. Check --model_dir, or train '
      'first.'
    )
  if 'train' in mode and checkpoint and not config.trainer.resume:
    raise BarError(
      f'{model_dir} has checkpoints, and trainer.resume is false. Choose '
      'another --model_dir.'
    )
  _check_export_directories(config, model_dir)
  if checkpoint:
    task.resume_from(resume.read_resume_state(checkpoint))
  task.check_inputs()
  config.trainer.optimizer_config.learning_rate.get_phases(
    config.trainer.train_steps, task.steps_per_epoch
  )
  if 'train' not in mode:
    return False
  if not check_resume:
    return bool(checkpoint and resume.find_changed_inputs(checkpoint, task))
  if checkpoint:
    changes = resume.check_compatible(checkpoint, task, train=True)
    resume.log_changes(checkpoint, task, changes)
  elif (
    model_directory.find_model_directory(model_dir)
    or (model_dir / model_directory.RUN_SUBDIR).exists()
  ):
    raise BarError(
      f'{model_dir} has a model but no checkpoint, and training would '
      'overwrite it. Choose another --model_dir.'
    )
  return False


def _check_export_directories(
  config: training.Experiment, model_dir: Path
) -> None:
  """Rejects an export into an input or into a directory with other files."""
  key = 'trainer.best_checkpoint_export_subdir'
  subdir = config.trainer.best_checkpoint_export_subdir
  names = {model_directory.RUN_SUBDIR, subdir} - {''}
  outputs.check_not_input(
    [model_dir / name for name in names], list_input_paths(config)
  )
  if len(names) == 1 or not any((model_dir / subdir).glob('*')):
    return
  has_checkpoints = outputs.has_marker(model_dir, ['ckpt-*.index'])
  is_best_export = (
    _read_params(model_dir).get(key) == subdir
    or (model_dir / subdir / model_exporter.BEST_METRICS_FILE).exists()
  )
  if not (has_checkpoints and is_best_export):
    raise BarError(
      f'{key} is {subdir!r}, but {model_dir / subdir} has files that the '
      'export would overwrite. Choose another name.'
    )


def discard_stale_history(task: base.Task, model_dir: Path) -> None:
  """Forgets the parents and the best model of the inputs that were replaced."""
  assert task.resume_state is not None
  task.resume_state = dataclasses.replace(
    task.resume_state, parent_provenance=None
  )
  if subdir := task.experiment.trainer.best_checkpoint_export_subdir:
    path = model_dir / subdir / model_exporter.BEST_METRICS_FILE
    path.unlink(missing_ok=True)


def build_trainer(
  strategy: tf.distribute.Strategy, task: base.Task, train: bool
) -> trainer_lib.Trainer:
  """Plans the memory, then builds the model and, to `train`, its optimizers."""
  config = task.experiment
  with strategy.scope():
    plan = task.plan
  if train:
    lines = plan.describe()
    lines += dry_run.describe_schedule(config, len(task.train_source))
    _log.log(progress.get_detail_log_level(), '\n'.join(lines))
    plan.check_fits_in_memory()
    for warning in plan.collect_warnings():
      _log.warning(warning)
    _ = task.init_fingerprint, task.parent_provenance  # While they exist.
    task.prepare_training()
    gc.collect()  # Frees the networks that prepared the data.
    hardware.reserve_gpu_memory(plan.total)
  with strategy.scope():
    return trainer_lib.Trainer(config, task, task.build_model(), train)


def write_parameter_groups(
  trainer: trainer_lib.Trainer, model_dir: Path
) -> None:
  groups = {
    name: optimization.describe_groups(learner.optimizer)
    for name, learner in trainer.learners.items()
  }
  with files.write_atomically(model_dir / 'parameter_groups.json') as path:
    path.write_text(json.dumps(groups, indent=2))


@contextlib.contextmanager
def convert_device_errors() -> Iterator[None]:
  """Reports a lack of memory or a lost worker as a `BarError`."""
  try:
    yield
  except tf.errors.ResourceExhaustedError as error:
    raise BarError(
      'Out of memory. Lower trainer.per_device_batch_size, which does not '
      'change the update, or set task.remat=true.'
      + hardware.describe_gpu_contention()
    ) from error
  except (tf.errors.UnavailableError, tf.errors.AbortedError) as error:
    raise BarError(
      'Another worker is unreachable. Restart all of them to resume from the '
      'last checkpoint.'
    ) from error
