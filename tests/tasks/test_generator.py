"""Captions and augmentation labels, through training runs."""

import zlib

import numpy as np
import pytest

from official_bar.data import text_encoder
from official_bar.tasks import caption_embeddings
from official_bar.weights import model_directory
from tests import fixtures
from tests.training import runs

PREFIX = 'backbone/input/conditioning/'


class HashEncoder:
  """Gives each text its own random embedding, and records the calls."""

  width = text_encoder.EMBEDDING_SIZE

  def __init__(self):
    self.texts = []

  def encode(self, texts):
    self.texts += texts
    embeddings = [
      np.random.default_rng(zlib.crc32(text.encode())).normal(size=self.width)
      * bool(text)
      for text in texts
    ]
    return np.float32(embeddings) / self.width**0.5


@pytest.fixture
def encoder(monkeypatch):
  encoder = HashEncoder()
  monkeypatch.setattr(text_encoder, 'load_encoder', lambda *_: encoder)
  return encoder


@pytest.fixture(scope='module')
def caption_arguments(generator, tmp_path_factory):
  root = runs.write_images(tmp_path_factory.mktemp('captioned'))
  for path in root.glob('*/*.png'):
    if path.stem != '0':
      path.with_suffix('.txt').write_text(f'{path.parent.name} {path.stem}')
  return [
    *generator,
    f'task.train_data.input_path={root}',
    'task.train_data.captions=true',
    'task.augmentation_labels=true',
  ]


def test_caption_embeddings_are_deduplicated_and_cached(
  encoder, tmp_path, monkeypatch
):
  monkeypatch.setattr(caption_embeddings, '_SHARD_SIZE', 2)
  captions, indices = ['a', 'b', '', 'a', 'c', 'd', 'b'], np.array([6, 2, 5, 3])
  expected = HashEncoder().encode([captions[i] for i in indices])

  for _ in range(2):
    table = caption_embeddings.CaptionEmbeddings(captions, 'x', str(tmp_path))
    np.testing.assert_array_equal(table.get_rows(indices), expected)

  assert sorted(encoder.texts) == ['', 'a', 'b', 'c', 'd']


def test_lora_run_adds_text_and_augmentation_labels(
  caption_arguments, encoder, tmp_path
):
  runs.train(
    tmp_path, *caption_arguments, 'task.rank=2', 'trainer.train_steps=3'
  )

  directory = model_directory.ModelDirectory(tmp_path)
  config = directory.generator_config
  assert config.text_encoder == text_encoder.DEFAULT_ENCODER
  assert (config.text_width, config.augmentation_width) == (384, 3)
  text, augmentation, mean, scale = (
    directory.read('generator', PREFIX + name)
    for name in ('text', 'augmentation', 'text_mean', 'text_scale')
  )
  assert text.any(1).all()
  assert augmentation.any(1).tolist() == [True, False, False]  # Only flips.
  assert 0.1 < np.linalg.norm(mean) < 0.4 and 0.9 < scale[0] < 1.05


@pytest.mark.slow
def test_caption_run_resumes_exactly_with_accumulation_and_xla(
  caption_arguments, encoder, tmp_path
):
  arguments = [
    *caption_arguments,
    'trainer.per_device_batch_size=4',
    'runtime.enable_xla=true',
  ]
  straight, resumed = tmp_path / 'straight', tmp_path / 'resumed'
  previews = 'trainer.preview_interval=6', 'task.num_previews=2'
  runs.train(straight, *arguments, *previews, mode='train_and_eval')

  runs.train(resumed, *arguments, 'trainer.early_stop_steps=3')
  runs.train(resumed, *arguments)

  runs.assert_states_equal(runs.read_state(straight), runs.read_state(resumed))
  assert list(straight.glob('previews/samples_raster*.png'))


def test_warm_start_rejects_dropping_conditioning(generator, tmp_path, capsys):
  base = fixtures.write_model(
    tmp_path / 'base', num_layers=1, num_class_tokens=1, augmentation_width=3
  )

  runs.train(
    tmp_path / 'run', *generator, f'task.init_checkpoint={base}', status=1
  )

  assert 'task.model.augmentation_width=3' in capsys.readouterr().err
