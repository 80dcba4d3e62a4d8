"""The choice of attention kernel.

No CPU can run cuDNN's kernel, so these tests check the program that XLA gets,
and run it against a stand-in that follows the calls' backend configs.
"""

import json
import re

import numpy as np
import pytest
import tensorflow as tf

from official_bar.modeling import attention, generator, layers, random
from official_bar.utils import tf_internals
from official_bar.utils.errors import BarError
from tests import fixtures


def build_generator(kernel, dtype='bfloat16', remat=False, **changes):
  config = fixtures.make_generator_config(num_layers=1, **changes)
  with attention.kernel_scope(kernel), layers.compute_dtype_scope(dtype):
    return fixtures.randomize_weights(generator.Generator(config, remat))


def build_gradient_function(model, keys=None):
  @tf.function(jit_compile=True, autograph=False)
  def compute_gradient(*inputs):
    with tf.GradientTape() as tape:
      loss = tf.reduce_sum(model.compute_logits(*inputs, keys=keys) ** 2)
    return tape.gradient(loss, model.backbone.blocks[0].attention.qkv.kernel)

  return compute_gradient


def emulate_cudnn(target, operands, result_specs, backend_config):
  config = json.loads(backend_config)['cudnn_fmha_backend_config']
  q, k, v, *others = (tf.cast(x, tf.float32) for x in operands)
  with tf.GradientTape() as tape:
    tape.watch([q, k, v])
    scores = config['fmha_scale'] * tf.matmul(q, k, transpose_b=True)
    if config['mask_type'] == 'CAUSAL':
      scores += np.triu(np.full(scores.shape[2:], -1e30, np.float32), 1)
    output = tf.nn.softmax(scores) @ v
  assert config['intermediate_tensor_shape']['dimensions'] == scores.shape
  results = [output, tf.reduce_logsumexp(scores, -1)]
  if target.endswith('Backward'):
    _, upstream, _ = others
    results = tape.gradient(output, [q, k, v], upstream)
  return [
    tf.ensure_shape(tf.cast(x, spec.dtype), spec.shape)
    for x, spec in zip([*results, tf.zeros([0])], result_specs, strict=True)
  ]


@pytest.mark.parametrize(('remat', 'forward_count'), [(False, 1), (True, 2)])
def test_cudnn_kernel_lowers_to_custom_calls(remat, forward_count):
  model = build_generator('cudnn', remat=remat)
  inputs = fixtures.make_generator_inputs(model.config)

  function = build_gradient_function(model)
  program = function.experimental_get_compiler_ir(*inputs)(stage='hlo')

  targets = re.findall(r'custom_call_target="__cudnn\$(\w+)"', program)
  expected = ['fmhaSoftmax'] * forward_count + ['fmhaSoftmaxBackward']
  assert sorted(targets) == expected


def test_emulated_cudnn_kernel_matches_matmul_kernel(monkeypatch):
  monkeypatch.setattr(tf_internals, 'custom_call', emulate_cudnn)
  fused, plain = (build_generator(x, 'float16') for x in ('cudnn', 'matmul'))
  inputs = fixtures.make_generator_inputs(plain.config)

  actual, expected = (
    build_gradient_function(model)(*inputs) for model in (fused, plain)
  )

  assert 0 < np.abs(actual - expected).max() < 0.01 * np.abs(expected).max()


def test_cudnn_layer_uses_matmuls_outside_xla():
  fused, plain = (build_generator(kernel) for kernel in ('cudnn', 'matmul'))
  inputs = fixtures.make_generator_inputs(plain.config)

  np.testing.assert_array_equal(
    fused.compute_logits(*inputs), plain.compute_logits(*inputs)
  )


@pytest.mark.parametrize(
  ('options', 'message'),
  [
    ({'dtype': 'float32'}, 'bfloat16 or float16, got float32'),
    ({'width': 24}, 'head size .* got 12'),
    ({'attention_dropout': 0.2}, 'attention_dropout=0, got 0.2'),
    ({'quantization': {'prec': 8}}, 'cannot quantize'),
  ],
)
def test_cudnn_kernel_rejects_unsupported_config(options, message):
  keys = random.make_keys(0, tf.range(3))
  with pytest.raises(BarError, match=message):
    model = build_generator('cudnn', **options)
    inputs = fixtures.make_generator_inputs(model.config)
    build_gradient_function(model, keys).get_concrete_function(*inputs)
