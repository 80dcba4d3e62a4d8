"""Builds the conditioning vectors of a generator's training batches."""

import functools
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from official_bar import data
from official_bar.configs import generator as generator_config
from official_bar.configs import models
from official_bar.modeling import conditioning, generator
from official_bar.tasks import (
  caption_embeddings,
  indexed_data_task,
  style_encoder,
)
from official_bar.tasks.train_step import Batch

_MAX_STANDARDIZATION_EXAMPLES = 16384


class Conditioner:
  """Turns captions, styles and augmentations into `batch['conditioning']`."""

  def __init__(
    self,
    task_config: generator_config.GeneratorTask,
    config: models.Generator,
    train_source: data.Source,
    run_directory: str | None,
  ):
    """Initializes the conditioner.

    Args:
      task_config: Has the dropout rates and the noise.
      config: The generator's complete config.
      train_source: The training data.
      run_directory: Caches the caption embeddings. None caches nothing.
    """
    self._task_config, self._config = task_config, config
    self._train_source, self._run_directory = train_source, run_directory
    self._has_captions = task_config.train_data.captions

  @functools.cached_property
  def _train_embeddings(self) -> caption_embeddings.CaptionEmbeddings:
    return self._embed_captions(self._train_source)

  def _embed_captions(
    self, source: data.Source
  ) -> caption_embeddings.CaptionEmbeddings:
    return caption_embeddings.CaptionEmbeddings(
      source.captions or [''] * max(len(source), 1),
      self._config.text_encoder,
      self._run_directory,
    )

  def get_row_features(
    self, source: data.Source
  ) -> indexed_data_task.RowFeatures | None:
    """Returns the function that adds `text_embedding` to `source`'s batches."""
    if not self._has_captions:
      return None
    is_train = source is self._train_source
    table = self._train_embeddings if is_train else self._embed_captions(source)
    return lambda indices: {'text_embedding': table.get_rows(indices)}

  def build_style_encoder(
    self, model: generator.Generator, batches: Iterable[Batch]
  ) -> None:
    """Fits the styles to `batches` with `bits`, `label` and `weight`."""
    bits, labels = [], []
    for batch in batches:
      is_valid = batch['weight'].numpy() > 0
      bits.append(batch['bits'].numpy()[is_valid])
      labels.append(batch['label'].numpy()[is_valid])
    self._style_encoder = style_encoder.StyleEncoder(
      model,
      np.concatenate(bits),
      np.concatenate(labels),
      self._task_config.style_noise,
    )

  def initialize(
    self, model: generator.Generator, base_config: models.Generator | None
  ) -> None:
    """Sets the statistics in `model` that its base model did not provide."""
    has_basis = base_config and base_config.style_width
    if self._config.style_width and not has_basis:
      self._style_encoder.initialize_basis()
    if self._has_captions and not (base_config and base_config.text_width):
      captions = self._train_source.captions or ()
      indices = np.flatnonzero([bool(text.strip()) for text in captions])
      stride = len(indices) // _MAX_STANDARDIZATION_EXAMPLES + 1
      assert model.backbone.conditioning is not None
      model.backbone.conditioning.adapt(
        self._train_embeddings.get_rows(indices[::stride])
      )

  def add_vectors(self, batch: Batch, keys: tf.Tensor) -> Batch:
    """Returns `batch`, which has `bits`, with every part of `conditioning`."""
    config = self._config
    if not config.conditioning_width:
      return batch
    no_text = tf.zeros([batch['label'].shape[0], config.text_width])
    parts = [batch.get('text_embedding', no_text)]
    if config.style_width:
      parts.append(
        self._style_encoder.encode(batch['bits'], batch['label'], keys)
      )
    if config.augmentation_width:
      parts.append(batch['augmentation'])
    return {**batch, 'conditioning': tf.concat(parts, -1)}

  def apply_dropout(
    self,
    model: generator.Generator,
    batch: Batch,
    keys: tf.Tensor,
    is_training: bool,
  ) -> Batch:
    """Returns `batch`, which has had label dropout, with parts removed.

    Evaluation removes only the styles that sampling would not use.
    """
    task, batch = self._task_config, dict(batch)
    if self._has_captions and is_training:
      batch['label'], batch['conditioning'] = conditioning.apply_text_dropout(
        keys,
        batch['label'],
        batch['conditioning'],
        model,
        text_rate=task.text_dropout,
        class_rate=task.class_dropout,
        noise=task.text_noise,
      )
    if self._config.style_width:
      rate = task.style_dropout if is_training else 0
      batch['conditioning'] = conditioning.apply_style_dropout(
        keys, batch['label'], batch['conditioning'], self._config, rate
      )
    return batch
