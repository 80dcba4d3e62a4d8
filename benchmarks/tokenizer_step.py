"""Times training steps of `bar_fsq_16bits` at its full size, with every term.

    python -m benchmarks.tokenizer_step [KEY=VALUE]...

The pretrained networks are random files of the real sizes, and the images are
noise. The steps go through the real trainer, with EMA: two of the tokenizer
against the discriminator, and two of the discriminator. The first of each
includes its compilation. No checkpoint is written.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import get_peak_gigabytes, print_header, print_row
from official_bar.configs import settings, training
from official_bar.modeling import layers
from official_bar.tasks import tokenizer
from official_bar.training import distribution, trainer
from tests import synthetic_parts

_TINY_OVERRIDES = [
  'task.model.image_size=48',
  'task.model.encoder={width: 16, num_layers: 1, num_heads: 2, mlp_width: 8}',
  'task.model.decoder={width: 16, num_layers: 3, num_heads: 2, mlp_width: 8}',
  'task.losses.image_size=32',
]


def write_inputs(root: Path, tiny: bool) -> list[str]:
  """Writes images and pretrained files under `root`, and returns overrides."""
  rng = np.random.default_rng(0)
  (root / 'images' / 'noise').mkdir(parents=True)
  for i in range(8):
    image = rng.integers(0, 256, [256, 256, 3], np.uint8)
    Image.fromarray(image).save(root / 'images' / 'noise' / f'{i}.png')
  tiny_sizes = {
    'siglip': (16, 1, 2, 8),
    'vgg': (),
    'convnext': ([4] * 4, [1] * 4),
    'dino': (64, 1),
  }
  for part, sizes in tiny_sizes.items():
    write_part = getattr(synthetic_parts, f'write_{part}')
    write_part(root / part, *sizes if tiny else ())
  return [
    f'task.train_data.input_path={root / "images"}',
    f'task.validation_data.input_path={root / "images"}',
    *(f'task.pretrained.{part}={root / part}' for part in tiny_sizes),
    *(_TINY_OVERRIDES if tiny else ()),
  ]


def measure_steps(config: training.Experiment) -> None:
  """Prints a row for the setup and for each step."""
  print_header('stage', 'seconds', 'peak host memory so far, GB', 'loss')
  start_time = time.monotonic()
  strategy = distribution.make_strategy(config.runtime)
  task = tokenizer.TokenizerTask(config.task)
  with (
    strategy.scope(),
    layers.compute_dtype_scope(config.runtime.mixed_precision_dtype),
  ):
    run = trainer.Trainer(config, task, task.build_model())
  run.initialize()
  print_row('setup', time.monotonic() - start_time, get_peak_gigabytes(), '')
  for step in range(4):
    start_time = time.monotonic()
    logs = run.train(1)
    seconds = time.monotonic() - start_time
    if logs['skipped_steps']:
      sys.exit(f'Step {step} was not finite, and so was not applied.')
    loss = logs['discriminator_loss' if step % 2 else 'loss']
    name = task.get_objective_name(step) + (', compiling' if step < 2 else '')
    print_row(name, seconds, get_peak_gigabytes(), loss)
  print(f'\nThe tokenizer has {run.model.count_params():,} parameters.')


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('--batch_size', type=int, default=1)
  parser.add_argument('--precision', default='float32')
  parser.add_argument('--tiny', action='store_true', help='a smoke test')
  parser.add_argument('overrides', nargs='*', metavar='KEY=VALUE')
  args = parser.parse_args()
  with tempfile.TemporaryDirectory() as root:
    defaults = [
      *write_inputs(Path(root), args.tiny),
      f'task.train_data.global_batch_size={args.batch_size}',
      f'task.discriminator.group_size={min(8, args.batch_size)}',
      'task.discriminator.start=0',
      f'runtime.mixed_precision_dtype={args.precision}',
    ]
    measure_steps(
      settings.resolve('bar_fsq_16bits', overrides=defaults + args.overrides)
    )


if __name__ == '__main__':
  main()
