"""Times each reader against class directories, and measures its memory.

    python -m benchmarks.data [--peer_repo=PATH/TO/BAR --peer_python=PYTHON]

With those options, the authors' loaders are timed too. The images are generated
JPEGs of ImageNet's usual size, and the tokens are random. Each run has a fresh
process, and each source is deleted after its run: it takes 6 GB at most.
"""

import argparse
import collections
import functools
import gzip
import io
import itertools
import json
import logging
import math
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import official_bar  # noqa: F401  Sets TensorFlow's environment first.
from benchmarks.harness import (
  add_peer_arguments,
  get_peak_gigabytes,
  print_header,
  print_row,
  run_in_subprocess,
  run_peer,
)

CELLS, BITS, IMAGE_SIZE = 256, 16, 256
_WARM_UP_BATCHES = 8  # Batches; more than either side reads ahead.


def make_photo(seed: int) -> bytes:
  """Returns a JPEG of 500 by 375 pixels and about 100 KB."""
  rng = np.random.default_rng(seed)
  coarse = Image.fromarray(rng.integers(30, 220, (24, 32, 3), np.uint8))
  pixels = coarse.resize((500, 375)) + rng.normal(0, 8, (375, 500, 1))
  file = io.BytesIO()
  image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
  image.save(file, 'JPEG', quality=95)
  return file.getvalue()


def _iterate_photos(numbers: Iterable[int]) -> Iterator[tuple[int, bytes]]:
  """Yields files that all differ, as copies would be held out together."""
  photos = [make_photo(seed) for seed in range(32)]
  return ((i, photos[i % 32] + b'%d' % i) for i in numbers)


def _split_shards(count: int) -> list[range]:
  return [range(i, min(i + 512, count)) for i in range(0, count, 512)]


def write_directories(root: Path, count: int) -> str:
  for i, jpeg in _iterate_photos(range(count)):
    (root / f'class_{i % 3}').mkdir(exist_ok=True)
    (root / f'class_{i % 3}/{i}.jpg').write_bytes(jpeg)
  return str(root)


def write_metadata(root: Path, count: int) -> str:
  for i, jpeg in _iterate_photos(range(count)):
    (root / f'{i}.jpg').write_bytes(jpeg)
  rows = (f'{i}.jpg,{i % 3}\n' for i in range(count))
  (root / 'metadata.csv').write_text(''.join(['file_name,label\n', *rows]))
  return str(root)


def write_list(root: Path, count: int) -> str:
  write_directories(root, count)
  paths = (f'class_{i % 3}/{i}.jpg\n' for i in range(count))
  (root / 'list.txt').write_text(''.join(paths))
  return str(root / 'list.txt')


def write_zip(
  root: Path, count: int, method: int = zipfile.ZIP_DEFLATED
) -> str:
  """Writes StyleGAN's layout."""
  names = [f'{i // 1000:05d}/img{i:08d}.jpg' for i in range(count)]
  labels = [[name, i % 3] for i, name in enumerate(names)]
  with zipfile.ZipFile(root / 'a.zip', 'w', method, compresslevel=1) as archive:
    for i, jpeg in _iterate_photos(range(count)):
      archive.writestr(names[i], jpeg)
    archive.writestr('dataset.json', json.dumps({'labels': labels}))
  return str(root)


def write_tars(root: Path, count: int, is_compressed: bool = False) -> str:
  from tests.data import writers

  shards, photos = _split_shards(count), _iterate_photos(range(count))
  for number, shard in enumerate(shards):
    pairs = [(x, i % 3) for i, x in itertools.islice(photos, len(shard))]
    path = Path(writers.write_tar(root / f'{number}.tar', pairs, 'jpg'))
    if is_compressed:
      Path(f'{path}.gz').write_bytes(gzip.compress(path.read_bytes(), 1))
      path.unlink()
  return f'{root}/{{0..{len(shards) - 1}}}.tar{".gz" * is_compressed}'


def write_tar_of_tars(root: Path, count: int) -> str:
  from tests.data import writers

  photos = _iterate_photos(range(count))
  with tarfile.open(root / 'a.tar', 'w') as archive:
    for number, shard in enumerate(_split_shards(count)):
      shard_photos = itertools.islice(photos, len(shard))
      inner = writers.encode_tar((f'{i}.jpg', jpeg) for i, jpeg in shard_photos)
      member = tarfile.TarInfo(f'n{number:08d}.tar')
      member.size = len(inner)
      archive.addfile(member, io.BytesIO(inner))
  return str(root)


def write_parquet(root: Path, count: int) -> str:
  import pyarrow.parquet

  photos = _iterate_photos(range(count))
  for number, shard in enumerate(_split_shards(count)):
    rows = [
      {'image': {'bytes': jpeg, 'path': f'{i}.jpg'}, 'label': i % 3}
      for i, jpeg in itertools.islice(photos, len(shard))
    ]
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, root / f'{number}.parquet', 100)
  return str(root)


def write_records(root: Path, count: int) -> str:
  from tests.data import writers

  pairs = ((jpeg, i % 3) for i, jpeg in _iterate_photos(range(count)))
  for number, shard in enumerate(_split_shards(count)):
    shard_photos = itertools.islice(pairs, len(shard))
    writers.write_tfrecord(root / f'{number}.tfrecord', shard_photos)
  return str(root)


def write_tfds(root: Path, count: int) -> str:
  from tests.data import writers

  pairs = [(jpeg, i % 3) for i, jpeg in _iterate_photos(range(count))]
  return writers.write_tfds(root, 512, train=pairs)


def write_npz_tree(directory: Path, count: int) -> str:
  rng = np.random.default_rng(0)
  for i in range(count):
    (directory / f'train/{i % 10}').mkdir(parents=True, exist_ok=True)
    tokens, flipped = rng.integers(0, 2, (2, CELLS * BITS), bool)
    path = directory / f'train/{i % 10}/{i}.npz'
    np.savez_compressed(path, tokens=tokens, tokens_flip=flipped)
  (directory / 'metadata.json').write_text(f'{{"token_size": {BITS}}}')
  return str(directory)


def write_cache(directory: Path, count: int) -> str:
  from official_bar.data import token_cache

  rng = np.random.default_rng(0)
  size = max(32, -(-count // token_cache.MAX_SHARDS))
  packed_bits = rng.integers(0, 256, (size, 2 * CELLS * BITS // 8), np.uint8)
  manifest = token_cache.Manifest(
    version=1,
    tokenizer='random',
    data='random',
    class_names=None,
    num_examples=count,
    shard_size=size,
    cells=CELLS,
    bits=BITS,
    views=2,
  )
  (directory / token_cache.MANIFEST).write_text(manifest.to_json())
  for shard in range(manifest.num_shards):
    rows = np.array(manifest.get_rows(shard))
    Path(token_cache.get_shard_path(directory, shard)).write_bytes(
      token_cache.pack_shard(
        manifest, shard, rows % 1000, rows < 0, packed_bits[: len(rows)]
      )
    )
  return str(directory)


WRITERS = {
  'directories': write_directories,
  'metadata.csv': write_metadata,
  'list of paths': write_list,
  'zip, stored': functools.partial(write_zip, method=zipfile.ZIP_STORED),
  'zip, deflated': write_zip,
  'tar shards': write_tars,
  'tar.gz shards': functools.partial(write_tars, is_compressed=True),
  'tar of tars': write_tar_of_tars,
  'Parquet': write_parquet,
  'TFRecords': write_records,
  'TFDS': write_tfds,
  'NPZ tree': write_npz_tree,
  'token cache': write_cache,
}
_PEERS = {'tar shards': 'tar', 'NPZ tree': 'npz'}


def _time_call(call: Callable[[], object]) -> tuple[float, float]:
  """Returns the wall and the CPU time of a call."""
  wall, cpu = time.perf_counter(), time.process_time()
  call()
  return time.perf_counter() - wall, time.process_time() - cpu


def measure_reader(
  spec: str, directory: str, threads: int, batch_size: int, batches: int
) -> list[float]:
  """Returns a row of the table. Batches of `directory` are read in turns."""
  from official_bar import data
  from official_bar.data import input_pipeline, loader

  logging.disable()
  open_seconds = [
    _time_call(lambda: data.open_splits(spec))[1] for _ in range(2)
  ]
  source, crop = data.open_splits(spec)[0], data.Crop(IMAGE_SIZE, IMAGE_SIZE)
  stream = iter(
    input_pipeline.build_training_dataset(
      source, crop, seed=0, global_batch_size=batch_size, num_workers=threads
    )
  )

  def consume_batches(count: int) -> None:
    collections.deque(itertools.islice(stream, count), 0)

  consume_batches(_WARM_UP_BATCHES)
  rate = batches * batch_size / _time_call(lambda: consume_batches(batches))[0]
  peak = get_peak_gigabytes()
  if source.has_tokens:
    return [*open_seconds, round(rate), math.nan, peak]
  rng, cpu_seconds = np.random.default_rng(0), [0.0, 0.0]
  sources = data.open_source(directory), source
  loaders = [loader.Loader(side, crop, threads) for side in sources]
  for _, i in itertools.product(range(batches), range(2)):
    indices = rng.integers(len(sources[i]), size=batch_size)
    cpu_seconds[i] += _time_call(functools.partial(loaders[i], indices))[1]
  return [*open_seconds, round(rate), cpu_seconds[0] / cpu_seconds[1], peak]


def measure_inspect(root: Path, count: int) -> None:
  """Times `bar inspect` on `count` files, which it never opens."""
  names = [f'class_{i % 1000}/{i}.jpg' for i in range(count)]
  with (
    zipfile.ZipFile(root / 'a.zip', 'w') as zipped,
    tarfile.open(root / 'a.tar', 'w') as tar,
  ):
    for name in names:
      (root / 'directories' / name).parent.mkdir(parents=True, exist_ok=True)
      (root / 'directories' / name).touch()
      zipped.writestr(name, b'')
      tar.addfile(tarfile.TarInfo(name))
  (root / 'list.txt').write_text(''.join(f'directories/{n}\n' for n in names))
  print_header(f'bar inspect, {count} files', 'wall, s', 'CPU, s')
  for name in 'directories', 'list.txt', 'a.zip', 'a.tar', 'a.tar':
    command = [sys.executable, '-m', 'official_bar', 'inspect', root / name]
    command.append('--no-read_images')
    before = os.times()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    *_, user, system, wall = np.subtract(os.times(), before).tolist()
    print_row(name, wall, user + system)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  add_peer_arguments(parser, required=False)
  parser.add_argument('--num_images', type=int, default=2048)
  parser.add_argument('--num_tokenized', type=int, default=1_281_167)
  parser.add_argument('--num_inspected', type=int, default=100_000)
  parser.add_argument('--sources', nargs='*', choices=WRITERS, default=WRITERS)
  args = parser.parse_args()
  count = args.num_images
  with tempfile.TemporaryDirectory() as name:
    root, work_directory = Path(name), Path(name, 'work')
    os.environ['XDG_CACHE_HOME'] = str(work_directory / '.cache')
    (root / 'baseline').mkdir()
    directory = write_directories(root / 'baseline', count)
    times = (
      'first open, CPU s',
      'later open, CPU s',
      'images/s',
      'against directories',
    )
    print_header('source', 'images', *times, 'peak, GB')
    for kind, scale in itertools.product(args.sources, (1, 10)):
      size = count * scale
      if kind == 'token cache':
        size = args.num_tokenized * scale // 10
      work_directory.mkdir()
      spec = run_in_subprocess(WRITERS[kind], work_directory, size)
      # Threads, batch size and batches.
      load = args.threads, 64, max(1, count // 64)
      if kind in ('NPZ tree', 'token cache'):
        load = args.threads, 256, max(1, count // 16)
      print_row(
        kind, size, *run_in_subprocess(measure_reader, spec, directory, *load)
      )
      if args.peer_repo and kind in _PEERS and scale == 1:
        rate = run_peer(
          args, 'loaders.py', _PEERS[kind], spec, *load, _WARM_UP_BATCHES
        )
        print_row(
          f"{kind}, the authors' loader", size, '', '', round(rate), '', ''
        )
      shutil.rmtree(work_directory)
    measure_inspect(root, args.num_inspected)


if __name__ == '__main__':
  main()
