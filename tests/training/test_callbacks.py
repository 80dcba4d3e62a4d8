"""Callbacks, rescheduling, interruptions and progress, within one process."""

import logging
import signal
import types

import numpy as np
import pytest
import yaml

from official_bar.configs import settings
from official_bar.training import eta, launch, signals
from official_bar.utils import progress
from official_bar.utils.errors import BarError
from tests.training import linear_task, runs
from tests.training.linear_task import LEARNING_RATE, FunctionCallback


def test_rescheduled_run_equals_run_with_final_schedule(generator, tmp_path):
  constant = {
    f'{LEARNING_RATE}.type': 'linear',
    f'{LEARNING_RATE}.base_rate': 0.01,
    f'{LEARNING_RATE}.end_rate': 0.01,
  }

  def make_schedule(train_steps, cooldown_steps):
    return {
      'trainer.train_steps': train_steps,
      f'{LEARNING_RATE}.cooldown_steps': cooldown_steps,
      'task.randomness_anneal_start': train_steps - cooldown_steps,
      'task.randomness_anneal_end': train_steps - 1,
    }

  def train(name, schedule, callback=None):
    values = [*generator[1:], constant | schedule]
    config = settings.resolve('bar_demo', overrides=values)
    return launch.run('bar_demo', config, tmp_path / name, 'train', callback)

  def shorten(run):
    if run.step == 2:
      run.reschedule(make_schedule(6, 3))

  result = train(
    'a', make_schedule(90, 9), FunctionCallback(on_step_end=shorten)
  )
  train('b', make_schedule(6, 3))

  assert result.step == result.config.trainer.train_steps == 6
  runs.assert_states_equal(*(runs.read_state(tmp_path / x) for x in 'ab'))
  first, second = ((tmp_path / x / 'params.yaml').read_text() for x in 'ab')
  assert first == second


def test_reschedule_after_last_step_extends_run(images, tmp_path):
  def extend(run):
    if run.step == 6:
      run.reschedule({'trainer.train_steps': 9})

  callback = FunctionCallback(on_step_end=extend)

  result = linear_task.train(tmp_path, images, callback=callback)

  assert result.step == 9
  assert [x['step'] for x in runs.read_evaluations(tmp_path)] == [9]


@pytest.mark.parametrize(
  ('values', 'message'),
  [
    ({'task.seed': 1}, 'task.seed cannot change'),
    ({'trainer.train_steps': 1}, 'already at step 2'),
  ],
)
def test_reschedule_rejects_invalid_values(images, tmp_path, values, message):
  def change(run):
    if run.step == 2:
      run.reschedule(values)

  with pytest.raises(BarError, match=message):
    callback = FunctionCallback(on_step_end=change)
    linear_task.train(tmp_path, images, callback=callback)

  assert runs.list_checkpoint_steps(tmp_path) == [2]


def test_early_stop_keeps_best_weights_in_model_directory(images, tmp_path):
  def stop(run, metrics):
    if run.step == 4:
      run.reschedule({'trainer.early_stop_steps': 4})

  values = {
    'trainer.validation_interval': 2,
    'trainer.best_checkpoint_export_subdir': 'model',
    'trainer.best_checkpoint_metric_comp': 'higher',  # Selects the first one.
  }

  result = linear_task.train(
    tmp_path, images, values, callback=FunctionCallback(on_evaluation_end=stop)
  )

  assert result.step == 4
  best = yaml.safe_load((tmp_path / 'model/metrics.json').read_text())
  assert best['step'] == 2
  np.testing.assert_array_equal(
    np.load(tmp_path / 'model/kernel.npy'),
    runs.read_state(tmp_path, 2)['model/dense/kernel'],
  )


@pytest.mark.parametrize('number', [signal.SIGINT, signal.SIGTERM])
def test_signal_raises_interrupted_after_checkpoint(images, tmp_path, number):
  handler = signal.getsignal(number)
  callback = FunctionCallback(on_step_end=lambda _: signal.raise_signal(number))

  with pytest.raises(signals.Interrupted) as interruption:
    linear_task.train(tmp_path, images, callback=callback)

  assert interruption.value.exit_status == 128 + number
  assert runs.list_checkpoint_steps(tmp_path) == [2]
  assert signal.getsignal(number) == handler


def test_stage_prints_progress_and_keeps_details_in_log_file(
  images, tmp_path, capsys, caplog
):
  caplog.set_level(logging.INFO)
  caplog.handler.setLevel(logging.NOTSET)

  with progress.report_to(print):
    linear_task.train(tmp_path, images, description='Tokenizer')

  assert capsys.readouterr().out.splitlines() == [
    f'Tokenizer {step} 6' for step in range(1, 7)
  ]
  assert min(record.levelno for record in caplog.records) == logging.INFO
  assert 'Tokenizer 6/6: loss' in caplog.text
  assert 'Global batch' not in caplog.text
  assert runs.has_logged(tmp_path, 'Global batch')


def test_eta_excludes_compilation_and_counts_pauses(monkeypatch):
  clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
  monkeypatch.setattr(eta, 'time', clock)
  estimator = eta.EtaEstimator()

  def take_step(seconds):
    clock.now += seconds
    estimator.record_step('model')

  def evaluate(seconds):
    with estimator.measure_pause('evaluation'):
      clock.now += seconds

  take_step(60)
  take_step(2)
  evaluate(300)
  take_step(2)
  assert estimator.estimate_seconds(10, {'evaluation': 3}) == 20
  evaluate(5)
  take_step(2)
  assert estimator.estimate_seconds(10, {'evaluation': 3}) == 35


def test_log_if_slow_logs_only_after_timeout(monkeypatch, caplog):
  caplog.set_level(logging.INFO, 'official_bar')
  with progress.log_if_slow('fast block'):
    pass
  monkeypatch.setattr(progress, '_SLOW_SECONDS', 0)

  with progress.log_if_slow('slow block'):
    runs.wait_until(lambda: caplog.messages, timeout=10)

  assert caplog.messages == ['slow block']
