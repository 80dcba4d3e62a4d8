import filelock
import numpy as np
import pytest
from PIL import Image

import official_bar
from official_bar import BarError, data
from official_bar.cli import main
from tests import fixtures
from tests.data import writers as w

PAIRS = w.make_examples(100)


@pytest.fixture
def spec(tmp_path):
  return w.write_class_directories(tmp_path / 'images', PAIRS)


def read_files(directory):
  return {p.name: p.read_bytes() for p in directory.glob('[!.]*')}


def test_image_and_flip_take_one_kilobyte(spec, tmp_path):
  w.write_cache(
    spec, tmp_path / 'c', encode=lambda x: np.ones((len(x), 256, 16), 'u1')
  )
  files = read_files(tmp_path / 'c')
  assert len(files.pop('hashes.bin')) == 8 * 100 + 4
  assert sum(map(len, files.values())) / 100 < 1040


def test_interruption_loses_at_most_one_shard(spec, tmp_path):
  w.write_file(tmp_path / 'images/cat/0003.png', b'broken')
  encoded_images = []

  def encode(images, max_count=200):
    if len(encoded_images) >= max_count:
      raise KeyboardInterrupt
    encoded_images.extend(images)
    return w.encode_tokens(images)

  with pytest.raises(KeyboardInterrupt):
    w.write_cache(spec, tmp_path / 'c', encode=lambda x: encode(x, 2 * 72))
  with pytest.raises(BarError, match=r'shard-00002.*bar tokenize'):
    data.open_source(str(tmp_path / 'c'))
  encoded_images.clear()
  w.write_cache(spec, tmp_path / 'c', encode=encode, batch_size=5)

  assert len(encoded_images) == 2 * (100 - 64)
  complete = w.write_cache(spec, tmp_path / 'whole')
  assert read_files(tmp_path / 'c') == read_files(tmp_path / 'whole')
  w.write_cache(spec, complete, encode=None)  # Complete, so nothing is encoded.
  for split in ('train', 'validation'):
    images = w.read_all_examples(data.open_source(spec, split))['image']
    bits = w.read_all_examples(data.open_source(complete, split))['bits']
    np.testing.assert_equal(bits, w.encode_tokens(images))


def test_writer_rejects_mismatched_output(spec, tmp_path):
  cache = w.write_cache(spec, tmp_path / 'c')
  before = read_files(tmp_path / 'c')
  with pytest.raises(BarError, match='another tokenizer'):
    w.write_cache(spec, cache, fingerprint='two')
  with pytest.raises(BarError, match='with mirror images'):
    w.write_cache(spec, cache, flip=False)
  with pytest.raises(BarError, match='not a token cache'):
    w.write_cache(spec, spec)
  with pytest.raises(BarError, match='holds tokens'):
    w.write_cache(cache, tmp_path / 'd')
  with (
    filelock.FileLock(tmp_path / 'e/.lock'),
    pytest.raises(BarError, match='Another job'),
  ):
    w.write_cache(spec, tmp_path / 'e')
  w.write_file(tmp_path / 'images/cat/0003.png', PAIRS[0][0])  # The same name.
  with pytest.raises(BarError, match='other data'):
    w.write_cache(spec, cache)
  assert read_files(tmp_path / 'c') == before


def test_loader_rejects_crops_that_tokens_lack(spec, tmp_path):
  source = data.open_source(w.write_cache(spec, tmp_path / 'c', flip=False))
  source.check_tokenizer('one', 64, 3)
  with pytest.raises(BarError, match='another tokenizer'):
    source.check_tokenizer('two', 64, 3)
  with pytest.raises(BarError, match='random_crop'):
    w.read_training_examples(source, 1, data.Crop(8, random_crop=True))
  with pytest.raises(BarError, match='without mirror images'):
    w.read_training_examples(source, 1, data.Crop(8, random_flip=True))


def test_shifted_cache_gives_same_batches_as_images(spec, tmp_path):
  cache = data.open_source(w.write_cache(spec, tmp_path / 'c', shift=2))

  for shift in 1, 2:
    crop = data.Crop(8, random_flip=True, random_shift=shift)
    expected = w.read_training_examples(data.open_source(spec), 20, crop)
    expected['bits'] = w.encode_tokens(expected.pop('image'))
    np.testing.assert_equal(w.read_training_examples(cache, 20, crop), expected)
  with pytest.raises(BarError, match='--shift=3'):
    w.read_training_examples(cache, 1, data.Crop(8, random_shift=3))
  with pytest.raises(BarError, match='with shift=2'):
    w.write_cache(spec, cache.spec)


def test_cache_of_demo_is_recognized(spec, tmp_path):
  assert not data.open_source(w.write_cache(spec, tmp_path / 'c')).is_demo
  w.write_cache('demo', tmp_path / 'demo', image_size=28, batch_size=4096)
  assert data.open_source(f'{tmp_path}/demo').is_demo


def test_npz_tree_is_checked_by_token_shape(spec, tmp_path, caplog):
  examples = w.read_all_examples(spec)
  tree = w.write_npz_tree(
    tmp_path / 'npz', examples['image'], examples['label']
  )
  np.savez(f'{tree}/train/cat/0000.npz', tokens=np.array([{}]), tokens_flip=[1])
  np.savez(f'{tree}/train/cat/0005.npz', tokens=[1] * 6, tokens_flip=[1] * 6)
  source = data.open_source(f'{tree}/train')

  source.check_tokenizer('any', 64, 3)
  with pytest.raises(BarError, match='64 cells of 3 bits'):
    source.check_tokenizer('any', 32, 6)
  assert len(w.read_all_examples(source)['label']) == 98
  assert '0000.npz' in caplog.text and '0005.npz' in caplog.text


def test_newer_format_version_is_rejected(spec, tmp_path):
  cache = w.write_cache(spec, tmp_path / 'c')
  manifest = tmp_path / 'c/token_cache.json'
  manifest.write_text(
    manifest.read_text().replace('"version": 1', '"version": 3')
  )
  with pytest.raises(BarError, match='Upgrade'):
    data.open_source(cache)


@pytest.fixture(scope='module')
def model(tmp_path_factory):
  return fixtures.write_model(tmp_path_factory.mktemp('model'), ['tokenizer'])


def test_tokenize_command_stores_model_tokens(model, spec, tmp_path):
  output = str(tmp_path / 'c')
  command = [
    'tokenize',
    f'--model={model}',
    f'--data={spec}',
    f'--output={output}',
  ]
  assert main.main(command) == main.main(command) == 0

  loaded, source = official_bar.load(model), data.open_source(output)
  images = w.read_all_examples(spec, data.Crop(16))['image']
  np.testing.assert_equal(
    w.read_all_examples(source)['bits'], loaded.encode(images, 16)
  )
  assert (
    source.tokenizer_fingerprint == loaded.directory.get_tokenizer_fingerprint()
  )


def test_reconstruct_command_writes_pairs(model, tmp_path, capsys):
  paths = [w.write_file(tmp_path / f'{i}/a.png', PAIRS[i][0]) for i in range(2)]
  command = ['reconstruct', f'--model={model}', *paths]
  assert main.main([*command, f'--output={tmp_path}/out']) == 0

  printed, loaded = capsys.readouterr().out, official_bar.load(model)
  for path, name in zip(paths, ['a.png', 'a_2.png'], strict=True):
    pair = np.asarray(Image.open(tmp_path / 'out' / name))
    before = data.read_image(path, data.Crop(16))
    after = loaded.decode(loaded.encode(before[None]))[0]
    np.testing.assert_equal([pair[:, :16], pair[:, -16:]], [before, after])
    psnr = 10 * np.log10(255**2 / np.mean((before - after.astype(float)) ** 2))
    assert f'{psnr:.2f} dB  {path}' in printed

  assert main.main([*command, f'--output={tmp_path}/out']) == 1
  assert main.main([*command, f'--output={tmp_path}/0', '--overwrite']) == 1
  assert (tmp_path / '0/a.png').read_bytes() == PAIRS[0][0]
