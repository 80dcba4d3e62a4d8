"""The update is the same for any division into replicas and micro-batches."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from official_bar.tasks import base, memory_planner
from official_bar.tasks import generator as generator_task
from official_bar.utils import hardware
from tests import fixtures
from tests.training import runs

# Adam turns a rounding error in a tiny gradient into a full step.
SGD = [
  f'{runs.OPTIMIZERS}.optimizer.type=momentum',
  f'{runs.OPTIMIZERS}.optimizer.momentum.global_clipnorm=0.05',
  f'{runs.OPTIMIZERS}.learning_rate.base_rate=1',
  runs.EMA,
]
COMBINATIONS = list(
  itertools.product(
    [False, True], ['float32', 'bfloat16', 'float16'], [1, 2], [1, 2]
  )
)


@pytest.fixture(scope='module')
def undivided_run(generator, tmp_path_factory):
  return runs.train(
    tmp_path_factory.mktemp('undivided_run'),
    *generator,
    *SGD,
    mode='train_and_eval',
  )


@pytest.mark.parametrize(
  'division',
  [
    ['runtime.num_cpus=2', 'trainer.per_device_batch_size=3'],
    pytest.param(
      ['trainer.per_device_batch_size=3', 'task.remat=true'],
      marks=pytest.mark.slow,
    ),
    pytest.param(['runtime.num_cpus=2'], marks=pytest.mark.slow),
    pytest.param(
      [
        'runtime.num_cpus=2',
        'trainer.per_device_batch_size=2',
        'runtime.enable_xla=true',
      ],
      marks=pytest.mark.slow,
    ),
  ],
)
def test_division_changes_neither_update_nor_evaluation(
  generator, undivided_run, division, tmp_path
):
  runs.train(tmp_path, *generator, *SGD, *division, mode='train_and_eval')

  runs.assert_states_equal(
    runs.read_state(tmp_path), runs.read_state(undivided_run), 2e-6
  )
  assert runs.read_evaluations(tmp_path) == [
    pytest.approx(runs.read_evaluations(undivided_run)[0], 1e-5)
  ]


@pytest.mark.parametrize(
  ('setting', 'is_large', 'has_gpu', 'expected'),
  [
    ('null', False, False, True),
    ('null', True, False, False),
    ('null', True, True, True),
    ('true', True, False, True),
    ('false', False, True, False),
  ],
)
def test_xla_is_default_except_for_large_models_on_cpu(
  generator, setting, is_large, has_gpu, expected, tmp_path, monkeypatch
):
  def raise_xla_state(*_):
    raise NotImplementedError(
      tf.__internal__.get_enclosing_xla_context() is not None
    )

  monkeypatch.setattr(
    generator_task.GeneratorTask, '_compute_losses', raise_xla_state
  )
  if has_gpu:
    monkeypatch.setattr(hardware, 'get_device', lambda: fixtures.H100)
  if is_large:
    monkeypatch.setattr(hardware, '_MIN_LARGE_MODEL_PARAMETERS', 1000)

  with pytest.raises(NotImplementedError, match=str(expected)):
    runs.train(tmp_path, *generator, f'runtime.enable_xla={setting}')


def test_concurrent_half_batches_give_same_update_and_resume(
  generator, undivided_run, tmp_path, monkeypatch, capsys
):
  monkeypatch.setattr(memory_planner, '_MIN_CONCURRENT_TOKENS', 1)

  runs.train(tmp_path, *generator, *SGD, 'trainer.early_stop_steps=3')
  runs.train(tmp_path, *generator, *SGD)

  assert capsys.readouterr().err.count('2 concurrent micro-batches × 4') == 2
  expected = runs.read_state(undivided_run)
  runs.assert_states_equal(runs.read_state(tmp_path), expected, 2e-6)


@pytest.mark.slow
def test_resume_with_other_replica_count_gives_same_update(
  generator, undivided_run, tmp_path
):
  one = 'runtime.distribution_strategy=one_device'
  runs.train(tmp_path, *generator, *SGD, one, 'trainer.early_stop_steps=3')
  runs.train(tmp_path, *generator, *SGD, 'runtime.num_cpus=2')

  runs.assert_states_equal(
    runs.read_state(tmp_path), runs.read_state(undivided_run), 2e-6
  )


@pytest.mark.parametrize(
  ('ema', 'dtype', 'micro_batches', 'replicas'),
  COMBINATIONS,
)
@pytest.mark.slow
def test_resume_is_exact(
  generator, ema, dtype, micro_batches, replicas, tmp_path
):
  arguments = [
    *generator,
    f'{runs.OPTIMIZERS}.ema.enabled={ema}',
    f'runtime.mixed_precision_dtype={dtype}',
    f'runtime.num_cpus={replicas}',
    f'trainer.per_device_batch_size={8 // replicas // micro_batches}',
    'trainer.checkpoint_interval=3',
    'runtime.enable_xla=true',
  ]
  runs.train(tmp_path, *arguments)
  halfway, expected = runs.read_state(tmp_path, 3), runs.read_state(tmp_path)
  (tmp_path / 'ckpt-6.index').unlink()

  runs.train(tmp_path, *arguments)

  runs.assert_states_equal(runs.read_state(tmp_path), expected)
  name = 'model/head/logits/kernel'
  assert not np.array_equal(halfway[name], expected[name])


@pytest.mark.slow
def test_tokenizer_resumes_exactly(tokenizer, tmp_path):
  arguments = [*tokenizer, runs.EMA, 'trainer.per_device_batch_size=4']
  runs.train(tmp_path / 'a', *arguments)
  runs.train(tmp_path / 'b', *arguments, 'trainer.early_stop_steps=3')
  runs.train(tmp_path / 'b', *arguments)

  runs.assert_states_equal(
    runs.read_state(tmp_path / 'a'), runs.read_state(tmp_path / 'b')
  )


def inject_non_finite(monkeypatch, is_bad, kind):
  """Makes the loss, or its gradient alone, non-finite for some positions."""
  losses = generator_task.GeneratorTask._compute_losses

  def compute_losses(self, model, batch, *arguments):
    metrics = losses(self, model, batch, *arguments)
    total, weight = metrics['loss']
    bad = is_bad(batch['position'])
    if kind == 'loss':
      total += tf.where(bad, np.inf, 0.0)
    else:  # The root of 0 is finite, and its slope is not.
      total += tf.sqrt(
        total - tf.stop_gradient(total) + tf.where(bad, 0.0, 1.0)
      )
    return metrics | {'loss': base.Mean(total, weight)}

  monkeypatch.setattr(
    generator_task.GeneratorTask, '_compute_losses', compute_losses
  )


@pytest.mark.parametrize(
  'kind', [pytest.param('loss', marks=pytest.mark.slow), 'gradient']
)
def test_bad_step_is_skipped_and_counted(
  generator, kind, monkeypatch, tmp_path
):
  inject_non_finite(monkeypatch, lambda position: position == 3 * 8 + 7, kind)
  every_step = 'trainer.checkpoint_interval=1', 'trainer.max_to_keep=9'

  runs.train(tmp_path, *generator, runs.EMA, *every_step, 'runtime.num_cpus=2')

  before, after, last = (runs.read_state(tmp_path, step) for step in (3, 4, 6))
  runs.assert_states_equal(
    after, before | {'step': 4, 'trainer/skipped_steps': 1}
  )
  assert last['optimizers/model/iterations'] == 5
  assert all(np.isfinite(value).all() for value in last.values())


def test_consecutive_bad_steps_stop_run(
  generator, monkeypatch, tmp_path, capsys
):
  inject_non_finite(monkeypatch, lambda position: position >= 0, 'loss')

  runs.train(tmp_path, *generator, 'trainer.max_bad_steps=3', status=1)

  assert 'not finite in 3 consecutive steps' in capsys.readouterr().err
  assert not runs.list_checkpoint_steps(tmp_path)


def test_float16_finds_a_loss_scale(generator, tmp_path):
  runs.train(
    tmp_path,
    *generator,
    'runtime.mixed_precision_dtype=float16',
    'trainer.train_steps=40',
    '--gin_params=BarTrainer.initial_loss_scale = 1e12',
  )

  state = runs.read_state(tmp_path)
  skipped = state['trainer/skipped_steps']
  assert 10 < skipped < 39  # More than max_bad_steps, and yet it continued.
  assert state['trainer/loss_scale_doublings'] == -skipped
  assert all(np.isfinite(value).all() for value in state.values())
