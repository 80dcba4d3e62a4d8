"""The training loop: steps, checkpoints, evaluation, previews and signals."""

import contextlib
import json
import logging
import signal
import time
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from official_bar.configs import settings, training
from official_bar.configs.parsing import overrides, schema
from official_bar.training import (
  callbacks,
  eta,
  model_exporter,
  progress_display,
  resume,
  run_metadata,
  signals,
  summaries,
)
from official_bar.training import trainer as trainer_lib
from official_bar.utils import progress
from official_bar.utils.errors import BarError
from official_bar.weights import checkpoints

_log = logging.getLogger(__name__)
_POLL_SECONDS = 2
# The log file and TensorBoard get all metrics; the terminal gets these.
_DISPLAYED_METRICS = (
  *('loss', 'accuracy', 'bit_accuracy', 'psnr'),
  *('fid', 'rfid', 'fd_dinov2', 'rfd_dinov2'),
)


class Controller:
  """Runs a trainer. Every worker restores; only the chief writes.

  It implements `callbacks.Run`.

  Attributes:
    metrics: The result of the most recent evaluation.
  """

  def __init__(
    self,
    experiment_name: str,
    trainer: trainer_lib.Trainer,
    store: checkpoints.CheckpointStore,
    summary_writer: summaries.SummaryWriter,
    callback: callbacks.Callback,
  ):
    self._experiment_name, self._trainer = experiment_name, trainer
    self._store, self._summary_writer = store, summary_writer
    self._callback = callback
    self._strategy = trainer.strategy
    self._is_chief = self._strategy.extended.should_checkpoint
    self._exporter = model_exporter.ModelExporter(trainer, store.directory)
    self._stop_request = signals.StopRequest()
    self._eta = eta.EtaEstimator()
    self._has_ema = trainer.has_ema
    self._evaluates = False
    self._saved_step, self._save_time = 0, time.monotonic()
    self.metrics: dict[str, float] = {}

  # The interface of callbacks.

  @property
  def config(self) -> training.Experiment:
    return self._trainer.task.experiment

  @property
  def step(self) -> int:
    return self._trainer.current_step

  def get_seconds_per_step(self) -> float:
    return self._eta.get_seconds_per_step()

  def estimate_seconds_left(self) -> float:
    step, last_step = self.step, self.config.trainer.last_step
    if step >= last_step:
      return 0.0
    counts = {
      kind: (last_step - 1) // interval - step // interval + 1
      for kind, interval in self._get_pause_intervals().items()
    }
    counts['save'] = max(counts.values(), default=1)
    return self._eta.estimate_seconds(last_step - step, counts)

  def reschedule(self, values: Mapping[str, Any]) -> None:
    config = schema.replace(self.config, overrides.unflatten(dict(values)))
    if config.trainer.last_step < self.step:
      raise BarError(
        f'Cannot end the run at step {config.trainer.last_step}: it is already '
        f'at step {self.step}.'
      )
    self._trainer.task.reschedule(config)
    _log.debug('Rescheduled at step %d: %s', self.step, values)
    if self._is_chief:
      config_yaml = settings.to_yaml(self._experiment_name, config)
      run_metadata.write_params(self._store.directory, config_yaml)
      self._summary_writer.write_config(self.step, config_yaml)

  # Training.

  def train(self, evaluate: bool, description: str) -> None:
    """Trains from the newest checkpoint to the last step.

    Args:
      evaluate: Whether to evaluate at `trainer.validation_interval`.
      description: The label of the progress bar.

    Raises:
      signals.Interrupted: If a signal arrived, after saving a checkpoint.
    """
    self._evaluates = evaluate
    self._restore_or_initialize()
    if evaluate:
      self._check_best_metric()
    if self._is_chief:
      config_yaml = settings.to_yaml(self._experiment_name, self.config)
      self._summary_writer.write_config(self.step, config_yaml)
      if self.step >= self.config.trainer.last_step:
        self._exporter.export_latest()  # A kill may have prevented it.
    iterator = None
    with progress_display.TrainingProgressBar(
      description, self.step, self.config.trainer.last_step
    ) as progress_bar:
      while True:
        # Everything is saved here, so a signal or a crash loses no training.
        self._evaluate_and_preview()
        if self.step >= self.config.trainer.last_step:
          return
        iterator = iterator or iter(self._trainer.train_dataset)
        with self._stop_request.defer_signals():
          self._train_until_pause(iterator, progress_bar)
          self._save()
          self._raise_if_interrupted()

  def _get_pause_intervals(self) -> dict[str, int]:
    """Returns the steps between the enabled evaluations and previews."""
    config, intervals = self.config.trainer, {}
    if self._evaluates:
      intervals['evaluation'] = config.validation_interval or config.last_step
    if config.preview_interval:
      intervals['preview'] = config.preview_interval
    return intervals

  def _is_due(self, kind: str) -> bool:
    interval = self._get_pause_intervals().get(kind)
    if not (interval and self.step):
      return False
    is_last_step = self.step >= self.config.trainer.last_step
    return is_last_step or self.step % interval == 0

  def _evaluate_and_preview(self) -> None:
    if self._is_due('evaluation'):
      self._callback.on_evaluation_end(self, self._evaluate())
    if self._is_due('preview') and self._is_chief:
      with self._pause_for('preview'), self._trainer.use_final_weights():
        grids = self._trainer.task.build_previews(self._trainer.model)
        self._summary_writer.write_previews(self.step, grids)
        self._exporter.add_previews(grids)

  @contextlib.contextmanager
  def _pause_for(self, kind: str) -> Iterator[None]:
    """Times a block, and reports a slow first one, which includes compiling."""
    with contextlib.ExitStack() as stack:
      if not self._eta.has_measured(kind):
        message = f'Compiling and running the first {kind}.'
        stack.enter_context(progress.log_if_slow(message))
      stack.enter_context(self._eta.measure_pause(kind))
      yield

  def _train_until_pause(
    self,
    iterator: Iterator[Any],
    progress_bar: progress_display.TrainingProgressBar,
  ) -> None:
    """Takes steps until an evaluation, a preview, a signal or the end."""
    self._trainer.train_loop_begin()
    is_paused = False
    while not is_paused:
      objective_name = self._trainer.task.get_objective_name(self.step)
      has_signal = bool(self._stop_request.signal_number)
      is_stopping = self._trainer.train_step(iterator, has_signal)
      self._eta.record_step(objective_name)
      try:
        self._callback.on_step_end(self)
        self._update_progress_bar(progress_bar)
      except BaseException:
        self._save()
        raise
      config = self.config.trainer
      is_paused = (
        is_stopping
        or self.step >= config.last_step
        or any(map(self._is_due, ['evaluation', 'preview']))
      )
      if is_paused or self.step % config.summary_interval == 0:
        self._write_train_summary()
      unsaved_minutes = (time.monotonic() - self._save_time) / 60
      if (
        unsaved_minutes >= config.checkpoint_minutes
        or self.step % config.checkpoint_interval == 0
      ):
        self._save()

  def _update_progress_bar(
    self, progress_bar: progress_display.TrainingProgressBar
  ) -> None:
    progress_bar.total = self.config.trainer.last_step
    progress_bar.update()
    is_last_step = self.step >= progress_bar.total
    if is_last_step or (
      progress_bar.is_status_due() and self.get_seconds_per_step()
    ):
      metrics = self._trainer.get_train_metrics()
      if seconds := self.get_seconds_per_step():  # It excludes compilation.
        batch_size = self.config.task.train_data.global_batch_size
        metrics['images_per_second'] = batch_size / seconds
      progress_bar.show_status(
        metrics, self._callback.estimate_seconds_left(self)
      )

  def _write_train_summary(self) -> None:
    metrics = self._trainer.train_loop_end()
    self._trainer.train_loop_begin()
    _log.debug('step %d: %s', self.step, _format_metrics(metrics))
    if self._is_chief:
      self._summary_writer.write_scalars('train', self.step, metrics)

  def _raise_if_interrupted(self) -> None:
    number = self._stop_request.signal_number
    # It is also a barrier: no worker may exit before the chief has saved.
    if self._sum_over_replicas(float(bool(number))):
      _log.warning(
        'Interrupted and saved at step %d. Run the same command to resume.',
        self.step,
      )
      raise signals.Interrupted(number or signal.SIGTERM)

  # Saving and restoring.

  def _restore_or_initialize(self) -> None:
    self._store.read_newest(lambda ckpt: self._trainer.restore(ckpt.restore))
    replica_count = self._strategy.num_replicas_in_sync
    mean_step = self._sum_over_replicas(self.step) / replica_count
    if self._sum_over_replicas(abs(self.step - mean_step)):
      raise BarError(
        'The workers restored different checkpoints. model_dir must be on a '
        'file system that all of them share.'
      )
    if self.step:
      _log.info('Resuming from the checkpoint of step %d.', self.step)
    else:
      self._trainer.initialize()
    self._saved_step, self._save_time = self.step, time.monotonic()

  def _save(self) -> None:
    if not self._is_chief or self.step == self._saved_step:
      return
    with self._eta.measure_pause('save'):
      record = resume.build_record(self._trainer.task)
      self._store.save(self.step, self._trainer.get_state(), record)
      self._exporter.export_latest()
    _log.debug('Saved step %d.', self.step)
    self._saved_step, self._save_time = self.step, time.monotonic()

  def _sum_over_replicas(self, value: float) -> float:
    """Returns the sum of `value` over the replicas of all workers."""
    values = self._strategy.experimental_distribute_values_from_function(
      lambda _: tf.constant(value, tf.float64)
    )
    return float(self._strategy.reduce('SUM', values, axis=None))

  # Evaluation.

  def evaluate_newest_checkpoint(self) -> None:
    def restore(checkpoint: checkpoints.CheckpointReader) -> None:
      resume.check_compatible(checkpoint, self._trainer.task, train=False)
      self._trainer.restore(checkpoint.restore_final)
      self._has_ema = checkpoint.has_ema

    self._store.read_newest(restore)
    self._evaluate()

  def evaluate_continuously(self) -> None:
    """Evaluates new checkpoints until the last step or a timeout."""
    self._check_best_metric()
    timeout = self.config.trainer.continuous_eval_timeout
    deadline = time.monotonic() + timeout
    while self.step < self.config.trainer.last_step:
      if max(self._store.list_steps(), default=0) > self.step:
        self.evaluate_newest_checkpoint()
        deadline = time.monotonic() + timeout
      elif time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
      elif self.step:
        _log.info('No checkpoint after step %d in %d s.', self.step, timeout)
        return
      else:
        raise BarError(
          f'No checkpoint appeared in {self._store.directory} within '
          f'{timeout} s (trainer.continuous_eval_timeout).'
        )

  def _evaluate(self) -> dict[str, float]:
    trainer = self._trainer
    with self._pause_for('evaluation'), trainer.use_final_weights():
      metrics = trainer.evaluate(self.config.trainer.validation_steps)
      if self._is_chief:
        if self.config.task.scoring.extractor:
          metrics |= trainer.task.compute_scores(trainer.model)
        self._summary_writer.write_scalars('validation', self.step, metrics)
        evaluation = {'step': self.step, 'ema': self._has_ema, **metrics}
        self._exporter.export_if_best(evaluation)
        checkpoints.append_evaluation(self._store.directory, evaluation)
    _log.debug('Validation: %s', json.dumps(metrics))
    if displayed := {k: metrics[k] for k in _DISPLAYED_METRICS if k in metrics}:
      _log.log(
        progress.get_detail_log_level(),
        'Validation at step %d%s: %s',
        self.step,
        ' (EMA weights)' if self._has_ema else '',
        _format_metrics(displayed),
      )
    self.metrics = metrics
    return metrics

  def _check_best_metric(self) -> None:
    """Rejects a mistyped metric before training, on one validation batch."""
    config = self.config.trainer
    is_default = config.best_checkpoint_eval_metric == 'loss'
    if config.best_checkpoint_export_subdir and not is_default:
      self._exporter.check_metric_name(
        [*self._trainer.evaluate(1), *self._trainer.task.get_score_names()]
      )


def _format_metrics(metrics: Mapping[str, float]) -> str:
  return ', '.join(f'{name} {value:.4g}' for name, value in metrics.items())
