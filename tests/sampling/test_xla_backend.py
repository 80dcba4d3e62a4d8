"""The programs that an accelerator is given, run here on the CPU."""

import gc
import logging
import threading
import weakref
from concurrent import futures

import numpy as np
import pytest
import tensorflow as tf

import official_bar
from official_bar import BarError
from official_bar.inference import execution_plan
from official_bar.inference.runtimes import tensorflow
from official_bar.modeling import layers
from official_bar.weights import model_directory
from tests import fixtures
from tests.export import exports

LABELS = [2, 0, 2, 1, 0]


def load_for_gpu(path, dtype, xla=None):
  directory = model_directory.ModelDirectory(path)
  plan = execution_plan.select_execution_plan(
    directory.config, fixtures.H100, dtype=dtype, xla=xla
  )
  runtime = tensorflow.TensorFlowRuntime(
    directory, device=fixtures.H100, plan=plan
  )
  return official_bar.Model(directory, runtime=runtime)


def test_scanned_blocks_give_the_bits_of_the_plain_graph(tmp_path, caplog):
  # Its 36 tokens pass through three lengths of the KV cache.
  path = exports.write_source_model(tmp_path)

  with caplog.at_level(logging.INFO, 'official_bar'):
    actual = exports.sample_with_every_option(load_for_gpu(path, 'float32'))

  expected = exports.sample_with_every_option(official_bar.load(path, False))
  np.testing.assert_array_equal(actual, expected)
  # The last, shorter batch reuses the program.
  assert caplog.messages == ['Compiling the sampler for a batch of 3.']


@pytest.mark.parametrize(
  'dtype', ['bfloat16', pytest.param('float16', marks=pytest.mark.slow)]
)
def test_16_bit_dtype_gives_nearly_the_same_images(model_path, dtype):
  model = official_bar.load(model_path, xla=False)
  narrow, bits = load_for_gpu(model_path, dtype), model.sample_bits(LABELS)

  assert np.mean(narrow.sample_bits(LABELS) == bits) > 0.9
  errors = np.abs(narrow.decode(bits).astype(int) - model.decode(bits))
  assert 0 < errors.mean() < 1
  assert narrow.decode(bits[:0]).shape == (0, 16, 16, 3)


@pytest.mark.slow
def test_bfloat16_kernels_give_the_bits_of_mixed_precision(model_path):
  model = official_bar.load(model_path, xla=False, dtype='bfloat16')
  with layers.compute_dtype_scope('bfloat16'):
    network = fixtures.make_tiny_generator()
  runtime = tensorflow.TensorFlowRuntime(
    model.directory, network, plan=model.runtime.plan
  )
  mixed = official_bar.Model(model.directory, runtime=runtime)

  bits = model.sample_bits(LABELS)

  assert model.runtime.generator.head.logits.kernel.dtype == tf.bfloat16
  np.testing.assert_array_equal(bits, mixed.sample_bits(LABELS))


def test_batch_beyond_memory_raises(model_path):
  with pytest.raises(BarError, match='does not fit in memory'):
    official_bar.load(model_path, xla=True).sample([0], batch_size=10**9)


def test_float16_overflow_raises(model_path, tmp_path):
  directory = model_directory.ModelDirectory(model_path)
  names = directory.get_shapes('generator')
  weights = {name: directory.read('generator', name) for name in names}
  weights['head/block_0/mlp/dense_1/kernel'] *= 1e4
  model_directory.write_weights(
    fixtures.write_model(tmp_path), 'generator', weights
  )

  with pytest.raises(BarError, match='float16 can overflow'):
    official_bar.load(tmp_path, xla=False, dtype='float16').sample_bits([0])


def test_gpu_weights_are_freed_with_the_model(model_path):
  model = load_for_gpu(model_path, 'float32', xla=False)
  model.decode(np.zeros((1, 16, 6), np.uint8))
  kernel = weakref.ref(model.runtime.decoder.to_patches.kernel.handle)

  gc.disable()
  try:
    del model
    assert kernel() is None
  finally:
    gc.enable()


def test_each_thread_has_its_own_compute_dtype():
  barrier = threading.Barrier(2, timeout=60)

  def get_layer_dtype(dtype):
    with layers.compute_dtype_scope(dtype):
      barrier.wait()
      layer = layers.Dense('dense', 2, 2)
      barrier.wait()
    return layer.compute_dtype

  with futures.ThreadPoolExecutor(2) as pool:
    dtypes = list(pool.map(get_layer_dtype, ['bfloat16', 'float32']))

  assert dtypes == ['bfloat16', 'float32']


def test_images_are_encoded_without_tf32(model_path):
  is_enabled = tf.config.experimental.tensor_float_32_execution_enabled
  model, states = official_bar.load(model_path), []
  model.runtime.encode_function = lambda _: (
    states.append(is_enabled()) or tf.zeros([1, 16, 6], tf.uint8)
  )
  tf.config.experimental.enable_tensor_float_32_execution(True)

  model.encode(np.zeros((1, 16, 16, 3), np.uint8))

  assert states == [False] and is_enabled()
