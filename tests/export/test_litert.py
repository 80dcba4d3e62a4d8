import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import interpreter

import official_bar
from official_bar.inference.runtimes import flatbuffer
from official_bar.modeling import layers
from official_bar.sampling.signatures import Signature
from official_bar.sampling.standalone import litert_runner
from tests import fixtures
from tests.export import exports
from tests.export.exports import LABELS


@pytest.fixture(scope='module')
def int8_path(model_path, tmp_path_factory):
  output = tmp_path_factory.mktemp('int8')
  options = '--format=litert', 'generator.logits.prec=null'
  assert exports.run_export(model_path, output, *options) == 0
  return output


def test_int8_stays_near_float32(int8_path, model_path):
  exported = official_bar.load(int8_path)
  model = official_bar.load(model_path, xla=False)
  bits = model.sample_bits(LABELS)
  images = model.decode(bits)

  errors = np.abs(np.int32(exported.decode(bits)) - images)

  assert 0 < errors.mean() < 2
  assert np.mean(exported.sample_bits(LABELS) == bits) > 0.9
  assert np.mean(exported.encode(images) == model.encode(images)) > 0.95


def test_only_overridden_layers_stay_in_float32(int8_path):
  file = interpreter.Interpreter(str(int8_path / 'generator.tflite'))
  int8_shapes = {
    tuple(tensor['shape'])
    for graph in range(file.num_subgraphs())
    for tensor in file.get_tensor_details(graph)
    if tensor['dtype'] == np.int8
  }

  assert {(48, 16), (84, 16), (96, 16)} <= int8_shapes  # qkv, MLP, modulation.
  assert (12, 16) not in int8_shapes  # The logits.


def test_float16_kernel_is_rounded_and_half_the_size(tmp_path):
  dense = fixtures.randomize_weights(layers.Dense('dense', 64, 128))
  signature = Signature(
    lambda x: {'y': dense(x)}, {'x': tf.TensorSpec([None, 64])}
  )
  path, kernel = tmp_path / 'dense.tflite', dense.kernel.numpy()
  x = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)

  flatbuffer.write_model(
    path,
    {'call': signature},
    [flatbuffer.Kernel(dense, 'float16')],
    dense.weights,
  )

  actual = litert_runner.Network(path).call('call', {'x': x})['y']
  expected = x @ kernel.astype(np.float16) + dense.bias.numpy()
  np.testing.assert_allclose(actual, expected, atol=1e-5)
  assert path.stat().st_size < 0.6 * kernel.nbytes


@pytest.mark.parametrize(
  ('arguments', 'message'),
  [
    ('generator.mlp_block.prec=4', 'cannot run backbone block 0 mlp_block'),
    ('generator.quant_act.bounds=3', 'LiteRT cannot run'),
    ('generator.attention.attn_acts.prec=8', 'attn_acts'),
    ('tokenizer.conv.prec=8', 'conv'),
    ('tokenizer.encoder.prec=4', 'cannot run encoder'),
    ('prec=8', 'generator or tokenizer'),
    ('--dtype=float32 generator.prec=8', 'need dtype int8'),
    ('--dtype=bfloat16', "int8, float32, float16, got 'bfloat16'"),
    ('--batch_size=2', '--batch_size is for --format=stablehlo'),
  ],
)
def test_unsupported_argument_is_rejected(
  model_path, arguments, message, tmp_path, capsys
):
  output, arguments = tmp_path / 'a', ['--format=litert', *arguments.split()]

  assert exports.run_export(model_path, output, *arguments) == 1

  assert message in capsys.readouterr().err and not output.exists()
