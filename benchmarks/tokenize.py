"""Times `bar tokenize` beside the authors' pretokenization script.

    python -m benchmarks.tokenize --peer_repo=PATH/TO/BAR --peer_python=PYTHON

Both sides run the published encoder's sizes with random weights, in float32 on
the CPU, over the same JPEGs and their mirror images. The time runs from the
image directory to the finished cache, after loading and one batch of warm-up.
"""

import argparse
import functools
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.data import IMAGE_SIZE, make_photo
from benchmarks.harness import (
  add_peer_arguments,
  print_header,
  print_row,
  run_in_subprocess,
  run_peer,
)


def write_model(path: Path, num_layers: int) -> None:
  from benchmarks import synthetic
  from official_bar.configs import models

  encoder = models.Tokenizer().encoder
  encoder.num_layers = num_layers
  synthetic.write_tokenizer(path, encoder)


def time_package(root: Path, threads: int, batch_size: int) -> float:
  import tensorflow as tf

  from official_bar import data
  from official_bar.inference import model as model_lib

  tf.config.set_visible_devices([], 'GPU')
  tf.config.threading.set_intra_op_parallelism_threads(threads)
  model = model_lib.load(root / 'model')
  fingerprint = model.directory.get_tokenizer_fingerprint()
  encode = functools.partial(model.encode, batch_size=batch_size)
  encode(np.zeros((batch_size, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8))
  start = time.perf_counter()
  data.write_token_cache(
    data.open_source(f'{root}/images'),
    root / 'cache',
    encode=encode,
    image_size=model.image_size,
    fingerprint=fingerprint,
    batch_size=batch_size,
  )
  return time.perf_counter() - start


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  add_peer_arguments(parser)
  parser.add_argument('--num_images', type=int, default=4)
  parser.add_argument('--batch_size', type=int, default=4)
  parser.add_argument('--num_layers', type=int, default=27)
  args = parser.parse_args()
  with tempfile.TemporaryDirectory() as name:
    root = Path(name)
    (root / 'images/train/one').mkdir(parents=True)
    for i in range(args.num_images):
      (root / f'images/train/one/{i}.jpg').write_bytes(make_photo(i))
    run_in_subprocess(write_model, root / 'model', args.num_layers)
    sizes = args.threads, args.batch_size
    package_seconds = run_in_subprocess(time_package, root, *sizes)
    upstream_seconds = run_peer(
      args,
      'pretokenize.py',
      root / 'images',
      root / 'npz',
      *sizes,
      args.num_layers,
    )
  count = args.num_images
  print_header('official_bar, s/image', 'authors, s/image', 'ratio')
  print_row(
    package_seconds / count,
    upstream_seconds / count,
    upstream_seconds / package_seconds,
  )


if __name__ == '__main__':
  main()
