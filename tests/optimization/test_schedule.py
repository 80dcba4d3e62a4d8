"""Schedules, learning rate scaling, and the configs that they reject."""

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

from official_bar.configs import optimization as configs
from official_bar.configs.parsing import schema
from official_bar.optimization import factory
from official_bar.utils.errors import BarError
from tests.optimization import helpers


def compute_rates(steps=10, **values):
  values = {'base_rate': 1.0, 'end_rate': 0.2, 'warmup_steps': None, **values}
  schedule = factory.build_schedule(
    schema.build(configs.LearningRate, values),
    train_steps=steps,
    global_batch_size=8,
    steps_per_epoch=2.0,
  )
  return schedule(tf.range(steps + 1)).numpy()


@pytest.mark.parametrize(
  ('values', 'expected'),
  [
    ({'warmup_steps': 2}, [0, 0.5, 1, 0.882843, 0.6, 0.317157, 0.2]),
    ({'warmup_steps': 2}, [0, 0.5, 1]),
    ({'type': 'linear'}, [1, 0.8, 0.6, 0.4, 0.2]),
    (
      {'type': 'linear', 'warmup_epochs': 1, 'cooldown_epochs': 1},
      [0, 0.5, 1, 0.6, 0.2, 0.1, 0],
    ),
    (
      {'type': 'step', 'boundary_epochs': [1, 1.5, 2], 'step_factor': 0.5},
      [1, 1, 0.5, 0.25, 0.2, 0.2],
    ),
    (
      {
        'type': 'step',
        'boundary_steps': [1],
        'cooldown_steps': 2,
        'end_rate': 0,
      },
      [1, 0.1, 0.1, 0.05, 0],
    ),
  ],
)
def test_schedule_gives_expected_rates(values, expected):
  actual = compute_rates(len(expected) - 1, **values)
  np.testing.assert_allclose(actual, expected, atol=1e-6)


@hypothesis.given(
  st.sampled_from(['cosine', 'linear']),
  st.integers(0, 20),
  st.integers(1, 20),
  st.integers(0, 20),
)
def test_schedule_rises_to_peak_and_then_falls(
  kind, warmup, decay_steps, cooldown
):
  actual = compute_rates(
    warmup + decay_steps + cooldown,
    type=kind,
    warmup_steps=warmup,
    cooldown_steps=cooldown,
  )
  assert actual[[warmup, warmup + decay_steps]] == pytest.approx([1, 0.2])
  assert (np.diff(actual[: warmup + 1]) > 0).all()
  assert (np.diff(actual[warmup:]) < 0).all()


@pytest.mark.parametrize(
  ('rule', 'factor'),
  [('none', 1), ('sqrt_wrt_1024', 2), ('linear_wrt_256', 16)],
)
def test_reloaded_config_scales_peak_once(rule, factor):
  config = schema.build(configs.LearningRate, {'scaling_rule': rule})
  for _ in range(2):
    assert config.get_peak_rate(4096) == pytest.approx(4e-4 * factor)
    config = schema.build(configs.LearningRate, schema.to_dict(config))


def test_optimizer_uses_scaled_schedule():
  rate = {'base_rate': 3.2, 'scaling_rule': 'linear_wrt_256', 'warmup_steps': 2}
  optimizer = helpers.build_optimizer([tf.Variable(1.0)], rate=rate)
  assert optimizer.learning_rate(optimizer.iterations) == 0
  assert optimizer.learning_rate(2).numpy() == pytest.approx(0.1)


def test_resize_changes_traced_schedule():
  optimizer = helpers.build_optimizer([tf.Variable(1.0)])
  schedule = optimizer.learning_rate
  traced = tf.function(schedule.__call__).get_concrete_function(tf.range(5))

  schedule.resize(train_steps=4, cooldown=2)

  np.testing.assert_allclose(traced(tf.range(5)), [0.1, 0.1, 0.1, 0.05, 0])
  assert schedule.get_config()['train_steps'] == 4


@pytest.mark.parametrize(
  ('values', 'message'),
  [
    ({'warmup_steps': 0, 'warmup_epochs': 1}, 'both set'),
    ({'warmup_steps': 6, 'cooldown_epochs': 2.5}, 'do not fit'),
    ({'boundary_steps': [3]}, 'does not act on a cosine'),
    ({'type': 'linear', 'step_factor': 0.5}, 'does not act on a linear'),
    ({'type': 'step'}, 'needs boundary_steps'),
    ({'type': 'step', 'boundary_steps': [4, 2]}, 'must increase'),
    ({'type': 'step', 'boundary_epochs': [5]}, 'before step 10'),
    ({'scaling_rule': 'linear_wrt_256'}, 'above the peak'),
  ],
)
def test_schedule_rejects_invalid_config(values, message):
  with pytest.raises(BarError, match=message):
    compute_rates(**values)


def test_unknown_optimizer_error_lists_valid_names():
  with pytest.raises(BarError, match=r'vit_adamw.*nadam.*rmsprop'):
    schema.build(configs.Optimizer, {'type': 'lion'})
