"""Control over XLA's loops, layouts and rematerialization."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from official_bar.utils import tf_internals


def fori_loop(count: tf.Tensor | int, body: Callable, state: Any) -> Any:
  """Returns `state` after `state = body(i, state)` for each i below `count`.

  Args:
    count: The number of iterations.
    body: Maps the index and the state to the next state.
    state: A nest of tensors, whose shapes do not change.
  """

  def restore_shape(updated: Any, previous: Any) -> Any:
    if tf.is_symbolic_tensor(updated):
      updated.set_shape(previous.shape)
    return updated

  def run_iteration(i: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
    return i + 1, tf.nest.map_structure(restore_shape, body(i, state), state)

  # Parallel iterations would make TensorFlow copy large state outside XLA.
  return tf.while_loop(
    lambda i, _: i < count,
    run_iteration,
    (tf.constant(0), state),
    parallel_iterations=1,
  )[1]


def force_row_major(x: tf.Tensor) -> tf.Tensor:
  """Returns `x`, which XLA then materializes in row-major layout.

  Otherwise XLA may make the batch axis innermost, and transpose around every
  matmul.
  """
  if not tf_internals.is_xla_active():
    return x

  def pin_layout(x: tf.Tensor) -> tf.Tensor:
    [flat] = tf_internals.optimization_barrier(tf.reshape(x, [-1]))
    return tf.reshape(flat, tf.shape(x))

  return tf.custom_gradient(lambda x: (pin_layout(x), pin_layout))(x)


def with_remat(
  function: Callable[..., tf.Tensor], enabled: bool
) -> Callable[..., tf.Tensor]:
  """Returns `function` with gradient checkpointing, if `enabled`.

  The backward pass then recomputes its activations instead of storing them.
  """
  if not enabled:
    return function

  def run_after_inputs(*inputs: tf.Tensor) -> tf.Tensor:
    # A graph would cast the kernels of all blocks first, and store the copies.
    with tf.control_dependencies(inputs):
      return function(*inputs)

  if not tf_internals.is_xla_active():
    return tf.recompute_grad(run_after_inputs)

  # XLA optimizes away the dependency with which tf.recompute_grad delays the
  # recomputation, so this uses a barrier.
  @tf.custom_gradient
  def run_forward(*inputs: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    def run_backward(upstream: tf.Tensor, variables: Sequence = ()) -> Any:
      upstream, *saved = tf_internals.optimization_barrier(upstream, *inputs)
      with tf.GradientTape() as tape:
        tape.watch([*saved, *variables])
        output = function(*saved)
      gradients = tape.gradient(
        output, (saved, list(variables)), upstream, 'zero'
      )
      return gradients if variables else gradients[0]

    return function(*inputs), run_backward

  return run_forward
