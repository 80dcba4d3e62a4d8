"""Trains a generator on the bits of a frozen tokenizer."""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gin
import numpy as np
import tensorflow as tf
from official.core import task_factory

from official_bar import data
from official_bar.configs import generator as generator_config
from official_bar.configs import models, presets, training
from official_bar.configs.parsing import schema
from official_bar.data import text_encoder
from official_bar.data.sources import validation_split
from official_bar.inference import batch_size
from official_bar.inference import model as model_lib
from official_bar.inference.runtimes import tensorflow
from official_bar.modeling import (
  generator,
  lora,
  masking,
  tokenizer,
)
from official_bar.tasks import (
  activation_memory,
  base,
  conditioner,
  indexed_data_task,
  memory_planner,
  style_encoder,
  warm_start,
)
from official_bar.tasks import replay as replay_lib
from official_bar.utils import hardware, image_io
from official_bar.utils.errors import BarError
from official_bar.weights import (
  model_card,
  model_directory,
  model_resolver,
  variable_io,
)

_log = logging.getLogger(__name__)
_DRY_RUN_CLASS_COUNT = 1000
# A model cannot start from a base model's weights without these parts of it.
_INHERITED_KEYS = (
  'text_encoder',
  'text_width',
  'style_width',
  'augmentation_width',
  'generator_class',
  'block_class',
  'head_class',
)


@task_factory.register_task_cls(generator_config.GeneratorTask)
@gin.configurable(allowlist=['visible_weight'])
class GeneratorTask(base.Task):
  """Predicts masked bits from the class, the caption and earlier tokens."""

  def __init__(
    self,
    params: generator_config.GeneratorTask,
    logging_dir: str | None = None,
    visible_weight: float = masking.VISIBLE_WEIGHT,
  ):
    """Initializes the task.

    Args:
      params: The task's config.
      logging_dir: The run directory.
      visible_weight: The loss weight of an unmasked bit.
    """
    super().__init__(params, logging_dir)
    self.visible_weight = visible_weight
    self._encoder: tokenizer.Encoder | None = None
    self._sampler: model_lib.Model | None = None
    self._paths_with_tokenizer: set[Path] = set()

  # Inputs.

  @functools.cached_property
  def tokenizer(self) -> model_directory.ModelDirectory:
    if not self.task_config.tokenizer:
      raise BarError('Set task.tokenizer to a trained or released tokenizer.')
    return model_resolver.open_model(
      self.task_config.tokenizer, tokenizer_only=True
    )

  @functools.cached_property
  def fingerprint(self) -> str:
    """The fingerprint of the tokenizer's encoder."""
    return self.tokenizer.get_tokenizer_fingerprint()

  @property
  def image_size(self) -> int:
    return self.tokenizer.tokenizer_config.image_size

  @property
  def image_channels(self) -> int:
    return self.tokenizer.tokenizer_config.channels

  @functools.cached_property
  def start(self) -> model_directory.ModelDirectory:
    """The base model, `task.init_checkpoint`."""
    return model_resolver.open_model(self.task_config.init_checkpoint)

  @functools.cached_property
  def classes(self) -> tuple[list[str], list[int]]:
    """The model's class names, and its label for each of the data's."""
    if self.task_config.replay is None:
      names = list(self.train_source.class_names)
      return names, list(range(len(names)))
    return warm_start.match_classes(
      self.start.config.class_names,
      self.train_source,
      self.task_config.match_classes,
    )

  @functools.cached_property
  def replay(self) -> replay_lib.Replay | None:
    """Samples of the base model's classes that the data lacks."""
    return replay_lib.build_replay(self)

  def prepare_training(self) -> None:
    _ = self.replay

  @functools.cached_property
  def model_config(self) -> models.Model:
    """The config of the model that this run trains."""
    names = self.classes[0]
    config = self._complete_generator_config(len(names))
    count = config.num_classes or 0
    if count < len(names):
      raise BarError(
        f'task.model.num_classes is {count}, but the data has {len(names)} '
        'classes. Set it to null, which takes the count from the data.'
      )
    if count > len(names):
      _log.warning('The data has only %d of %d classes.', len(names), count)
    values = {
      'class_names': names + [str(i) for i in range(len(names), count)],
      'generator': schema.to_dict(config),
      'tokenizer': schema.to_dict(self.tokenizer.tokenizer_config),
      'sampling': schema.to_dict(self.task_config.sampling),
    }
    return schema.build(models.Model, values)

  @property
  def generator_config(self) -> models.Generator:
    assert self.model_config.generator is not None
    return self.model_config.generator

  def _complete_generator_config(self, class_count: int) -> models.Generator:
    """Returns `task.model` with the values that follow from the data."""
    task, model = self.task_config, self.task_config.model
    values: dict[str, Any] = {'num_classes': model.num_classes or class_count}
    if task.train_data.captions:
      values['text_encoder'] = (
        model.text_encoder or text_encoder.DEFAULT_ENCODER
      )
      values['text_width'] = text_encoder.EMBEDDING_SIZE
    if task.augmentation_labels or model.augmentation_width:
      values['augmentation_width'] = data.AUGMENTATION_WIDTH
    return schema.replace(model, values)

  def check_inputs(self) -> None:
    super().check_inputs()
    config = self.generator_config
    if (
      self.task_config.replay
      and self.start.config.tokenizer
      and self.start.get_tokenizer_fingerprint() != self.fingerprint
    ):
      raise BarError('task.replay needs the tokenizer of task.init_checkpoint.')
    sources = self.train_source, self.validation_source
    for source in {source.spec: source for source in sources}.values():
      if source.has_tokens:
        source.check_tokenizer(
          self.fingerprint, config.grid_size**2, config.bits
        )

  def get_input_fingerprints(self) -> dict[str, Any]:
    return super().get_input_fingerprints() | {
      'the tokenizer': self.fingerprint,
      'the list of classes': self.model_config.class_names,
    }

  @functools.cached_property
  def _conditioner(self) -> conditioner.Conditioner:
    return conditioner.Conditioner(
      self.task_config,
      self.generator_config,
      self.train_source,
      self.logging_dir,
    )

  def get_row_features(
    self, source: data.Source
  ) -> indexed_data_task.RowFeatures | None:
    return self._conditioner.get_row_features(source)

  # The model.

  def footprint(self, *sources: data.Source) -> memory_planner.Footprint:
    task = self.task_config
    config = self._complete_generator_config(
      len(sources[0].class_names) if sources else _DRY_RUN_CLASS_COUNT
    )
    shapes = variable_io.get_variable_shapes(
      lambda: self._build_network(config)
    )
    trainable_shapes = {
      path: shape
      for path, shape in shapes.items()
      if lora.is_trainable(path) or not task.rank
    }
    total_count = memory_planner.count_parameters(shapes)
    frozen_count = total_count - memory_planner.count_parameters(
      trainable_shapes
    )
    teacher_count = total_count if task.replay else 0
    return memory_planner.Footprint(
      trainable_shapes,
      self._count_tokenizer_parameters(sources),
      activation_memory.estimate_generator_bytes(config),
      tokens_per_example=config.num_class_tokens + config.num_tokens,
      low_precision_parameters=frozen_count + teacher_count,
    )

  def _count_tokenizer_parameters(
    self, sources: tuple[data.Source, ...]
  ) -> int:
    """Returns how much of the tokenizer the device holds, in float32 values."""
    task, trainer = self.task_config, self.experiment.trainer
    if not task.tokenizer:
      return 0
    if task.tokenizer in presets.TOKENIZERS:  # A dry run downloads nothing.
      shapes = variable_io.get_variable_shapes(
        lambda: tokenizer.Tokenizer(models.Tokenizer())
      )
    else:
      shapes = self.tokenizer.get_shapes('tokenizer')
    encoder_count, decoder_count = (
      memory_planner.count_parameters(
        {path: s for path, s in shapes.items() if path.startswith(prefix)}
      )
      for prefix in ('encoder/', 'decoder/')
    )
    count = 0
    if not all(source.has_tokens for source in sources):
      count += encoder_count
    if trainer.preview_interval or task.scoring.extractor:
      count += decoder_count // 2  # Its kernels have 16 bits on a GPU.
    return count

  def _build_network(
    self, config: models.Generator, remat: bool = False
  ) -> Any:
    build = functools.partial(generator.build_generator, config, remat)
    if rank := self.task_config.rank:
      dtype = self.experiment.runtime.mixed_precision_dtype
      return lora.build_lora_model(build, rank, dtype)
    return build()

  def build_model(self) -> generator.Generator:
    if not (self.train_source.has_tokens and self.validation_source.has_tokens):
      self._encoder = self.tokenizer.load_encoder()
    model = self._build_network(self.generator_config, self.plan.remat)
    if model.config.style_width:
      with data.reraise_input_errors():
        batches = map(self._encode_batch, self._build_style_dataset())
        self._conditioner.build_style_encoder(model, batches)
    return model

  def _build_style_dataset(self) -> tf.data.Dataset:
    """Returns a stratified sample of the training data, not augmented."""
    order = validation_split.get_stratified_order(self.train_source.labels)
    count = style_encoder.get_example_count(self.generator_config)
    return data.build_evaluation_dataset(
      self.train_source.take(order[:count]),
      self.crop,
      batch_size=batch_size.get_tokenizer_batch_size(
        self.tokenizer.tokenizer_config, hardware.get_device().is_accelerator
      ),
    )

  def initialize(self, model: generator.Generator) -> None:
    base_config = None
    if self.task_config.init_checkpoint:
      self._check_extends_base(model.get_saved_config())
      warm_start.load_generator_weights(
        model, self.model_config.class_names, self.start
      )
      base_config = self.start.generator_config
    self._conditioner.initialize(model, base_config)

  def _check_extends_base(self, config: models.Generator) -> None:
    base_config = self.start.generator_config
    if overrides := [
      f'task.model.{key}={getattr(base_config, key)}'
      for key in _INHERITED_KEYS
      if getattr(base_config, key) and not getattr(config, key)
    ]:
      raise BarError(
        f'{self.start.path} has conditioning or classes that task.model '
        f'lacks. Set {" ".join(overrides)}'
      )

  # Losses.

  def build_objectives(
    self, model: generator.Generator, config: training.Experiment
  ) -> dict[str, base.Objective]:
    model.get_saved_config()  # Rejects an unsavable model before it trains.
    anneal_start = self.get_config_variable('task.randomness_anneal_start')
    anneal_end = self.get_config_variable('task.randomness_anneal_end')
    if replay := self.replay:
      replay.load_teacher(config.runtime.mixed_precision_dtype)

    def compute_training_losses(
      batch: base.Batch, keys: tf.Tensor, step: tf.Tensor
    ) -> dict[str, base.Mean]:
      batch = self._conditioner.add_vectors(self._encode_batch(batch), keys)
      if replay:
        batch = replay.mix_batch(batch)
      labels = masking.drop_labels(
        keys,
        batch['label'],
        self.get_label_dropout(batch),
        model.config.num_classes,
      )
      batch = self._conditioner.apply_dropout(
        model, {**batch, 'label': labels}, keys, is_training=True
      )
      ratio = masking.compute_order_ratio(step, anneal_start, anneal_end)
      ratio *= self.task_config.random_order_fraction
      metrics = self._compute_losses(model, batch, keys, ratio, keys)
      return metrics | {'order_ratio': base.mean(tf.fill(keys.shape, ratio))}

    learner = self.build_learner(model, config)
    return {'model': base.Objective(learner, compute_training_losses)}

  def validation_losses(
    self, model: generator.Generator, batch: base.Batch, keys: tf.Tensor
  ) -> dict[str, base.Mean]:
    batch = self._conditioner.add_vectors(self._encode_batch(batch), keys)
    batch = self._conditioner.apply_dropout(
      model, batch, keys, is_training=False
    )
    return self._compute_losses(model, batch, keys, tf.constant(0.0), None)

  def _encode_batch(self, batch: base.Batch) -> base.Batch:
    """Returns `batch` with `bits`, and with the model's `label`."""
    result = {**batch, 'label': tf.gather(self.classes[1], batch['label'])}
    if 'bits' not in batch:
      assert self._encoder is not None
      result['bits'] = self._encoder.encode(batch['image'])
    return result

  def get_label_dropout(self, batch: base.Batch) -> float | tf.Tensor:
    """Returns the rate of label dropout: a scalar, or [B]."""
    return self.task_config.label_dropout

  def _compute_losses(
    self,
    model: generator.Generator,
    batch: base.Batch,
    keys: tf.Tensor,
    order_ratio: tf.Tensor,
    dropout_keys: tf.Tensor | None,
  ) -> dict[str, base.Mean]:
    """Returns the metrics of a prepared batch. Only training has dropout."""
    config = model.config
    orders = masking.sample_orders(keys, config.num_tokens, order_ratio)
    tokens = generator.to_tokens(batch['bits'], config)
    tokens = tf.gather(tokens, orders, batch_dims=1)
    is_even = self.task_config.even_masks and dropout_keys is not None
    masked, ratios = masking.sample_masks(
      keys, config.num_tokens, config.token_bits, is_even
    )
    inputs = {
      'tokens': tokens,
      'labels': batch['label'],
      'orders': orders,
      'masked': masked,
      'ratios': ratios,
    }
    if 'conditioning' in batch:
      inputs['conditioning'] = batch['conditioning']
    logits = model.compute_logits(**inputs, keys=dropout_keys)
    losses = self.example_losses(inputs, logits)
    if 'is_replayed' in batch:
      assert self.replay is not None
      losses = self.replay.replace_losses(
        losses, inputs, logits, batch['is_replayed']
      )
    accuracy = masking.compute_bit_accuracy(logits, tokens, masked)
    return {'loss': losses, 'bit_accuracy': base.Mean(*accuracy)}

  def example_losses(self, labels: Any, logits: tf.Tensor) -> base.Mean:
    """Returns each example's weighted cross-entropy.

    Args:
      labels: The arguments of `Generator.compute_logits` by name, among them
        `tokens` and `masked` [B, N, K]. Bare tokens count as fully masked.
      logits: [B, N, K, 2].
    """
    if not isinstance(labels, Mapping):
      labels = {'tokens': labels, 'masked': tf.ones_like(labels, tf.bool)}
    tokens, masked = labels['tokens'], labels['masked']
    loss = masking.compute_bit_loss(logits, tokens, masked, self.visible_weight)
    return base.Mean(*loss)

  def get_metric_names(self) -> list[str]:
    return ['bit_accuracy', 'order_ratio']

  # Outputs.

  def _get_sampler(self, model: generator.Generator) -> model_lib.Model:
    if self._sampler is None:
      runtime = tensorflow.TensorFlowRuntime(self.tokenizer, model)
      config = self._get_saved_config(model)
      self._sampler = model_lib.Model(self.tokenizer, config, runtime)
    return self._sampler

  def _get_saved_config(self, model: generator.Generator) -> models.Model:
    values = {'generator': schema.to_dict(model.get_saved_config())}
    return schema.replace(self.model_config, values)

  def build_previews(self, model: generator.Generator) -> dict[str, np.ndarray]:
    labels, prompts = self._select_preview_inputs()
    captions = prompts or [self.model_config.class_names[i] for i in labels]
    return {
      f'samples_{order}': image_io.make_grid(
        self._get_sampler(model).sample(
          labels,
          seed=self.task_config.seed,
          prompts=prompts,
          order=order,
          **schema.to_dict(self.task_config.preview_sampling),
        ),
        captions=captions,
      )
      for order in model_lib.ORDERS
    }

  def _select_preview_inputs(self) -> tuple[np.ndarray, list[str] | None]:
    """Returns evenly spaced labels, or labels and captions of examples."""
    count, label_map = self.task_config.num_previews, self.classes[1]
    if not self.task_config.train_data.captions:
      indices = np.arange(count) * len(label_map) // count
      return np.take(label_map, indices), None
    source = self.validation_source
    if not source.captions:
      source = self.train_source
    assert source.captions is not None
    indices = np.arange(count) * len(source) // count
    prompts = [source.captions[index] for index in indices]
    return np.take(label_map, source.labels[indices]), prompts

  def compute_scores(self, model: generator.Generator) -> dict[str, float]:
    return self.scorer.score_model(self._get_sampler(model))

  def save_model(self, model: generator.Generator, path: Path) -> None:
    arrays = lora.merge_lora_weights(variable_io.get_variable_arrays(model))
    model_directory.write_weights(path, 'generator', arrays)
    if path not in self._paths_with_tokenizer:
      self.tokenizer.copy_weights('tokenizer', path)
      self._paths_with_tokenizer.add(path)
    model_directory.update_config(path, self._get_saved_config(model))
    model_card.write_model_card(path, self.build_provenance('generator'))
