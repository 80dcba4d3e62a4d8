"""Random tokenizers, token data and trainers for the benchmarks."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import official_bar  # noqa: F401  Sets TensorFlow's environment.

# isort: split
from official.core import task_factory

from official_bar import registry_imports  # noqa: F401
from official_bar.configs import models, presets, settings
from official_bar.configs.parsing import schema
from official_bar.modeling import generator, tokenizer
from official_bar.training import distribution, trainer
from official_bar.weights import model_directory, variable_io

_TINY_VIT = models.ViT(width=16, num_layers=1, num_heads=2, mlp_width=16)


def write_tokenizer(
  path: Path, encoder: models.ViT, **fields: Any
) -> models.Tokenizer:
  """Writes a random tokenizer with a tiny decoder, and returns its config.

  Args:
    path: The model directory to write.
    encoder: The encoder's config.
    **fields: Other fields of `models.Tokenizer`.
  """
  config = models.Tokenizer(
    encoder=encoder, decoder=_TINY_VIT, align_layer=None, **fields
  )
  arrays = variable_io.get_variable_arrays(tokenizer.Tokenizer(config))
  model_directory.write_weights(path, 'tokenizer', arrays)
  model_directory.write_config(path, models.Model(tokenizer=config))
  return config


def build_model_config(name: str) -> models.Model:
  """Returns the released generator `name`, with 1,000 classes."""
  config, sampling, _ = presets.GENERATORS[name]
  return models.Model(
    class_names=list(map(str, range(1000))),
    generator=schema.replace(config, {'num_classes': 1000}),
    sampling=sampling,
  )


def write_zero_generator(path: Path, name: str) -> None:
  """Writes to `path` the released generator `name`, with weights of zero."""
  config = build_model_config(name)
  shapes = variable_io.get_variable_shapes(
    lambda: generator.Generator(config.generator)
  )
  zeros = {key: np.zeros(shape, np.float32) for key, shape in shapes.items()}
  model_directory.write_weights(path, 'generator', zeros)
  model_directory.write_config(path, config)


def write_token_data(root: Path, config: models.Generator) -> None:
  """Writes to `root` a tokenizer, and tokens that suit `config`."""
  write_tokenizer(
    root / 'tokenizer',
    _TINY_VIT,
    image_size=16 * config.grid_size,
    bits=config.bits,
  )
  rng = np.random.default_rng(0)
  bit_count = config.grid_size**2 * config.bits
  for index in range(2000):
    path = root / 'tokens' / 'train' / f'class {index // 2}' / f'{index}.npz'
    path.parent.mkdir(parents=True, exist_ok=True)
    bits = rng.integers(0, 2, (2, bit_count), bool)
    np.savez(path, tokens=bits[0], tokens_flip=bits[1])
  metadata = json.dumps({'token_size': config.bits})
  (root / 'tokens' / 'metadata.json').write_text(metadata)


def build_trainer(
  root: Path,
  experiment: str,
  batch_size: int,
  dtype: str,
  overrides: Sequence[str] = (),
) -> trainer.Trainer:
  """Returns a trainer of `experiment` on random inputs.

  Args:
    root: The directory to write the inputs to.
    experiment: A released generator or tokenizer experiment.
    batch_size: The batch and micro-batch size. 0 keeps the experiment's.
    dtype: The dtype of matmuls.
    overrides: Further `KEY=VALUE` overrides.
  """
  values: dict[str, Any] = {
    'runtime.mixed_precision_dtype': dtype,
    'runtime.distribution_strategy': 'one_device',
  }
  if experiment in presets.GENERATORS:
    write_token_data(root, presets.GENERATORS[experiment].generator)
    values['task.tokenizer'] = root / 'tokenizer'
    values['task.train_data.input_path'] = root / 'tokens'
  else:
    from benchmarks import tokenizer_step

    overrides = [*tokenizer_step.write_inputs(root, tiny=False), *overrides]
  if batch_size:
    values['task.train_data.global_batch_size'] = batch_size
    values['trainer.per_device_batch_size'] = batch_size
  if any(override.startswith('task.rank') for override in overrides):
    # LoRA needs a base model, which no benchmark loads.
    values['task.init_checkpoint'] = root / 'tokenizer'
  config = settings.resolve(experiment, overrides=[values, *overrides])
  task = task_factory.get_task(config.task)
  with distribution.make_strategy(config.runtime).scope():
    return trainer.Trainer(config, task, task.build_model())
