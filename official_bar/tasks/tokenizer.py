"""Trains a tokenizer, optionally against a discriminator."""

import functools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras
from official.core import task_factory

from official_bar import data, optimization
from official_bar.configs import models, training
from official_bar.configs import tokenizer as tokenizer_config
from official_bar.configs.parsing import schema
from official_bar.modeling import layers, tokenizer
from official_bar.modeling.losses import pixel_losses
from official_bar.tasks import (
  activation_memory,
  base,
  memory_planner,
  tokenizer_losses,
  warm_start,
)
from official_bar.utils import image_io
from official_bar.utils.errors import BarError
from official_bar.weights import (
  model_card,
  model_directory,
  model_resolver,
  pretrained,
  provenance,
  variable_io,
)

_log = logging.getLogger(__name__)
Metrics = dict[str, base.Mean]

# Of each term's default network. The teacher is as large as the encoder.
_LOSS_PARAMETER_COUNTS = {
  'lpips': 15 * 10**6,
  'convnext': 5 * 10**7,
  'adversarial': 6 * 10**7,
}
_PREVIEW_BATCH_SIZE, _CALIBRATION_IMAGE_COUNT = 8, 32
# The standard names of these scores for reconstructions.
_RECONSTRUCTION_SCORE_NAMES = {'fid': 'rfid', 'fd_dinov2': 'rfd_dinov2'}


@task_factory.register_task_cls(tokenizer_config.TokenizerTask)
class TokenizerTask(base.Task):
  """Reconstructs images from their bits."""

  needs_labels = False
  _reconstruction_loss: tokenizer_losses.ReconstructionLoss
  _adversarial_loss: tokenizer_losses.AdversarialLoss | None = None

  @functools.cached_property
  def _base_model(self) -> model_directory.ModelDirectory:
    if not self.task_config.init_checkpoint:
      raise BarError('Set task.init_checkpoint to the tokenizer to start from.')
    return model_resolver.open_model(
      self.task_config.init_checkpoint, tokenizer_only=True
    )

  @functools.cached_property
  def _config(self) -> tokenizer_config.TokenizerTask:
    """The task's config, with `model_from_checkpoint` resolved."""
    if not self.task_config.model_from_checkpoint:
      return self.task_config
    model = schema.to_dict(self._base_model.tokenizer_config)
    return schema.replace(
      self.task_config, {'model': model, 'model_from_checkpoint': False}
    )

  @property
  def image_size(self) -> int:
    return self._config.model.image_size

  @property
  def image_channels(self) -> int:
    return self._config.model.channels

  def check_inputs(self) -> None:
    super().check_inputs()
    self.train_source.require_images()
    self.validation_source.require_images()

  def footprint(self, *sources: data.Source) -> memory_planner.Footprint:
    task = self._config if sources else self.task_config
    shapes = variable_io.get_variable_shapes(
      lambda: tokenizer.Tokenizer(task.model)
    )
    encoder = {k: v for k, v in shapes.items() if k.startswith('encoder/')}
    parameter_counts = _LOSS_PARAMETER_COUNTS | {
      'alignment': memory_planner.count_parameters(encoder)
    }
    return memory_planner.Footprint(
      shapes,
      sum(parameter_counts.get(term, 0) for term in task.losses.weights()),
      activation_memory.estimate_tokenizer_bytes(task),
      tokens_per_example=task.model.grid_size**2,
      batch_multiple=task.discriminator.group_size
      if task.losses.adversarial
      else 1,
    )

  def build_model(self) -> tokenizer.Tokenizer:
    self._reconstruction_loss = tokenizer_losses.ReconstructionLoss(
      self._config
    )
    return tokenizer.Tokenizer(self._config.model, self.plan.remat)

  def initialize(self, model: tokenizer.Tokenizer) -> None:
    if self._config.init_checkpoint:
      expected = schema.to_dict(self._base_model.tokenizer_config)
      for key in 'quantization', 'deblocking':  # They have no weights.
        expected.pop(key, None)
      for key in 'encoder_class', 'decoder_class':
        if not expected[key]:  # A subclass may start from built-in weights.
          del expected[key]
      pretrained.check_tokenizer_config(
        model.get_saved_config(), expected, self._base_model.path
      )
      warm_start.copy_weights(model, self._base_model)
    elif name := self._config.pretrained.siglip:
      pretrained.Siglip(name, model.config).initialize_encoder(model.encoder)
    elif self._config.frozen:
      _log.warning(
        'task.frozen leaves %s randomly initialized. Set it to [] to train it.',
        ', '.join(self._config.frozen),
      )

  def build_objectives(
    self, model: tokenizer.Tokenizer, config: training.Experiment
  ) -> dict[str, base.Objective]:
    model.get_saved_config()  # Rejects an unsavable model before it trains.
    has_unused_projector = (
      model.decoder.projector and not self._config.losses.alignment
    )
    # The quantizer's projection is new, and gets the full learning rate.
    pretrained_paths = ['encoder/embedding/', 'encoder/block_', 'encoder/norm/']
    learner = self.build_learner(
      model,
      config,
      also_frozen=('decoder/projector/',) if has_unused_projector else (),
      multipliers=dict.fromkeys(pretrained_paths, self._config.encoder_lr_mult),
    )

    def compute_reconstruction_loss(
      batch: base.Batch, keys: tf.Tensor, step: tf.Tensor
    ) -> Metrics:
      real = tokenizer.to_pixels(batch['image'])
      terms, codes, _ = self._reconstruction_loss(model, real, keys)
      return self._build_metrics(terms, codes)

    objectives = {'model': base.Objective(learner, compute_reconstruction_loss)}
    if self._config.losses.adversarial:
      objectives |= self._build_gan_objectives(model, learner, config)
    return objectives

  def _build_gan_objectives(
    self,
    model: tokenizer.Tokenizer,
    learner: base.Learner,
    config: training.Experiment,
  ) -> dict[str, base.Objective]:
    """Returns the tokenizer's and the discriminator's alternating steps."""
    gan_config = self._config.discriminator
    if (size := self.plan.size) % gan_config.group_size:
      raise BarError(
        f'The micro-batch size is {size}, but the discriminator takes '
        f'groups of {gan_config.group_size}. Change the global batch, '
        'trainer.per_device_batch_size or task.discriminator.group_size.'
      )
    self._adversarial_loss = adversarial_loss = (
      tokenizer_losses.AdversarialLoss(self._config, self.plan.remat)
    )

    def compute_generator_loss(
      batch: base.Batch, keys: tf.Tensor, step: tf.Tensor
    ) -> Metrics:
      real = tokenizer.to_pixels(batch['image'])
      terms, codes, fake = self._reconstruction_loss(model, real, keys)
      terms['adversarial'] = (
        gan_config.factor * adversarial_loss.compute_generator_loss(fake, step)
      )
      return self._build_metrics(terms, codes)

    def compute_discriminator_loss(
      batch: base.Batch, keys: tf.Tensor, step: tf.Tensor
    ) -> Metrics:
      real = tokenizer.to_pixels(batch['image'])
      _, fake, _ = self._reconstruction_loss.reconstruct(model, real, keys)
      values = adversarial_loss.compute_discriminator_loss(real, fake, step)
      values['loss'] *= gan_config.factor
      values['discriminator_loss'] = values['loss']
      return {name: base.mean(value) for name, value in values.items()}

    variables = adversarial_loss.heads.trainable_variables
    discriminator_learner = base.Learner(
      'discriminator',
      variables,
      self._build_discriminator_optimizer(variables, config.trainer),
      adversarial_loss.heads.update_spectral_norms,
    )
    return {
      'adversarial': base.Objective(learner, compute_generator_loss),
      'discriminator': base.Objective(
        discriminator_learner, compute_discriminator_loss
      ),
    }

  def _build_discriminator_optimizer(
    self, variables: list[tf.Variable], trainer: training.Trainer
  ) -> tf_keras.optimizers.legacy.Optimizer:
    """Returns an optimizer like the tokenizer's, with its own schedule."""
    gan_config, optimizer_config = (
      self._config.discriminator,
      trainer.optimizer_config,
    )
    steps = trainer.train_steps - gan_config.start
    if steps <= 0:
      _log.warning('The run ends before task.discriminator.start.')
      steps = trainer.train_steps
    schedule = optimizer_config.learning_rate
    peak_learning_rate = gan_config.learning_rate or schedule.base_rate
    layer_decay_keys = [
      'layer_decay',
      'layer_scales',
      'vars_substr',
      'layers_idx',
    ]
    changes = {
      'optimizer': {
        optimizer_config.optimizer.type: dict.fromkeys(layer_decay_keys)
      },
      'ema': {'enabled': False},
      'learning_rate': {
        'base_rate': peak_learning_rate,
        'end_rate': peak_learning_rate
        * (schedule.end_rate / schedule.base_rate),
      },
    }
    try:
      return optimization.build_optimizer(
        schema.replace(optimizer_config, changes),
        variables,
        train_steps=steps,
        global_batch_size=self._config.train_data.global_batch_size,
        steps_per_epoch=self.steps_per_epoch,
      )
    except BarError as error:
      raise BarError(
        f'task.discriminator.start leaves the discriminator {steps} steps. '
        f'{error}'
      ) from error

  def get_objective_name(self, step: int) -> str:
    gan_step = step - self._config.discriminator.start
    if gan_step < 0 or not self._config.losses.adversarial:
      return 'model'
    return 'discriminator' if gan_step % 2 else 'adversarial'

  def get_extra_state(self) -> dict[str, tf.Variable]:
    adversarial_loss = self._adversarial_loss
    return (
      layers.get_named_weights(adversarial_loss.heads)
      if adversarial_loss
      else {}
    )

  def validation_losses(
    self, model: tokenizer.Tokenizer, batch: base.Batch, keys: tf.Tensor
  ) -> Metrics:
    real = tokenizer.to_pixels(batch['image'])
    terms, codes, fake = self._reconstruction_loss(model, real)
    scores = self._reconstruction_loss.compute_scores(real, fake)
    return self._build_metrics(terms, codes) | {
      name: base.mean(score) for name, score in scores.items()
    }

  def example_losses(self, real: tf.Tensor, fake: tf.Tensor) -> base.Mean:
    """Returns the weighted terms that compare pixels `real` and `fake`."""
    return self._build_metrics(
      self._reconstruction_loss.compare_pixels(real, fake)
    )['loss']

  def get_metric_names(self) -> list[str]:
    terms = [*self._config.losses.weights()]
    terms += ['discriminator'] * ('adversarial' in terms)
    return [f'{name}_loss' for name in terms]

  def _build_metrics(
    self, terms: tokenizer_losses.Terms, codes: tf.Tensor | None = None
  ) -> Metrics:
    weights = self._config.losses.weights()
    loss = tf.add_n([weights[name] * value for name, value in terms.items()])
    values = {
      'loss': loss,
      'tokenizer_loss': loss,
      **{f'{name}_loss': value for name, value in terms.items()},
    }
    if codes is not None:
      values['bit_usage'] = tf.reduce_mean(tf.cast(codes > 0, tf.float32), 1)
    return {name: base.mean(value) for name, value in values.items()}

  def summarize_metrics(
    self, means: Mapping[str, np.ndarray]
  ) -> dict[str, float]:
    values = dict(means)
    # `loss` is a mean over the steps of both networks, which is meaningless.
    values.pop('loss', None)
    if 'tokenizer_loss' in values:
      values = {'loss': values.pop('tokenizer_loss'), **values}
    return {
      name: pixel_losses.compute_bit_usage(value)
      if name == 'bit_usage'
      else float(value)
      for name, value in values.items()
    }

  def _select_deblocking(self, model: tokenizer.Tokenizer) -> float:
    """Returns `task.model.deblocking`, or the best value if that is null."""
    if model.config.deblocking is not None:
      return model.config.deblocking
    batches = self._iterate_images(self.train_source, _CALIBRATION_IMAGE_COUNT)
    return self._reconstruction_loss.select_deblocking(model, batches)

  def _iterate_images(
    self, source: data.Source, count: int
  ) -> Iterator[np.ndarray]:
    return data.iterate_images(
      source, self.image_size, _PREVIEW_BATCH_SIZE, count, self.image_channels
    )

  def _iterate_reconstructions(
    self, model: tokenizer.Tokenizer, count: int
  ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields uint8 batches of validation images and their reconstructions."""
    source = self.validation_source or self.train_source  # It may be empty.
    decoder = model.decoder.with_overrides(
      deblocking=self._select_deblocking(model)
    )
    for images in self._iterate_images(source, count):
      yield images, decoder.decode(model.encoder.encode(images)).numpy()

  def build_previews(self, model: tokenizer.Tokenizer) -> dict[str, np.ndarray]:
    pairs = self._iterate_reconstructions(model, self._config.num_previews)
    real, fake = (
      np.concatenate(batches) for batches in zip(*pairs, strict=True)
    )
    images = np.concatenate([real, fake])
    return {'reconstructions': image_io.make_grid(images, columns=len(real))}

  def compute_scores(self, model: tokenizer.Tokenizer) -> dict[str, float]:
    pairs = self._iterate_reconstructions(
      model, self._config.scoring.num_images
    )
    scores = self.scorer.score_images(fake for _, fake in pairs)
    return {
      _RECONSTRUCTION_SCORE_NAMES.get(name, name): x
      for name, x in scores.items()
    }

  def get_score_names(self) -> list[str]:
    return [
      _RECONSTRUCTION_SCORE_NAMES.get(name, name)
      for name in super().get_score_names()
    ]

  def save_model(self, model: tokenizer.Tokenizer, path: Path) -> None:
    model_directory.write_weights(
      path, 'tokenizer', variable_io.get_variable_arrays(model)
    )
    config = schema.replace(
      model.get_saved_config(), {'deblocking': self._select_deblocking(model)}
    )
    model_directory.update_config(path, models.Model(tokenizer=config))
    history = self.build_provenance('tokenizer')
    task = self.task_config
    if task.losses.alignment or (
      task.pretrained.siglip and not task.init_checkpoint
    ):
      history += provenance.Provenance(terms=[provenance.SIGLIP_TERMS])
    model_card.write_model_card(path, history)
