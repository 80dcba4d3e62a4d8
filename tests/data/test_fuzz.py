"""Corrupt files give valid examples or a `BarError`, in bounded memory."""

import contextlib
import json
import random
import tarfile
import tracemalloc

import numpy as np
import pytest

from official_bar import BarError, data
from official_bar.data import loader
from tests.data import writers as w

PAIRS = w.make_examples(12)
SEEDS = [range(150), pytest.param(range(150, 4000), marks=pytest.mark.slow)]


def corrupt_bytes(content, rng):
  start = rng.randrange(len(content))
  end = start + rng.choice([1, 1, 4, 512])
  noise = rng.randbytes(len(content[start:end]))
  return content[:start] + rng.choice(
    [
      b'',
      content[end:],
      noise + content[start:],
      noise + content[end:],
      bytes(len(noise)) + content[end:],
    ]
  )


def corrupt_tar_header(content, rng):
  """Gives a header an invalid size or type, with a matching checksum."""
  starts = [
    i for i in range(0, len(content), 512) if content[i + 257 :][:5] == b'ustar'
  ]
  start = rng.choice(starts)
  header = bytearray(content[start : start + 512])
  size = rng.choice([0, 1, 600, -1, -512, -1536, 2**31, 2**40, 2**80])
  header[124:136] = tarfile.itn(size, 12, tarfile.GNU_FORMAT)
  header[156] = rng.choice(b'00125xgLKS')
  header[148:156] = b' ' * 8
  header[148:156] = b'%06o\0 ' % sum(header)
  return content[:start] + header + content[start + 512 :]


def read_examples(spec):
  """Returns the (label, bytes) of each valid example, or None on an error."""
  tracemalloc.start()
  try:
    source = data.open_source(spec)
    values, is_valid = loader.Loader(source, w.CROP, 1)(np.arange(len(source)))
    pairs = zip(source.labels[is_valid], values[is_valid], strict=True)
    return [(int(label), value.tobytes()) for label, value in pairs]
  except BarError as error:
    assert '\n' not in str(error)
    return None
  finally:
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25


@pytest.mark.parametrize('seeds', SEEDS)
def test_corrupt_tar_yields_only_original_images(tmp_path, seeds):
  path = tmp_path / 'a.tar'
  expected = read_examples(w.write_tar(path, PAIRS))
  content, counts = path.read_bytes(), set()
  for seed in seeds:
    rng = random.Random(seed)
    path.write_bytes(
      rng.choice([corrupt_bytes, corrupt_tar_header])(content, rng)
    )
    actual = read_examples(str(path)) or []
    counts.add(len(actual))
    # A tar has no checksum for a label; a PNG has one for its pixels.
    assert {image for _, image in actual} <= {image for _, image in expected}, (
      seed
    )
  assert {0, 5, 12} <= counts


@pytest.mark.parametrize('seeds', SEEDS)
def test_corrupt_token_cache_yields_only_original_rows(tmp_path, seeds):
  spec = w.write_cache(
    w.write_class_directories(tmp_path / 'i', w.make_examples(40)),
    tmp_path / 'c',
  )
  expected, counts = read_examples(spec), set()
  for seed in seeds:
    rng = random.Random(seed)
    path = rng.choice(sorted((tmp_path / 'c').glob('[!.]*')))
    content = path.read_bytes()
    path.write_bytes(corrupt_bytes(content, rng))
    if path.suffix == '.json' and rng.random() < 0.7:
      fields = json.loads(content)
      invalid_values = [
        0,
        -1,
        1,
        7,
        2**31 - 1,
        2**70,
        1.5,
        None,
        'x',
        [],
        ['x'],
      ]
      fields[rng.choice(sorted(fields))] = rng.choice(invalid_values)
      path.write_text(json.dumps(fields))
    actual = read_examples(spec) or []
    counts.add(len(actual))
    assert set(actual) <= set(expected), seed
    path.write_bytes(content)
  assert {0, 39} <= counts


@pytest.mark.parametrize(
  'format', ['JPEG', 'PNG', 'WEBP', 'BMP', 'GIF', 'TIFF']
)
def test_corrupt_image_raises_bar_error(tmp_path, format):
  pixels = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)
  content, read_count = w.encode_image(pixels, format), 0
  for seed in range(40):
    path = w.write_file(
      tmp_path / 'a', corrupt_bytes(content, random.Random(seed))
    )
    with contextlib.suppress(BarError):
      assert data.read_image(path, w.CROP).shape == (8, 8, 3)
      read_count += 1
  assert read_count < 40
