"""Parameter groups, and ViTAdamW outside the trainer."""

import json

import gin
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from official.modeling import optimization as garden
from official.modeling.optimization import legacy_adamw

from official_bar import optimization
from official_bar.configs import optimization as configs
from official_bar.optimization import update_chunking
from official_bar.utils.errors import BarError
from tests import fixtures
from tests.optimization import helpers


def create_matrices(*names):
  return [tf.Variable(tf.ones([2, 2]), name=name) for name in names]


def get_groups_by_name(network, variables=None, multipliers=None, **options):
  model = {
    'layer_prefixes': network.layer_prefixes(),
    'no_weight_decay': network.no_weight_decay(),
    'multipliers': multipliers,
  }
  variables = variables or network.trainable_variables
  optimizer = helpers.build_optimizer(variables, model=model, **options)
  groups = json.loads(json.dumps(optimization.describe_groups(optimizer)))
  sizes = [v.shape.num_elements() for v in variables]
  assert sum(group['parameters'] for group in groups) == sum(sizes)
  return {name: group for group in groups for name in group['variables']}


def get_scales(groups, prefix):
  return {g['scale'] for name, g in groups.items() if name.startswith(prefix)}


def test_layer_decay_uses_generator_layers_by_default():
  groups = get_groups_by_name(fixtures.make_tiny_generator(), layer_decay=0.5)
  assert get_scales(groups, 'backbone/input/') == {0.125}
  assert get_scales(groups, 'backbone/block_0/') == {0.25}
  assert get_scales(groups, 'backbone/block_1/') == {0.5}
  assert get_scales(groups, 'head/') == {1.0}


def test_frozen_layers_keep_their_layer_ids():
  network = fixtures.make_tiny_generator()
  variables = [
    v
    for v in network.trainable_variables
    if not v.name.startswith(('backbone/input/', 'backbone/block_1/'))
  ]
  groups = get_groups_by_name(
    network, variables, layer_scales=[0.1, 0.2, 0.3, 0.4]
  )
  assert {(g['layer_id'], g['scale']) for g in groups.values()} == {
    (1, 0.2),
    (3, 0.4),
  }


def test_encoder_multiplier_scales_layer_decay():
  groups = get_groups_by_name(
    fixtures.make_tiny_tokenizer(),
    multipliers={'encoder/': 0.1},
    layer_decay=0.5,
  )
  assert get_scales(groups, 'encoder/to_latents/') == {0.025}
  assert get_scales(groups, 'decoder/from_codes/') == {0.5}
  assert max(get_scales(groups, 'decoder/')) == 1.0


def test_decay_filter_exempts_biases_and_skip_list():
  network = fixtures.make_tiny_generator()
  groups = get_groups_by_name(network)
  for name, group in groups.items():
    if name.endswith(('/bias', '/scale', '/classes')) or '/modulation/' in name:
      assert group['weight_decay'] == 0, name
    elif name.endswith(('/qkv/kernel', '/input/start')):
      assert group['weight_decay'] == 0.03, name
  assert {g['weight_decay'] for g in groups.values()} == {0, 0.03}
  unfiltered = get_groups_by_name(network, decay_filter=False)
  assert {g['weight_decay'] for g in unfiltered.values()} == {0.03}


@pytest.mark.parametrize('sparse', [False, True])
@pytest.mark.parametrize('amsgrad', [False, True])
def test_vars_substr_scales_learning_rate_and_weight_decay(amsgrad, sparse):
  variables = create_matrices('net/stem/w', 'net/block_1/w', 'net/block_10/w')
  optimizer = optimization.ViTAdamW(
    0.1,
    amsgrad=amsgrad,
    weight_decay_rate=0.5,
    layer_decay=0.5,
    vars_substr=['stem', 'block_1/'],
    layers_idx=[0, 2],
  )
  grad = tf.ones([2, 2])
  grad = tf.IndexedSlices(grad, tf.constant([1, 0])) if sparse else grad
  optimizer.apply_gradients((grad, v) for v in variables)
  changes = [1 - v.numpy()[0, 0] for v in variables]
  np.testing.assert_allclose(changes, 0.15 * np.array([1 / 8, 1 / 2, 1]), 1e-5)


@pytest.mark.parametrize(
  ('options', 'message'),
  [
    ({'vars_substr': ['a', 'b'], 'layers_idx': [0]}, 'one index for each'),
    ({'vars_substr': ['blok'], 'layers_idx': [0]}, 'matches no trained'),
    ({'vars_substr': ['_1', '_10'], 'layers_idx': [1, 2]}, 'more than one'),
    ({'vars_substr': 'b', 'layers_idx': [0]}, 'expected a list'),
    ({'exclude_from_weight_decay': 'bias'}, 'expected a list'),
    ({}, 'defines no layers'),
    ({'layer_scales': [1.0]}, 'both set'),
    ({'layer_decay': None, 'layer_scales': [0.5, 1.0]}, 'has 2 values'),
    ({'layer_decay': None, 'vars_substr': ['b'], 'layers_idx': [0]}, 'nothing'),
    ({'gradient_clip_norm': 1.0}, 'Use global_clipnorm'),
  ],
)
def test_vit_adamw_rejects_inconsistent_groups(options, message):
  with pytest.raises(BarError, match=message):
    optimizer = optimization.ViTAdamW(**{'layer_decay': 0.5, **options})
    optimizer.build(create_matrices('block_1/w', 'block_10/w'))


def test_model_garden_factory_builds_vit_adamw():
  settings = configs.ViTAdamW(
    layer_decay=0.5, vars_substr=['a'], layers_idx=[0], weight_decay_rate=0.0
  )
  config = garden.OptimizationConfig(
    optimizer=configs.Optimizer(type='ViT_AdamW', vit_adamw=settings),
    learning_rate=garden.LrConfig(type='constant'),
  )
  optimizer = garden.OptimizerFactory(config).build_optimizer(0.1)
  assert isinstance(optimizer, legacy_adamw.AdamWeightDecay)
  a, b = create_matrices('a', 'b')
  optimizer.apply_gradients([(tf.ones([2, 2]), v) for v in (a, b)])
  np.testing.assert_allclose([a[0, 0], b[0, 0]], [0.95, 0.9], rtol=1e-6)


def test_deserialized_vit_adamw_trains_keras_model():
  original = optimization.ViTAdamW(
    0.1,
    layer_decay=0.5,
    vars_substr=['first'],
    layers_idx=[0],
    exclude_from_weight_decay=['bias'],
    global_clipnorm=1.0,
  )
  text = json.dumps(tf_keras.optimizers.serialize(original))
  optimizer = tf_keras.optimizers.deserialize(json.loads(text))
  assert optimizer.grouping.exclude_from_weight_decay == ['bias']
  assert optimizer.global_clipnorm == 1.0
  model = tf_keras.Sequential(
    [
      tf_keras.layers.Dense(1, kernel_initializer='ones', name=name)
      for name in ('first', 'second')
    ]
  )
  model.compile(optimizer, 'mse')
  model.train_on_batch(np.ones((2, 1)), np.zeros((2, 1)))
  kernels = [layer.kernel[0, 0] for layer in model.layers]
  np.testing.assert_allclose(kernels, [0.95, 0.9], rtol=1e-6)


def test_gin_binds_the_decay_patterns():
  gin.parse_config("GroupedOptimizer.exclude_from_weight_decay = ['^a']")
  try:
    a, b = create_matrices('a', 'b')
    optimizer = helpers.build_optimizer([a, b], 'sgd', weight_decay_rate=1.0)
  finally:
    gin.clear_config()
  optimizer.apply_gradients([(tf.zeros([2, 2]), v) for v in (a, b)])
  np.testing.assert_allclose([a[0, 0], b[0, 0]], [1, 0.9], rtol=1e-6)


def test_optimizer_state_is_named_by_variable_path():
  variables = create_matrices('block/kernel')
  state = optimization.get_optimizer_state(
    helpers.build_optimizer(variables), variables
  )
  assert list(state) == ['iterations', 'm/block/kernel', 'v/block/kernel']


def test_update_chunk_waits_for_previous_chunk(monkeypatch):
  monkeypatch.setattr(update_chunking, '_CHUNK_SIZE', 4)
  variables = create_matrices('a', 'b', 'c')
  optimizer = helpers.build_optimizer(variables)

  @tf.function(autograph=False)
  def step(grad):
    optimizer.apply_gradients((grad, v) for v in variables)

  graph = step.get_concrete_function(tf.ones([2, 2])).graph

  def find_preceding_updates(op):
    parents = [*op.control_inputs, *(tensor.op for tensor in op.inputs)]
    updates = {p for p in parents if p.type == 'ResourceApplyAdam'}
    return updates.union(*map(find_preceding_updates, parents))

  clips = [op for op in graph.get_operations() if op.type == 'MulNoNan']
  assert [len(find_preceding_updates(op)) for op in clips] == [0, 1, 2]
