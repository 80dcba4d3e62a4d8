"""Runs a stack of blocks through one traced block, in a loop or a function.

The program then contains the block once, so its tracing and compilation time
does not grow with the depth. This needs `config.has_uniform_blocks`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from official_bar.modeling import layers, xla_utils
from official_bar.utils import tf_internals


class ScannedBlocks:
  """Blocks with stacked weights, which run as one loop."""

  def __init__(self, blocks: Sequence[layers.Layer]):
    self._block, self._depth = blocks[0], len(blocks)
    self._stacked = tf.nest.map_structure(
      lambda *tensors: tf.stack(tensors),
      *(block.get_compute_tensors() for block in blocks),
    )

  def run(self, body: Callable[[tf.Tensor, Any, Any], Any], state: Any) -> Any:
    """Returns `state` after `state = body(i, block i, state)` for each i."""

    def run_block(i: tf.Tensor, state: Any) -> Any:
      tensors = tf.nest.map_structure(lambda x: tf.gather(x, i), self._stacked)
      return body(i, self._block.with_parameters(**tensors), state)

    return xla_utils.fori_loop(self._depth, run_block, state)

  def __call__(self, x: tf.Tensor) -> tf.Tensor:
    """Returns `x` after every block."""
    return self.run(lambda _, block, x: block(x), x)


def share_traced_function(blocks: Sequence[layers.Layer]) -> list[layers.Layer]:
  """Returns views of `blocks` that call one `tf.function`, outside XLA.

  No weights are copied.
  """

  @tf.function(
    autograph=False, experimental_attributes=tf_internals.NO_INLINE_ATTRIBUTES
  )
  def run_block(variables: Any, *args: Any) -> Any:
    variables, args = tf.nest.map_structure(_assert_shape, (variables, args))
    return blocks[0].with_parameters(**variables)(*args)

  return [
    block.with_overrides(
      call=functools.partial(run_block, block.get_variables())
    )
    for block in blocks
  ]


def _assert_shape(x: Any) -> Any:
  """Grappler loses the shapes of function arguments, and then logs errors."""
  is_kernel = isinstance(x, tf.Variable) and x.shape.rank == 2
  return x if is_kernel else tf.ensure_shape(x, x.shape)
