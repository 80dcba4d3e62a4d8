"""The one sequence of every recipe.

With the output directory locked, it configures the devices, loads or creates
the plan, and runs each unfinished stage within its part of the time budget.
"""

import logging
import time

from official_bar import data
from official_bar.configs import fit as fit_config
from official_bar.configs import settings, training
from official_bar.configs.parsing import overrides as overrides_lib
from official_bar.configs.parsing import schema
from official_bar.recipes import base, plan_file, plan_update, time_budget
from official_bar.training import distribution, launch
from official_bar.utils import outputs
from official_bar.utils.errors import BarError

_log = logging.getLogger(__name__)


def run_recipe(recipe: base.Recipe, start_time: float) -> None:
  """Runs `recipe` in its locked output directory, or resumes it there.

  Args:
    recipe: The job.
    start_time: When its time budget started, by `time.monotonic`.
  """
  directory = recipe.output_directory
  for name in recipe.experiments:
    for key in recipe.reserved_keys.keys() & recipe.get_overrides(name).keys():
      raise BarError(
        f'bar {recipe.name} sets {key}. Use {recipe.reserved_keys[key]}.'
      )
  with data.reuse_sources():
    plan = _load_or_create_plan(recipe, _configure_devices(recipe))
    runner = _StageRunner(recipe, plan, start_time)
    names = [
      name
      for name, stage in plan.stages.items()
      if not recipe.is_finished(name, stage)
    ]
    for name in names:
      runner.run_stage(name)
    if not names:
      _log.info('%s is already trained.', directory)
    recipe.finish(plan)


def _configure_devices(recipe: base.Recipe) -> training.Runtime:
  """Must come first: TensorFlow fixes its devices at the first op."""
  overrides = {
    key: value
    for key, value in recipe.get_overrides('generator').items()
    if key.startswith('runtime.')
  }
  runtime = settings.resolve('bar_fit', overrides=overrides).runtime
  if (worker_count := distribution.get_cluster(runtime).worker_count) > 1:
    raise BarError(
      f'bar {recipe.name} runs on one machine, but the cluster has '
      f'{worker_count} workers. Use bar train.'
    )
  distribution.configure_devices(runtime)
  return runtime


def _load_or_create_plan(
  recipe: base.Recipe, runtime: training.Runtime
) -> plan_file.RecipePlan:
  directory, fingerprints = recipe.output_directory, recipe.open_inputs()
  plan = plan_file.read_plan(directory)
  if not plan and outputs.has_marker(directory, outputs.RUN_MARKERS):
    if not (stages := recipe.recover_stages()):
      raise BarError(
        f'{directory} holds a run that is not of bar {recipe.name}. Use '
        'another output directory.'
      )
    plan = plan_file.RecipePlan(
      recipe=recipe.name, fingerprints=fingerprints, stages=stages
    )
  if plan and plan_update.update_plan(recipe, plan, fingerprints):
    return plan
  stages = recipe.create_stages(runtime)
  plan = plan_file.RecipePlan(
    recipe=recipe.name,
    fingerprints=fingerprints,
    minutes=recipe.minutes,
    stages=stages,
  )
  plan.write(directory)
  return plan


class _StageRunner:
  """One start of a plan. The time of earlier starts counts too."""

  def __init__(
    self, recipe: base.Recipe, plan: plan_file.RecipePlan, start_time: float
  ):
    self._recipe, self._plan = recipe, plan
    self._start_time = start_time - plan.seconds

  def run_stage(self, name: str) -> None:
    """Trains the stage `name` to its end."""
    recipe, stage = self._recipe, self._plan.stages[name]
    if stage.is_timed:  # The cool-down is added once the length is known.
      steps = stage.values[base.TRAIN_STEPS]
      stage.update_settings(fit_config.build_ending(name, steps, 0))
    config = recipe.resolve_config(name, stage.values)
    values = recipe.prepare_stage(name, config)
    if stage.stop_step:
      values['trainer.early_stop_steps'] = stage.stop_step
    callback = time_budget.TimeBudgetCallback(
      name,
      stage,
      recipe.get_directory(name),
      self._get_deadline(name),
      recipe.finalization_factor if name == 'generator' else 0.0,
      self._save_plan,
    )
    has_stages = len(recipe.experiments) > 1
    try:
      launch.run(
        recipe.experiments[name],
        schema.replace(config, overrides_lib.unflatten(values)),
        recipe.get_directory(name),
        callback=callback,
        description=f'Training the {name}' if has_stages else 'Training',
        check_resume=not (
          stage.has_new_tokenizer
          and recipe.get_saved_step(name) == stage.first_step
        ),
      )
    finally:
      if callback.step_count:
        self._save_plan()

  def _get_deadline(self, name: str) -> float:
    plan = self._plan
    seconds = 60 * (plan.minutes or 0) - plan.extension_seconds
    fraction = self._recipe.get_time_fraction(name, plan.stages[name])
    return self._start_time + plan.extension_seconds + fraction * seconds

  def _save_plan(self) -> None:
    self._plan.seconds = time.monotonic() - self._start_time
    self._plan.write(self._recipe.output_directory)
