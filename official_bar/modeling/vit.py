"""The Vision Transformer of the tokenizer, SigLIP2, DINO and DINOv2."""

import numpy as np
import tensorflow as tf
from PIL import Image

from official_bar.configs import models
from official_bar.modeling import attention, layers, xla_utils


def build_resize_matrix(
  input_size: int,
  output_size: int,
  method: Image.Resampling = Image.Resampling.BILINEAR,
) -> np.ndarray:
  """Returns [output_size, input_size]: an antialiased resize of one axis.

  Unlike `tf.image.resize` with antialiasing, a matmul compiles under XLA.
  Pillow's filters are those of PyTorch's antialiased resize.
  """
  identity = Image.fromarray(np.eye(input_size, dtype=np.float32))
  return np.asarray(identity.resize((input_size, output_size), method))


def resize_grid(grid: tf.Tensor, matrix: np.ndarray) -> tf.Tensor:
  """Applies `matrix` [S', S] to both spatial axes of `grid` [B, S, S, C]."""
  matrix = tf.constant(matrix, grid.dtype)
  grid = tf.einsum('yh,bhwc->bywc', matrix, grid)
  return tf.einsum('xw,bywc->byxc', matrix, grid)


class PatchEmbedding(layers.Layer):
  """Maps square images [B, H, H, C] to tokens [B, T, width], with positions.

  The class token, where there is one, comes first and includes its position.
  """

  def __init__(
    self,
    path: str,
    width: int,
    patch_size: int,
    position_grid: int,
    class_token: bool = False,
    channels: int = 3,
  ):
    super().__init__(path)
    self.patch_size, self.position_grid = patch_size, position_grid
    self.patches = layers.Dense(
      f'{path}/patches', channels * patch_size**2, width
    )
    self.positions = self.create_weight('positions', [position_grid**2, width])
    self.class_token = (
      self.create_weight('class_token', [width]) if class_token else None
    )

  def call(self, images: tf.Tensor) -> tf.Tensor:
    input_size, output_size = (
      self.position_grid,
      images.shape[1] // self.patch_size,
    )
    positions = tf.convert_to_tensor(self.positions)
    if input_size != output_size:
      table = tf.reshape(positions, [1, input_size, input_size, -1])
      table = resize_grid(table, build_resize_matrix(input_size, output_size))
      positions = tf.reshape(table, [output_size * output_size, -1])
    x = self.patches(layers.to_patches(images, self.patch_size)) + positions
    return x if self.class_token is None else prepend_token(self.class_token, x)


def prepend_token(token: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
  """Returns [B, 1 + T, D]: `token` [D] in front of each row of `x`."""
  return tf.concat([tf.zeros_like(x[:, :1]) + token, x], 1)


class Block(layers.Layer):
  """A pre-norm block over [B, T, width]."""

  def __init__(self, path: str, config: models.ViT):
    super().__init__(path)
    width, hidden = config.width, config.mlp_width
    self.approximate = config.activation == 'gelu_tanh'
    self.norm_1 = layers.LayerNorm(f'{path}/norm_1', width, config.epsilon)
    self.attention = attention.Attention(
      f'{path}/attention', width, config.num_heads
    )
    self.norm_2 = layers.LayerNorm(f'{path}/norm_2', width, config.epsilon)
    self.dense_1 = layers.Dense(f'{path}/mlp/dense_1', width, hidden)
    self.dense_2 = layers.Dense(f'{path}/mlp/dense_2', hidden, width)
    self.scale_1 = self.scale_2 = 1.0
    if config.layer_scale:
      self.scale_1 = self.create_weight('scale_1', [width], 'ones')
      self.scale_2 = self.create_weight('scale_2', [width], 'ones')

  def call(self, x: tf.Tensor) -> tf.Tensor:
    x += self.attention(self.norm_1(x)) * self.scale_1
    hidden = tf.nn.gelu(self.dense_1(self.norm_2(x)), self.approximate)
    return x + self.dense_2(hidden) * self.scale_2


class ViT(layers.Layer):
  """A stack of blocks and its final norm."""

  def __init__(self, path: str, config: models.ViT, remat: bool = False):
    super().__init__(path)
    self.remat = remat
    self.blocks = [
      Block(f'{path}/block_{i}', config) for i in range(config.num_layers)
    ]
    self.norm = layers.LayerNorm(f'{path}/norm', config.width, config.epsilon)

  def call(self, x: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Returns the normalized output [B, T, D], and the output of each block."""
    outputs = []
    for block in self.blocks:
      x = xla_utils.with_remat(block.__call__, self.remat)(x)
      outputs.append(x)
    return self.norm(x), outputs
