"""Compares Muon with AdamW, in half of its time and in the same time.

    python -m benchmarks.learning RUN

RUN is from `bar fit`, and provides the tokens and the generator's config. Each
optimizer's learning rate is chosen on the first seed. Only steps are timed.
"""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path

from benchmarks import harness
from official_bar.configs import fit, settings
from official_bar.training import callbacks, launch

_OPTIMIZER_CONFIG = 'trainer.optimizer_config'


class StepTimer(callbacks.Callback):
  seconds_per_step = 0.0

  def on_step_end(self, run: callbacks.Run) -> None:
    self.seconds_per_step = run.get_seconds_per_step()


@functools.cache
def train_generator(
  run_directory: Path,
  batch_size: int,
  optimizer: str,
  steps: int,
  learning_rate: float,
  seed: int,
) -> tuple[float, float]:
  """Returns the validation loss, and the seconds of the steps."""
  overrides = fit.build_schedule('generator', steps) | {
    f'{_OPTIMIZER_CONFIG}.optimizer.type': optimizer,
    f'{_OPTIMIZER_CONFIG}.learning_rate.base_rate': learning_rate,
    f'{_OPTIMIZER_CONFIG}.learning_rate.end_rate': learning_rate,
    'task.train_data.global_batch_size': batch_size,
    'task.seed': seed,
  }
  config = settings.resolve(
    None, [run_directory / 'params.yaml'], overrides=overrides
  )
  timer = StepTimer()
  with tempfile.TemporaryDirectory() as directory:
    result = launch.run('bar_fit', config, Path(directory), callback=timer)
  return result.metrics['loss'], steps * timer.seconds_per_step


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('run', type=Path)
  parser.add_argument('--steps', type=int, default=1000, help="AdamW's")
  parser.add_argument('--batch', type=int, default=16)
  parser.add_argument(
    '--rates', type=float, nargs='+', default=[3e-3, 6e-3, 0.012, 0.024]
  )
  args = parser.parse_args()
  train = functools.partial(train_generator, args.run, args.batch)

  def report_optimizer(optimizer: str, steps: int) -> float:
    losses = {rate: train(optimizer, steps, rate, 0)[0] for rate in args.rates}
    learning_rate = min(losses, key=losses.__getitem__)
    results = [train(optimizer, steps, learning_rate, s) for s in range(3)]
    seconds = statistics.median(seconds for _, seconds in results)
    columns = (
      ', '.join(f'{loss:.4f}' for loss in values)
      for values in (losses.values(), [loss for loss, _ in results])
    )
    harness.print_row(optimizer, steps, seconds, learning_rate, *columns)
    return seconds

  harness.print_header(
    'optimizer', 'steps', 's', 'learning rate', 'by learning rate', 'by seed'
  )
  seconds = report_optimizer('adamw', args.steps)
  seconds_per_step = train('muon', 100, args.rates[0], 0)[1] / 100
  for fraction in 0.5, 1:
    report_optimizer('muon', int(fraction * seconds / seconds_per_step))


if __name__ == '__main__':
  main()
