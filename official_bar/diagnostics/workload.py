"""Trains and samples a small model on one configuration of devices.

`doctor` runs this module as a process for each configuration:

    python -m official_bar.diagnostics.workload DIRECTORY DTYPE [KEY=VALUE ...]

The model and the data are the same in every process, so results are comparable.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

import official_bar
from official_bar import registry_imports  # noqa: F401
from official_bar.configs import models, settings
from official_bar.configs.parsing import schema
from official_bar.modeling import generator, layers, tokenizer
from official_bar.training import distribution, launch
from official_bar.weights import model_directory, variable_io

_CLASS_NAMES = ['red', 'green', 'blue']
_IMAGE_COUNT = 48
_TRAIN_STEPS = 8
_VIT = models.ViT(width=32, num_layers=2, num_heads=2, mlp_width=64)
_TOKENIZER = models.Tokenizer(
  image_size=16,
  patch_size=8,
  bits=8,
  position_grid=2,
  encoder=_VIT,
  decoder=_VIT,
  align_layer=None,
)
_GENERATOR = models.Generator(
  width=32,
  num_layers=2,
  num_heads=2,
  grid_size=2,
  bits=8,
  num_classes=len(_CLASS_NAMES),
  num_class_tokens=4,
  head=models.BitHead(width=32, num_layers=1),
)


def write_model(path: Path) -> None:
  """Writes a model with random weights. Gates of zero would hide errors."""
  rng = np.random.default_rng(0)
  for part, build in (
    ('generator', lambda: generator.Generator(_GENERATOR)),
    ('tokenizer', lambda: tokenizer.Tokenizer(_TOKENIZER)),
  ):
    arrays = {
      name: rng.normal(name.endswith('/scale'), 0.15, shape).astype(np.float32)
      for name, shape in variable_io.get_variable_shapes(build).items()
    }
    model_directory.write_weights(path, part, arrays)
  config = models.Model(
    class_names=_CLASS_NAMES, generator=_GENERATOR, tokenizer=_TOKENIZER
  )
  model_directory.write_config(path, config)


def write_images(directory: Path) -> np.ndarray:
  """Writes a class directory of noisy images per color. Returns the images."""
  size = _TOKENIZER.image_size
  rng = np.random.default_rng(0)
  images = rng.integers(128, size=(_IMAGE_COUNT, size, size, 3), dtype=np.uint8)
  for index, image in enumerate(images):
    label = index % len(_CLASS_NAMES)
    image[..., label] += 127
    (directory / _CLASS_NAMES[label]).mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(
      directory / _CLASS_NAMES[label] / f'{index}.png'
    )
  return images


def read_generator_weights(path: Path) -> np.ndarray:
  """Returns all weights of the generator at `path` as one vector."""
  with tf.device('CPU'):
    network = model_directory.ModelDirectory(path).load_generator()
  weights = layers.get_named_weights(network)
  return np.concatenate([np.ravel(weights[name]) for name in sorted(weights)])


def run_workload(directory: Path, dtype: str, overrides: Sequence[str]) -> None:
  """Trains, samples, encodes and decodes, and saves the results.

  Args:
    directory: An empty directory, for the inputs, the run and the results.
    dtype: The dtype of matmuls.
    overrides: `KEY=VALUE` overrides that select the devices.
  """
  model_path, run_path = directory / 'initial', directory / 'run'
  recipe = {
    'task.model': schema.to_dict(_GENERATOR),
    'task.tokenizer': model_path,
    'task.init_checkpoint': model_path,
    'task.train_data.input_path': directory / 'images',
    'trainer.train_steps': _TRAIN_STEPS,
    'trainer.preview_interval': None,
    'trainer.optimizer_config.learning_rate.warmup_steps': 1,
    'runtime.mixed_precision_dtype': dtype,
  }
  config = settings.resolve('bar_demo', overrides=[recipe, *overrides])
  distribution.configure_devices(config.runtime)
  write_model(model_path)
  images = write_images(directory / 'images')
  result = launch.run('bar_demo', config, run_path, description='Training')

  initial, trained = map(read_generator_weights, (model_path, run_path))
  # The initial weights are sampled, as they are equal in all processes.
  model = official_bar.load(model_path, config.runtime.enable_xla, dtype)
  replicas = [
    official_bar.Model(model.directory, dtype=dtype, device_name=name)
    for name in model.runtime.list_replica_devices()[1:]
  ]
  labels = np.arange(64) % len(_CLASS_NAMES)
  # At a low temperature, the bits follow the logits and not the noise.
  sampled_bits = [
    replica.sample_bits(labels, temperature=0.2)
    for replica in (model, *replicas)
  ]
  rng = np.random.default_rng(0)
  bits = rng.integers(2, size=(8, _TOKENIZER.grid_size**2, _TOKENIZER.bits))
  np.savez(
    directory / 'results.npz',
    loss=result.metrics['loss'],
    update=trained - initial,
    sampled_bits=sampled_bits,
    encoded_bits=model.encode(images),
    pixels=model.decode(bits),
  )


if __name__ == '__main__':
  run_workload(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
