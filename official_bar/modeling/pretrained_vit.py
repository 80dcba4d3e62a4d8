"""SigLIP2, DINO and DINOv2, as configurations of `vit.ViT`."""

import tensorflow as tf

from official_bar.configs import models
from official_bar.modeling import layers, vit


def normalize_for_imagenet(pixels: tf.Tensor) -> tf.Tensor:
  """Maps pixels [..., 3] in [-1, 1] to the inputs of ImageNet networks."""
  return ((pixels + 1) / 2 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]


class Teacher(layers.Layer):
  """SigLIP2's vision tower: pixels [B, H, H, 3] to features [B, cells, D]."""

  def __init__(self, config: models.ViT, patch_size: int, position_grid: int):
    super().__init__('teacher')
    self.embedding = vit.PatchEmbedding(
      'teacher/embedding', config.width, patch_size, position_grid
    )
    self.vit = vit.ViT('teacher', config)

  def call(self, pixels: tf.Tensor) -> tf.Tensor:
    return self.vit(self.embedding(pixels))[0]


class Dino(layers.Layer):
  """Maps pixels [B, H, H, 3] in [-1, 1] to the final class token [B, D]."""

  def __init__(
    self, config: models.ViT, patch_size: int, grid: int, remat: bool = False
  ):
    super().__init__('dino')
    self.width, self.image_size = config.width, patch_size * grid
    self.embedding = vit.PatchEmbedding(
      'dino/embedding', config.width, patch_size, grid, class_token=True
    )
    self.vit = vit.ViT('dino', config, remat)

  def call(self, pixels: tf.Tensor) -> tf.Tensor:
    return self.vit(self.embedding(normalize_for_imagenet(pixels)))[0][:, 0]

  def compute_hidden_states(self, pixels: tf.Tensor) -> list[tf.Tensor]:
    """Returns the embeddings and each block's output, all [B, 1 + T, D]."""
    x = self.embedding(normalize_for_imagenet(pixels))
    return [x, *self.vit(x)[1]]
