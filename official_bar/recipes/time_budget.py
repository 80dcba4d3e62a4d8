"""Sets the length of a stage from its measured step time.

A stage holds its learning rate and its random token orders until the
cool-down. No step before the cool-down depends on the length, so the length
can be set when the cool-down starts, at half of the stage's time.
"""

import datetime
import logging
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from official_bar.configs import fit as fit_config
from official_bar.recipes import plan_file
from official_bar.training import callbacks
from official_bar.weights import checkpoints

_log = logging.getLogger(__name__)
_SAVE_INTERVAL_SECONDS = 20
_UNTIMED_STEPS = 3  # The first steps trace and compile.
_MAX_FINALIZATION_FRACTION = 0.1  # Of the stage's time.
_SHORTFALL_FACTOR = 4  # Fewer steps than planned by this factor get a warning.
# A stage stops once this many evaluations in a row exceed the best loss by this
# factor. Samples still improve on a plateau, so only a rise counts.
_EARLY_STOPPING_EVALUATIONS = 3
_EARLY_STOPPING_LOSS_FACTOR = 1.03


class TimeBudgetCallback(callbacks.Callback):
  """Ends a stage at its deadline, or when its validation loss rises."""

  def __init__(
    self,
    name: str,
    stage: plan_file.Stage,
    directory: Path,
    deadline: float,
    finalization_factor: float,
    save_plan: Callable[[], None],
  ):
    """Starts the clock.

    Args:
      name: `tokenizer` or `generator`.
      stage: The stage's plan, which this updates.
      directory: The stage's run directory.
      deadline: When the stage is to end, by `time.monotonic`.
      finalization_factor: The time for the work after the last step, as a
        multiple of the time to the first step.
      save_plan: Stores the plan and the time used.
    """
    self._name, self._stage, self._directory = name, stage, directory
    self._deadline, self._finalization_factor = deadline, finalization_factor
    self._save_plan = save_plan
    self._start_time, self._save_time = time.monotonic(), -math.inf
    self._timing_start_time = 0.0
    self.step_count = 0  # Of this start.

  def estimate_seconds_left(self, run: callbacks.Run) -> float:
    if self._stage.is_timed:
      return self._deadline - time.monotonic()
    return run.estimate_seconds_left()

  def on_step_end(self, run: callbacks.Run) -> None:
    now = time.monotonic()
    self.step_count += 1
    if self.step_count == 1 and self._stage.is_timed:
      self._deadline -= min(
        self._finalization_factor * (now - self._start_time),
        _MAX_FINALIZATION_FRACTION * max(self._deadline - self._start_time, 0),
      )
    if now - self._save_time > _SAVE_INTERVAL_SECONDS:
      self._save_time = now
      self._save_plan()
    if not self._stage.is_timed:
      return
    if self.step_count <= _UNTIMED_STEPS:
      self._timing_start_time = now
      if run.step >= run.config.trainer.train_steps:
        self._reschedule(run, 2 * run.step, cooldown_steps=0)
      return
    # Evaluations and checkpoints are included, since they will recur.
    seconds_per_step = (now - self._timing_start_time) / (
      self.step_count - _UNTIMED_STEPS
    )
    self._update_length(run, self._deadline - now, seconds_per_step)

  def _update_length(
    self, run: callbacks.Run, seconds_left: float, seconds_per_step: float
  ) -> None:
    """Starts the cool-down if it is due, or else updates the estimate."""
    stage, step, trainer = self._stage, run.step, run.config.trainer
    steps = step + int(seconds_left / max(seconds_per_step, 1e-9))
    steps = max(min(steps, stage.max_steps or steps), stage.min_steps)
    steps_done = step - stage.first_step
    steps = max(steps, step + math.ceil(steps_done / 4))
    warmup_steps = trainer.optimizer_config.learning_rate.warmup_steps or 0
    if steps - step <= steps_done and step >= warmup_steps:
      stage.is_timed = False
      self._reschedule(run, steps, cooldown_steps=steps - step)
      if steps * _SHORTFALL_FACTOR < stage.planned_steps:
        _log.warning(
          'The %s has time for %d of its %d planned steps, which would take '
          '%s. Pass a larger --minutes to continue it.',
          *(self._name, steps, stage.planned_steps),
          datetime.timedelta(
            seconds=math.ceil(stage.planned_steps * seconds_per_step)
          ),
        )
    elif step >= trainer.train_steps or steps_done.bit_count() == 1:
      self._reschedule(run, max(steps, warmup_steps + 1), cooldown_steps=0)

  def _reschedule(
    self, run: callbacks.Run, steps: int, cooldown_steps: int
  ) -> None:
    values = fit_config.build_ending(self._name, steps, cooldown_steps)
    self._stage.update_settings(values)
    self._save_plan()
    run.reschedule({key: self._stage.values[key] for key in values})

  def on_evaluation_end(
    self, run: callbacks.Run, metrics: Mapping[str, float]
  ) -> None:
    trainer = run.config.trainer
    if (
      not fit_config.uses_early_stopping(trainer)
      or run.step >= trainer.last_step
    ):
      return
    losses = {
      row['step']: row['loss']
      for row in checkpoints.read_evaluations(self._directory)
      if self._stage.first_step < row['step'] < run.step
    } | {run.step: metrics['loss']}
    best_step = min(losses, key=losses.__getitem__)
    recent_losses = list(losses.values())[-_EARLY_STOPPING_EVALUATIONS:]
    if min(recent_losses) > _EARLY_STOPPING_LOSS_FACTOR * losses[best_step]:
      _log.info(
        'Stopping the %s early at step %d: its validation loss was lowest at '
        'step %d, whose weights are kept.',
        *(self._name, run.step, best_step),
      )
      self._stage.is_timed, self._stage.stop_step = False, run.step
      self._save_plan()
      run.reschedule({'trainer.early_stop_steps': run.step})
