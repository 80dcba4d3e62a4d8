import logging
import os

import hypothesis
import pytest

import official_bar  # noqa: F401  Sets TensorFlow's environment first.

# Tests reach no host but Hugging Face.
os.environ['NO_GCE_CHECK'] = 'true'
os.environ['WANDB_MODE'] = 'offline'
os.environ['WANDB_ERROR_REPORTING'] = 'false'

# Tiny models spend their time compiling, so LLVM skips its optimization passes.
os.environ['XLA_FLAGS'] = '--xla_backend_optimization_level=0'

hypothesis.settings.register_profile(
  'quick',
  derandomize=True,
  deadline=None,
  max_examples=25,
  database=None,
  phases=['explicit', 'generate'],  # Shrinking takes minutes here.
)
hypothesis.settings.load_profile('quick')

pytest_plugins = ['tests.training.fixtures']


def pytest_configure():
  import tensorflow as tf

  # Two logical CPUs, for mirrored strategies. It must precede the first op.
  tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices('CPU')[0],
    [tf.config.LogicalDeviceConfiguration()] * 2,
  )


@pytest.fixture(scope='session', autouse=True)
def _isolate_cache(tmp_path_factory):
  """Keeps converted models and indexes out of the user's cache."""
  from huggingface_hub import constants

  os.environ['HF_HOME'] = constants.HF_HOME  # It too follows XDG_CACHE_HOME.
  os.environ['XDG_CACHE_HOME'] = str(tmp_path_factory.mktemp('cache'))


@pytest.fixture(autouse=True)
def _reset_logging():
  """Undoes what a call of `main` does to this process's logging."""
  yield
  logger = logging.getLogger('official_bar')
  logger.handlers, logger.propagate = [], True
  logger.setLevel(logging.NOTSET)


@pytest.fixture(scope='session')
def model_path(tmp_path_factory):
  from tests import fixtures

  return fixtures.write_model(tmp_path_factory.mktemp('model'))


@pytest.fixture(scope='session')
def parts(tmp_path_factory):
  """Small random pretrained files, by their name in `task.pretrained`."""
  from tests import synthetic_parts

  root = tmp_path_factory.mktemp('parts')
  return {
    'siglip': synthetic_parts.write_siglip(root / 'siglip', 16, 2, 2, 24, 8, 4),
    'vgg': synthetic_parts.write_vgg(root / 'vgg'),
    'convnext': synthetic_parts.write_convnext(
      root / 'convnext', [4] * 4, [1] * 4
    ),
    'dino': synthetic_parts.write_dino(root / 'dino', 64, 1, 6),
  }


@pytest.fixture(scope='session')
def text_model_path(tmp_path_factory):
  """A model with text conditioning, augmentation labels and RGBA images."""
  from official_bar.configs import models
  from official_bar.data import text_encoder
  from official_bar.weights import model_directory, variable_io
  from tests import fixtures

  path = tmp_path_factory.mktemp('text_model')
  networks = {
    'generator': fixtures.make_tiny_generator(
      num_layers=1,
      text_encoder=text_encoder.DEFAULT_ENCODER,
      text_width=text_encoder.EMBEDDING_SIZE,
      augmentation_width=3,
    ),
    'tokenizer': fixtures.make_tiny_tokenizer(channels=4),
  }
  for part, network in networks.items():
    arrays = variable_io.get_variable_arrays(network)
    model_directory.write_weights(path, part, arrays)
  configs = {part: network.config for part, network in networks.items()}
  config = models.Model(class_names=fixtures.CLASS_NAMES, **configs)
  model_directory.write_config(path, config)
  return path
