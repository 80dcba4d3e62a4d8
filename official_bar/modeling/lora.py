"""LoRA: a frozen kernel plus the product of two low-rank matrices."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from official_bar.modeling import conditioning, layers
from official_bar.utils import tf_internals

LORA_PATH_MARKER = '/adapter/'


def is_trainable(path: str) -> bool:
  """Returns whether LoRA fine-tuning can change the variable at `path`."""
  return (
    LORA_PATH_MARKER in path
    or conditioning.PATH_MARKER in path
    or path.endswith('/classes')
  )


class LoraAdapter(layers.Layer):
  """Maps [rows, inputs] to [rows, outputs]. Its initial output is zero."""

  def __init__(self, dense: layers.Dense, rank: int):
    super().__init__(dense.name + LORA_PATH_MARKER.rstrip('/'))
    inputs, outputs = dense.kernel.shape
    self.down = self.create_weight(
      'down', [inputs, rank], layers.create_normal_initializer(inputs**-0.5)
    )
    self.up = self.create_weight('up', [rank, outputs], 'zeros')

  def call(self, x: tf.Tensor) -> tf.Tensor:
    return self.matmul(self.matmul(x, self.down), self.up)


@contextlib.contextmanager
def _freeze_base_variables(dtype: str) -> Iterator[None]:
  def create_variable(create: Callable, **options: Any) -> tf.Variable:
    trainable = options['trainable'] and is_trainable(str(options['name']))
    return create(**options | {'trainable': bool(trainable)})

  with (
    layers.inference_scope(dtype),
    tf.variable_creator_scope(create_variable),
  ):
    yield


def build_lora_model(
  build: Callable[[], Any], rank: int, dtype: str
) -> tf_keras.Model:
  """Returns a model with a LoRA adapter on every dense layer.

  Args:
    build: Builds the base model.
    rank: The rank of the adapters.
    dtype: The dtype in which the frozen kernels are stored.
  """
  with _freeze_base_variables(dtype):
    model = build()
    for layer in tf_internals.list_layers(model):
      if isinstance(layer, layers.Dense):
        layer.adapter = LoraAdapter(layer, rank)
  return model


def merge_lora_weights(
  arrays: Mapping[str, np.ndarray],
) -> dict[str, np.ndarray]:
  """Returns `arrays` with each adapter added to its kernel, in float32."""
  merged = {
    path: array
    for path, array in arrays.items()
    if LORA_PATH_MARKER not in path
  }
  for path in merged:
    adapter = path.removesuffix('/kernel') + LORA_PATH_MARKER
    if f'{adapter}up' in arrays:
      merged[path] = arrays[f'{adapter}down'] @ arrays[f'{adapter}up']
      merged[path] += arrays[path]
  return merged
