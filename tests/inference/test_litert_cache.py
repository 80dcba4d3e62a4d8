"""The cached LiteRT conversion through which a large model runs on a CPU."""

import os
import shutil

import numpy as np
import pytest

import official_bar
from official_bar import BarError
from official_bar.inference.runtimes import litert_cache, litert_converter
from official_bar.utils import hardware
from tests import fixtures

BITS = np.random.default_rng(0).integers(2, size=(2, 16, 6))


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
  monkeypatch.setenv('XDG_CACHE_HOME', str(tmp_path / 'cache'))
  monkeypatch.setattr(hardware, 'is_large_model', lambda size: size > 0)
  return tmp_path / 'cache'


@pytest.fixture
def conversions(monkeypatch):
  """The names of the networks that have been converted."""
  names, convert = [], litert_converter.convert_networks

  def record_conversion(directory, network_names, path):
    names.extend(network_names)
    convert(directory, network_names, path)

  monkeypatch.setattr(litert_converter, 'convert_networks', record_conversion)
  return names


def test_conversion_is_keyed_by_content_and_bounded(
  model_path, tmp_path, cache_root, conversions, monkeypatch
):
  def check_decode(path):
    model = official_bar.load(path)
    expected = model.directory.load_decoder().decode(BITS)
    actual = model.decode(BITS)
    np.testing.assert_allclose(np.int32(actual), expected, rtol=0, atol=1)

  check_decode(model_path)
  copy = shutil.copytree(model_path, tmp_path / 'copy')
  check_decode(copy)
  assert conversions == ['decoder']

  [packed_weights] = cache_root.rglob('*.xnnpack')
  os.truncate(packed_weights, 100)
  (abandoned := packed_weights.parents[1] / '.other.partial').mkdir()
  os.utime(abandoned, (0, 0))
  check_decode(copy)
  assert conversions == ['decoder'] * 2 and not abandoned.exists()

  entry_bytes = sum(p.stat().st_size for p in packed_weights.parent.iterdir())
  monkeypatch.setattr(litert_cache, '_estimate_entry_bytes', lambda _: 0)
  monkeypatch.setenv(litert_cache.LIMIT_VARIABLE, str(1.5 * entry_bytes / 1e9))
  check_decode(fixtures.write_model(copy, seed=1))
  assert conversions == ['decoder'] * 3
  assert len(list(cache_root.rglob('*.xnnpack'))) == 1


@pytest.mark.slow
def test_conversion_samples_the_bits_of_tensorflow(model_path, conversions):
  actual, expected = (
    official_bar.load(model_path, xla).vary(np.uint8(99 * BITS[0]), [2, 0])
    for xla in (None, True)
  )

  np.testing.assert_allclose(np.int32(actual), expected, rtol=0, atol=1)
  assert conversions == ['encoder', 'generator', 'decoder']


def test_export_reuses_its_packed_weights(cache_root, monkeypatch):
  monkeypatch.setattr(litert_cache, '_MIN_PACKED_BYTES', 0)
  path = fixtures.REFERENCE.parent / 'stored' / 'v1' / 'int8'
  bits = np.ones((1, 16, 6), np.uint8)

  expected = official_bar.load(path).decode(bits)
  [packed_weights] = cache_root.rglob('*.xnnpack')
  write_time = packed_weights.stat().st_mtime_ns

  np.testing.assert_array_equal(official_bar.load(path).decode(bits), expected)
  assert packed_weights.stat().st_mtime_ns == write_time


def test_tensorflow_runs_without_a_cache(model_path, cache_root, monkeypatch):
  assert official_bar.load(model_path).runtime.plan.runtime == 'litert'

  cache_root.touch()  # A file, so no directory can be made there.
  assert official_bar.load(model_path).runtime.plan.runtime == 'tensorflow'

  cache_root.unlink()
  monkeypatch.setenv(litert_cache.LIMIT_VARIABLE, '0')
  assert official_bar.load(model_path).runtime.plan.runtime == 'tensorflow'

  monkeypatch.setenv(litert_cache.LIMIT_VARIABLE, 'lots')
  with pytest.raises(BarError, match="number from 0, got 'lots'"):
    official_bar.load(model_path).sample([0])
