"""The terms of the tokenizer's loss, with the frozen networks they need.

Pixel terms compare all channels. The pretrained networks and the scores take
RGB, so RGBA pixels are composited over white for them.
"""

from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from official_bar.configs import tokenizer as tokenizer_config
from official_bar.modeling import deblocking, random, tokenizer
from official_bar.modeling.losses import discriminator, pixel_losses
from official_bar.weights import pretrained

Terms = dict[str, tf.Tensor]
_DEBLOCKING_CANDIDATES = 0.0, 0.025, 0.05, 0.1


class ReconstructionLoss:
  """Every term but the adversarial one. It loads only the networks in use."""

  def __init__(self, config: tokenizer_config.TokenizerTask):
    self._weights = weights = config.losses.weights()
    self._image_size, specs = config.losses.image_size, config.pretrained
    self._bit_noise = config.bit_noise
    self._vgg, self._is_clipped = None, config.losses.clipped
    if weights.keys() & {'lpips', 'gram'}:
      self._vgg = pretrained.load_vgg(specs.vgg)
      self._lpips_weights = pretrained.load_lpips()
    if 'convnext' in weights:
      self._convnext = pretrained.load_convnext(specs.convnext)
    if 'alignment' in weights:
      siglip = pretrained.Siglip(specs.siglip, config.model)
      self._teacher = siglip.load_teacher()

  def __call__(
    self,
    model: tokenizer.Tokenizer,
    real: tf.Tensor,
    keys: tf.Tensor | None = None,
  ) -> tuple[Terms, tf.Tensor, tf.Tensor]:
    """Returns each unweighted term [B], the codes and the reconstruction.

    Args:
      model: The tokenizer.
      real: Pixels [B, H, W, C].
      keys: [B] RNG keys, which enable the bit noise.
    """
    codes, fake, block_outputs = self.reconstruct(model, real, keys)
    terms = self.compare_pixels(real, fake)
    if 'alignment' in self._weights:
      predicted = model.decoder.predict_teacher_features(block_outputs)
      target = self._teacher(tokenizer.composite_over_white(real))
      terms['alignment'] = pixel_losses.reduce_per_image(
        tf.square(predicted - target)
      )
    return terms, codes, fake

  def reconstruct(
    self, model: tokenizer.Tokenizer, real: tf.Tensor, keys: tf.Tensor | None
  ) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor]]:
    """Returns the codes of `real`, and the decoder's results after noise."""
    codes = noisy_codes = tokenizer.quantize(model.encoder(real))
    if self._bit_noise and keys is not None:
      rates = random.uniform(random.fold(keys, 'flip_rate'), [1, 1])
      draws = random.uniform(random.fold(keys, 'flip'), codes.shape[1:])
      noisy_codes = codes * tf.where(draws < self._bit_noise * rates, -1.0, 1.0)
    return codes, *model.decoder(noisy_codes)

  def compare_pixels(self, real: tf.Tensor, fake: tf.Tensor) -> Terms:
    """Returns the terms [B] that need only the pixels `real` and `fake`."""
    vgg, size = self._vgg, self._image_size
    if self._is_clipped:
      fake = pixel_losses.clip_saturated_pixels(real, fake)
    rgb = [tokenizer.composite_over_white(x) for x in (real, fake)]
    terms = {
      'l1': lambda: pixel_losses.reduce_per_image(tf.abs(real - fake)),
      'l2': lambda: pixel_losses.reduce_per_image(tf.square(real - fake)),
      'texture': lambda: pixel_losses.compute_texture_loss(real, fake),
      'convnext': lambda: self._convnext.compute_distance(rgb[0], rgb[1], size),
    }
    if vgg is not None:
      terms['lpips'] = lambda: vgg.compute_lpips(
        rgb[0], rgb[1], self._lpips_weights
      )
      terms['gram'] = lambda: vgg.compute_gram_distance(rgb[0], rgb[1], size)
    return {
      name: compute_term()
      for name, compute_term in terms.items()
      if name in self._weights
    }

  def select_deblocking(
    self, model: tokenizer.Tokenizer, batches: Iterable[np.ndarray]
  ) -> float:
    """Returns the strongest filter that lowers the loss on uint8 `batches`.

    A faint grid is far more visible than its share of the loss suggests, so the
    strength with the lowest loss would be too weak.
    """
    losses = dict.fromkeys(_DEBLOCKING_CANDIDATES, 0.0)
    for real in map(tokenizer.to_pixels, batches):
      fake = tf.clip_by_value(model(real), -1, 1)
      for sigma in losses:
        filtered = deblocking.deblock_pixels(fake, sigma)
        for name, term in self.compare_pixels(real, filtered).items():
          losses[sigma] += self._weights[name] * float(tf.reduce_sum(term))
    return max((x for x in losses if losses[x] < losses[0]), default=0.0)

  def compute_scores(self, real: tf.Tensor, fake: tf.Tensor) -> Terms:
    """Returns evaluation's scores [B], with LPIPS if VGG16 is loaded."""
    real = tokenizer.composite_over_white(real)
    fake = tokenizer.composite_over_white(tf.clip_by_value(fake, -1, 1))
    fake = pixel_losses.round_to_uint8_levels(fake)
    scores = pixel_losses.compute_pixel_scores(real, fake)
    if self._vgg is not None:
      scores['lpips'] = self._vgg.compute_lpips(real, fake, self._lpips_weights)
    return scores


class AdversarialLoss:
  """The discriminator: a frozen DINO with trained heads.

  Attributes:
    heads: The part that is trained and saved.
  """

  def __init__(self, config: tokenizer_config.TokenizerTask, remat: bool):
    self._seed = config.seed
    self._dino = pretrained.load_dino(
      config.pretrained.dino, config.losses.image_size, remat
    )
    self.heads = discriminator.Discriminator(
      self._dino.width,
      len(self._dino.vit.blocks),
      config.discriminator.group_size,
    )

  def compute_generator_loss(
    self, fake: tf.Tensor, step: tf.Tensor
  ) -> tf.Tensor:
    """Returns the tokenizer's adversarial term [B] for the pixels `fake`."""
    logits = self._compute_logits(
      tokenizer.composite_over_white(fake), step, 'fake'
    )
    return -pixel_losses.reduce_per_image(logits)

  def compute_discriminator_loss(
    self, real: tf.Tensor, fake: tf.Tensor, step: tf.Tensor
  ) -> Terms:
    """Returns the hinge loss and the mean logits of `real` and `fake`, [B]."""
    # Unrounded values would identify a reconstruction.
    real, fake = (
      pixel_losses.round_to_uint8_levels(tokenizer.composite_over_white(x))
      for x in (real, fake)
    )
    real_logits = self._compute_logits(real, step, 'real')
    fake_logits = self._compute_logits(fake, step, 'fake')
    values = {
      'loss': (tf.nn.relu(1 - real_logits) + tf.nn.relu(1 + fake_logits)) / 2,
      'real_logit': real_logits,
      'fake_logit': fake_logits,
    }
    return {
      name: pixel_losses.reduce_per_image(value)
      for name, value in values.items()
    }

  def _compute_logits(
    self, pixels: tf.Tensor, step: tf.Tensor, kind: str
  ) -> tf.Tensor:
    # One key for each step gives all micro-batches and replicas the same view.
    key = random.fold(random.make_keys(self._seed, step), f'view/{kind}')
    pixels = discriminator.sample_view(pixels, self._dino.image_size, key)
    return self.heads(self._dino.compute_hidden_states(pixels))
