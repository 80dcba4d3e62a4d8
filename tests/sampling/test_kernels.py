"""No op of a hot loop lacks a GPU kernel, by TensorFlow's own registry."""

import functools

import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels, op_def_registry

import official_bar
from official_bar.inference import execution_plan
from official_bar.inference.runtimes import tensorflow
from official_bar.sampling import decoding
from tests import fixtures

# Calls and control flow are inlined or lowered, and need no kernel.
STRUCTURAL_OPS = 'PartitionedCall', 'If', 'While', 'Case', 'Placeholder'


@functools.cache
def list_kernels(op):
  tf.function(lambda x: x + 1, jit_compile=True)(1.0)  # Registers XLA's.
  return kernels.get_registered_kernels_for_op(op).kernel


def has_kernel(node, device):
  def get_dtypes(name):
    value = node.attr[name]
    return set(value.list.type) if value.HasField('list') else {value.type}

  def allows_dtypes(kernel):
    return all(
      get_dtypes(rule.name) <= set(rule.allowed_values.list.type)
      for rule in kernel.constraint
      if rule.name in node.attr
    )

  devices = [device, 'DEFAULT'] if device == 'GPU' else [device]
  return any(
    k.device_type in devices and allows_dtypes(k) for k in list_kernels(node.op)
  )


def find_host_ops(function):
  """Returns the ops of a concrete function that have no GPU kernel."""
  graph = function.graph.as_graph_def()
  library = {f.signature.name: f for f in graph.library.function}

  def walk_nodes(nodes, device):
    for node in nodes:
      values = node.attr.values()
      called = [f.name for v in values for f in [v.func, *v.list.func]]
      for inner in (library[name] for name in called if name in library):
        compiled = inner.attr['_XlaMustCompile'].b
        yield from walk_nodes(
          inner.node_def, 'XLA_GPU_JIT' if compiled else device
        )
      is_op = op_def_registry.get(node.op) and not node.op.endswith(
        STRUCTURAL_OPS
      )
      if is_op and not has_kernel(node, device):
        types = [tf.as_dtype(v.type).name for v in values if v.type]
        yield node.op, device, *types

  return set(walk_nodes(graph.node, 'GPU'))


def trace_function(function, *arguments):
  return tf.function(function, autograph=False).get_concrete_function(
    *arguments
  )


def test_find_host_ops_reports_a_missing_kernel():
  def scatter(x):
    return tf.tensor_scatter_nd_update(x, [[0]], x[:1])

  host_ops = find_host_ops(trace_function(scatter, tf.zeros([2], tf.bfloat16)))

  assert [op for op, *_ in host_ops] == ['TensorScatterUpdate']


@pytest.mark.parametrize('xla', [None, False])
def test_sampling_stays_on_the_gpu(model_path, xla):
  directory = official_bar.load(model_path).directory
  config = directory.generator_config
  plan = execution_plan.select_execution_plan(
    directory.config, fixtures.H100, xla=xla
  )
  runtime = tensorflow.TensorFlowRuntime(
    directory, device=fixtures.H100, plan=plan
  )
  sample_bits = runtime.get_sampler((2, 4), is_guided=True)
  decode = runtime.decode_function

  def sample(batch, seeds):
    noise = decoding.sample_noise(config, 2, seeds, seeds)
    return decode(sample_bits(batch._replace(noise=noise)))

  specs = decoding.get_batch_spec(config, 2), tf.TensorSpec([None], tf.int64)
  assert find_host_ops(trace_function(sample, *specs)) == set()
