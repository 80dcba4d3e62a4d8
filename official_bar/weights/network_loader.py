"""Builds TensorFlow networks from the arrays of a model directory."""

from collections.abc import Callable
from typing import Any, Literal

import tensorflow as tf

from official_bar.configs import models
from official_bar.configs.parsing import schema
from official_bar.modeling import generator, layers, tokenizer
from official_bar.modeling.quantization import bounds
from official_bar.weights import model_directory, variable_io

_BUILDERS: dict[str, Callable[[Any], Any]] = {
  'generator': generator.build_generator,
  'encoder': tokenizer.build_encoder,
  'decoder': tokenizer.build_decoder,
}


def load_network(
  directory: model_directory.ModelDirectory,
  name: Literal['generator', 'encoder', 'decoder'],
  dtype: str = 'float32',
  quantized: bool = True,
) -> Any:
  """Returns a network whose variables hold the stored weights.

  Args:
    directory: The open model.
    name: Which network to build.
    dtype: The dtype of its kernels and matrix multiplications.
    quantized: Whether it keeps its quantization config.
  """
  config: models.Generator | models.Tokenizer
  if name == 'generator':
    config, part, prefix = directory.generator_config, 'generator', ''
  else:
    config, part, prefix = directory.tokenizer_config, 'tokenizer', name
  shapes = directory.get_shapes(part, prefix)
  if not quantized:
    config = schema.replace(config, {'quantization': 'inherit'})
    shapes = {
      k: v for k, v in shapes.items() if bounds.AUTO_BOUND_PATH_MARKER not in k
    }
  scope = layers.inference_scope(dtype)
  if config.resolve_quantization():  # Quantizers round the float32 kernels.
    scope = layers.compute_dtype_scope(dtype)
  # Keeps the weights out of the graph of a caller that is being traced.
  with tf.init_scope(), scope:
    return variable_io.build_with_values(
      lambda: _BUILDERS[name](config),
      shapes,
      lambda key: directory.read(part, key),
      model_directory.get_weights_path(directory.path, part),
    )
