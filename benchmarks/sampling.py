"""Times sampling beside the authors' code, on the same random weights.

Each model and batch size runs on their side, then on ours by default, then on
ours in int8, with all classes distinct. Our side is warmed up first. Peak
memory is that of the generator alone. The decoder, which all the models share,
is timed once for each batch size, and added to give the ratio to pixels.
"""

import argparse
import contextlib
import math
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks import harness, limits, models

DEFAULT_CASES = [
  *(f'bar_b{patch}:1,8,32' for patch in ('_patch4', '_patch2', '')),
  'bar_l:1,8',
]
VARIANTS = 'default', 'int8'
SIDES = 'authors', *VARIANTS
COLUMNS = (
  'model', 'batch', 'ours in', 'authors, s', 'ours, s', 'ratio', 'to pixels',
  'of limit', 'authors, GB', 'ours, GB',
)  # fmt: skip


class Case(NamedTuple):
  """One model and batch size, with the best timing of each side."""

  model: str
  batch_size: int
  class_count: int
  timings: dict[str, harness.Timing]


@contextlib.contextmanager
def start_workers(
  args: argparse.Namespace, model: str
) -> Iterator[dict[str, harness.Worker]]:
  """Yields the worker of each of `SIDES`."""
  path = models.ensure_converted_model(args, model)
  int8_path = models.ensure_int8_export(args, model)
  with (
    models.start_upstream_worker(args, model) as authors,
    models.start_package_worker(args, path, args.xla or None) as default,
    models.start_package_worker(args, int8_path) as int8,
  ):
    yield dict(zip(SIDES, (authors, default, int8), strict=True))


def time_sampling(
  args: argparse.Namespace, model: str, batch_sizes: list[int]
) -> Iterator[Case]:
  # Filling the disk caches here would count towards the workers' peak memory.
  models.fill_caches(args, model)
  with start_workers(args, model) as workers:
    workers['authors']('randomize')  # Their eager code needs no warm-up.
    for variant in VARIANTS:
      workers[variant]('sample', labels=[0])
    for batch_size in batch_sizes:
      class_count = math.ceil(batch_size / args.per_class)
      labels = [i % class_count for i in range(batch_size)]
      if args.xla or args.device == 'cuda':  # Each batch size compiles.
        workers['default']('sample', labels=labels)
      repeats: list[list[harness.Timing]] = []
      deadline = time.monotonic() + args.seconds
      while not repeats or time.monotonic() < deadline:
        repeats.append([workers[x]('sample', labels=labels) for x in SIDES])
      best = map(min, zip(*repeats, strict=True))
      timings = dict(zip(SIDES, best, strict=True))
      yield Case(model, batch_size, class_count, timings)


def time_decoder(
  args: argparse.Namespace, model: str, batch_sizes: list[int]
) -> dict[int, dict[str, float]]:
  """Returns the seconds of each side, by batch size."""
  with start_workers(args, model) as workers:
    workers['authors']('add_tokenizer')
    for worker in workers.values():
      worker('decode', count=1)
    return {
      size: {x: workers[x]('decode', count=size).seconds for x in SIDES}
      for size in batch_sizes
    }


def print_case(
  case: Case, decoder_seconds: dict[str, float], machine: limits.Machine
) -> None:
  """Prints a row for each of `VARIANTS`."""
  authors = case.timings['authors']
  for variant in VARIANTS:
    timing = case.timings[variant]
    min_seconds = limits.estimate_min_seconds(
      machine, case.model, case.batch_size, case.class_count, variant == 'int8'
    )
    harness.print_row(
      case.model,
      case.batch_size,
      variant,
      authors.seconds,
      timing.seconds,
      authors.seconds / timing.seconds,
      (authors.seconds + decoder_seconds['authors'])
      / (timing.seconds + decoder_seconds[variant]),
      f'{min_seconds / timing.seconds:.0%}',
      authors.peak_gigabytes,
      timing.peak_gigabytes,
    )


def main() -> None:
  parser = models.build_parser(__doc__)
  add = parser.add_argument
  add('cases', nargs='*', default=DEFAULT_CASES, metavar='MODEL:BATCH,...')
  add(
    '--seconds',
    type=float,
    default=30,
    help='repeat each case for this long; the best repeat counts',
  )
  add('--per_class', type=int, default=1, help='50 is an evaluation job')
  add('--xla', action='store_true', help='compile, even on a CPU')
  add('--no_decoder', action='store_true', help='count no time for pixels')
  args = parser.parse_args()
  specs = [
    (model, [int(size) for size in sizes.split(',')])
    for model, sizes in (case.split(':') for case in args.cases)
  ]
  machine = harness.run_in_subprocess(limits.measure_machine, args.threads)
  print(
    f'{machine.bandwidth / 1e9:.0f} GB/s, {machine.flops / 1e9:.0f} GFLOP/s'
  )
  all_sizes = sorted({size for _, sizes in specs for size in sizes})
  decoder_seconds = {size: dict.fromkeys(SIDES, 0.0) for size in all_sizes}
  if not args.no_decoder:
    decoder_seconds = time_decoder(args, specs[0][0], all_sizes)
    harness.print_header('decoder batch', *(f'{name}, s' for name in SIDES))
    for size, seconds in decoder_seconds.items():
      harness.print_row(size, *seconds.values())

  harness.print_header(*COLUMNS)
  timings = []
  for model, sizes in specs:
    for case in time_sampling(args, model, sizes):
      print_case(case, decoder_seconds[case.batch_size], machine)
      timings.append(case.timings)
  for variant in VARIANTS:
    ratios = (x['authors'].seconds / x[variant].seconds for x in timings)
    mean = statistics.geometric_mean(ratios)
    print(f'\n{variant}: geometric mean {mean:.2f}')


if __name__ == '__main__':
  main()
