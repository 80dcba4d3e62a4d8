import numpy as np
import pytest
import safetensors.numpy

from official_bar.cli.main import main
from official_bar.configs import models
from official_bar.export import pytorch
from official_bar.weights import convert, model_directory, state_dict_reader
from tests import fixtures


def run_export(model, output, *arguments):
  options = f'--model={model}', f'--output={output}', *arguments
  return main(['export', '--format=pytorch', *options])


def convert_files(source, output, *arguments):
  files = f'--generator={source}/weights.bin', f'--config={source}/config.yaml'
  assert main(['convert', *files, f'--output={output}', *arguments]) == 0
  return model_directory.ModelDirectory(output)


@pytest.mark.parametrize('name', ['generator_plain', 'generator_patch2'])
def test_generator_export_equals_the_upstream_file(name, tmp_path):
  converted = convert_files(fixtures.REFERENCE / name, tmp_path / 'converted')

  out = tmp_path / 'out'
  assert run_export(converted.path, out) == 0

  upstream = state_dict_reader.open_state_dict(
    fixtures.REFERENCE / name / 'weights.bin'
  )
  written = safetensors.numpy.load_file(out / 'generator.safetensors')
  assert {key: x.shape for key, x in written.items()} == upstream.shapes
  for key in (key for key in written if 'blocks.' in key or 'lm_head' in key):
    np.testing.assert_allclose(
      written[key], upstream[key], 0, 1e-6, err_msg=key
    )
  (out / 'generator.safetensors').rename(out / 'weights.bin')
  round_trip = convert_files(
    out, tmp_path / 'round_trip', f'--class_names={out}/class_names.txt'
  )
  assert round_trip.config.generator == converted.config.generator
  for path in converted.get_shapes('generator'):
    np.testing.assert_array_equal(
      *(x.read('generator', path) for x in (round_trip, converted))
    )


def test_tokenizer_export_equals_the_upstream_file(tmp_path, monkeypatch):
  upstream = state_dict_reader.open_state_dict(
    fixtures.REFERENCE / 'tokenizer_plain' / 'weights.bin'
  )
  config = convert.infer_tokenizer_config(upstream, 2, 2)
  path = tmp_path / 'model'
  convert.write_model(path, models.Model(tokenizer=config), None, upstream)
  # The reference file comes from their code with these smaller config.
  monkeypatch.setattr(pytorch, '_UPSTREAM_TOKENIZER', config)

  assert run_export(path, path / 'model') == 1  # It is inside the input.
  assert run_export(path, tmp_path / 'out') == 0

  written = safetensors.numpy.load_file(tmp_path / 'out/tokenizer.safetensors')
  assert all('encoder.' in key for key in upstream.keys() - written.keys())
  for key, value in written.items():
    np.testing.assert_allclose(value, upstream[key], 0, 1e-6, err_msg=key)


def test_unsupported_tokenizer_is_rejected_by_key(model_path, tmp_path, capsys):
  assert run_export(model_path, tmp_path / 'a') == 1
  assert (
    'tokenizer.decoder.width 16 (theirs is 1024)' in capsys.readouterr().err
  )
  assert run_export(model_path, tmp_path / 'a', '--generator_only') == 0


def test_styles_are_dropped_and_text_is_rejected(tmp_path, capsys):
  labeled = fixtures.write_model(
    tmp_path / 'labeled', style_width=2, augmentation_width=3
  )
  text = fixtures.write_model(tmp_path / 'text', text_encoder='x', text_width=4)

  assert run_export(labeled, tmp_path / 'a', '--generator_only') == 0
  assert 'no style vectors' in capsys.readouterr().err
  assert run_export(text, tmp_path / 'b', '--generator_only') == 1
  assert 'text conditioning' in capsys.readouterr().err
