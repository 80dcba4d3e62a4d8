"""PyTorch and safetensors files, valid and corrupt."""

import contextlib
import io
import pickle
import random
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import yaml

import official_bar
from official_bar import BarError
from official_bar.cli.main import main
from official_bar.weights import state_dict_reader
from tests.data.test_fuzz import SEEDS, corrupt_bytes
from tests.fixtures import REFERENCE

WEIGHTS = REFERENCE / 'generator_plain' / 'weights.bin'
CONFIG = REFERENCE / 'generator_plain' / 'config.yaml'


def replace_pickle(change):
  """Returns the reference file with `change` applied to its pickle."""
  content = io.BytesIO()
  with zipfile.ZipFile(WEIGHTS) as old, zipfile.ZipFile(content, 'w') as new:
    for name in old.namelist():
      entry = old.read(name)
      new.writestr(name, change(entry) if name.endswith('.pkl') else entry)
  return content.getvalue()


def run_convert(weights, output, *options):
  return main(
    [
      'convert',
      f'--generator={weights}',
      f'--config={CONFIG}',
      f'--output={output}',
      *options,
    ]
  )


def test_safetensors_with_wrapped_keys_gives_the_same_model(tmp_path):
  tensors = state_dict_reader.open_state_dict(WEIGHTS)
  wrapped = {f'_orig_mod.module.{k}': v.copy() for k, v in tensors.items()}
  safetensors.numpy.save_file(wrapped, tmp_path / 'weights')

  assert run_convert(tmp_path / 'weights', tmp_path / 'a') == 0
  assert run_convert(WEIGHTS, tmp_path / 'b') == 0

  a, b = (official_bar.load(tmp_path / name) for name in 'ab')
  assert a.fingerprint() == b.fingerprint()


def test_class_names_file_accepts_bom_and_crlf(tmp_path, capsys):
  run_convert(WEIGHTS, tmp_path / 'numbered')
  count = len(official_bar.load(tmp_path / 'numbered').class_names)
  names, file = [f'café {i}' for i in range(count)], tmp_path / 'names.txt'
  text = ' \r\n'.join(names) + '\r\n\r\n'

  for encoding in 'cp1252', 'utf-16':
    file.write_bytes(text.encode(encoding))
    assert run_convert(WEIGHTS, tmp_path / 'a', f'--class_names={file}') == 1
    assert 'not UTF-8' in capsys.readouterr().err
  file.write_bytes(text.encode('utf-8-sig'))
  assert run_convert(WEIGHTS, tmp_path / 'a', f'--class_names={file}') == 0
  assert official_bar.load(tmp_path / 'a').class_names == names


def test_tokenizer_may_lack_the_projector_and_have_extra_keys(tmp_path, capsys):
  tensors = state_dict_reader.open_state_dict(
    REFERENCE / 'tokenizer_plain/weights.bin'
  )
  modified = {k: v.copy() for k, v in tensors.items() if 'projector' not in k}
  modified['loss.logvar'] = np.zeros(1, np.float32)
  safetensors.numpy.save_file(modified, tmp_path / 'weights')
  options = f'--tokenizer={tmp_path / "weights"}', f'--output={tmp_path / "a"}'

  assert main(['convert', *options, '--encoder_heads=2']) == 1
  assert 'Pass --decoder_heads' in capsys.readouterr().err
  assert (
    main(['convert', *options, '--encoder_heads=2', '--decoder_heads=2']) == 0
  )

  assert 'left out: loss.logvar.' in capsys.readouterr().err
  assert official_bar.load(tmp_path / 'a').config.tokenizer.align_layer is None


def test_non_finite_weights_are_not_converted(tmp_path, capsys):
  tensors = {
    k: v.copy() for k, v in state_dict_reader.open_state_dict(WEIGHTS).items()
  }
  tensors['norm.weight'][0] = np.nan
  safetensors.numpy.save_file(tensors, tmp_path / 'weights')

  assert run_convert(tmp_path / 'weights', tmp_path / 'model') == 1

  assert 'is not finite' in capsys.readouterr().err
  assert not (tmp_path / 'model').exists()


@pytest.mark.parametrize(('configured', 'expected'), [(1.0, 2.5), (1.5, 1.5)])
def test_released_config_gives_the_published_sampling(
  tmp_path, configured, expected
):
  config = yaml.safe_load(CONFIG.read_text())
  config['experiment'] = {'name': 'bar_b'}
  generator_config = config['model']['generator']
  generator_config['guidance_scale'] = 5.0
  generator_config['mbm_head'] |= {
    'randomize_temperature': configured,
    'tokens_allocation': [4] * 4,
  }
  (file := tmp_path / 'bar_b.yaml').write_text(yaml.safe_dump(config))

  assert run_convert(WEIGHTS, tmp_path / 'model', f'--config={file}') == 0

  assert official_bar.load(tmp_path / 'model').sampling.temperature == expected


def test_every_mismatched_key_is_listed(tmp_path, capsys):
  tensors = {
    k: v.copy() for k, v in state_dict_reader.open_state_dict(WEIGHTS).items()
  }
  tensors['extra'] = tensors.pop('norm.weight')
  tensors['cls_token'] = np.zeros(3, np.float32)
  safetensors.numpy.save_file(tensors, tmp_path / 'weights')

  assert run_convert(tmp_path / 'weights', tmp_path / 'model') == 1

  stderr = capsys.readouterr().err
  assert 'missing: norm.weight' in stderr and 'unexpected: extra' in stderr
  assert 'misshapen: cls_token [3] instead of [1, 1, 32]' in stderr
  assert not (tmp_path / 'model').exists()


def test_pickle_cannot_run_code(tmp_path):
  class Marker:
    def __reduce__(self):
      return open, (str(tmp_path / 'called'), 'w')

  (tmp_path / 'a.bin').write_bytes(
    replace_pickle(lambda _: pickle.dumps(Marker()))
  )

  with pytest.raises(BarError, match='not a tensor'):
    state_dict_reader.open_state_dict(tmp_path / 'a.bin')
  assert not (tmp_path / 'called').exists()


@pytest.mark.parametrize(
  ('content', 'message'),
  [
    (WEIGHTS.read_bytes()[:50_000], 'Download or copy it again'),
    (
      b'version https://git-lfs.github.com/spec/v1\n',
      'Git LFS pointer',
    ),
    (replace_pickle(lambda _: pickle.dumps({'epoch': 3})), 'plain state dict'),
    (
      (REFERENCE / 'tokenizer_plain/weights.bin').read_bytes(),
      'is a tokenizer',
    ),
  ],
  ids=['half', 'pointer', 'checkpoint', 'tokenizer'],
)
def test_invalid_file_is_reported_by_cause(content, message, tmp_path, capsys):
  (tmp_path / 'a.bin').write_bytes(content)

  assert run_convert(tmp_path / 'a.bin', tmp_path / 'model') == 1

  assert message in capsys.readouterr().err


@pytest.mark.parametrize('seeds', SEEDS)
def test_corrupt_file_loads_or_raises_one_line(seeds, tmp_path):
  path, rejected_count = tmp_path / 'a.bin', 0
  for seed in seeds:
    rng = random.Random(seed)
    if seed % 2:
      path.write_bytes(corrupt_bytes(WEIGHTS.read_bytes(), rng))
    else:
      path.write_bytes(
        replace_pickle(lambda entry, rng=rng: corrupt_bytes(entry, rng))
      )
    with contextlib.ExitStack() as stack:
      tracemalloc.start()
      stack.callback(tracemalloc.stop)
      try:
        list(state_dict_reader.open_state_dict(path).values())
      except BarError as error:
        assert '\n' not in str(error)
        rejected_count += 1
      assert tracemalloc.get_traced_memory()[1] < 2**25

  assert rejected_count > len(seeds) / 2
