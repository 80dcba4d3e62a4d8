import numpy as np
import pytest

import official_bar
from official_bar.evaluation import inception
from tests import fixtures
from tests.evaluation import graphs


@pytest.fixture(scope='package', autouse=True)
def block_graph_download():
  """Keeps every test from contacting the graph's real host."""
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(inception, 'URL', 'unreachable')
    yield


@pytest.fixture(scope='session')
def graph(tmp_path_factory):
  return graphs.write_inception(tmp_path_factory.mktemp('graph') / 'graph.pb')


@pytest.fixture(scope='session')
def extractor(graph):
  return inception.Inception(graph)


@pytest.fixture(scope='session')
def model(tmp_path_factory):
  return official_bar.load(
    fixtures.write_model(tmp_path_factory.mktemp('model'))
  )


@pytest.fixture
def images():
  """24 images of 16 px, each of noise on its own color."""
  rng = np.random.default_rng(0)
  colors = rng.integers(0, 200, (24, 1, 1, 3), np.uint8)
  return colors + rng.integers(0, 56, (24, 16, 16, 3), np.uint8)
