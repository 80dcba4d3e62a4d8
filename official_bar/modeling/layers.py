"""The basic layers of every network in this package.

A layer takes its sizes and a path, such as `backbone/block_3/qkv`, and creates
its variables under that path in its constructor. The paths are the keys of the
stored weights. Activations are float32 throughout: the mixed-precision policy
applies only to the operands of matmuls and convolutions.
"""

import contextlib
import contextvars
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import tensorflow as tf
import tf_keras

from official_bar.modeling import random

# Unlike Keras' global policy, which None selects, this one is thread-local.
_dtype_policy: contextvars.ContextVar[str | None] = contextvars.ContextVar(
  'dtype_policy', default=None
)
get_dtype_policy = _dtype_policy.get
# Tensor cores need 16-bit matrices whose dimensions are multiples of this.
_ALIGNMENT = 16


def create_normal_initializer(
  stddev: float = 0.02,
) -> tf_keras.initializers.Initializer:
  return tf_keras.initializers.RandomNormal(stddev=stddev)


def create_fan_in_initializer(fan_in: int) -> tf_keras.initializers.Initializer:
  return tf_keras.initializers.RandomUniform(-(fan_in**-0.5), fan_in**-0.5)


@contextlib.contextmanager
def compute_dtype_scope(dtype: str) -> Iterator[None]:
  """Sets the matmul `dtype` of the layers that are created in the scope."""
  token = _dtype_policy.set(dtype if dtype == 'float32' else f'mixed_{dtype}')
  try:
    yield
  finally:
    _dtype_policy.reset(token)


@contextlib.contextmanager
def inference_scope(dtype: str) -> Iterator[None]:
  """Extends `compute_dtype_scope`, and also stores the kernels in `dtype`."""

  def create_variable(create: Callable, **options: Any) -> tf.Variable:
    if dtype != 'float32' and str(options['name']).endswith('/kernel'):
      value = options['initial_value']
      value = tf.cast(value() if callable(value) else value, dtype)
      options |= {'initial_value': value, 'dtype': dtype, 'shape': value.shape}
    return create(**options)

  with compute_dtype_scope(dtype), tf.variable_creator_scope(create_variable):
    yield


def get_named_weights(layer: tf_keras.layers.Layer) -> dict[str, tf.Variable]:
  """Returns the variables of `layer` by path."""
  return {v.name.removesuffix(':0'): v for v in layer.weights}


class Layer(tf_keras.layers.Layer):
  """A Keras layer whose variables are named by its path.

  `with_parameters` gives it a functional call, like PyTorch's
  `torch.func.functional_call`. That lets one traced block serve a whole stack,
  and lets a loop use kernels that were cast once outside it.

  Attributes:
    quantizers: By role; `quantizers.attach_quantizers` fills it.
  """

  def __init__(self, path: str):
    super().__init__(name=path, dtype=get_dtype_policy(), autocast=False)
    self.quantizers: dict[str, Callable[..., tf.Tensor]] = {}

  def get_compute_tensors(self) -> dict[str, Any]:
    """Returns the weights as matmuls read them, nested by attribute name."""
    tensors = {}
    for name, value in vars(self).items():
      if isinstance(value, Layer):
        tensors[name] = value.get_compute_tensors()
      elif isinstance(value, tf.Variable):
        tensors[name] = tf.convert_to_tensor(value)
    return tensors

  def get_variables(self) -> dict[str, Any]:
    """Returns the variables, nested as in `get_compute_tensors`."""
    return {
      name: value.get_variables() if isinstance(value, Layer) else value
      for name, value in vars(self).items()
      if isinstance(value, Layer | tf.Variable)
    }

  def with_parameters(self, **parameters: Any) -> Self:
    """Returns a shallow copy that computes with other weights.

    Args:
      **parameters: Tensors or variables, nested as in `get_compute_tensors`.
    """
    return self.with_overrides(
      **{
        name: vars(self)[name].with_parameters(**value)
        if isinstance(value, dict)
        else value
        for name, value in parameters.items()
      }
    )

  def with_overrides(self, **attributes: Any) -> Self:
    """Returns a shallow copy with other methods or sublayers.

    Args:
      **attributes: The replacements, such as `matmul` or `blocks`.
    """
    layer = copy.copy(self)
    # Assigning attributes would change Keras' tracking, which the copy shares.
    layer.__dict__.update(attributes)
    return layer

  def get_quantizable_operands(self) -> dict[str, tuple[str, int]]:
    """Returns each role's kind in the quantization config, and its width."""
    return {}

  def quantize_operand(self, role: str, x: tf.Tensor) -> tf.Tensor:
    """Returns `x` after the quantizer of `role`, if there is one."""
    if role not in self.quantizers:
      return x
    return self.quantizers[role](tf.convert_to_tensor(x))

  def apply_quantized(
    self, multiply: Callable, x: tf.Tensor, kernel: tf.Tensor
  ) -> tf.Tensor:
    """Returns `multiply(x, kernel)`, with the operands quantized if set."""
    if 'product' not in self.quantizers:
      return multiply(x, kernel)
    return self.quantizers['product'](x, kernel, multiply)

  def create_weight(
    self,
    name: str,
    shape: Sequence[int],
    initializer: Any = None,
    trainable: bool = True,
  ) -> tf.Variable:
    """Returns a new float32 variable.

    Args:
      name: The last part of its path.
      shape: Its shape.
      initializer: A Keras initializer. The default is normal with σ = 0.02.
      trainable: Whether the optimizer updates it.
    """
    return self.add_weight(
      f'{self.name}/{name}',
      shape,
      initializer=initializer or create_normal_initializer(),
      trainable=trainable,
      experimental_autocast=False,
    )

  def matmul(
    self, a: tf.Tensor, b: tf.Tensor, transpose_b: bool = False
  ) -> tf.Tensor:
    """Multiplies `a` and `b` in the compute dtype, and returns float32."""
    a, b = tf.cast(a, self.compute_dtype), tf.cast(b, self.compute_dtype)
    return tf.cast(tf.matmul(a, b, transpose_b=transpose_b), tf.float32)

  def conv(
    self,
    x: tf.Tensor,
    kernel: tf.Tensor,
    stride: int = 1,
    padding: str = 'SAME',
  ) -> tf.Tensor:
    """Convolves `x` [B, H, W, C] in the compute dtype, and returns float32."""
    x = tf.cast(x, self.compute_dtype)
    kernel = tf.cast(kernel, self.compute_dtype)
    return tf.cast(tf.nn.conv2d(x, kernel, stride, padding), tf.float32)


class Dense(Layer):
  """Maps [..., inputs] to [..., outputs].

  Attributes:
    adapter: The LoRA adapter of a frozen kernel, or None.
  """

  def __init__(
    self,
    path: str,
    inputs: int,
    outputs: int,
    kernel_initializer: Any = None,
    bias_initializer: Any = 'zeros',
  ):
    super().__init__(path)
    self.kernel = self.create_weight(
      'kernel', [inputs, outputs], kernel_initializer
    )
    self.bias = self.create_weight('bias', [outputs], bias_initializer)
    self.adapter: Any = None

  def get_compute_tensors(self) -> dict[str, Any]:
    kernel = self.kernel
    if self.adapter is not None:
      kernel = tf.cast(kernel, tf.float32) + self.adapter.down @ self.adapter.up
    kernel = tf.cast(kernel, self.compute_dtype)
    return {'kernel': kernel, 'bias': tf.convert_to_tensor(self.bias)}

  def get_quantizable_operands(self) -> dict[str, tuple[str, int]]:
    return {'product': ('dense', self.kernel.shape[0])}

  def call(self, x: tf.Tensor) -> tf.Tensor:
    return self.call_and_split(x, 1)[0]

  def call_and_split(self, x: tf.Tensor, count: int) -> list[tf.Tensor]:
    """Returns the outputs for `x`, split into `count` equal parts."""
    inputs, outputs = self.kernel.shape
    rows = tf.reshape(x, [-1, inputs])
    y = self.apply_quantized(self.matmul, rows, self.kernel)
    # A kernel from `get_compute_tensors` already includes the adapter.
    if self.adapter is not None and isinstance(self.kernel, tf.Variable):
      y += self.adapter(rows)
    shape = [-1, *x.shape[1:-1], outputs // count]
    if count == 1:  # LiteRT would run a one-way split as a copy.
      return [tf.reshape(y + self.bias, shape)]
    pairs = zip(tf.split(y, count, -1), tf.split(self.bias, count), strict=True)
    return [tf.reshape(part + bias, shape) for part, bias in pairs]


class RMSNorm(Layer):
  """Scales the last axis to a root mean square of 1, times a weight."""

  def __init__(self, path: str, width: int):
    super().__init__(path)
    self.scale = self.create_weight('scale', [width], 'ones')

  def call(self, x: tf.Tensor) -> tf.Tensor:
    mean_square = tf.reduce_mean(tf.square(x), -1, keepdims=True)
    return x * tf.math.rsqrt(mean_square + 1e-6) * self.scale


class LayerNorm(Layer):
  """Standardizes the last axis, then scales and shifts it."""

  def __init__(self, path: str, width: int, epsilon: float):
    super().__init__(path)
    self.epsilon = epsilon
    self.scale = self.create_weight('scale', [width], 'ones')
    self.bias = self.create_weight('bias', [width], 'zeros')

  def call(self, x: tf.Tensor) -> tf.Tensor:
    x -= tf.reduce_mean(x, -1, keepdims=True)
    variance = tf.reduce_mean(tf.square(x), -1, keepdims=True)
    return x * tf.math.rsqrt(variance + self.epsilon) * self.scale + self.bias


class SwiGLU(Layer):
  """The gated MLP of the generator and its head."""

  def __init__(self, path: str, width: int, dropout: float = 0):
    super().__init__(path)
    self.hidden = hidden = int(2 / 3 * 4 * width)
    self.dropout = dropout
    self.dense_1 = Dense(f'{path}/dense_1', width, 2 * hidden)
    self.dense_2 = Dense(f'{path}/dense_2', hidden, width)

  def get_compute_tensors(self) -> dict[str, Any]:
    """Pads the hidden axis with zeros, as XLA would at every matmul."""
    first, second = (
      self.dense_1.get_compute_tensors(),
      self.dense_2.get_compute_tensors(),
    )
    padding = -second['kernel'].shape[0] % _ALIGNMENT

    def pad_halves(x: tf.Tensor) -> tf.Tensor:
      paddings = [(0, 0)] * (x.shape.rank - 1) + [(0, padding)]
      return tf.concat(
        [tf.pad(half, paddings) for half in tf.split(x, 2, -1)], -1
      )

    second['kernel'] = tf.pad(second['kernel'], [(0, padding), (0, 0)])
    first = tf.nest.map_structure(pad_halves, first)
    return {'dense_1': first, 'dense_2': second}

  def call(self, x: tf.Tensor, rng_keys: tf.Tensor | None = None) -> tf.Tensor:
    first, second = self.dense_1, self.dense_2
    is_cast = first.kernel.dtype != first.compute_dtype
    if is_cast and not (first.quantizers or second.quantizers):
      # The kernels are copied anyway. With a matmul for each half, the
      # backward pass has no activations to concatenate.
      padded = self.with_parameters(**self.get_compute_tensors())
      first, second = padded.dense_1, padded.dense_2
      halves = zip(
        tf.split(first.kernel, 2, -1), tf.split(first.bias, 2), strict=True
      )
      gate, value = (
        first.with_parameters(kernel=k, bias=b)(x) for k, b in halves
      )
    else:
      gate, value = first.call_and_split(x, 2)
    x = silu(gate) * value
    return second(
      random.dropout(x, self.dropout, rng_keys, self.name, self.hidden)
    )


class BitEmbedding(Layer):
  """Maps int32 bits [..., K], each 0, 1 or `MASKED`, to [..., width]."""

  MASKED = 2

  def __init__(self, path: str, num_bits: int, width: int):
    super().__init__(path)
    bit_width = math.ceil(width / num_bits)
    self.table = self.create_weight('table', [3, bit_width])
    self.merge = Dense(f'{path}/merge', num_bits * bit_width, width)

  def get_quantizable_operands(self) -> dict[str, tuple[str, int]]:
    return {'table': ('embedding', 0)}

  def call(self, bits: tf.Tensor) -> tf.Tensor:
    table = self.quantize_operand('table', self.table)
    num_bits, width = bits.shape[-1], self.merge.kernel.shape[0]
    # A CPU broadcasts slowly along a short last axis, so that is done once.
    repeated = bits[..., None] + tf.zeros(width // num_bits, bits.dtype)
    repeated = tf.reshape(repeated, [-1, *bits.shape[1:-1], width])
    # A sum has a far cheaper gradient than gathering from three rows.
    zero, one, masked = (
      tf.cast(repeated == value, tf.float32) * row
      for value, row in enumerate(tf.unstack(tf.tile(table, [1, num_bits])))
    )
    return self.merge(zero + one + masked)


def silu(x: tf.Tensor) -> tf.Tensor:
  # tf.nn.silu has a custom gradient, which SavedModels warn about.
  return x * tf.sigmoid(x)


def modulate(x: tf.Tensor, shift: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
  return x * (1 + scale) + shift


def slice_axis(
  x: tf.Tensor, axis: int, start: int, size: int = -1
) -> tf.Tensor:
  """Returns `size` entries of `x` from `start` along `axis`; -1 is all.

  On a CPU, the gradient of `tf.slice` is many times faster than that of Python
  indexing.
  """
  starts, sizes = [0] * x.shape.rank, [-1] * x.shape.rank
  starts[axis], sizes[axis] = start, size
  return tf.slice(x, starts, sizes)


def to_patches(grid: tf.Tensor, size: int) -> tf.Tensor:
  """Splits [B, H, W, C] into [B, patches, size * size * C]: row, column, C."""
  _, height, width, channels = grid.shape
  rows, columns = height // size, width // size
  x = tf.reshape(grid, [-1, rows, size, columns, size * channels])
  x = tf.transpose(x, [0, 1, 3, 2, 4])
  return tf.reshape(x, [-1, rows * columns, size * size * channels])


def from_patches(patches: tf.Tensor, size: int) -> tf.Tensor:
  """Inverts `to_patches` for a square grid."""
  grid_size, channels = (
    math.isqrt(patches.shape[1]),
    patches.shape[2] // size**2,
  )
  x = tf.reshape(patches, [-1, grid_size, grid_size, size, size * channels])
  x = tf.transpose(x, [0, 1, 3, 2, 4])
  return tf.reshape(x, [-1, grid_size * size, grid_size * size, channels])
