"""Each optimizer against its rule, written out in NumPy."""

import collections

import numpy as np
import pytest
import tensorflow as tf

from official_bar import optimization
from official_bar.optimization import muon
from tests.optimization import helpers

B1, B2, EPS, RHO, MU, DECAY, CLIP = 0.8, 0.9, 0.01, 0.9, 0.7, 0.2, 6.0
MOMENTS = {'beta_1': B1, 'beta_2': B2, 'epsilon': EPS}
# Path: shape, rate scale, whether it decays. The table's gradient is sparse.
VARIABLES = {
  'input/table': ((5, 3), 0.25 * 0.1, True),
  'block_1/kernel': ((3, 2), 0.5, True),
  'block_1/bias': ((2,), 0.5, False),
  'block_10/kernel': ((2, 2), 1.0, True),
}
MODEL = {
  'layer_prefixes': [['input/'], ['block_1/']],
  'multipliers': {'input/': 0.1},
}


def update_moments(s, g, t):
  s['m'] = B1 * s['m'] + (1 - B1) * g
  s['v'] = B2 * s['v'] + (1 - B2) * g**2
  return s['m'] / (1 - B1**t), np.sqrt(s['v'] / (1 - B2**t)) + EPS


def compute_adam_update(s, g, t):
  return np.divide(*update_moments(s, g, t))


def compute_amsgrad_update(s, g, t):
  mean, _ = update_moments(s, g, t)
  s['max_v'] = np.maximum(s['max_v'], s['v'])
  return mean / (np.sqrt(s['max_v'] / (1 - B2**t)) + EPS)


def compute_nadam_update(s, g, t):
  _, denominator = update_moments(s, g, t)
  mu = B1 * (1 - 0.5 * 0.96 ** (0.004 * np.arange(1, t + 2)))
  now = (1 - mu[-2]) * g / (1 - mu[:-1].prod())
  return (now + mu[-1] * s['m'] / (1 - mu.prod())) / denominator


def compute_radam_update(s, g, t):
  mean, denominator = update_moments(s, g, t)
  max_length = 2 / (1 - B2) - 1
  n = max_length - 2 * t * B2**t / (1 - B2**t)
  if n < 5:
    return mean
  r = (n - 4) * (n - 2) * max_length / ((max_length - 4) * (max_length - 2) * n)
  return np.sqrt(r) * mean / denominator


def compute_momentum_update(s, g, t):
  s['u'] = MU * s['u'] + g
  return s['u']


def compute_nesterov_update(s, g, t):
  return g + MU * compute_momentum_update(s, g, t)


def compute_adadelta_update(s, g, t):
  s['v'] = RHO * s['v'] + (1 - RHO) * g**2
  step = g * np.sqrt((s['d'] + EPS) / (s['v'] + EPS))
  s['d'] = RHO * s['d'] + (1 - RHO) * step**2
  return step


def compute_rmsprop_update(s, g, t):
  s['v'] = RHO * s['v'] + (1 - RHO) * g**2
  return compute_momentum_update(s, g / (np.sqrt(s['v']) + EPS), t)


def compute_muon_update(s, g, t):
  if g.shape[1:] != (2,):  # The table and the bias.
    return compute_adam_update(s, g, t)
  left, values, right = np.linalg.svd(
    compute_nesterov_update(s, g, t), full_matrices=False
  )
  values /= np.linalg.norm(values) + 1e-7
  for _ in range(5):
    values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
  return 0.2 * np.sqrt(len(g)) * (left * values) @ right


CASES = [
  ('muon', {**MOMENTS, 'momentum': MU}, compute_muon_update),
  ('vit_adamw', MOMENTS, compute_adam_update),
  ('vit_adamw', {**MOMENTS, 'amsgrad': True}, compute_amsgrad_update),
  ('AdamW', MOMENTS, compute_adam_update),
  ('adam', MOMENTS, compute_adam_update),
  ('SGD', {'momentum': MU}, compute_nesterov_update),
  ('sgd', {'momentum': 0.0}, lambda s, g, t: g),
  ('nesterov', {'momentum': MU}, compute_nesterov_update),
  ('momentum', {'momentum': MU}, compute_momentum_update),
  ('nadam', MOMENTS, compute_nadam_update),
  ('radam', MOMENTS, compute_radam_update),
  ('adadelta', {'epsilon': EPS}, compute_adadelta_update),
  ('rmsprop', {'momentum': MU, 'epsilon': EPS}, compute_rmsprop_update),
]


@pytest.mark.parametrize('strategy_name', ['none', 'mirrored'])
@pytest.mark.parametrize(('name', 'options', 'rule'), CASES)
def test_optimizer_matches_numpy_with_groups_clipping_and_sparse_rows(
  name, options, rule, strategy_name
):
  rng = np.random.default_rng(0)
  strategy = helpers.get_strategy(strategy_name)
  replicas = strategy.num_replicas_in_sync
  weights = {k: rng.normal(size=v[0]) for k, v in VARIABLES.items()}
  with strategy.scope():
    variables = [tf.Variable(np.float32(w), name=k) for k, w in weights.items()]
    optimizer = helpers.build_optimizer(
      variables,
      name,
      {'type': 'linear', 'base_rate': 0.1, 'end_rate': 0, 'warmup_steps': 0},
      MODEL,
      layer_decay=0.5,
      weight_decay_rate=DECAY,
      global_clipnorm=CLIP,
      **options,
    )

  def apply_on_replica(rows, parts):
    i = tf.distribute.get_replica_context().replica_id_in_sync_group
    grads = [part[i] for part in parts]
    grads[0] = tf.IndexedSlices(grads[0], rows[i], tf.constant([5, 3]))
    optimizer.apply_gradients(zip(grads, variables, strict=True))

  step = tf.function(
    lambda *a: strategy.run(apply_on_replica, a), autograph=False
  )
  slots = {k: collections.defaultdict(float) for k in weights}
  for t in range(1, 9):
    # Five draws from three rows must repeat; odd steps pass the clip's limit.
    rows = rng.choice(5, 3, replace=False)[rng.integers(3, size=(replicas, 5))]
    size = 3.0 if t % 2 else 0.2
    parts = [
      rng.normal(0, size, (replicas, *w.shape)) for w in weights.values()
    ]
    step(tf.constant(rows), [tf.constant(p, tf.float32) for p in parts])

    grads = [np.zeros((5, 3)), *(part.sum(0) for part in parts[1:])]
    np.add.at(grads[0], rows, parts[0])
    norm = np.sqrt(sum((g**2).sum() for g in grads))
    assert (norm > CLIP) == t % 2
    for (k, (_, scale, decays)), g in zip(
      VARIABLES.items(), grads, strict=True
    ):
      g = g * min(1, CLIP / (norm + 1e-6))
      rate, decay = (
        scale * 0.1 * (1 - (t - 1) / 10),
        DECAY * decays * weights[k],
      )
      if name == 'adam':
        weights[k] = weights[k] - rate * rule(slots[k], g + decay, t)
      else:
        weights[k] = weights[k] - rate * (rule(slots[k], g, t) + decay)

  for variable, expected in zip(variables, weights.values(), strict=True):
    for copy in strategy.experimental_local_results(variable):
      np.testing.assert_allclose(copy.numpy(), expected, atol=3e-6, rtol=0)


@pytest.mark.parametrize('step_count', [4, 5])
@pytest.mark.parametrize('shape', [(24, 96), (96, 24), (24, 24)])
def test_orthogonalize_equalizes_singular_values(shape, step_count):
  rng = np.random.default_rng(0)
  left, _, right = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
  # A small, rank-deficient matrix, as a gradient can be.
  values = 1e-4 * np.append(np.geomspace(1, 0.02, 20), np.zeros(4))
  matrix = tf.constant(left * values @ right, tf.float32)

  direct, by_gram = (
    muon.orthogonalize(matrix, step_count, allow_gram).numpy()
    for allow_gram in (False, True)
  )

  np.testing.assert_allclose(by_gram, direct, atol=1e-3)
  actual = np.diag(left.T @ direct @ right.T)
  assert (np.abs(actual[:20] - 1) < 0.33).all()
  assert (np.abs(actual[20:]) < 1e-3).all()


def test_muon_keeps_one_slot_for_its_kernels():
  names = 'block/kernel', 'logits/kernel', 'block/table'
  variables = [tf.Variable(tf.ones([2, 2]), name=name) for name in names]

  state = optimization.get_optimizer_state(
    helpers.build_optimizer(variables, 'muon'), variables
  )

  assert {key for key in state if key.startswith('v/')} == {
    'v/logits/kernel',
    'v/block/table',
  }


def test_radam_matches_tensorflow_addons():
  v = tf.Variable([1.0, 2.0], name='v')
  optimizer = helpers.build_optimizer(
    [v], 'radam', beta_2=0.999, epsilon=1e-7, global_clipnorm=None
  )
  for _ in range(10):
    optimizer.apply_gradients([(2 * v, v)])
  np.testing.assert_allclose(v.numpy(), [0.1875369, 0.38915944], atol=1e-6)


@pytest.mark.parametrize('strategy_name', ['none', 'one_device', 'mirrored'])
def test_global_clipnorm_applies_to_gradients_reduced_by_caller(strategy_name):
  strategy = helpers.get_strategy(strategy_name)
  with strategy.scope():
    v = tf.Variable([0.0, 0.0], name='v')
    optimizer = helpers.build_optimizer([v], 'sgd', momentum=0.0)

  def apply_update():
    strategy.run(
      lambda: optimizer.apply_gradients(
        [(tf.constant([30.0, 40.0]), v)], experimental_aggregate_gradients=False
      )
    )

  step = tf.function(
    lambda should_apply: tf.cond(should_apply, apply_update, lambda: None),
    autograph=False,
  )
  for should_apply in (False, True):
    step(tf.constant(should_apply))
  np.testing.assert_allclose(v.numpy(), [-0.06, -0.08], rtol=1e-6)
  assert optimizer.iterations.numpy() == 1


@pytest.mark.parametrize('value', [np.inf, np.nan])
@pytest.mark.parametrize(('name', 'options'), [case[:2] for case in CASES])
def test_non_finite_gradient_changes_no_weight(name, options, value):
  variables = [tf.Variable([[1.0, 2.0]], name=n) for n in 'ab']
  optimizer = helpers.build_optimizer(variables, name, **options)
  gradient = tf.ones([1, 2])
  optimizer.apply_gradients(zip([gradient, gradient], variables, strict=True))
  before = [v.numpy() for v in variables]
  optimizer.apply_gradients(
    zip([gradient, gradient * value], variables, strict=True)
  )
  np.testing.assert_array_equal([v.numpy() for v in variables], before)
  state = optimization.get_optimizer_state(optimizer, variables)
  assert all(np.isfinite(v.numpy()).all() for v in state.values())


@pytest.mark.parametrize(('name', 'options'), [case[:2] for case in CASES])
def test_optimizer_state_suffices_for_exact_resume(name, options):
  def create_state():
    v = tf.Variable([[1.0, -2.0]], name='layer/kernel')
    optimizer = helpers.build_optimizer([v], name, **options)
    state = {'weight': v, **optimization.get_optimizer_state(optimizer, [v])}
    return state, lambda: optimizer.apply_gradients([(tf.sin(v), v)])

  (first, step_first), (second, step_second) = create_state(), create_state()
  step_first()
  step_first()
  for key, variable in first.items():
    second[key].assign(variable)
  step_first()
  step_second()
  np.testing.assert_array_equal(first['weight'], second['weight'])
