"""Applies a model's quantization config to its layers.

An unquantized layer gets no quantizer, so its graph is unchanged.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf
import tf_keras

from official_bar.configs import quantization_resolver
from official_bar.modeling import layers
from official_bar.modeling.quantization import bounds, rounding
from official_bar.utils import tf_internals

# The kind of a dense layer, by the end of its path.
_DENSE_KINDS = {
  'attention/qkv': 'attention.dense_kqv',
  'attention/out': 'attention.dense_out',
  'mlp/dense_1': 'mlp_block.dense_1',
  'mlp/dense_2': 'mlp_block.dense_2',
  'modulation': 'modulation',
  'logits': 'logits',
  '': 'dense',
}


class Quantizer(layers.Layer):
  """Rounds one operand [..., width] to its format, and scales it back."""

  def __init__(
    self, path: str, operand: quantization_resolver.Operand, width: int
  ):
    super().__init__(path)
    self.operand = operand
    self.auto = None
    if operand.bounds == 'auto':
      self.auto = bounds.AutoBound(path, operand, width)

  def quantize_scaled(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns Q(s·x) and s."""
    operand, is_active = self.operand, None
    if self.auto is not None:
      bound, is_active = self.auto(x)
    elif operand.bounds == 'dynamic':
      bound = operand.clipping_coeff * _compute_max_magnitude(
        x, operand.granularity
      )
    else:
      bound = tf.constant(operand.bounds)
    scale = rounding.compute_scale(bound, operand)
    rounded = rounding.round_to_format(scale * x, operand)
    if is_active is None:
      return rounded, scale
    return tf.where(is_active, rounded, x), tf.where(is_active, scale, 1.0)

  def call(self, x: tf.Tensor) -> tf.Tensor:
    rounded, scale = self.quantize_scaled(x)
    return rounded / scale


def _compute_max_magnitude(x: tf.Tensor, granularity: str) -> tf.Tensor:
  if granularity == 'per_token':
    return tf.reduce_max(tf.abs(x), -1, keepdims=True)
  axes = range(x.shape.rank - (granularity == 'per_channel'))
  return tf.reduce_max(tf.abs(x), list(axes))


class QuantizedMatmul(layers.Layer):
  """Quantizes the input [..., inputs] and kernel [..., inputs, outputs]."""

  def __init__(
    self, path: str, precision: quantization_resolver.Precision, width: int
  ):
    super().__init__(f'{path}/product')
    weights, inputs = precision.weights, precision.inputs
    self.kernel_quantizer = weights and Quantizer(f'{path}/kernel', weights, 0)
    self.input_quantizer = inputs and Quantizer(f'{path}/input', inputs, width)
    # With any other granularity, `aqt` and `fake_quant` are equivalent.
    self.folds_input_scale = bool(
      precision.quant_type == 'aqt'
      and inputs
      and inputs.granularity == 'per_channel'
    )

  def call(
    self, x: tf.Tensor, kernel: tf.Tensor, multiply: Callable
  ) -> tf.Tensor:
    if self.input_quantizer and self.folds_input_scale:
      x, scale = self.input_quantizer.quantize_scaled(x)
      kernel = kernel / scale[:, None]
    elif self.input_quantizer:
      x = self.input_quantizer(x)
    if self.kernel_quantizer:
      kernel = self.kernel_quantizer(tf.convert_to_tensor(kernel))
    return multiply(x, kernel)


def _list_layers(root: tf_keras.layers.Layer) -> list[layers.Layer]:
  return [
    m for m in tf_internals.list_layers(root) if isinstance(m, layers.Layer)
  ]


def iterate_quantizable_operands(
  stack: layers.Layer,
) -> Iterator[tuple[layers.Layer, str, quantization_resolver.Site, int]]:
  """Yields each layer, role, site and input width that can be quantized."""
  for layer in _list_layers(stack):
    match = re.match(r'\w+/block_(\d+)', layer.name)
    for role, (kind, width) in layer.get_quantizable_operands().items():
      if kind == 'dense':
        kind = next(
          k for end, k in _DENSE_KINDS.items() if layer.name.endswith(end)
        )
      block = int(match[1]) if match else None
      yield (
        layer,
        role,
        quantization_resolver.Site(stack.name, block, kind),
        width,
      )


def attach_quantizers(
  stack: layers.Layer,
  sites: Mapping[quantization_resolver.Site, quantization_resolver.Precision],
) -> None:
  """Gives a backbone, head, encoder or decoder its quantizers."""
  for layer, role, site, width in (
    iterate_quantizable_operands(stack) if sites else ()
  ):
    precision, path = sites[site], f'{layer.name}/{role}'
    operand = precision.weights or precision.inputs
    if operand is None:
      continue
    if role == 'product':
      quantizer = QuantizedMatmul(layer.name, precision, width)
    else:
      quantizer = Quantizer(path, operand, width)
    layer.quantizers[role] = quantizer


def get_auto_bounds(
  model: tf_keras.Model, variables: Sequence[tf.Variable]
) -> list[bounds.AutoBound]:
  """Returns the automatic bounds of the layers that have any of `variables`."""
  names = {variable.name for variable in variables}
  return [
    bound
    for layer in _list_layers(model)
    if layer.quantizers and any(v.name in names for v in layer.weights)
    for quantizer in layer.quantizers.values()
    for bound in _list_layers(quantizer)
    if isinstance(bound, bounds.AutoBound)
  ]
