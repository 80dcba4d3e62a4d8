"""Quantization-aware training."""

import numpy as np
import pytest
import tensorflow as tf

import official_bar
from official_bar.configs.parsing import schema
from official_bar.modeling import generator as network
from official_bar.modeling.quantization import bounds
from tests import fixtures
from tests.training import runs

TREE = 'task.model.quantization'
BOUNDS = '{bounds: auto, mean_of_max_coeff: 0, stddev_coeff: 3}'
AUTO = f'{TREE}.mlp_block={{prec: 4, quant_act: {BOUNDS}}}'


def test_empty_quantization_adds_no_op():
  def list_op_types(**changes):
    model = network.Generator(
      schema.replace(fixtures.make_generator_config(), changes)
    )
    traced = tf.function(model.compute_logits).get_concrete_function(
      *fixtures.make_generator_inputs(model.config)
    )
    return [op.type for op in traced.graph.get_operations()]

  assert 'Floor' not in list_op_types()
  assert list_op_types(quantization={'prec': None}) == list_op_types()
  assert 'Floor' in list_op_types(quantization={'prec': 8})


def get_statistics(state):
  return {
    name: value
    for name, value in state.items()
    if bounds.AUTO_BOUND_PATH_MARKER in name
  }


@pytest.mark.slow
def test_statistics_are_shared_saved_and_used(generator, tmp_path):
  arguments = [*generator, AUTO, 'task.remat=true']
  split = 'runtime.num_cpus=2', 'trainer.per_device_batch_size=2'
  runs.train(
    tmp_path / 'a',
    *arguments,
    'trainer.checkpoint_interval=1',
    'trainer.max_to_keep=9',
  )
  runs.train(tmp_path / 'b', *arguments, *split, 'trainer.early_stop_steps=1')
  runs.train(tmp_path / 'c', *arguments, 'trainer.early_stop_steps=3')
  runs.train(tmp_path / 'c', *arguments)

  undivided, divided = (
    get_statistics(runs.read_state(tmp_path / name, 1)) for name in 'ab'
  )
  limits = [name for name in undivided if name.endswith('/bound')]
  assert len(limits) == 4
  for name in limits:
    assert undivided[name] > 0 and divided[name] == pytest.approx(
      undivided[name], 1e-5
    )
  last = runs.read_state(tmp_path / 'a')
  runs.assert_states_equal(runs.read_state(tmp_path / 'c'), last)
  kernel = 'model/head/block_0/mlp/dense_1/kernel'
  assert not np.array_equal(
    last[kernel], runs.read_state(tmp_path / 'a', 1)[kernel]
  )
  model = official_bar.load(tmp_path / 'a')
  assert (
    model.directory.read('generator', limits[0].removeprefix('model/'))
    == last[limits[0]]
  )
  assert model.sample([0]).shape == (1, 16, 16, 3)


@pytest.mark.slow
def test_float_tokenizer_is_finetuned_with_quantization(tokenizer, tmp_path):
  runs.train(tmp_path / 'a', *tokenizer)
  start = f'task.init_checkpoint={tmp_path / "a"}'

  runs.train(
    tmp_path / 'b',
    *tokenizer,
    start,
    f'{TREE}.prec=8',
    'runtime.enable_xla=true',
  )

  before, after = (official_bar.load(tmp_path / name) for name in 'ab')
  assert after.config.tokenizer.quantization.prec == 8
  name = 'encoder/block_0/mlp/dense_1/kernel'
  assert not np.array_equal(
    *(m.directory.read('tokenizer', name) for m in (before, after))
  )
  assert after.decode(after.encode(np.zeros((1, 16, 16, 3), np.uint8))).any()
