import itertools

import pytest


@pytest.fixture
def write_yaml(tmp_path):
  """Returns a function that writes a string or bytes to a new YAML file."""
  indices = itertools.count()

  def write_file(content):
    path = tmp_path / f'{next(indices)}.yaml'
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path

  return write_file
