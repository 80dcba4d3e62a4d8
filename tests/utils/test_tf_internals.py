"""One test for each private name, to run when TensorFlow is upgraded."""

import gc
import sys
import weakref

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from official.core import exp_factory
from tensorflow.python.data.ops import multi_device_iterator_ops

from official_bar.configs import settings  # noqa: F401  Registers experiments.
from official_bar.utils import tf_internals


def compile_with_xla(function):
  return tf.function(function, autograph=False, jit_compile=True)


def lower_to_hlo(function, *arguments):
  return compile_with_xla(function).experimental_get_compiler_ir(*arguments)()


def test_is_xla_active_only_in_a_compiled_function():
  def check():
    return tf.constant(tf_internals.is_xla_active())

  assert compile_with_xla(check)()
  assert not tf.function(check, autograph=False)() and not check()


def test_optimization_barrier_reaches_the_compiler():
  def add(x):
    return tf.add_n(tf_internals.optimization_barrier(x, 2 * x))

  assert 'opt-barrier' in lower_to_hlo(add, tf.ones([2]))


def test_dynamic_slice_reads_a_block():
  read = compile_with_xla(lambda x, i: tf_internals.dynamic_slice(x, [i], [2]))

  assert read(tf.range(5), tf.constant(1)).numpy().tolist() == [1, 2]


def test_dynamic_update_slice_writes_a_block():
  write = compile_with_xla(
    lambda x, i: tf_internals.dynamic_update_slice(x, [7, 7], [i])
  )

  assert write(tf.range(4), tf.constant(1)).numpy().tolist() == [0, 7, 7, 3]


def test_custom_call_reaches_the_compiler():
  def call(x):
    return tf_internals.custom_call('kernel', [x], [tf.TensorSpec([3])], 'abc')

  hlo = lower_to_hlo(call, tf.ones([2]))

  assert 'custom_call_target="kernel"' in hlo and 'abc' in hlo


def test_no_inline_attributes_are_set_on_the_function():
  function = tf.function(
    lambda: tf.constant(1),
    autograph=False,
    experimental_attributes=tf_internals.NO_INLINE_ATTRIBUTES,
  )

  assert function.get_concrete_function().function_def.attr['_noinline'].b


def test_view_as_numpy_does_not_copy():
  variable = tf.Variable([1.0, 2.0])

  first, second = (tf_internals.view_as_numpy(variable) for _ in range(2))

  assert np.shares_memory(first, second) and first.tolist() == [1, 2]


def test_list_layers_includes_the_root_and_nested_layers():
  root, child, grandchild = (tf_keras.layers.Layer() for _ in range(3))
  root.children, child.child = [child], grandchild

  assert tf_internals.list_layers(root) == [root, child, grandchild]


def test_iterate_tfrecords_reads_records(tmp_path):
  path = str(tmp_path / 'a.tfrecord')
  with tf.io.TFRecordWriter(path) as writer:
    writer.write(b'a')
    writer.write(b'b')

  assert list(tf_internals.iterate_tfrecords(path)) == [b'a', b'b']


def test_disable_device_iterator_autotuning_is_still_needed(monkeypatch):
  """If the first assertion fails, TensorFlow has fixed it: remove the patch."""
  module, enabled = multi_device_iterator_ops, []
  tf_internals.disable_device_iterator_autotuning()
  patched = module._create_device_dataset
  options = tf.data.Options()
  options.autotune.enabled = False

  def record_options(*args):
    for create in patched.__wrapped__, patched:
      enabled.append(create(*args).options().autotune.enabled)
    return patched(*args)

  monkeypatch.setattr(module, '_create_device_dataset', record_options)
  dataset = tf.data.Dataset.range(2).with_options(options)
  module.OwnedMultiDeviceIterator(dataset, ['/cpu:0'])

  assert enabled[0] is not False
  assert enabled[1] is False


def test_release_custom_gradients_frees_the_closure():
  def trace():
    factor = np.ones([])

    @tf.custom_gradient
    def scale(x):
      return tf.identity(x), lambda gradient: gradient * factor

    tf.function(scale, autograph=False)(tf.ones([]))
    return weakref.ref(factor)

  leaked = trace()
  with tf_internals.release_custom_gradients():
    released = trace()
  gc.collect()

  assert leaked() is not None and released() is None


def test_simulate_gpu_mirroring_disables_merge_call_under_xla():
  extended = tf.distribute.MirroredStrategy(['CPU:0', 'CPU:1']).extended

  def uses_merge_call():
    return compile_with_xla(lambda: tf.constant(extended._use_merge_call()))()

  assert uses_merge_call()
  with tf_internals.simulate_gpu_mirroring():
    assert not uses_merge_call()


@pytest.mark.skipif(sys.platform != 'linux', reason='names a Linux library')
def test_set_abseil_log_level_finds_its_symbol():
  assert tf_internals.set_abseil_log_level(3)


def test_get_registered_experiments_returns_the_factories():
  factory = tf_internals.get_registered_experiments()['bar_b']

  assert factory() == exp_factory.get_exp_config('bar_b')
