"""Checks named arrays, and moves them into and out of layers without copies.

The checks serve the runtimes that have no TensorFlow, so it is imported lazily.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from official_bar.utils.errors import BarError, format_list

if TYPE_CHECKING:
  import tf_keras

LayerT = TypeVar('LayerT', bound='tf_keras.layers.Layer')
Shapes = Mapping[str, Sequence[int]]


def check_shapes(expected: Shapes, actual: Shapes, source: object) -> None:
  """Raises an error that lists every missing, unexpected or misshapen key.

  Args:
    expected: The shapes that the model needs, by name.
    actual: The stored shapes.
    source: The file to name in the error.
  """
  problems = {
    'missing': sorted(expected.keys() - actual.keys()),
    'unexpected': sorted(actual.keys() - expected.keys()),
    'misshapen': [
      f'{key} {list(actual[key])} instead of {list(shape)}'
      for key, shape in expected.items()
      if key in actual and list(actual[key]) != list(shape)
    ],
  }
  details = [
    f'{kind}: {format_list(keys)}' for kind, keys in problems.items() if keys
  ]
  if details:
    raise BarError(f'{source} does not fit the model; {"; ".join(details)}.')


def check_finite(value: np.ndarray, name: str, source: object) -> np.ndarray:
  """Returns `value`, the array `name` of `source`, unless it has NaN or inf."""
  if not np.isfinite(value).all():
    raise BarError(
      f'{name} in {source} is not finite: it holds NaN or infinity, as after a '
      'run that diverged. Use earlier weights, or copy these again.'
    )
  return value


def get_variable_shapes(build: Callable[[], 'tf_keras.layers.Layer']) -> Shapes:
  """Returns the shapes of the layer that `build` makes, allocating nothing."""
  import tensorflow as tf

  from official_bar.modeling import layers

  with tf.Graph().as_default():
    variables = layers.get_named_weights(build())
    return {name: v.shape.as_list() for name, v in variables.items()}


def build_with_values(
  build: Callable[[], LayerT],
  shapes: Shapes,
  read: Callable[[str], np.ndarray],
  source: object,
) -> LayerT:
  """Returns the layer that `build` makes, initialized with stored values.

  No initializer runs, and only one array at a time is in memory twice.

  Args:
    build: Creates the layer.
    shapes: The shape of each stored array, by variable path.
    read: Returns the array of a path.
    source: The file to name in an error.
  """
  import tensorflow as tf

  expected = {}

  def create_variable(create: Callable[..., Any], **options: Any) -> Any:
    name = options['name']
    if name is None:  # One of the step counters of a Keras model.
      return create(**options)
    expected[name] = list(options['shape'])
    is_stored = name in shapes and list(shapes[name]) == expected[name]
    value = np.asarray(read(name) if is_stored else 0, np.float32)
    return create(**{**options, 'initial_value': value, 'shape': value.shape})

  with tf.variable_creator_scope(create_variable):
    layer = build()
  check_shapes(expected, shapes, source)
  return layer


def get_variable_arrays(
  layer: 'tf_keras.layers.Layer',
) -> dict[str, np.ndarray]:
  """Returns the values of `layer` by path. On a CPU they share its memory."""
  from official_bar.modeling import layers
  from official_bar.utils import tf_internals

  return {
    name: tf_internals.view_as_numpy(variable)
    for name, variable in layers.get_named_weights(layer).items()
  }
