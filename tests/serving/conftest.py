import contextlib
import threading
import time

import pytest

from official_bar.configs.parsing import schema
from official_bar.serving import app
from official_bar.weights import model_directory
from tests import fixtures

CLASS_NAMES = ['cat', '<img src=x onerror="document.title=1">', "it's, ${odd}"]
TIMEOUT_SECONDS = 90


def wait_until(condition):
  deadline = time.monotonic() + TIMEOUT_SECONDS
  while not condition():
    assert time.monotonic() < deadline, 'The condition did not become true.'
    time.sleep(0.01)


def write_named_model(path, class_names, seed=0, **config_changes):
  fixtures.write_model(path, seed=seed)
  changes = {'class_names': class_names, **config_changes}
  config = schema.replace(model_directory.read_config(path), changes)
  model_directory.write_config(path, config)
  return path


@contextlib.contextmanager
def run_server(model, **options):
  """Yields an `app.Server` that runs in a thread of this process."""
  with app.open_server(str(model), **options) as server:
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
      wait_until(lambda: server.http_server.started or not thread.is_alive())
      yield server
    finally:
      server.http_server.should_exit = True
      thread.join(TIMEOUT_SECONDS)
      assert not thread.is_alive(), 'The server did not shut down.'


class SamplingGate:
  """Holds each batch of a model until the test lets it through."""

  def __init__(self, model, monkeypatch):
    self.batch_sizes = []
    self._permits = threading.Semaphore(0)
    sample_bits = model.sample_bits

    def wait_and_sample(labels, *arguments, **options):
      self.batch_sizes.append(len(labels))
      assert self._permits.acquire(timeout=TIMEOUT_SECONDS)
      return sample_bits(labels, *arguments, **options)

    monkeypatch.setattr(model, 'sample_bits', wait_and_sample)

  def wait_for_batches(self, count):
    wait_until(lambda: len(self.batch_sizes) >= count)

  def release(self, batch_count=1000):
    self._permits.release(batch_count)


@pytest.fixture(scope='package')
def served_path(tmp_path_factory):
  return write_named_model(tmp_path_factory.mktemp('served'), CLASS_NAMES)


@pytest.fixture(scope='package')
def server(served_path):
  with run_server(served_path) as running:
    yield running


@pytest.fixture
def gate(server, monkeypatch):
  gate = SamplingGate(server.service.loaded.model, monkeypatch)
  yield gate
  gate.release()
