import shutil
from pathlib import Path

import numpy as np
import pytest

from official_bar.configs.parsing import schema
from official_bar.weights import model_card, model_directory, provenance

V1_MODEL = Path(__file__).parents[1] / 'stored/v1_extended/finetune/model'


def make_provenance(generator_steps, terms=()):
  records = [
    provenance.Record(action='train', part='tokenizer', steps=5),
    provenance.Record(action='train', part='generator', steps=generator_steps),
  ]
  return provenance.Provenance(records=records, terms=['Some terms.', *terms])


@pytest.fixture
def path(model_path, tmp_path):
  path = shutil.copytree(model_path, tmp_path / 'model')
  model_card.write_model_card(path, make_provenance(10))
  return path


def test_unedited_card_is_regenerated(path):
  model_card.add_sample_grid(path, np.zeros((4, 4, 3), np.uint8))
  model_card.write_model_card(path, make_provenance(20))

  text = (path / 'README.md').read_text()
  assert '(samples.png)' in text and '20 steps' in text
  assert '10 steps' not in text
  assert provenance.read_provenance(path) == make_provenance(20)


@pytest.mark.parametrize('newline', [b'\n', b'\r\n'])
def test_edits_survive_and_the_history_stays_current(path, newline):
  card = path / 'README.md'
  edited = card.read_bytes().replace(b'# A BAR model', b'# Caf\xe9 icons')
  card.write_bytes((edited + b'- CC BY-NC 4.0').replace(b'\n', newline))

  for steps in 20, 30:
    model_card.write_model_card(path, make_provenance(steps, ['More terms.']))

  lines = card.read_bytes().splitlines()
  assert b'# Caf\xe9 icons' in lines
  assert lines[-3:] == [b'- Some terms.', b'- More terms.', b'- CC BY-NC 4.0']
  assert [x.split()[5] for x in lines if x.startswith(b'1. ')] == [b'5', b'30']


def test_rewritten_card_gains_the_history_once(path):
  (path / 'README.md').write_text('My own text.')

  for steps in 20, 30:
    model_card.write_model_card(path, make_provenance(steps))

  text = (path / 'README.md').read_text()
  assert text.startswith('My own text.\n') and text.count('steps') == 1
  assert '30 steps' in text


def test_version_1_sentences_become_records(tmp_path):
  path = shutil.copytree(V1_MODEL, tmp_path / 'model')

  history = provenance.read_provenance(path)
  model_card.write_model_card(path, history.at_step(4))

  assert [(x.action, x.part, x.steps, x.rank) for x in history.records] == [
    ('train', 'tokenizer', 4, None),
    ('train', 'generator', 2, None),
    ('finetune', 'generator', 2, 2),
  ]
  assert history.select_part('tokenizer').records == history.records[:1]
  text = (path / 'README.md').read_text()
  assert text.count('\n1. ') == 3 and 'Fine-tuned the generator for 4' in text


def test_equal_training_runs_are_both_listed():
  history = make_provenance(10).select_part('generator') + provenance.UNKNOWN

  actions = [record.action for record in (history + history).records]

  assert actions == ['train', 'unknown', 'train']


def test_card_names_the_text_encoder_and_custom_classes(path):
  generator = {'text_encoder': 'a/b@c', 'text_width': 4, 'head_class': 'MyHead'}
  changes = {'generator': generator, 'tokenizer': {'channels': 4}}
  config = schema.replace(model_directory.read_config(path), changes)

  text = model_card.format_body(config, provenance.UNKNOWN)

  assert 'takes prompts' in text and 'RGBA' in text and 'MyHead' in text
