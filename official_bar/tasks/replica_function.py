"""Shares one trace of a `tf.function` between mirrored replicas."""

from typing import Any

import tensorflow as tf


class ReplicaFunction:
  """Calls a `tf.function` on each replica, and traces it for the first only.

  `MirroredStrategy` traces a nested function again for each device, because
  the trace captures that device's copy of each variable. This binds the first
  trace to the calling replica's copies instead.

  Attributes:
    function: The `tf.function`. It must not read the replica ID.
  """

  def __init__(self, function: Any):
    self.function = function
    self._traces: dict[str, tuple[Any, list[Any]]] = {}

  def __call__(self, *args: Any) -> Any:
    strategy = tf.distribute.get_strategy()
    mirrored_types = (
      tf.distribute.MirroredStrategy,
      tf.distribute.MultiWorkerMirroredStrategy,
    )
    if (
      tf.executing_eagerly()
      or not isinstance(strategy, mirrored_types)
      or len(strategy.extended.worker_devices) == 1
    ):
      return self.function(*args)
    signature = str(tf.nest.map_structure(_describe_argument, args))
    if signature not in self._traces:
      trace = self.function.get_concrete_function(*args)
      self._traces[signature] = trace, _find_mirrored_captures(trace, strategy)
    trace, captures = self._traces[signature]
    # In replica context, a mirrored variable's handle is that of the replica.
    trace.set_external_captures(
      [getattr(capture, 'handle', capture) for capture in captures]
    )
    return trace(*args)


def _describe_argument(argument: Any) -> Any:
  is_tensor = tf.is_tensor(argument)
  return (argument.dtype, argument.shape) if is_tensor else argument


def _find_mirrored_captures(
  trace: Any, strategy: tf.distribute.Strategy
) -> list[Any]:
  """Returns the captures of `trace`, each handle as its mirrored variable."""
  variables = {
    id(variable.handle): strategy.extended.value_container(variable)
    for variable in trace.variables
  }
  return [variables.get(id(x), x) for x in trace.captured_inputs]
