"""The discriminator: trained heads that read a frozen DINO's blocks."""

import math

import tensorflow as tf

from official_bar.modeling import layers, random, resize_matrices


def sample_view(pixels: tf.Tensor, size: int, key: tf.Tensor) -> tf.Tensor:
  """Returns [B, size, size, 3]: at random, a crop or the resized image.

  Args:
    pixels: [B, H, H, 3].
    size: The size of the result in pixels.
    key: A scalar RNG key, for the whole batch.
  """
  input_size = pixels.shape[1]
  if input_size <= size:
    rows = columns = resize_matrices.build_bicubic_matrix(input_size, size)
  else:
    # A crop is a pair of matrices too, so both branches have the same
    # shapes and the same kind of gradient.
    draws = random.uniform(key[None], [3])[0]
    corner = tf.cast(draws[1:] * (input_size - size + 1), tf.int32)
    crops = tf.one_hot(corner[:, None] + tf.range(size), input_size)
    matrices = tf.where(
      draws[0] < 0.5, crops, resize_matrices.build_area_matrix(input_size, size)
    )
    rows, columns = tf.unstack(matrices)
  pixels = tf.einsum('yh,bhwc->bywc', rows, pixels)
  return tf.einsum('xw,bywc->byxc', columns, pixels)


class SpectralConv(layers.Layer):
  """A circular convolution over [B, T, C], divided by its spectral norm."""

  def __init__(self, path: str, inputs: int, outputs: int, size: int):
    super().__init__(path)
    uniform = layers.create_fan_in_initializer
    shape, fan_in = [1, size, inputs, outputs], size * inputs
    self.kernel = self.create_weight('kernel', shape, uniform(fan_in))
    self.bias = self.create_weight('bias', [outputs], uniform(fan_in))
    self.vector = self.create_weight('vector', [outputs], trainable=False)

  def run_power_iteration(self) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the next singular vector estimate, and the spectral norm."""
    matrix = tf.reshape(self.kernel, [-1, self.kernel.shape[-1]])
    left = tf.math.l2_normalize(tf.linalg.matvec(matrix, self.vector))
    product = tf.linalg.matvec(matrix, tf.stop_gradient(left), transpose_a=True)
    return tf.math.l2_normalize(product), tf.norm(product)

  def call(self, x: tf.Tensor) -> tf.Tensor:
    length, padding = x.shape[1], self.kernel.shape[1] // 2
    if padding:
      repeated = tf.tile(x, [1, math.ceil(padding / length), 1])
      x = tf.concat([repeated[:, -padding:], x, repeated[:, :padding]], 1)
    kernel = self.kernel / self.run_power_iteration()[1]
    return self.conv(x[:, None], kernel, padding='VALID')[:, 0] + self.bias


class ConvBlock(layers.Layer):
  """A convolution, a norm over groups of images, and a leaky ReLU."""

  def __init__(self, path: str, width: int, size: int, group_size: int):
    super().__init__(path)
    self.group_size = group_size
    self.spectral = SpectralConv(f'{path}/conv', width, width, size)
    self.scale = self.create_weight('norm/scale', [width], 'ones')
    self.bias = self.create_weight('norm/bias', [width], 'zeros')

  def call(self, x: tf.Tensor) -> tf.Tensor:
    _, length, width = x.shape
    x = tf.reshape(self.spectral(x), [-1, self.group_size * length, width])
    mean, variance = tf.nn.moments(x, [1], keepdims=True)
    x = (x - mean) * tf.math.rsqrt(variance + 1e-6) * self.scale + self.bias
    return tf.reshape(tf.nn.leaky_relu(x, 0.2), [-1, length, width])


class Head(layers.Layer):
  """Maps tokens [B, T, width] to logits [B, T]."""

  def __init__(self, path: str, width: int, group_size: int):
    super().__init__(path)
    self.unit_1 = ConvBlock(f'{path}/unit_1', width, 1, group_size)
    self.unit_2 = ConvBlock(f'{path}/unit_2', width, 9, group_size)
    self.out = SpectralConv(f'{path}/out', width, 1, 1)

  def call(self, x: tf.Tensor) -> tf.Tensor:
    x = self.unit_1(x)
    return self.out((x + self.unit_2(x)) / math.sqrt(2))[..., 0]


class Discriminator(layers.Layer):
  """The trained heads. DINO is separate, so that checkpoints omit it."""

  def __init__(self, width: int, num_blocks: int, group_size: int):
    super().__init__('discriminator')
    # The embeddings and each quarter of the stack: blocks 2, 5, 8, 11 of 12.
    self.layer_indices = tuple(sorted({num_blocks * i // 4 for i in range(5)}))
    self.heads = [
      Head(f'discriminator/head_{i}', width, group_size)
      for i in range(len(self.layer_indices))
    ]

  def call(self, states: list[tf.Tensor]) -> tf.Tensor:
    """Returns logits [B, heads * T] for `Dino.compute_hidden_states`."""
    logits = [
      head(states[index][:, 1:] + states[index][:, :1])
      for head, index in zip(self.heads, self.layer_indices, strict=True)
    ]
    return tf.concat(logits, 1)

  def update_spectral_norms(self) -> None:
    """Stores one more power iteration of every convolution."""
    for head in self.heads:
      for conv in head.unit_1.spectral, head.unit_2.spectral, head.out:
        conv.vector.assign(conv.run_power_iteration()[0])
