"""Times a training step, update included, beside the authors' float32 code.

The sides run one after the other, since two would not fit in memory. The first
step compiles, and the fastest of the following steps counts.
"""

import argparse
import sys

from benchmarks import harness, models

_OVERRIDES_BY_SIDE = {
  'ours': [],
  'ours+remat': ['task.remat=true'],
  'ours+rank': ['task.rank=16'],
  'ours+xla': ['runtime.enable_xla=true'],
}
_SIDES = 'eager', 'torch.compile', *_OVERRIDES_BY_SIDE


def time_steps(
  args: argparse.Namespace, side: str, model: str, batch_size: int
) -> tuple[float, float, float]:
  """Returns the seconds of the first and the fastest step, and the peak GB."""
  options: dict[str, object]
  if side in _OVERRIDES_BY_SIDE:
    worker = harness.Worker(sys.executable, 'trainer', threads=args.threads)
    overrides = _OVERRIDES_BY_SIDE[side]
    options = {'experiment': model, 'overrides': overrides, 'dtype': args.dtype}
  else:
    worker = models.start_upstream_worker(args, model)
    options = {'compiled': side != 'eager'}
  with worker:
    worker('start_training', batch_size=batch_size, **options)
    first, *others = (worker('train') for _ in range(1 + args.repeats))
  return first.seconds, min(others).seconds, others[-1].peak_gigabytes


def main() -> None:
  parser = models.build_parser(__doc__)
  add = parser.add_argument
  add(
    'cases',
    nargs='*',
    default=['bar_b_patch4:16', 'bar_b:4'],
    metavar='MODEL:BATCH',
  )
  add('--repeats', type=int, default=2)
  add('--dtype', default='float32', help='of our matmuls')
  add('--sides', nargs='+', choices=_SIDES, default=_SIDES)
  args = parser.parse_args()
  harness.print_header(
    'model', 'batch', 'side', 'first step, s', 'step, s', 'peak, GB'
  )
  for case in args.cases:
    model, batch_size = case.split(':')
    for side in args.sides:
      results = time_steps(args, side, model, int(batch_size))
      harness.print_row(model, batch_size, side, *results)


if __name__ == '__main__':
  main()
