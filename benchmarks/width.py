"""Times every command and Python call, on a small model and on a large one.

    python -m benchmarks.width --demo=demo --work_dir=DIR ...

The small model is the one that `bar demo` made, and the large one is BAR-B/4.
`benchmarks.data` times the data sources.
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import data, harness, models

_BATCH_SIZES = 3, 13
_REFERENCE = harness.ROOT / 'tests' / 'reference' / 'generator_plain'


def time_command(root: Path, count: object, *arguments: object) -> None:
  seconds, peak, _ = models.run_cli(*arguments, f'--output={root / "output"}')
  shutil.rmtree(root / 'output')
  name = ' '.join(str(a) for a in arguments if str(a).startswith('--format'))
  harness.print_row(f'bar {arguments[0]} {name}', count, seconds, peak)


def time_jobs(model: Path, root: Path, count: int) -> None:
  """Times the commands whose work grows with the number of images."""
  directory, mask = root / f'{count}_images', root / 'mask.png'
  paths = [directory / 'abc'[i % 3] / f'{i}.jpg' for i in range(count)]
  photos = [data.make_photo(seed) for seed in range(min(count, 32))]
  for i, path in enumerate(paths):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(photos[i % 32])
  Image.fromarray(np.tri(375, 500, dtype=bool)).save(mask)
  model_option, count_option = f'--model={model}', f'--num_images={count}'
  inpaint_options = f'--image={paths[0]}', f'--mask={mask}', '--classes=1,2,5'
  evaluate_options = (
    f'--samples={model}',
    f'--reference={directory}',
    '--extractor=dinov2',
  )
  for arguments in (
    ('sample', model_option, count_option),
    ('inpaint', model_option, count_option, *inpaint_options),
    ('tokenize', model_option, f'--data={directory}'),
    ('reconstruct', model_option, *paths),
    ('evaluate', *evaluate_options, count_option),
    (
      'finetune',
      model_option,
      f'--data={directory}',
      '--steps=1',
      '--drop_classes',
      '--no-check_tokenizer',
    ),
  ):
    time_command(root, count, *arguments)


def time_calls(path: Path, root: Path) -> None:
  """Times first calls, and second ones with other labels and settings."""
  import official_bar
  from official_bar.cli import logging_setup
  from official_bar.modeling import layers
  from official_bar.weights import checkpoints

  def time_call(function: Callable, *values: Any, **options: Any) -> float:
    start_time = time.perf_counter()
    function(*values, **options)
    return time.perf_counter() - start_time

  logging_setup.configure_logging()
  harness.print_row('load', '', time_call(official_bar.load, path), '')
  model = official_bar.load(path)
  rng, size = np.random.default_rng(0), model.image_size
  for count in _BATCH_SIZES:
    labels = rng.integers(len(model.class_names), size=(2, count))
    images = rng.integers(256, size=(count, size, size, 3), dtype=np.uint8)
    sampling_options = {'seed': 1, 'guidance_scale': 2.5, 'temperature': 0.7}
    first = time_call(model.sample_bits, labels[0])
    second = time_call(model.sample_bits, labels[1], **sampling_options)
    harness.print_row('sample_bits', count, first, second)
    bits = model.sample_bits(labels[0, :2], batch_size=count)[[0] * count]
    for name, values in (
      ('decode', [bits]),
      ('encode', [images]),
      ('inpaint', [images[0], np.tri(size), labels[0]]),
    ):
      harness.print_row(
        name, count, time_call(getattr(model, name), *values), ''
      )
  state = layers.get_named_weights(model.directory.load_generator())
  store = checkpoints.CheckpointStore(root, 1)
  harness.print_row(
    'save the weights', '', time_call(store.save, 1, state, {}), ''
  )
  seconds = time_call(store.read_newest, lambda reader: reader.restore(state))
  harness.print_row('restore them', '', seconds, '')


def time_model(
  model: Path, counts: list[int], files: dict[str, object]
) -> None:
  """Prints two tables. `files` are the options of a `bar convert`."""
  with tempfile.TemporaryDirectory() as name:
    root = Path(name)
    harness.print_header(model.name, 'images', 's', 'peak, GB')
    for count in counts:
      time_jobs(model, root, count)
    time_command(root, '', 'convert', *(f'--{k}={v}' for k, v in files.items()))
    for export_format in 'litert', 'saved_model':
      time_command(
        root, '', 'export', f'--model={model}', f'--format={export_format}'
      )
    harness.print_header(model.name, 'batch', 'first call, s', 'second, s')
    harness.run_in_subprocess(time_calls, model, root)


def time_large(args: argparse.Namespace, model: str) -> None:
  config = f'{args.peer_repo}/configs/generator/{model}.yaml'
  files = {**models.ensure_upstream_weights(args, model), 'config': config}
  time_model(models.ensure_converted_model(args, model), [13], files)


def main() -> None:
  parser = models.build_parser(__doc__)
  parser.add_argument('--demo', required=True, type=Path)
  parser.add_argument('--only', choices=['small', 'large'])
  args = parser.parse_args()
  if args.only != 'large':
    files: dict[str, object] = {
      'generator': _REFERENCE / 'weights.bin',
      'config': _REFERENCE / 'config.yaml',
    }
    time_model(args.demo.absolute(), [13, 1300], files)
  if args.only != 'small':
    time_large(args, 'bar_b_patch4')


if __name__ == '__main__':
  main()
