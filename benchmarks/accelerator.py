"""Times the programs of `benchmarks.stablehlo` beside the authors' code.

    python -m benchmarks.accelerator --peer_repo=PATH --peer_python=PYTHON DIR

It needs JAX and PyTorch, and no TensorFlow: our programs run under JAX's
version of XLA. Everything compiles concurrently first. The measurements then
run one at a time, and each row is printed at once. The summary compares each
side at its best batch size and dtype.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import harness

# The models, from the fastest to the slowest to measure.
_MODELS = 'bar_b_patch4', 'bar_b', 'bar_l'
_DTYPES = 'bfloat16', 'float32'
# Their KV cache is copied as it grows, so it cannot fill the GPU.
_UPSTREAM_MEMORY_FRACTION = 0.62
_UPSTREAM_DECODER_BATCH_SIZES = 64, 256
_TRAINING_REPEATS = 10


class Program(NamedTuple):
  """A program or an export that `benchmarks.stablehlo` wrote."""

  path: Path
  work: str
  model: str
  batch_size: int
  variant: str


class Measurement(NamedTuple):
  """The duration of one batch. `side` is `ours` or `authors`."""

  side: str
  work: str
  model: str
  batch_size: int
  variant: str
  seconds: float

  @property
  def milliseconds_per_image(self) -> float:
    return 1e3 * self.seconds / self.batch_size


def read_programs(directory: Path) -> list[Program]:
  programs = []
  for metadata_path in sorted(directory.absolute().glob('*.json')):
    metadata = json.loads(metadata_path.read_text())
    path = metadata_path.with_suffix('')
    path = path if path.is_dir() else path.with_suffix('.xz')
    programs.append(Program(path, *map(metadata.get, Program._fields[1:])))
  return programs


@contextlib.contextmanager
def report_failure(description: str) -> Iterator[None]:
  """Prints a worker's failure, so that the other measurements still run."""
  try:
    yield
  except harness.WorkerError as error:
    print(f'FAILED {description}: {str(error)[:300]}', flush=True)


class Benchmark:
  """Runs the workers of both sides, and collects their measurements."""

  def __init__(self, args: argparse.Namespace, executable_directory: Path):
    self.args, self.executable_directory = args, executable_directory
    self.deadline = time.monotonic() + args.time_limit
    self.measurements: list[Measurement] = []
    self.details: dict[str, dict[str, Any]] = {}
    self.workers = contextlib.ExitStack()

  def record(self, *fields: Any) -> Measurement:
    measurement = Measurement(*fields)
    self.measurements.append(measurement)
    harness.print_row(*measurement, measurement.milliseconds_per_image)
    return measurement

  def start_program_worker(self, program: Program) -> harness.Worker:
    module = 'exported' if program.path.is_dir() else 'program'
    return harness.Worker(
      sys.executable, module, deadline=self.deadline, device=self.args.device
    )

  def get_paths(self, program: Program) -> dict[str, Path]:
    executable_path = self.executable_directory / program.path.stem
    return {'path': program.path, 'executable_path': executable_path}

  def compile_program(self, program: Program) -> float:
    """Compiles in a new process, which then frees the autotuner's buffers."""
    with self.start_program_worker(program) as worker:
      return worker('compile', **self.get_paths(program)).result

  def time_program(self, program: Program) -> None:
    details = self.details.setdefault(program.path.stem, {})
    with self.start_program_worker(program) as worker:
      self.details['versions']['ours'] = worker('describe').result
      worker('load', **self.get_paths(program))
      details['first_result'] = worker('run').result
      repeats = self.args.repeats
      repeats = repeats if program.work == 'sample' else _TRAINING_REPEATS
      seconds = worker('time_runs', repeats=repeats).result
      self.record('ours', *program[1:], seconds)
      details['kernels'] = worker('profile').result

  def start_upstream(self, model: str) -> harness.Worker:
    """Builds the authors' model on the CPU, where it waits for its turn."""
    worker = harness.Worker(
      self.args.peer_python,
      'authors',
      deadline=self.deadline,
      repo=self.args.peer_repo,
      model=model,
      threads=min(4, self.args.threads),
      device='cpu',
    )
    self.workers.enter_context(worker)
    worker('randomize')
    return worker

  def start_upstream_decoder(self) -> harness.Worker:
    worker = self.start_upstream(_MODELS[0])
    worker('add_tokenizer')
    return worker

  def start_upstream_training(
    self, model: str, batch_size: int
  ) -> harness.Worker:
    """Runs the first step, in which `torch.compile` compiles."""
    worker = self.start_upstream(model)
    options = {'device': self.args.device, 'dtype': 'bfloat16'}
    worker('configure', **options)
    worker('start_training', batch_size=batch_size, compiled=True)
    seconds = worker('train').seconds
    print(f'torch.compile took {seconds:.0f} s for {model}.', flush=True)
    worker('configure', **options)  # Frees the activations' memory.
    return worker

  def time_upstream_training(
    self, worker: harness.Worker, model: str, batch_size: int
  ) -> None:
    steps = [worker('train').seconds for _ in range(2 + _TRAINING_REPEATS)]
    seconds = statistics.median(steps[2:])
    variant = 'bfloat16+compile'
    self.record('authors', 'train', model, batch_size, variant, seconds)

  def time_upstream_decoder(self, worker: harness.Worker) -> None:
    self.details['versions']['authors'] = worker('describe').result
    batch_sizes = self.args.peer_batch_sizes or _UPSTREAM_DECODER_BATCH_SIZES
    for dtype in _DTYPES:
      worker('configure', device=self.args.device, dtype=dtype)
      for batch_size in batch_sizes:
        calls = [worker('decode', count=batch_size) for _ in range(3)]
        seconds = min(call.seconds for call in calls)
        self.record('authors', 'decode', 'decoder', batch_size, dtype, seconds)

  def time_upstream_sampling(self, worker: harness.Worker, model: str) -> None:
    """Tries both dtypes at the largest batch, then the faster at half of it."""

    def measure(batch_size: int, dtype: str) -> float:
      with report_failure(f"the authors' {model} at {batch_size} in {dtype}"):
        worker('configure', device=self.args.device, dtype=dtype)
        labels = [index % 1000 for index in range(batch_size)]
        seconds = worker('sample', labels=labels).seconds
        self.record('authors', 'sample', model, batch_size, dtype, seconds)
        return seconds / batch_size
      return math.inf

    if not (batch_sizes := self.args.peer_batch_sizes):
      limit = worker(
        'get_max_batch_size', memory_fraction=_UPSTREAM_MEMORY_FRACTION
      ).result
      batch_sizes = [limit // 32 * 32, limit // 32 * 16]
    results = {(batch_sizes[0], dtype): math.inf for dtype in _DTYPES}
    results = {options: measure(*options) for options in results}
    dtype = min(results, key=results.__getitem__)[1]
    for batch_size in batch_sizes[1:]:
      results[batch_size, dtype] = measure(batch_size, dtype)
    # The first call also loaded kernels and filled the allocator's cache.
    measure(*min(results, key=results.__getitem__))

  def run(self, programs: list[Program]) -> None:
    self.details['versions'] = {}
    samplers = [program for program in programs if program.work == 'sample']
    models = [m for m in _MODELS if any(p.model == m for p in samplers)]
    steps = {(p.model, p.batch_size) for p in programs if p.work == 'train'}
    if not self.args.peer_repo:
      models, steps = [], set()

    with ThreadPoolExecutor(self.args.jobs) as pool:
      trainers = {
        step: pool.submit(self.start_upstream_training, *step) for step in steps
      }
      compilations = {p: pool.submit(self.compile_program, p) for p in programs}
      generators = {m: pool.submit(self.start_upstream, m) for m in models}
      decoder: Future | None = None
      if models:
        decoder = pool.submit(self.start_upstream_decoder)

    harness.print_header(*Measurement._fields, 'ms per image')
    for step, future in trainers.items():
      with report_failure(f"the authors' {step}"), future.result() as worker:
        self.time_upstream_training(worker, *step)
    for program, future in compilations.items():
      with report_failure(program.path.stem):
        future.result()
        self.time_program(program)
    if decoder:
      with report_failure("the authors' decoder"), decoder.result() as worker:
        self.time_upstream_decoder(worker)
    # Alone, since the concurrent compilations shared the cores and the GPU.
    graphs = [program for program in samplers if program.path.is_file()]
    for program in [p for p in graphs if p.model == 'bar_b'][:1]:
      with report_failure(f'compiling {program.path.stem}'):
        seconds = self.compile_program(program)
        self.details['compile_seconds'] = {program.path.stem: seconds}
        print(f'Compiling {program.path.stem} took {seconds:.1f} s.')
    for model, future in generators.items():
      with report_failure(f"the authors' {model}"), future.result() as worker:
        self.time_upstream_sampling(worker, model)


def print_profiles(details: dict[str, Any], kernel_count: int) -> None:
  for name, entry in details.items():
    if kernels := entry.get('kernels'):
      total = sum(seconds for *_, seconds in kernels)
      values = ' '.join(f'{value:.4g}' for value in entry['first_result'])
      print(f'\n{name}: {1e3 * total:.1f} ms in kernels; result {values}')
      for kernel, count, seconds in kernels[:kernel_count]:
        print(f'  {seconds / total:4.0%} {count:6} x {kernel[:60]}')


def print_summary(measurements: list[Measurement]) -> None:
  """Prints the best time per image of each side, and their ratio."""

  def find_best(side: str, work: str, model: str) -> float:
    return min(
      (
        measurement.milliseconds_per_image
        for measurement in measurements
        if measurement[:3] == (side, work, model)
      ),
      default=math.nan,
    )

  harness.print_header('work', 'authors, ms per image', 'ours', 'ratio')
  for work, model in sorted({(m.work, m.model) for m in measurements}):
    if work in ('sample', 'train'):
      upstream, ours = (
        find_best(side, work, model)
        + (find_best(side, 'decode', 'decoder') if work == 'sample' else 0)
        for side in ('authors', 'ours')
      )
      name = 'label to pixels' if work == 'sample' else 'training'
      harness.print_row(f'{model}, {name}', upstream, ours, upstream / ours)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  harness.add_peer_arguments(parser, required=False)
  add = parser.add_argument
  add('programs', type=Path, help='the output of benchmarks.stablehlo')
  add('--device', choices=['cuda', 'cpu'], default='cuda')
  add('--output', type=Path, help='a JSON file for all results and profiles')
  add('--time_limit', type=float, default=570, help='in seconds')
  add('--jobs', type=int, default=os.cpu_count(), help='compilations at once')
  add('--repeats', type=int, default=3, help='timed runs of each sampler')
  add('--kernels', type=int, default=5, help='printed for each profile')
  add(
    '--peer_batch_sizes',
    type=int,
    nargs='+',
    help='(default: the largest that fits, and half of it)',
  )
  args = parser.parse_args()
  # Several JAX processes share the GPU while they compile.
  os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'] = 'false'
  os.environ['XLA_PYTHON_CLIENT_MEM_FRACTION'] = '0.95'
  with tempfile.TemporaryDirectory() as directory:
    benchmark = Benchmark(args, Path(directory))
    with benchmark.workers:
      benchmark.run(read_programs(args.programs))
  if args.output:
    rows = [measurement._asdict() for measurement in benchmark.measurements]
    results = {'measurements': rows, **benchmark.details}
    args.output.write_text(json.dumps(results))
  print_profiles(benchmark.details, args.kernels)
  print_summary(benchmark.measurements)
  print(*benchmark.details['versions'].values(), sep='; ')


if __name__ == '__main__':
  main()
