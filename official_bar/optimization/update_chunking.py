"""Limits how many variables a graph updates at once."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

# The elements in a chunk: 32 MB of float32, or one larger variable.
_CHUNK_SIZE = 2**23


class UpdateChunker:
  """Runs the variable updates of one step in consecutive chunks.

  Updates do not depend on each other, so a graph could start them all and hold
  temporaries as large as the model. Each chunk waits for the previous one.
  """

  def __init__(self) -> None:
    self._previous_ops: list[Any] = []
    self._current_ops: list[Any] = []
    self._current_size = 0

  def run_update(self, variable: tf.Variable, update: Callable[[], Any]) -> Any:
    """Calls `update`, which returns its last op, in the chunk of `variable`."""
    if tf.executing_eagerly():
      return update()
    size = variable.shape.num_elements()
    if self._current_ops and self._current_size + size > _CHUNK_SIZE:
      self._previous_ops = [tf.group(self._current_ops)]
      self._current_ops, self._current_size = [], 0
    with tf.control_dependencies(self._previous_ops):
      op = update()
    self._current_ops.append(op)
    self._current_size += size
    return op
