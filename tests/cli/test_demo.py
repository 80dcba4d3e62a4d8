import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import official_bar
from official_bar.cli.main import main
from tests import judge
from tests.recipes import simulation


def test_demo_writes_a_model_a_grid_and_one_export(tmp_path, capsys):
  assert main(['demo', f'--output={tmp_path}', '--steps=2']) == 0

  assert 'bar sample' in capsys.readouterr().out
  assert official_bar.load(tmp_path).class_names[:2] == [
    'T-shirt/top',
    'Trouser',
  ]
  assert Image.open(tmp_path / 'samples.png').width >= 10 * 28
  assert tf.saved_model.contains_saved_model(tmp_path / 'saved_model' / '1')
  expected = simulation.read_files(tmp_path)
  assert main(['demo', f'--output={tmp_path}', '--steps=2']) == 0
  assert simulation.read_files(tmp_path) == expected


@pytest.mark.slow
def test_full_demo_samples_the_requested_classes(tmp_path):
  command = [
    sys.executable,
    '-m',
    'official_bar',
    'demo',
    f'--output={tmp_path}',
  ]
  subprocess.run(command, check=True, env=os.environ | {'XLA_FLAGS': ''})

  labels = np.arange(1000) % 10
  images = official_bar.load(tmp_path).sample(labels)

  assert judge.DemoClassifier().compute_accuracy(images, labels) >= 90
  assert len(np.unique(images, axis=0)) == 1000
