"""Hooks that observe a run and can change its length while it trains."""

from collections.abc import Mapping
from typing import Any, Protocol

from official_bar.configs import training


class Run(Protocol):
  """The interface of a training run that a `Callback` receives."""

  @property
  def config(self) -> training.Experiment:
    """The config, including the changes of `reschedule`."""

  @property
  def step(self) -> int:
    """The number of steps taken."""

  def get_seconds_per_step(self) -> float:
    """Returns the step time without compilation, evaluation and saving.

    It is 0 before the second step of this process.
    """

  def estimate_seconds_left(self) -> float:
    """Returns the time of the remaining steps, evaluations and previews."""

  def reschedule(self, values: Mapping[str, Any]) -> None:
    """Changes the schedule without a restart, and rewrites `params.yaml`.

    Args:
      values: New values by dotted key: `trainer.train_steps`,
        `trainer.early_stop_steps`, the validation and preview intervals, the
        learning rate's `cooldown_steps`, and the keys that the task reads with
        `get_config_variable`. Pass the same values when the run is resumed.
    """


class Callback:
  """Receives the events of a run.

  An exception from a method ends the run after a checkpoint is saved. In a
  multi-worker run, every worker must reschedule identically.
  """

  def on_step_end(self, run: Run) -> None:
    """Called after each step, including the last."""

  def on_evaluation_end(self, run: Run, metrics: Mapping[str, float]) -> None:
    """Called with the validation metrics after each evaluation in training."""

  def estimate_seconds_left(self, run: Run) -> float:
    """Returns the remaining time that the progress bar shows."""
    return run.estimate_seconds_left()
