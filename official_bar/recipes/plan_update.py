"""Compares a command with the stored plan: the same job, a longer one, or not.

A job is its content: the data, the base model's weights and the resolved
config. Paths, devices and logging options are no part of it.
"""

import dataclasses
import logging
from collections.abc import Mapping

from official_bar.configs import fit as fit_config
from official_bar.configs import settings
from official_bar.configs.parsing import schema
from official_bar.recipes import base, plan_file
from official_bar.utils.errors import BarError, format_list

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Differences:
  """How a command differs from a plan.

  Attributes:
    conflicts: Descriptions of the changes that make it another job.
    changes: Descriptions of the changed values of unfinished stages.
    lengths: The new `trainer.train_steps` of each stage that is to be longer;
      None where the time budget sets it.
  """

  conflicts: list[str] = dataclasses.field(default_factory=list)
  changes: list[str] = dataclasses.field(default_factory=list)
  lengths: dict[str, int | None] = dataclasses.field(default_factory=dict)


def update_plan(
  recipe: base.Recipe,
  plan: plan_file.RecipePlan,
  fingerprints: Mapping[str, str],
) -> bool:
  """Applies the command `recipe` to `plan`, or rejects it.

  Args:
    recipe: The command.
    plan: The stored plan. It is updated in place, and written if it is
      extended. The trainer has yet to accept changed values of unfinished
      stages, so those are written with the first step.
    fingerprints: From `recipe.open_inputs`.

  Returns:
    Whether `plan` is to be used. It is not if the command differs from it and
    nothing has been trained yet.

  Raises:
    BarError: If the run directory holds another job.
  """
  differences = _compare(recipe, plan, fingerprints)
  has_started = any(
    recipe.get_saved_step(name) or recipe.is_finished(name, stage)
    for name, stage in plan.stages.items()
  )
  if not has_started:
    return differences == _Differences()
  conflicts = differences.conflicts
  if differences.lengths:  # An extension is stored before the trainer checks.
    conflicts += differences.changes
  if conflicts:
    raise BarError(
      f'Cannot resume {recipe.output_directory}, which holds another job: '
      f'{format_list(list(dict.fromkeys(conflicts)))}. Repeat its command, or '
      'use another output directory.'
    )
  if differences.lengths:
    _extend(recipe, plan, differences.lengths)
  return True


def _compare(
  recipe: base.Recipe,
  plan: plan_file.RecipePlan,
  fingerprints: Mapping[str, str],
) -> _Differences:
  if plan.recipe != recipe.name:
    raise BarError(
      f'{recipe.output_directory} is a run of bar {plan.recipe}, not of bar '
      f'{recipe.name}. Use another output directory.'
    )
  differences = _Differences()
  differences.conflicts += [
    f'the input `{name}` has changed'
    for name in plan.list_changed_inputs(fingerprints)
  ]
  for name, stage in plan.stages.items():
    _compare_length(recipe, name, stage, differences)
    _compare_values(recipe, name, stage, differences)
  if recipe.minutes and plan.minutes and recipe.minutes != plan.minutes:
    timed_names = [
      name
      for name, stage in plan.stages.items()
      if not recipe.get_requested_steps(name)
      and not stage.settings['trainer']['early_stop_steps']
    ]
    if recipe.minutes > plan.minutes and timed_names:
      differences.lengths |= dict.fromkeys(timed_names)
    else:
      differences.conflicts.append(
        f'minutes is {recipe.minutes:g}, but it was planned with '
        f'{plan.minutes:g}'
        + ('' if timed_names else ' and has a fixed number of steps')
      )
  return differences


def _compare_length(
  recipe: base.Recipe,
  name: str,
  stage: plan_file.Stage,
  differences: _Differences,
) -> None:
  steps, planned_steps = (
    recipe.get_requested_steps(name),
    stage.values[base.TRAIN_STEPS],
  )
  if steps and (steps > planned_steps or stage.is_timed):
    differences.lengths[name] = steps
  elif steps and steps < planned_steps:
    differences.conflicts.append(
      f'{base.TRAIN_STEPS} is {steps}, but it was planned with {planned_steps}'
    )


def _compare_values(
  recipe: base.Recipe,
  name: str,
  stage: plan_file.Stage,
  differences: _Differences,
) -> None:
  """Compares all but the length, and applies changes to `stage`."""
  overrides = base.select_training_overrides(recipe.get_overrides(name))
  differences.conflicts += [
    f'it was planned with {key}={stage.values.get(key)}, which is not set now'
    for key in stage.override_keys
    if key not in overrides
  ]
  overrides.pop(base.TRAIN_STEPS, None)
  old, new = (
    schema.to_dict(
      settings.resolve(
        recipe.experiments[name], overrides=values, recipe=stage.settings
      )
    )
    for values in ({}, overrides)
  )
  changes = settings.diff_configs(old, new)
  descriptions = [
    f'{key} is {new_value}, but it was planned with {old_value}'
    for key, old_value, new_value in changes
  ]
  if recipe.is_finished(name, stage):
    differences.conflicts += descriptions
  elif changes:
    differences.changes += descriptions
    stage.settings = new
    stage.override_keys += [key for key, _, _ in changes if key in overrides]


def _extend(
  recipe: base.Recipe,
  plan: plan_file.RecipePlan,
  lengths: Mapping[str, int | None],
) -> None:
  """Makes stages longer: to their `lengths`, or by the added time."""
  time_ratio = 1.0
  if recipe.minutes and plan.minutes and recipe.minutes > plan.minutes:
    time_ratio = recipe.minutes / plan.minutes
    # What a short budget overran is not taken from the added time.
    plan.seconds = plan.extension_seconds = min(plan.seconds, 60 * plan.minutes)
    plan.minutes = recipe.minutes
  names = []
  for name, steps in lengths.items():
    stage, saved_step = plan.stages[name], recipe.get_saved_step(name)
    if not saved_step and recipe.is_finished(name, stage):
      raise BarError(
        f'Cannot continue {recipe.get_directory(name)}: it has no checkpoint. '
        'Start from its model in another output directory.'
      )
    if stage.stop_step or saved_step >= (steps or stage.max_steps or 2**63):
      _log.info(
        'The %s is not trained further: it ended at step %d, and more steps '
        'would only memorize the data.',
        *(name, saved_step),
      )
      continue
    stage.first_step, stage.is_timed, stage.planned_steps = (
      saved_step,
      not steps,
      0,
    )
    if steps:
      stage.override_keys = list({*stage.override_keys} - {base.TRAIN_STEPS})
      stage.update_settings(recipe.build_length(name, steps, saved_step))
      stage.override_keys.append(base.TRAIN_STEPS)
    else:
      estimate = int(time_ratio * max(stage.last_step, saved_step)) + 1
      stage.update_settings(fit_config.build_ending(name, estimate, 0))
    names.append(name)
  recipe.extend_stages(plan, names)
  plan.write(recipe.output_directory)
