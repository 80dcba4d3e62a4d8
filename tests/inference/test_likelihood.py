import csv
import itertools
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import official_bar
from official_bar import BarError
from official_bar.cli.main import main
from official_bar.configs.parsing import schema
from official_bar.inference import likelihood
from official_bar.weights import model_directory
from tests import fixtures

IMAGES = np.random.default_rng(0).integers(256, size=(6, 16, 16, 3), dtype='u1')


@pytest.fixture
def model(uncompiled_model):
  return uncompiled_model


def test_probabilities_of_all_token_grids_sum_to_one(tmp_path):
  path = fixtures.write_model(tmp_path, ['generator'], grid_size=2, bits=2)
  model = official_bar.load(path, xla=False)
  bits = np.reshape([*itertools.product([0, 1], repeat=8)], [-1, 4, 2])
  labels = np.tile(np.arange(4, dtype=np.int32), [len(bits), 1])

  probabilities = np.exp(model.likelihood.compute_bits_log_prob(bits, labels))

  np.testing.assert_allclose(probabilities.sum(0), 1, atol=1e-5)
  assert np.abs(probabilities[:, 0] - probabilities[:, 1]).sum() > 0.01


def test_classify_returns_the_class_of_the_highest_log_prob(model):
  log_probs = np.stack([model.log_prob(IMAGES, x) for x in model.class_names])

  assert model.classify(IMAGES) == [
    model.class_names[label] for label in log_probs.argmax(0)
  ]
  assert model.classify(IMAGES, ['dog']) == ['dog'] * 6
  np.testing.assert_allclose(
    model.log_prob(IMAGES, [0, 1, 2] * 2),
    log_probs[[0, 1, 2] * 2, range(6)],
    rtol=1e-5,
  )
  with pytest.raises(BarError, match='one for each'):
    model.log_prob(IMAGES, [0, 1])


def test_log_prob_depends_on_the_prompt(text_model):
  log_probs = text_model.log_prob(IMAGES[[0] * 3], prompts=['a', 'b', None])

  assert len(np.unique(log_probs)) == 3
  np.testing.assert_allclose(log_probs[2], text_model.log_prob(IMAGES[0]), 1e-5)


def test_plain_image_is_anomalous_despite_a_higher_likelihood():
  images = np.stack([IMAGES[0], 0 * IMAGES[0]])
  bits = np.stack([IMAGES[0, :, :6, 0] % 2, np.zeros([16, 6], np.uint8)])

  textured, plain = likelihood._compute_anomaly_scores(
    images, images, bits, log_probs=np.array([-40.0, -10.0])
  )

  assert plain > textured + 1


def test_command_reports_accuracy_and_writes_safe_cells(
  model, tmp_path, monkeypatch, capsys
):
  monkeypatch.chdir(tmp_path)
  names = ['=1+1', 'dog', 'sea lion']
  config = schema.replace(model.config, {'class_names': names})
  model_directory.write_config(fixtures.write_model(Path('model')), config)
  labels = ['=1+1', '=1+1', 'Sea_Lion', 'dog', 'dog', 'fox']
  for index, label in enumerate(labels):
    Path('data', label).mkdir(parents=True, exist_ok=True)
    Image.fromarray(IMAGES[index]).save(f'data/{label}/{index}.png')
  predicted = model.parse_labels(model.classify(IMAGES))
  is_correct = predicted[:5] == [0, 0, 2, 1, 1]

  command = ['classify', '--model=model', '--data=data']
  assert main([*command, '--output=data/a.csv']) == 1  # Inside an input.
  assert main([*command, '--output=a.csv']) == 0

  with open('a.csv', newline='') as file:
    rows = sorted(csv.DictReader(file), key=lambda x: Path(x['image']).name)
  cells = ["'=1+1", 'dog', 'sea lion']
  assert [row['class'] for row in rows] == [cells[x] for x in predicted]
  assert [row['label'] for row in rows[1:3] + rows[5:]] == [*cells[::2], '']
  stdout = capsys.readouterr().out
  assert f'Accuracy: {is_correct.mean():.1%} of the 5 images' in stdout
  assert stdout.count('is likelier') == (~is_correct).sum() > 0
