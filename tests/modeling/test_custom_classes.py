"""User-defined heads, blocks and networks, including those of `examples/`."""

import pathlib

import numpy as np
import pytest

import official_bar
from official_bar.cli.main import main
from official_bar.modeling import (
  bit_head,
  custom_classes,
  layers,
  tokenizer,
)
from official_bar.modeling import generator as generator_lib
from official_bar.utils import user_modules
from official_bar.utils.errors import BarError
from official_bar.weights import model_directory
from tests import fixtures
from tests.training import runs

EXAMPLES = pathlib.Path(__file__).parents[2] / 'examples'
CLASSES = {'head_class': 'PairwiseHead', 'block_class': 'SquaredReluBlock'}


class NegatedHead(bit_head.BitHead):
  def call(self, bits, modulations):
    return -super().call(bits, modulations)


class NegatedNorm(layers.RMSNorm):
  def call(self, x):
    return -super().call(x)


class NegatedGenerator(generator_lib.Generator):
  def __init__(self, config, remat=False):
    super().__init__(config, remat)
    self.backbone.norm = NegatedNorm('backbone/norm', config.width)


class NegatedDecoder(tokenizer.Decoder):
  def call(self, codes):
    return super().call(-codes)


@pytest.fixture(scope='module', autouse=True)
def _import_examples():
  for name in 'custom_head.py', 'custom_block.py':
    user_modules.import_user_module(str(EXAMPLES / name))


def test_example_classes_train_and_sample(images, model_path, tmp_path):
  runs.train(
    tmp_path / 'run',
    *runs.get_generator_arguments(images, model_path),
    *(f'task.model.{key}={name}' for key, name in CLASSES.items()),
    'trainer.train_steps=3',
  )

  network = model_directory.ModelDirectory(tmp_path / 'run').load_generator()
  assert type(network.backbone.blocks[0]).__name__ == 'SquaredReluBlock'
  assert np.any(network.head.pairwise.kernel)
  assert official_bar.load(tmp_path / 'run', xla=False).sample([0]).shape == (
    1,
    16,
    16,
    3,
  )


@pytest.mark.parametrize(
  'classes', [CLASSES, {'generator_class': 'NegatedGenerator'}]
)
def test_greedy_samples_follow_custom_classes(classes, tmp_path):
  network = fixtures.make_tiny_generator(**classes)
  model = official_bar.load(
    fixtures.write_model(tmp_path, **classes), xla=False
  )

  bits = model.sample_bits(
    [1], guidance_scale=1, temperature=0, tokens_allocation=[6]
  )

  logits = network({'tokens': bits, 'labels': np.int32([1])})
  np.testing.assert_array_equal(np.argmax(logits, -1), bits)


def test_class_that_is_not_imported_is_rejected_by_name(
  tmp_path, monkeypatch, capsys
):
  path = fixtures.write_model(tmp_path / 'model', head_class='NegatedHead')
  monkeypatch.setattr(custom_classes, '_subclasses', {})

  status = main(['sample', f'--model={path}', f'--output={tmp_path}/a.png'])

  stderr = capsys.readouterr().err
  assert status and "'NegatedHead'" in stderr and '--import' in stderr


def test_saved_config_names_assigned_head_and_decoder():
  network, autoencoder = (
    fixtures.make_tiny_generator(),
    fixtures.make_tiny_tokenizer(),
  )
  network.head = NegatedHead(network.config)
  autoencoder.decoder = NegatedDecoder(autoencoder.config)

  assert network.get_saved_config().custom_classes == ['NegatedHead']
  config = autoencoder.get_saved_config()
  assert type(tokenizer.build_decoder(config)) is NegatedDecoder


def test_layer_that_config_cannot_describe_is_rejected():
  network = fixtures.make_tiny_generator()
  network.backbone.norm = NegatedNorm('backbone/norm', 16)

  with pytest.raises(BarError, match='backbone/norm has the class NegatedNorm'):
    network.get_saved_config()


def test_warm_start_rejects_dropping_custom_class(generator, tmp_path, capsys):
  base = fixtures.write_model(
    tmp_path / 'base',
    num_layers=1,
    num_class_tokens=1,
    head_class='NegatedHead',
  )

  runs.train(
    tmp_path / 'run', *generator, f'task.init_checkpoint={base}', status=1
  )

  assert 'task.model.head_class=NegatedHead' in capsys.readouterr().err


def test_compute_logits_override_is_rejected():
  class ScaledGenerator(generator_lib.Generator):
    def compute_logits(self, *args, **kwargs):
      return 2 * super().compute_logits(*args, **kwargs)

  with pytest.raises(BarError, match='ScaledGenerator overrides'):
    ScaledGenerator(fixtures.make_generator_config())
