import hashlib
import random
import shutil

import numpy as np
import pytest
import safetensors.numpy
import yaml

import official_bar
from official_bar import BarError
from official_bar.configs.parsing import schema
from official_bar.modeling import bit_head
from official_bar.weights import fingerprints, model_directory
from tests.data.test_fuzz import corrupt_bytes

LFS_POINTER = b'version https://git-lfs.github.com/spec/v1\noid sha256:aa\n'


@pytest.fixture
def path(model_path, tmp_path):
  return shutil.copytree(model_path, tmp_path / 'model')


def load_networks(path):
  directory = official_bar.load(path).directory
  directory.load_generator()
  directory.load_encoder()
  directory.load_decoder()


def edit_config(path, dotted_key, value):
  config = node = yaml.safe_load((path / 'config.yaml').read_text())
  *parents, name = dotted_key.split('.')
  for parent in parents:
    node = node[parent]
  node[name] = value
  (path / 'config.yaml').write_text(yaml.safe_dump(config))


@pytest.mark.parametrize(
  ('key', 'value', 'message'),
  [
    ('format_version', 3, 'newer official_bar'),
    ('format_version', 'one', 'not written by'),
    ('class_names', ['one'], '1 .*for 3|num_classes'),
    ('generator.num_layers', 3, 'missing: backbone/block_2'),
    ('generator.num_layers', 10**9, 'num_layers'),
    ('generator.width', 2**24, 'misshapen'),
    ('generator.num_class_tokens', 10**9, 'misshapen'),
    ('generator.head.width', 10**9, 'misshapen'),
    ('tokenizer.position_grid', 10**6, 'misshapen'),
    ('tokenizer.bits', 7, 'grid_size, bits'),
    ('runtime', 'litert', 'generator.tflite is missing'),
  ],
)
def test_config_that_does_not_match_is_rejected(path, key, value, message):
  edit_config(path, key, value)

  with pytest.raises(BarError, match=message):
    load_networks(path)


@pytest.mark.parametrize(
  ('part', 'name', 'value'),
  [
    ('generator', 'head/logits/bias', np.nan),
    ('tokenizer', 'decoder/positions', -np.inf),
  ],
)
def test_non_finite_weights_are_rejected(path, part, name, value):
  file = path / f'{part}.safetensors'
  weights = safetensors.numpy.load_file(file)
  weights[name].flat[-1] = value
  safetensors.numpy.save_file(weights, file)

  with pytest.raises(BarError, match=f'{name} in .* is not finite'):
    load_networks(path)


@pytest.mark.parametrize('name', ['config.yaml', 'tokenizer.safetensors'])
def test_git_lfs_pointer_is_named(path, name):
  (path / name).write_bytes(LFS_POINTER)

  with pytest.raises(BarError, match=f'{name} is a Git LFS pointer'):
    official_bar.load(path)


def test_config_cannot_run_code(path):
  marker = path / 'called'
  (path / 'config.yaml').write_text(
    f'a: !!python/object/apply:open [{marker}, w]'
  )

  with pytest.raises(BarError):
    official_bar.load(path)
  assert not marker.exists()


@pytest.mark.parametrize(
  'seeds', [range(30), pytest.param(range(30, 1000), marks=pytest.mark.slow)]
)
def test_corrupt_file_loads_or_raises_one_line(path, seeds):
  rejected_count = 0
  for seed in seeds:
    rng = random.Random(seed)
    file = rng.choice(sorted(path.iterdir()))
    content = file.read_bytes()
    length = len(content) if seed % 2 else 4000  # Only the header.
    file.write_bytes(corrupt_bytes(content[:length], rng) + content[length:])
    try:
      load_networks(path)
    except BarError as error:
      assert '\n' not in str(error)
      rejected_count += 1
    file.write_bytes(content)

  assert rejected_count > len(seeds) / 2


def test_weights_have_the_permissions_of_the_config(model_path):
  assert len({path.stat().st_mode for path in model_path.iterdir()}) == 1


def test_fingerprint_is_that_of_the_open_files(path):
  expected = official_bar.load(path).fingerprint()
  model = official_bar.load(path)

  weights = safetensors.numpy.load_file(path / 'generator.safetensors')
  weights['head/logits/bias'] += 1
  model_directory.write_weights(path, 'generator', weights)

  assert model.fingerprint() == expected
  assert official_bar.load(path).fingerprint() != expected


def test_cached_hash_is_reused_until_the_file_changes(tmp_path, monkeypatch):
  monkeypatch.setattr(fingerprints, '_MIN_CACHED_BYTES', 0)
  monkeypatch.setattr(fingerprints, '_MIN_CACHED_AGE_SECONDS', -1)
  path = tmp_path / 'weights'

  for content in b'first', b'second':
    path.write_bytes(content)
    expected = hashlib.sha256(b'header' + content).hexdigest()
    with path.open('rb') as file, monkeypatch.context() as patch:
      assert fingerprints.hash_files(b'header', [file]) == expected
      patch.delattr(fingerprints, 'iterate_chunks')
      assert fingerprints.hash_files(b'header', [file]) == expected


def test_update_config_keeps_edits_and_applies_new_values(path):
  config = model_directory.read_config(path)
  model_directory.update_config(path, config)
  edit_config(path, 'class_names', ['a', 'b', 'c'])
  edit_config(path, 'sampling.temperature', 0.5)
  with (path / 'config.yaml').open('a') as file:
    file.write('# A comment.\n')

  model_directory.update_config(path, config)
  assert '# A comment.' in (path / 'config.yaml').read_text()

  changed = schema.replace(config, {'sampling': {'guidance_scale': 7.0}})
  model_directory.update_config(path, changed)
  actual = model_directory.read_config(path)
  assert actual.class_names == ['a', 'b', 'c']
  assert actual.sampling.temperature == 0.5
  assert actual.sampling.guidance_scale == 7.0


def test_update_config_leaves_an_invalid_edit_in_place(path, caplog):
  config = model_directory.read_config(path)
  edit_config(path, 'sampling.temperatur', 0.5)

  model_directory.update_config(path, config)

  assert 'temperatur:' in (path / 'config.yaml').read_text()
  assert 'was not updated' in caplog.text


def test_custom_class_is_used_once_defined_and_else_named(path):
  edit_config(path, 'generator.head_class', 'DirectoryTestHead')
  with pytest.raises(BarError, match=r'DirectoryTestHead.*--import'):
    load_networks(path)

  class DirectoryTestHead(bit_head.BitHead):
    pass

  generator = official_bar.load(path).directory.load_generator()
  assert isinstance(generator.head, DirectoryTestHead)
