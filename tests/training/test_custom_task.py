"""Custom tasks, from `examples/`, through `train.py`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import tf_keras
from official.core import exp_factory

from official_bar.cli.main import main
from official_bar.utils import user_modules
from tests.training import runs

EXAMPLES = Path(__file__).parents[2] / 'examples'
SMOOTHED = f'--import={EXAMPLES}/smoothed.py', '--experiment=bar_demo_smoothed'
CLASSIFIER = f'--import={EXAMPLES}/classifier.py', '--experiment=classifier'


@pytest.fixture(autouse=True)
def _forget_imports(monkeypatch):
  registered = dict(exp_factory._REGISTERED_CONFIGS)
  monkeypatch.setattr(exp_factory, '_REGISTERED_CONFIGS', registered)
  monkeypatch.setattr(sys, 'path', [*sys.path])
  monkeypatch.setattr(user_modules, '_imported_files', [])
  yield
  for name in 'smoothed', 'classifier':
    sys.modules.pop(name, None)


def test_overridden_loss_changes_update(generator, finished, tmp_path):
  arguments = [*generator, *SMOOTHED, runs.EMA, 'trainer.early_stop_steps=2']

  runs.train(tmp_path, *arguments, 'task.smoothing=0.4')

  smoothed, plain = runs.read_state(tmp_path), runs.read_state(finished, 2)
  name = 'optimizers/model/m/head/logits/kernel'
  assert not np.allclose(smoothed[name], plain[name], rtol=0.1)
  [record] = json.loads((tmp_path / 'starts.jsonl').read_text())['imports']
  assert record['path'] == str(EXAMPLES / 'smoothed.py')
  assert (tmp_path / record['copy']).read_text() == Path(
    record['path']
  ).read_text()


def test_custom_model_learns_and_resumes_exactly(tmp_path):
  arguments = [*CLASSIFIER, 'trainer.train_steps=60', 'runtime.enable_xla=off']
  uninterrupted = runs.train(tmp_path / 'a', *arguments, mode='train_and_eval')
  runs.train(tmp_path / 'b', *arguments, 'trainer.early_stop_steps=9')
  resumed = runs.train(tmp_path / 'b', *arguments)

  runs.assert_states_equal(
    runs.read_state(uninterrupted), runs.read_state(resumed)
  )
  assert (
    runs.read_evaluations(uninterrupted)[-1]['accuracy'] > 0.5
  )  # Chance is 0.1.
  saved = tf_keras.models.load_model(
    uninterrupted / 'model' / 'classifier.keras'
  )
  np.testing.assert_array_equal(
    saved.get_layer('logits').kernel,
    runs.read_state(uninterrupted)['model/logits/kernel'],
  )


@pytest.mark.parametrize(
  ('arguments', 'expected'),
  [
    ([*SMOOTHED, 'task.smoothing=0.2'], 'smoothing: 0.2'),
    ([*CLASSIFIER, 'task.width=2'], f'Parameters: {2353 * 2 + 30:,}'),
  ],
)
def test_dry_run_describes_custom_task(arguments, expected, capsys):
  assert main(['train', *arguments, '--dry_run']) == 0

  assert expected in capsys.readouterr().out


def test_import_finds_module_in_working_directory(monkeypatch, capsys):
  monkeypatch.chdir(EXAMPLES)

  assert main(['train', '--import=classifier', '--list_experiments']) == 0

  assert 'A small classifier' in capsys.readouterr().out


@pytest.mark.parametrize(
  ('argument', 'message'),
  [
    ('--import=absent.py', 'absent.py'),
    ('--import=json.py', 'Rename json.py'),
    ('--experiment=classifier', '--import the file'),
  ],
)
def test_invalid_import_gives_error(
  argument, message, tmp_path, monkeypatch, capsys
):
  monkeypatch.chdir(tmp_path)
  Path('json.py').touch()

  assert main(['train', argument]) == 1

  assert message in capsys.readouterr().err
