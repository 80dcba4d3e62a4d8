import pytest

from tests.export import exports


@pytest.fixture(scope='session')
def source_path(tmp_path_factory):
  return exports.write_source_model(tmp_path_factory.mktemp('source'))
