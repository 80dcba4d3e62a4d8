"""Decides whether a checkpoint can be used with the current config."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from official_bar.configs import settings, training
from official_bar.configs.parsing import overrides, schema
from official_bar.optimization import factory
from official_bar.tasks import base
from official_bar.utils import files, progress
from official_bar.utils.errors import BarError, format_list
from official_bar.weights import checkpoints, model_directory, provenance

_log = logging.getLogger(__name__)

# With other values, the stored weights would have another meaning.
_FIXED_FOR_WEIGHTS = ('task.model.', 'task.rank')
_CHANGEABLE_MODEL_KEYS = ('task.model.dropout', 'task.model.attention_dropout')
# With other values, the optimizer state or the data position would.
_FIXED_FOR_TRAINING = (
  'task.seed',
  'task.frozen',
  'task.replay',
  'task.train_data.global_batch_size',
  'task.train_data.balance',
  'trainer.optimizer_config.optimizer.type',
  'trainer.optimizer_config.ema.enabled',
)
_VALIDATION_PATH_KEY = 'task.validation_data.input_path'
# Paths that are compared by the fingerprint of their content.
_FINGERPRINTED_PATH_KEYS = (
  'task.train_data.input_path',
  'task.tokenizer',
  'task.init_checkpoint',
)
ConfigChange = tuple[str, Any, Any]


def build_record(task: base.Task) -> dict[str, Any]:
  """Returns what a checkpoint stores about its run."""
  config = schema.to_dict(task.experiment)
  config['trainer']['per_device_batch_size'] = task.plan.size
  config['task']['remat'] = task.plan.remat
  return {
    'settings': config,
    'facts': task.get_input_fingerprints(),
    'init_fingerprint': task.init_fingerprint,
    'parent_provenance': task.parent_provenance.model_dump(),
  }


def read_resume_state(
  checkpoint: checkpoints.CheckpointReader,
) -> base.ResumeState:
  """Returns the choices that a task must repeat to resume exactly."""
  record, config = checkpoint.record, checkpoint.record['settings']
  if 'parent_provenance' in record:
    parents = provenance.Provenance.model_validate(record['parent_provenance'])
  else:  # Format version 1 has it only in the exported model.
    exported = checkpoint.prefix.parent / model_directory.RUN_SUBDIR
    parents = None
    if (exported / model_directory.PROVENANCE_FILENAME).exists():
      parents = provenance.read_provenance(exported).without_last_record()
  return base.ResumeState(
    data_identity=record['facts'].get(base.DATA_IDENTITY_KEY),
    micro_batch_size=config['trainer']['per_device_batch_size'],
    remat=config['task']['remat'],
    init_fingerprint=record.get('init_fingerprint'),
    parent_provenance=parents,
  )


def relocate_inputs(
  config: training.Experiment, model_dir: Path
) -> dict[str, str]:
  """Returns the new paths, by key, of inputs that moved with `model_dir`.

  A fit keeps its tokenizer and its tokens inside the run, and `params.yaml`
  has their old paths. `check_compatible` then verifies their content.
  """
  if not checkpoints.CheckpointStore(model_dir, 1).list_steps():
    return {}
  values, relocated = overrides.flatten(schema.to_dict(config)), {}
  for key in (*_FINGERPRINTED_PATH_KEYS, _VALIDATION_PATH_KEY):
    path = Path(values.get(key) or '')
    if path.exists():
      continue
    candidates = (
      model_dir.joinpath(*path.parts[index:])
      for index in range(1, len(path.parts))
    )
    if new_path := next(filter(Path.exists, candidates), None):
      relocated[key] = str(new_path.absolute())
  return relocated


def diff_configs(
  stored: Mapping[str, Any], config: training.Experiment
) -> list[ConfigChange]:
  """Returns (key, stored, current) for the values that differ in effect.

  Args:
    stored: An earlier config as nested values. A field that did not exist yet
      counts as its default.
    config: The current config.
  """
  defaults = schema.to_dict(type(config)(task=type(config.task)()))
  default_values, stored_values = map(overrides.flatten, (defaults, stored))
  changes = []
  for key, old, new in settings.diff_configs(stored, schema.to_dict(config)):
    if key not in stored_values and new == default_values.get(key):
      continue
    if key in _FINGERPRINTED_PATH_KEYS and old and new:
      continue
    if key == _VALIDATION_PATH_KEY and _is_same_or_moved(old, new):
      continue
    changes.append((key, old, new))
  return changes


def _is_same_or_moved(old_path: str | None, new_path: str | None) -> bool:
  if not (old_path and new_path):
    return False
  old, new = files.expand_path(old_path), files.expand_path(new_path)
  return new.exists() and (not old.exists() or old.samefile(new))


def find_changed_inputs(
  checkpoint: checkpoints.CheckpointReader, task: base.Task
) -> list[str]:
  """Returns the names of the input fingerprints that differ."""
  stored = checkpoint.record['facts']
  current = json.loads(json.dumps(task.get_input_fingerprints()))
  # An older checkpoint lacks the fingerprints that were added since.
  return [
    name for name, value in current.items() if stored.get(name, value) != value
  ]


def check_compatible(
  checkpoint: checkpoints.CheckpointReader, task: base.Task, train: bool
) -> list[ConfigChange]:
  """Raises on changes that invalidate `checkpoint`, and returns the others.

  Args:
    checkpoint: The checkpoint to resume or evaluate.
    task: The current task.
    train: Whether the optimizer state and the data position are needed too.
  """
  fixed_keys = _FIXED_FOR_WEIGHTS + (_FIXED_FOR_TRAINING if train else ())
  changeable_keys: tuple[str, ...] = _CHANGEABLE_MODEL_KEYS
  changed_inputs = find_changed_inputs(checkpoint, task)
  if not train:
    # Evaluating with other quantization leaves the checkpoint as it is.
    changeable_keys += ('task.model.quantization',)
    ignored_inputs = {base.DATA_IDENTITY_KEY, base.DATA_CONTENT_KEY}
  elif base.DATA_IDENTITY_KEY in changed_inputs:
    ignored_inputs = {base.DATA_CONTENT_KEY}  # It follows from the other.
  else:
    ignored_inputs = set()
  changes = diff_configs(checkpoint.record['settings'], task.experiment)
  conflicts = [
    f'{key}: {old} -> {new}'
    for key, old, new in changes
    if key.startswith(fixed_keys) and not key.startswith(changeable_keys)
  ]
  conflicts += [
    f'{name} changed' for name in changed_inputs if name not in ignored_inputs
  ]
  if train and _has_other_init_checkpoint(checkpoint, task):
    conflicts.append('task.init_checkpoint is another model')
  if conflicts:
    raise BarError(
      f'{checkpoint.prefix} cannot be used with these changes: '
      f'{format_list(conflicts)}. Undo them (params.yaml has its config), or '
      'use a new model_dir with '
      f'task.init_checkpoint={checkpoint.prefix.parent}.'
    )
  return changes


def _has_other_init_checkpoint(
  checkpoint: checkpoints.CheckpointReader, task: base.Task
) -> bool:
  """Compares `task.init_checkpoint` with the model that the run began with."""
  old_spec = checkpoint.record['settings']['task']['init_checkpoint']
  new_spec = task.task_config.init_checkpoint
  if not (old_spec and new_spec):
    return old_spec != new_spec
  is_same_location = old_spec == new_spec or _is_same_or_moved(
    old_spec, new_spec
  )
  stored = checkpoint.record.get('init_fingerprint')
  # A released name cannot change, and a deleted model is no longer needed.
  is_unverifiable = old_spec == new_spec and not os.path.exists(new_spec)
  if not stored or is_unverifiable:
    return not is_same_location
  if task.compute_init_fingerprint() == stored:
    return False
  is_finished = checkpoint.step >= task.experiment.trainer.last_step
  if old_spec != new_spec or task.needs_init_checkpoint or is_finished:
    return True
  # Typically that run has trained further. Rejecting it would strand this one.
  _log.warning(
    'The weights in task.init_checkpoint=%s have changed. The run resumes from '
    'its checkpoint, which started from the earlier ones.',
    new_spec,
  )
  return False


def log_changes(
  checkpoint: checkpoints.CheckpointReader,
  task: base.Task,
  changes: list[ConfigChange],
) -> None:
  """Logs config changes, and what a longer schedule does to a finished run."""
  level, config = progress.get_detail_log_level(), task.experiment
  for key, old, new in changes:
    # The record has the planner's choice, which null makes again.
    if new is None and key in ('trainer.per_device_batch_size', 'task.remat'):
      continue
    _log.log(level, 'Changed since the checkpoint: %s: %s -> %s', key, old, new)
  step, train_steps = checkpoint.step, config.trainer.train_steps
  stored_train_steps = checkpoint.record['settings']['trainer']['train_steps']
  if stored_train_steps <= step < train_steps:
    schedule = factory.build_schedule(
      config.trainer.optimizer_config.learning_rate,
      train_steps=train_steps,
      global_batch_size=config.task.train_data.global_batch_size,
      steps_per_epoch=task.steps_per_epoch,
    )
    _log.log(
      level,
      'The run had finished at step %d. On the schedule of %d steps, the '
      'learning rate\ngoes back to %.3g (%.0f%% of the peak), so the loss may '
      'rise before it falls.',
      step,
      train_steps,
      schedule(step),
      100 * schedule(step) / schedule.peak_rate,
    )
