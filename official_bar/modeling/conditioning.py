"""The conditioning vector: a sentence embedding, a style and an augmentation.

Each example has a vector [conditioning_width] beside its class label. Zeros in
a part mean that the part is absent.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from official_bar.configs import models
from official_bar.modeling import layers, random

PATH_MARKER = '/conditioning/'  # In the path of every variable here.
# Sentence embeddings have norm 1. Captions that hardly differ must not magnify
# the embedding of a new prompt without limit.
_MIN_TEXT_SCALE = 0.1


class Parts(NamedTuple):
  """The parts of B vectors, each [B, ·]. `tf.concat(parts, -1)` joins them."""

  text: tf.Tensor
  style: tf.Tensor
  augmentation: tf.Tensor


def split_vectors(vectors: tf.Tensor, config: models.Generator) -> Parts:
  """Returns the parts of `vectors` [B, conditioning_width]."""
  start, end = config.text_width, config.text_width + config.style_width
  return Parts(vectors[:, :start], vectors[:, start:end], vectors[:, end:])


def replace_parts(
  vectors: tf.Tensor, config: models.Generator, **parts: tf.Tensor
) -> tf.Tensor:
  """Returns `vectors` [B, conditioning_width] with other `Parts`."""
  return tf.concat([*split_vectors(vectors, config)._replace(**parts)], -1)


def convert_vectors(
  vectors: tf.Tensor, config: models.Generator, base_config: models.Generator
) -> tf.Tensor | None:
  """Returns the parts of `vectors` that `config`'s base model has, if any."""
  widths = (
    base_config.text_width,
    base_config.style_width,
    base_config.augmentation_width,
  )
  parts = zip(split_vectors(vectors, config), widths, strict=True)
  kept = [part for part, width in parts if width]
  return tf.concat(kept, -1) if kept else None


class ConditioningEmbedding(layers.Layer):
  """Maps conditioning vectors [..., E] to offsets [..., D] of class embeddings.

  The projections are initialized to zero, so a model that gains a part of the
  vector in fine-tuning starts from exactly its previous outputs.
  """

  def __init__(self, path: str, config: models.Generator):
    super().__init__(path + PATH_MARKER.rstrip('/'))
    self.text_width, self.style_width = config.text_width, config.style_width
    self.augmentation_width = config.augmentation_width
    if self.text_width:
      shape = [self.text_width, config.width]
      self.text = self.create_weight('text', shape, 'zeros')
      self.text_mean = self.create_weight(
        'text_mean', [self.text_width], 'zeros', trainable=False
      )
      self.text_scale = self.create_weight(
        'text_scale', [1], 'ones', trainable=False
      )
    if self.style_width:
      shape = [self.style_width, config.width]
      self.style = self.create_weight('style', shape, 'zeros')
      # It distinguishes a typical style, which is near zero, from no style.
      self.style_bias = self.create_weight(
        'style_bias', [config.width], 'zeros'
      )
      # Only training reads it: see `tasks/style_encoder.py`.
      self.style_basis = self.create_weight(
        'style_basis',
        [config.style_feature_count, self.style_width],
        'zeros',
        trainable=False,
      )
    if self.augmentation_width:
      shape = [self.augmentation_width, config.width]
      self.augmentation = self.create_weight('augmentation', shape, 'zeros')

  def adapt(self, text_embeddings: np.ndarray) -> None:
    """Sets the standardization from the training captions' embeddings [n, E].

    Standardized embeddings have mean zero and a mean squared norm of 1. All
    coordinates share one scale, because a few captions cannot estimate each.
    """
    scale = np.sqrt(text_embeddings.var(0, np.float64).sum())
    self.text_mean.assign(text_embeddings.mean(0, np.float64).astype('float32'))
    self.text_scale.assign([max(float(scale), _MIN_TEXT_SCALE)])

  def call(self, vectors: tf.Tensor) -> tf.Tensor:
    style_end = self.text_width + self.style_width
    rows = tf.reshape(vectors, [-1, style_end + self.augmentation_width])
    offsets = []
    if self.text_width:
      text = rows[:, : self.text_width]
      mask = tf.cast(is_present(text), tf.float32)[:, None]
      text = mask * (text - self.text_mean) / self.text_scale
      offsets.append(tf.matmul(text, self.text))
    if self.style_width:
      style = rows[:, self.text_width : style_end] * self.style_width**-0.5
      mask = tf.cast(is_present(style), tf.float32)[:, None]
      offsets.append(tf.matmul(style, self.style) + mask * self.style_bias)
    if self.augmentation_width:
      offsets.append(tf.matmul(rows[:, style_end:], self.augmentation))
    total = sum(offsets[1:], offsets[0])
    return tf.reshape(total, [-1, *vectors.shape[1:-1], total.shape[-1]])


def is_present(part: tf.Tensor) -> tf.Tensor:
  """Returns bool [B]: whether each row of `part` [B, ·] is not all zeros."""
  return tf.reduce_max(tf.abs(part), -1) > 0


def to_unconditional(vectors: tf.Tensor, config: models.Generator) -> tf.Tensor:
  """Returns `vectors` [B, E] of `config` with only the augmentation label."""
  start = config.text_width + config.style_width
  return tf.where(tf.range(config.conditioning_width) < start, 0.0, vectors)


def apply_style_dropout(
  keys: tf.Tensor,
  labels: tf.Tensor,
  vectors: tf.Tensor,
  config: models.Generator,
  rate: float,
) -> tf.Tensor:
  """Returns `vectors` [B, E] after style dropout at `rate`.

  As in sampling, only an example with a class and no text has a style.
  """
  text, style, _ = split_vectors(vectors, config)
  is_kept = random.uniform(random.fold(keys, 'style_dropout')) >= rate
  is_kept &= labels != config.num_classes
  if config.text_width:
    is_kept &= ~is_present(text)
  style = tf.where(is_kept[:, None], style, 0.0)
  return replace_parts(vectors, config, style=style)


def apply_text_dropout(
  keys: tf.Tensor,
  labels: tf.Tensor,
  vectors: tf.Tensor,
  model: Any,
  *,
  text_rate: float,
  class_rate: float,
  noise: float,
) -> tuple[tf.Tensor, tf.Tensor]:
  """Returns the labels [B] and vectors [B, E] that a text model trains on.

  Args:
    keys: [B] RNG keys.
    labels: [B], after label dropout. A null label drops the caption too.
    vectors: [B, E] conditioning vectors.
    model: The generator, which has text conditioning.
    text_rate: The probability of dropping a caption.
    class_rate: The probability of dropping the class of a remaining caption.
    noise: The norm of the noise on a standardized embedding.
  """
  config = model.config
  text = split_vectors(vectors, config).text
  text_draw, class_draw = tf.unstack(
    random.uniform(random.fold(keys, 'text_dropout'), [2]), axis=1
  )
  uses_text = (
    is_present(text) & (labels != config.num_classes) & (text_draw >= text_rate)
  )
  if noise:
    stddev = noise / config.text_width**0.5
    stddev *= model.backbone.conditioning.text_scale
    text += stddev * random.normal(
      random.fold(keys, 'text_noise'), [config.text_width]
    )
  text = tf.where(uses_text[:, None], text, 0.0)
  drops_class = uses_text & (class_draw < class_rate)
  return (
    tf.where(drops_class, config.num_classes, labels),
    replace_parts(vectors, config, text=text),
  )
