"""Tiny models, with random weights: fresh gates are zero and hide bugs."""

import pathlib

import numpy as np
import tensorflow as tf

from official_bar.configs import models
from official_bar.modeling import generator, layers, masking, random, tokenizer
from official_bar.utils import hardware
from official_bar.weights import model_directory, variable_io

REFERENCE = pathlib.Path(__file__).parent / 'reference'
CLASS_NAMES = ['cat', 'dog', 'sea lion']
H100 = hardware.Device('GPU', 80e9, has_bfloat16=True)


def make_generator_config(**changes):
  defaults = {
    'width': 16,
    'num_layers': 2,
    'num_heads': 2,
    'grid_size': 4,
    'bits': 6,
    'num_classes': len(CLASS_NAMES),
    'num_class_tokens': 2,
    'head': models.BitHead(width=16, num_layers=1),
  }
  return models.Generator(**{**defaults, **changes})


def make_tokenizer_config(**changes):
  stack = {'width': 16, 'num_layers': 1, 'num_heads': 2, 'mlp_width': 24}
  defaults = {
    'image_size': 16,
    'patch_size': 4,
    'bits': 6,
    'position_grid': 4,
    'encoder': models.ViT(**stack),
    'decoder': models.ViT(**stack),
    'align_layer': None,
  }
  return models.Tokenizer(**{**defaults, **changes})


def randomize_weights(layer, seed=0):
  rng = np.random.default_rng(seed)
  for name, variable in layers.get_named_weights(layer).items():
    mean = 1.0 if name.endswith(('/scale', '/text_scale')) else 0.0
    variable.assign(rng.normal(mean, 0.2, variable.shape).astype(np.float32))
  return layer


def make_tiny_generator(seed=0, **changes):
  return randomize_weights(
    generator.build_generator(make_generator_config(**changes)), seed
  )


def make_tiny_tokenizer(seed=0, **changes):
  return randomize_weights(
    tokenizer.Tokenizer(make_tokenizer_config(**changes)), seed
  )


def make_generator_inputs(config, seed=0, batch_size=3):
  """Returns random positional arguments of `Generator.compute_logits`."""
  keys = random.make_keys(seed, tf.range(batch_size))
  shape = [config.num_tokens, config.token_bits]
  tokens = tf.cast(random.uniform(keys, shape) < 0.5, tf.int32)
  labels = tf.range(batch_size) % config.num_classes
  orders = random.permutation(keys, config.num_tokens)
  return tokens, labels, orders, *masking.sample_masks(keys, *shape)


def write_model(path, parts=model_directory.PARTS, seed=0, **generator_changes):
  """Writes a model directory that generates 16 px images of `CLASS_NAMES`."""
  networks = {
    'generator': make_tiny_generator(seed, **generator_changes),
    'tokenizer': make_tiny_tokenizer(seed),
  }
  for part in parts:
    model_directory.write_weights(
      path, part, variable_io.get_variable_arrays(networks[part])
    )
  config = models.Model(
    class_names=CLASS_NAMES, **{part: networks[part].config for part in parts}
  )
  model_directory.write_config(path, config)
  return path
