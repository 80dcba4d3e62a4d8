"""The tokenizer: a ViT encoder, two-level FSQ, and a ViT decoder.

*Images* are uint8 RGB, or RGBA with straight alpha. *Pixels* are float32 in
[-1, 1], and their color is premultiplied by alpha, so that the color of a
transparent pixel costs no bits.
"""

import numpy as np
import tensorflow as tf
import tf_keras

from official_bar.configs import models
from official_bar.configs.parsing import schema
from official_bar.modeling import (
  base_model,
  custom_classes,
  deblocking,
  layers,
  vit,
)
from official_bar.modeling.quantization import quantizers


def to_pixels(images: tf.Tensor) -> tf.Tensor:
  """Maps uint8 `images` [..., 3 or 4] to pixels."""
  values = tf.cast(images, tf.float32)
  if values.shape[-1] == 4:
    color, alpha = tf.split(values, [3, 1], -1)
    values = tf.concat([color * (alpha / 255), alpha], -1)
  return values / 127.5 - 1


def to_images(pixels: tf.Tensor) -> tf.Tensor:
  """Maps `pixels` [..., 3 or 4] to uint8 images."""
  values = tf.clip_by_value((pixels + 1) / 2, 0, 1) * 255
  if values.shape[-1] == 4:
    color, alpha = tf.split(values, [3, 1], -1)
    alpha = tf.round(alpha)
    color = tf.minimum(color, alpha) * 255 / tf.maximum(alpha, 1)
    values = tf.concat([tf.round(color), alpha], -1)
  return tf.cast(values, tf.uint8)  # RGB truncates, as the published scores do.


def composite_over_white(pixels: tf.Tensor) -> tf.Tensor:
  """Maps `pixels` [..., 3 or 4] to RGB pixels, for scores and RGB networks."""
  if pixels.shape[-1] == 3:
    return pixels
  color, alpha = tf.split(pixels, [3, 1], -1)
  return color + (1 - alpha)


def to_codes(bits: tf.Tensor) -> tf.Tensor:
  """Maps bits to float32 ±1."""
  return 2 * tf.cast(bits, tf.float32) - 1


def quantize(latents: tf.Tensor) -> tf.Tensor:
  """Returns the sign of each latent, with the gradient of 1.001·tanh."""
  soft = 1.001 * tf.tanh(latents)
  return to_codes(latents > 0) + (soft - tf.stop_gradient(soft))


def build_window_matrix(config: models.Tokenizer) -> np.ndarray:
  """Returns [cells · window, S], which concatenates the windows of one axis.

  Its transpose is the overlap-add of those windows.
  """
  starts = config.patch_size * np.arange(config.grid_size)[:, None]
  indices = starts + np.arange(config.window) - (config.overlap or 0)
  return (indices.reshape(-1, 1) == np.arange(config.image_size)).astype('f')


class _Projection(layers.Dense):
  """One of the quantizer's two layers, in float32 under every dtype policy."""

  compute_dtype = 'float32'

  def __init__(self, path: str, inputs: int, outputs: int):
    kernel, bias = (
      layers.create_fan_in_initializer(inputs),
      layers.create_fan_in_initializer(inputs),
    )
    super().__init__(path, inputs, outputs, kernel, bias)


class Encoder(layers.Layer, custom_classes.Replaceable):
  """Maps pixels [B, H, W, C] to latents [B, cells, bits]."""

  def __init__(self, config: models.Tokenizer, remat: bool = False):
    super().__init__('encoder')
    width = config.encoder.width
    self.windows = build_window_matrix(config) if config.overlap else None
    self.embedding = vit.PatchEmbedding(
      'encoder/embedding',
      width,
      config.window,
      config.position_grid,
      channels=config.channels,
    )
    self.vit = vit.ViT('encoder', config.encoder, remat)
    self.to_latents = _Projection('encoder/to_latents', width, config.bits)
    quantizers.attach_quantizers(self, config.resolve_quantization())

  def compute_features(self, pixels: tf.Tensor) -> tf.Tensor:
    """Returns [B, cells, width] for `pixels` [B, H, W, C]."""
    if self.windows is not None:
      pixels = vit.resize_grid(pixels, self.windows)
    return self.vit(self.embedding(pixels))[0]

  def call(self, pixels: tf.Tensor) -> tf.Tensor:
    return self.to_latents(self.compute_features(pixels))

  def encode(self, images: tf.Tensor) -> tf.Tensor:
    """Returns uint8 bits [B, cells, bits] for uint8 images [B, H, W, C]."""
    return tf.cast(self(to_pixels(images)) > 0, tf.uint8)


class Decoder(layers.Layer, custom_classes.Replaceable):
  """Maps codes [B, cells, bits] to unclipped pixels [B, H, W, C]."""

  def __init__(self, config: models.Tokenizer, remat: bool = False):
    super().__init__('decoder')
    width, hidden = config.decoder.width, config.align_width
    channels = config.channels
    self.window, self.align_layer = config.window, config.align_layer
    self.deblocking = config.deblocking or 0.0
    self.windows = build_window_matrix(config) if config.overlap else None
    self.from_codes = _Projection('decoder/from_codes', config.bits, width)
    self.class_token = self.create_weight(
      'class_token', [width], layers.create_normal_initializer(width**-0.5)
    )
    self.positions = self.create_weight(
      'positions',
      [1 + config.grid_size**2, width],
      layers.create_normal_initializer(width**-0.5),
    )
    self.pre_norm = layers.LayerNorm(
      'decoder/pre_norm', width, config.decoder.epsilon
    )
    self.vit = vit.ViT('decoder', config.decoder, remat)
    self.to_patches = layers.Dense(
      'decoder/to_patches', width, channels * config.window**2
    )
    self.conv_kernel = self.create_weight(
      'conv/kernel', [3, 3, channels, channels]
    )
    self.conv_bias = self.create_weight('conv/bias', [channels], 'zeros')
    sizes = [width, hidden, hidden, config.encoder.width]
    self.projector = [
      layers.Dense(f'decoder/projector/dense_{i + 1}', *sizes[i : i + 2])
      for i in range(0 if config.align_layer is None else 3)
    ]
    quantizers.attach_quantizers(self, config.resolve_quantization())

  def get_quantizable_operands(self) -> dict[str, tuple[str, int]]:
    return {'product': ('conv', self.conv_kernel.shape[2])}

  def call(self, codes: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Returns the pixels for `codes`, and each block's output."""
    x = (
      vit.prepend_token(self.class_token, self.from_codes(codes))
      + self.positions
    )
    x, outputs = self.vit(self.pre_norm(x))
    pixels = layers.from_patches(
      self.to_patches(layers.slice_axis(x, 1, 1)), self.window
    )
    if self.windows is not None:
      pixels = vit.resize_grid(pixels, self.windows.T)
    pixels = self.apply_quantized(self.conv, pixels, self.conv_kernel)
    return pixels + self.conv_bias, outputs

  def predict_teacher_features(self, outputs: list[tf.Tensor]) -> tf.Tensor:
    """Returns [B, cells, width] for the block `outputs` of `call`."""
    assert self.align_layer is not None
    x = outputs[self.align_layer][:, 1:]
    for dense in self.projector[:-1]:
      x = layers.silu(dense(x))
    return self.projector[-1](x)

  def decode(self, bits: tf.Tensor) -> tf.Tensor:
    """Returns uint8 images [B, H, W, C] for bits [B, cells, bits]."""
    # A decoder that trains through the filter learns to counteract it.
    pixels, _ = self(to_codes(bits))
    return to_images(deblocking.deblock_pixels(pixels, self.deblocking))


def build_encoder(config: models.Tokenizer, remat: bool = False) -> Encoder:
  """Returns an encoder of the class that `config` names."""
  return custom_classes.get_class(Encoder, config.encoder_class)(config, remat)


def build_decoder(config: models.Tokenizer, remat: bool = False) -> Decoder:
  """Returns a decoder of the class that `config` names."""
  return custom_classes.get_class(Decoder, config.decoder_class)(config, remat)


@tf_keras.saving.register_keras_serializable('official_bar')
class Tokenizer(base_model.Network):
  """Maps pixels [B, H, W, C] in [-1, 1] to their reconstruction."""

  config_class = models.Tokenizer

  def __init__(self, config: models.Tokenizer, remat: bool = False):
    super().__init__(config, remat)
    self.encoder = build_encoder(config, remat)
    self.decoder = build_decoder(config, remat)

  def call(self, pixels: tf.Tensor) -> tf.Tensor:
    return self.decoder(quantize(self.encoder(pixels)))[0]

  def get_saved_config(self) -> models.Tokenizer:
    """Returns `config` with the names of the classes that this model uses.

    Raises:
      BarError: If the encoder and the decoder cannot be rebuilt from it.
    """
    names = {
      'encoder_class': custom_classes.get_class_name(Encoder, self.encoder),
      'decoder_class': custom_classes.get_class_name(Decoder, self.decoder),
    }
    custom_classes.check_recorded(
      self,
      [self.encoder, self.decoder],
      'Create it in the constructor of a subclass of Encoder or Decoder.',
    )
    return schema.replace(self.config, names)

  def layer_prefixes(self) -> list[list[str]]:
    """Returns the path prefixes at each depth, for layer-wise decay."""
    blocks = [*self.encoder.vit.blocks, *self.decoder.vit.blocks]
    prefixes = [['encoder/embedding/'], *([f'{b.name}/'] for b in blocks)]
    # The layers between the two stacks have the depth of the nearer block.
    last_encoder_depth = len(self.encoder.vit.blocks)
    prefixes[last_encoder_depth] += ['encoder/norm/', 'encoder/to_latents/']
    prefixes[last_encoder_depth + 1] += [
      'decoder/from_codes/',
      'decoder/class_token',
      'decoder/positions',
      'decoder/pre_norm/',
    ]
    return prefixes

  def no_weight_decay(self) -> list[str]:
    """Returns path substrings of the matrices without weight decay."""
    return ['/positions']
