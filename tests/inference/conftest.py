import pytest

import official_bar


@pytest.fixture(scope='session')
def model(model_path):
  return official_bar.load(model_path)


@pytest.fixture(scope='session')
def text_model(text_model_path):
  return official_bar.load(text_model_path, xla=False)


@pytest.fixture(scope='session')
def uncompiled_model(model_path):
  """For tests with many batch sizes, each of which XLA would compile."""
  return official_bar.load(model_path, xla=False)
