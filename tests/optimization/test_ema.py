"""The moving average of the weights."""

import numpy as np
import pytest
import tensorflow as tf

from official_bar import optimization
from tests.optimization import helpers

pytestmark = pytest.mark.parametrize(
  'strategy_name', ['none', 'one_device', 'mirrored']
)


def create_ema(strategy_name):
  strategy = helpers.get_strategy(strategy_name)
  with strategy.scope():
    v = tf.Variable([1.0, -2.0], name='layer/w')
    optimizer = helpers.build_optimizer([v], 'sgd', global_clipnorm=None)
    ema = optimization.Ema(optimizer, decay=0.3)
    ema.track_variables([v])
  return strategy, v, ema, ema.get_state()['average/layer/w']


def apply_update(strategy, v, ema):
  strategy.run(
    lambda: ema.apply_gradients(
      [(tf.ones(2), v)], experimental_aggregate_gradients=False
    )
  )


def test_ema_averages_only_applied_updates(strategy_name):
  strategy, v, ema, average = create_ema(strategy_name)
  step = tf.function(
    lambda should_apply: tf.cond(
      should_apply, lambda: apply_update(strategy, v, ema), lambda: None
    )
  )
  expected = v.numpy()
  np.testing.assert_array_equal(average.numpy(), expected)
  for n in range(6):
    step(tf.constant(True))
    step(tf.constant(False))
    decay = min(0.3, (1 + n) / (10 + n)) if n else 0
    expected = decay * expected + (1 - decay) * v.numpy()
    for copy in strategy.experimental_local_results(average):
      np.testing.assert_allclose(copy.numpy(), expected, atol=1e-6)
  assert ema.get_state()['updates'].numpy() == 6

  ema.reset()
  np.testing.assert_array_equal(average.numpy(), v.numpy())


def test_use_averages_restores_weights_exactly_after_error(strategy_name):
  strategy, v, ema, average = create_ema(strategy_name)
  apply_update(strategy, v, ema)
  weights, averages = v.numpy(), np.float32([1e8, 1e-8])
  average.assign(averages)
  with pytest.raises(KeyError), ema.use_averages():
    for copy in strategy.experimental_local_results(v):
      np.testing.assert_array_equal(copy.numpy(), averages)
    raise KeyError
  for copy in strategy.experimental_local_results(v):
    np.testing.assert_array_equal(copy.numpy(), weights)
  np.testing.assert_array_equal(average.numpy(), averages)
