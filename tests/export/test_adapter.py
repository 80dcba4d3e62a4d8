"""LoRA files: their export from a run, and their application to its base."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import official_bar
from official_bar import BarError
from official_bar.cli.main import main
from official_bar.export import adapter
from official_bar.inference import image_metadata
from official_bar.weights import adapter_file
from tests import fixtures

STORED = Path(__file__).parents[1] / 'stored/v1_extended'


@pytest.fixture(autouse=True)
def _lora_run(tmp_path, monkeypatch):
  """Creates `run`, which added the class fox to `base`, and its LoRA `file`."""
  monkeypatch.chdir(tmp_path)
  shutil.copytree(STORED / 'fit/model', 'base')
  shutil.copytree(STORED / 'finetune', 'run')
  adapter.export_adapter('run', Path('file'))


def read_weights(model, adapters=None):
  directory = official_bar.load(model, adapters=adapters).directory
  names = directory.get_shapes('generator')
  return {name: directory.read('generator', name) for name in names}


def assert_weights_equal(actual, expected):
  assert actual.keys() == expected.keys()
  for name, value in expected.items():
    np.testing.assert_allclose(actual[name], value, 0, 1e-6, err_msg=name)


def test_base_with_adapter_equals_the_merged_model():
  model, merged = (
    official_bar.load('base', adapters='file'),
    official_bar.load('run'),
  )

  assert_weights_equal(read_weights('base', 'file'), read_weights('run'))
  assert model.class_names == merged.class_names == ['cat', 'dog', 'fox']
  assert model.directory.provenance == merged.directory.provenance
  names = safetensors.numpy.load_file('file')
  assert all('/adapter/' in x or x == adapter_file.CLASS_TABLE for x in names)


def test_scales_are_linear_and_add_up():
  base, merged = read_weights('base'), read_weights('run')
  table = adapter_file.CLASS_TABLE
  base[table] = base[table][[0, 1, 2, 2]]  # A new class starts as the null one.

  assert_weights_equal(read_weights('base', {'file': 0}), base)
  assert_weights_equal(
    read_weights('base', ('file', 0.25)),
    {name: 0.75 * base[name] + 0.25 * merged[name] for name in base},
  )
  assert_weights_equal(read_weights('base', [('file', 0.5)] * 2), merged)
  fingerprints = {
    official_bar.load('base', adapters=x).fingerprint()
    for x in (None, 'file', ('file', 0.5))
  }
  assert len(fingerprints) == 3


def test_commands_export_and_apply_an_adapter():
  export = 'export --model=run/ckpt-2 --format=adapter --output=a:b'
  sample = 'sample --model=base --adapter=a:b:0.5 --classes=fox --output=a.png'

  assert main(export.split()) == main(sample.split()) == 0

  model = official_bar.load('base', xla=False, adapters={'file': 0.5})
  np.testing.assert_array_equal([Image.open('a.png')], model.sample(['fox']))
  assert image_metadata.read_metadata('a.png').adapters == {'a:b': 0.5}


@pytest.mark.parametrize(
  ('model', 'adapters', 'message'),
  [
    ('run', 'file', 'another base model'),
    (STORED / 'int8', 'file', 'needs the original weights'),
    ('base', 'base/generator.safetensors', 'is not a LoRA file'),
    ('base', 'missing', 'no adapter file'),
    ('base', ('file', np.nan), 'finite scale'),
  ],
)
def test_invalid_adapter_is_rejected(model, adapters, message):
  with pytest.raises(BarError, match=message):
    official_bar.load(model, adapters=adapters)


def test_export_needs_a_lora_run_and_its_base():
  for model, message in ('base', 'not a run'), (STORED / 'fit', 'no adapters'):
    with pytest.raises(BarError, match=message):
      adapter.export_adapter(model, Path('other'))

  fixtures.write_model(Path('base'))
  with pytest.raises(BarError, match='no longer the model'):
    adapter.export_adapter('run', Path('other'))
  assert not Path('other').exists()


def test_options_of_an_open_model_change_one_at_a_time():
  model = official_bar.load('base', adapters='file', int8_kv_cache=True)

  retyped = model.with_options(dtype='bfloat16')
  rescaled = retyped.with_options(adapters=('file', 0.5))

  assert retyped.fingerprint() == model.fingerprint()
  expected = official_bar.load('base', adapters=('file', 0.5))
  assert rescaled.fingerprint() == expected.fingerprint()
  plan = rescaled.runtime.plan
  assert (plan.dtype, plan.int8_kv_cache) == ('bfloat16', True)
