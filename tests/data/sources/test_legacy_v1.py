"""Runs and caches of release 0.1.0 resume with the rows that it read.

The digests here were printed by that release, for the same files.
"""

import json
from pathlib import Path

import pytest

from official_bar import BarError, data
from official_bar.data import token_cache
from tests.data import writers as w

# Gray BMP files, whose bytes do not depend on a compressor's version.
PAIRS = [
  (w.encode_image(w.Image.new('L', (8, 8), 6 * (i % 40)), 'BMP'), i // 16)
  for i in range(48)
]


def write_images(pattern, pairs=PAIRS):
  for i, (image, label) in enumerate(pairs):
    w.write_file(
      Path('data', pattern.format(i=i, n=i % 12, label=label)), image
    )


LAYOUTS = {
  'numbered': lambda: write_images('{n}/{i}.bmp'),
  'flat': lambda: write_images('{i}.bmp'),
  'wrapped': lambda: write_images('pets/{label}/{i}.bmp'),
  'splits': lambda: (
    write_images('train/{label}/{i}.bmp'),
    write_images('test/{label}/{i}.bmp', PAIRS[:4]),
  ),
  'tars': lambda: (
    w.write_tar(Path('data/train-0.tar'), PAIRS[:20], 'bmp'),
    w.write_tar(Path('data/train-1.tar'), PAIRS[20:44], 'bmp'),
    w.write_tar(Path('data/test-0.tar'), PAIRS[44:], 'bmp'),
  ),
  'bare tar': lambda: w.write_file(
    Path('data/0.tar'),
    w.encode_tar((f'{i}.bmp', image) for i, (image, _) in enumerate(PAIRS)),
  ),
  'records': lambda: w.write_tfrecord(Path('data/train-00000-of-00001'), PAIRS),
}
# The identity of the training split, its class names, and a cache's `data`.
RECORDED = {
  'numbered': (
    '780358eb78ed2237',
    ['0', '1', '10', '11', '2', '3', '4', '5', '6', '7', '8', '9'],
    '9abcbd5b4d967ef7',
  ),
  'flat': ('822e4849854b4025', ['data'], '582fa9fbb7d9f0bb'),
  'wrapped': ('398abb80a373084c', ['pets'], '82cf702308843852'),
  'splits': ('1450e9c909038d77', ['0', '1', '2'], '71bb152f492f7ded'),
  'tars': ('ac5b82ac58986d56', ['0', '1', '2'], 'f06d1b96e3307ce3'),
  'bare tar': ('6ab7f53dec8e6b2e', ['0'], 'f2bec5b521043ee8'),
  'records': (
    '0594537d56f2e302',
    ['cat', 'dog', 'sea lion'],
    '779fdfd17b6d3676',
  ),
}


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize('layout', LAYOUTS)
def test_checkpoint_identity_restores_rows_and_class_order(layout):
  LAYOUTS[layout]()
  identity, names, _ = RECORDED[layout]
  train, validation = data.open_splits('data', identity=identity)
  assert (train.identity, train.class_names) == (identity, names)
  assert validation.class_names == names


def test_unfinished_cache_keeps_its_class_order(caplog):
  LAYOUTS['numbered']()
  _, names, content = RECORDED['numbered']
  manifest = {'version': 1, 'tokenizer': 'one', 'data': content}
  manifest |= {'class_names': names, 'num_examples': 48, 'shard_size': 32}
  manifest |= {'cells': 64, 'bits': 3, 'views': 2}
  w.write_file(
    Path('tokens', token_cache.MANIFEST), json.dumps(manifest).encode()
  )

  cache = data.open_source(w.write_cache('data', 'tokens'))

  assert cache.class_names[:4] == ['0', '1', '10', '11']
  assert cache.labels.tolist() == [i // 4 for i in range(48)]
  assert 'release 0.1.0' in caplog.text
  w.write_file(Path('data/3/3.bmp'), PAIRS[0][0])
  with pytest.raises(BarError, match='other data'):
    w.write_cache('data', 'tokens')
