"""Writes the latest and the best model of a run."""

import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from official_bar.training import trainer as trainer_lib
from official_bar.utils import files
from official_bar.utils.errors import BarError, format_list
from official_bar.weights import model_card, model_directory

BEST_METRICS_FILE = 'metrics.json'


class ModelExporter:
  """Maintains `RUN/model` and `trainer.best_checkpoint_export_subdir`.

  If both are the same directory, it holds the latest model until the first
  evaluation, and the best one afterwards.
  """

  def __init__(self, trainer: trainer_lib.Trainer, model_dir: Path):
    self._trainer, self._config = trainer, trainer.config.trainer
    self._latest_directory = model_dir / model_directory.RUN_SUBDIR
    subdir = self._config.best_checkpoint_export_subdir
    self._best_directory = model_dir / subdir if subdir else None
    self._exported_step: int | None = None

  def export_latest(self) -> None:
    """Writes the current weights, unless this step is already exported."""
    step = self._trainer.current_step
    if step == self._exported_step or self._is_latest_replaced_by_best():
      return
    (self._latest_directory / BEST_METRICS_FILE).unlink(missing_ok=True)
    with self._trainer.use_final_weights():
      self._export(self._latest_directory)
    self._exported_step = step

  def add_previews(self, grids: Mapping[str, np.ndarray]) -> None:
    """Shows the first of `grids` on the model card of the latest model."""
    if not self._is_latest_replaced_by_best():
      _add_sample_grid(self._latest_directory, grids)

  def export_if_best(self, evaluation: Mapping[str, Any]) -> None:
    """Writes the weights that the model holds if `evaluation` is the best."""
    if not self._best_directory:
      return
    self.check_metric_name(evaluation)
    metric = self._config.best_checkpoint_eval_metric
    sign = 1 if self._config.best_checkpoint_metric_comp == 'lower' else -1
    path = self._best_directory / BEST_METRICS_FILE
    best = json.loads(path.read_bytes()) if path.exists() else {}
    # The comparison is false for NaN, which therefore never becomes the best.
    if sign * evaluation[metric] < sign * best.get(metric, sign * math.inf):
      self._export(self._best_directory)
      if self._config.preview_interval:
        grids = self._trainer.task.build_previews(self._trainer.model)
        _add_sample_grid(self._best_directory, grids)
      with files.write_atomically(path) as staged_path:
        staged_path.write_text(json.dumps(evaluation, indent=2))

  def check_metric_name(self, metric_names: Collection[str]) -> None:
    """Raises if the metric that selects the best model is not computed."""
    metric = self._config.best_checkpoint_eval_metric
    if metric not in metric_names:
      raise BarError(
        f'trainer.best_checkpoint_eval_metric is {metric!r}; expected one of '
        f'{format_list(metric_names, 20)}.'
      )

  def _is_latest_replaced_by_best(self) -> bool:
    return (
      self._best_directory == self._latest_directory
      and (self._latest_directory / BEST_METRICS_FILE).exists()
    )

  def _export(self, directory: Path) -> None:
    trainer = self._trainer
    trainer.task.export_model(trainer.model, directory, trainer.current_step)


def _add_sample_grid(directory: Path, grids: Mapping[str, np.ndarray]) -> None:
  if grids and model_directory.find_model_directory(directory):
    model_card.add_sample_grid(directory, next(iter(grids.values())))
