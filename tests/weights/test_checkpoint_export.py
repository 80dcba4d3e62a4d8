import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

import official_bar
from official_bar import BarError
from official_bar.weights import model_directory

KERNEL = 'head/logits/kernel'


@pytest.fixture
def run(finished, tmp_path):
  return shutil.copytree(finished, tmp_path / 'run')


def negate_tokenizer_array(run, name):
  weights = safetensors.numpy.load_file(run / 'model/tokenizer.safetensors')
  weights[name] *= -1
  model_directory.write_weights(run / 'model', 'tokenizer', weights)
  return weights[name]


@pytest.mark.parametrize(('name', 'step'), [('ckpt-2', 2), ('ckpt-4.index', 4)])
def test_checkpoint_opens_with_its_ema_weights(finished, name, step):
  model = official_bar.load(f'{finished}/{name}')

  key = f'ema/average/{KERNEL}'.replace('/', '.S')
  expected = tf.train.load_variable(
    f'{finished}/ckpt-{step}', f'state/{key}/.ATTRIBUTES/VARIABLE_VALUE'
  )
  actual = model.directory.read('generator', KERNEL)
  np.testing.assert_array_equal(actual, expected)
  assert model.fingerprint() != official_bar.load(finished).fingerprint()
  card = (model.directory.path / 'README.md').read_text()
  assert f'for {step} steps' in card and 'for 6 steps' not in card


def test_best_is_the_retained_checkpoint_with_the_lowest_loss(run):
  losses = {1: 0.0, 2: float('nan'), 4: 0.5, 6: 0.7}
  lines = [json.dumps({'step': k, 'loss': v}) + '\n' for k, v in losses.items()]
  lines.insert(1, '{"step": 2, "lo\n')  # A full disk truncated it.
  (run / 'validation/metrics.jsonl').write_text(''.join(lines))

  best, fourth = (official_bar.load(run / x) for x in ('best', 'ckpt-4'))

  assert best.fingerprint() == fourth.fingerprint()
  with pytest.raises(BarError, match='keeps the steps 2, 4, 6, and not 1'):
    official_bar.load(run / 'ckpt-1')


def test_checkpoint_uses_the_tokenizer_of_its_run(finished, run):
  official_bar.load(finished / 'ckpt-2')
  expected = negate_tokenizer_array(run, 'decoder/positions')

  directory = official_bar.load(run / 'ckpt-2').directory

  actual = directory.read('tokenizer', 'decoder/positions')
  np.testing.assert_array_equal(actual, expected)
  negate_tokenizer_array(run, 'encoder/to_latents/kernel')
  with pytest.raises(BarError, match='another encoder'):
    official_bar.load(run / 'ckpt-2')


def test_model_directory_of_a_run_has_no_local_path(finished, images):
  texts = {
    name: Path(finished, 'model', name).read_text()
    for name in ('README.md', 'origin.json', 'config.yaml')
  }

  for expected in 'sea lion', 'the generator for 6 steps', 'unrecorded origin':
    assert expected in texts['README.md']
  assert not any(images.parent.name in text for text in texts.values())
