import contextlib
import functools
import types

import pytest

from official_bar.recipes import (
  api,
  base,
  fit_report,
  stages,
  time_budget,
)
from official_bar.training import launch
from official_bar.utils import hardware
from tests.recipes import simulation


@contextlib.contextmanager
def _simulate_training(model_path, writes_tokens=False):
  trainer = simulation.SimulatedTrainer(model_path)
  clock = types.SimpleNamespace(monotonic=lambda: trainer.time)

  def write_report(directory, *_):
    (directory / 'report.txt').write_text(f'step {trainer.step}')

  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(launch, 'run', trainer.run)
    patch.setattr(fit_report, 'write_report', write_report)
    patch.setattr(hardware, 'measure_flops', lambda: 1e10)
    for module in api, stages, time_budget:
      patch.setattr(module, 'time', clock)
    if not writes_tokens:
      patch.setattr(base, 'ensure_token_cache', lambda _, data, *__: data.spec)
    yield trainer


@pytest.fixture(scope='session')
def simulate_training(model_path):
  """A context manager, for tests that Hypothesis runs many times."""
  return functools.partial(_simulate_training, model_path)


@pytest.fixture
def trainer(simulate_training):
  with simulate_training() as trainer:
    yield trainer
