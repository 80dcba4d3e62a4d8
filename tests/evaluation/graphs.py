"""A small graph with the node names, ops and age of the 2015 Inception."""

import numpy as np
import tensorflow as tf


def write_inception(path, seed=0, width=12, build_extra_op=None):
  """Writes the graph; `conv` depends on the result of `build_extra_op()`."""
  rng = np.random.default_rng(seed)

  def make_constant(*shape, low=-1.0, name=None):
    return tf.constant(rng.uniform(low, 1, shape), tf.float32, name=name)

  def convolve(x, channels, name):
    kernel = make_constant(3, 3, x.shape[-1], channels) * 0.3
    x = tf.nn.conv2d(x, kernel, 2, 'SAME')
    mean, variance, beta, gamma = (
      make_constant(channels, low=0.1) for _ in 'mvbg'
    )
    x = tf.raw_ops.BatchNormWithGlobalNormalization(
      t=x,
      m=mean,
      v=variance,
      beta=beta,
      gamma=gamma,
      variance_epsilon=1e-3,
      scale_after_normalization=False,
    )
    with tf.control_dependencies([tf.debugging.check_numerics(x, name)]):
      return tf.nn.relu(tf.identity(x), name)

  with tf.Graph().as_default() as graph:
    # An import lowers the graph's version, to one that has this batch norm.
    tf.import_graph_def(tf.compat.v1.GraphDef(versions={'producer': 1}))
    jpeg = tf.io.decode_jpeg(tf.constant(b''), 3, name='DecodeJpeg')
    x = tf.raw_ops.ExpandDims(
      input=tf.cast(jpeg, tf.float32), axis=0, name='ExpandDims'
    )
    x = tf.raw_ops.ResizeBilinear(images=x, size=[12, 12])
    with tf.control_dependencies([build_extra_op()] if build_extra_op else []):
      x = convolve((x - 128) * (1 / 128), 8, 'conv')
    x = convolve(x, 9, 'mixed_6/conv')
    x = tf.raw_ops.Concat(concat_dim=3, values=[x, x], name='mixed_6/join')
    x = convolve(x, width, 'mixed_10/conv')
    x = tf.nn.avg_pool2d(x, 2, 1, 'VALID', name='pool_3')
    x = tf.matmul(
      tf.reshape(x, [1, width], 'pool_3/_reshape'),
      make_constant(width, 5, name='softmax/weights'),
      name='softmax/logits/MatMul',
    )
    x = tf.nn.bias_add(x, make_constant(5), name='softmax/logits')
    tf.nn.softmax(x, name='softmax')
  graph_def = graph.as_graph_def(add_shapes=True)
  graph_def.ClearField('versions')
  path.write_bytes(graph_def.SerializeToString())
  return path
