"""Times both stages of a fit, beside the device's peak matmul speed.

    TF_ENABLE_ONEDNN_OPTS=1 python -m benchmarks.fit_throughput RUN

RUN is from `bar fit` or `bar demo`, and provides the data and the configs. A
step counts 6 operations per token for each weight of a dense layer, which
leaves out attention, the losses and the optimizer.
"""

import argparse
import math
import tempfile
from pathlib import Path

from benchmarks import harness, learning
from official_bar.configs import fit, settings
from official_bar.training import launch
from official_bar.utils import hardware
from official_bar.weights import model_directory

_STAGES = {
  'tokenizer': ('bar_fsq_fit', 'tokenizer'),
  'generator': ('bar_fit', ''),
}


def time_stage(run: Path, stage: str, steps: int) -> tuple[float, int]:
  """Returns the seconds of a step, and its number of images."""
  experiment, subdirectory = _STAGES[stage]
  overrides = fit.build_schedule(stage, steps) | {'task.init_checkpoint': ''}
  config = settings.resolve(
    None, [run / subdirectory / 'params.yaml'], overrides=overrides
  )
  timer = learning.StepTimer()
  with tempfile.TemporaryDirectory() as directory:
    launch.run(experiment, config, Path(directory), callback=timer)
  return timer.seconds_per_step, config.task.train_data.global_batch_size


def count_image_flops(run: Path, stage: str) -> int:
  """Returns the operations of training `stage` on one image."""
  model = model_directory.ModelDirectory(run)
  weight_count = sum(
    math.prod(shape)
    for path, shape in model.get_shapes(stage).items()
    # The ratio embedding runs once for each distinct ratio, not for each token.
    if path.endswith('/kernel') and 'ratio_embedding' not in path
  )
  return 6 * weight_count * model.tokenizer_config.grid_size**2


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('run', type=Path)
  parser.add_argument('--steps', type=int, default=200)
  args = parser.parse_args()
  hardware.suit_small_ops()
  peak = hardware.measure_flops()
  harness.print_header('stage', 'step, ms', 'images/s', 'GFLOP/s', 'of peak, %')
  for stage in _STAGES:
    seconds, batch_size = time_stage(args.run, stage, args.steps)
    image_rate = batch_size / seconds
    flops = image_rate * count_image_flops(args.run, stage)
    harness.print_row(
      stage, 1e3 * seconds, image_rate, flops / 1e9, 100 * flops / peak
    )


if __name__ == '__main__':
  main()
