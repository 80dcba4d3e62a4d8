"""Timed worker processes and result tables, on the standard library alone."""

import argparse
import json
import multiprocessing
import os
import resource
import select
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]


def add_peer_arguments(
  parser: argparse.ArgumentParser, required: bool = True
) -> None:
  """Adds the options that locate the authors' code and its interpreter."""
  parser.add_argument(
    '--peer_repo',
    required=required,
    type=os.path.abspath,
    help="a checkout of the authors' code",
  )
  parser.add_argument(
    '--peer_python', required=required, help='a Python that can run it'
  )
  parser.add_argument('--threads', type=int, default=os.cpu_count())


def run_peer(args: argparse.Namespace, script: str, *values: object) -> float:
  """Runs `script` of peer/ with `values`, and returns its last number."""
  path = Path(__file__).parent / 'peer' / script
  command = [args.peer_python, path, args.peer_repo, *map(str, values)]
  process = subprocess.run(command, capture_output=True, text=True)
  if process.returncode:
    sys.exit(process.stderr)
  return float(process.stdout.split()[-1])


def run_in_subprocess(function: Callable[..., Any], *args: object) -> Any:
  """Returns `function(*args)`, computed in a new process."""
  with ProcessPoolExecutor(1, multiprocessing.get_context('spawn')) as pool:
    return pool.submit(function, *args).result()


def get_max_rss_gigabytes(usage: resource.struct_rusage) -> float:
  return usage.ru_maxrss * (1 if sys.platform == 'darwin' else 1024) / 1e9


def get_peak_gigabytes() -> float:
  """Returns this process's peak resident memory."""
  return get_max_rss_gigabytes(resource.getrusage(resource.RUSAGE_SELF))


def print_row(*cells: object) -> None:
  """Prints a row of a Markdown table."""
  texts = [f'{c:.3g}' if isinstance(c, float) else str(c) for c in cells]
  print(f'| {" | ".join(texts)} |', flush=True)


def print_header(*names: str) -> None:
  """Starts a Markdown table with the columns `names`."""
  print()
  print_row(*names)
  print('|---' * len(names) + '|')


class Timing(NamedTuple):
  """A call's duration, the peak memory of its process, and its result."""

  seconds: float
  peak_gigabytes: float
  result: Any


class WorkerError(RuntimeError):
  """A worker's method raised, timed out, or ended its process."""


class Worker:
  """A module of sides/, in its own process, which is idle between calls."""

  def __init__(
    self,
    python: str,
    module: str,
    *,
    deadline: float | None = None,
    **options: Any,
  ):
    """Starts the process.

    Args:
      python: The interpreter.
      module: The name of a module in sides/.
      deadline: The `time.monotonic` value at which a call ends the process.
      **options: The arguments of the class that the module serves.
    """
    self._deadline = deadline
    self._process = subprocess.Popen(
      [python, '-m', f'benchmarks.sides.{module}'],
      cwd=ROOT,
      stdin=subprocess.PIPE,
      stdout=subprocess.PIPE,
      text=True,
    )
    try:
      self('__init__', **options)
    except BaseException:
      self.close()
      raise

  def __call__(self, method: str, **options: Any) -> Timing:
    """Calls `method` with JSON-serializable `options`, and times it."""
    stdin, stdout = self._process.stdin, self._process.stdout
    assert stdout is not None
    if self._process.poll() is not None:
      raise WorkerError(f'The process ended before {method}.')
    print(json.dumps([method, options], default=str), file=stdin, flush=True)
    timeout = self._deadline and max(0, self._deadline - time.monotonic())
    if not select.select([stdout], [], [], timeout)[0]:
      self.close()
      raise WorkerError(f'{method} reached the time limit.')
    if not (line := stdout.readline()):
      raise WorkerError(f'The process ended in {method}.')
    if isinstance(reply := json.loads(line), str):
      raise WorkerError(reply)
    return Timing(*reply)

  def close(self) -> None:
    self._process.kill()
    self._process.wait()

  def __enter__(self) -> 'Worker':
    return self

  def __exit__(self, *_: object) -> None:
    self.close()


def serve_worker(cls: type) -> None:
  """Answers the calls of a `Worker` with an instance of `cls`."""
  # Native libraries also print to the standard output.
  replies = os.fdopen(os.dup(sys.stdout.fileno()), 'w')
  os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
  instance: Any = object.__new__(cls)
  for method, options in map(json.loads, sys.stdin):
    start_time = time.perf_counter()
    reply: Any
    try:
      result = getattr(instance, method)(**options)
      reply = time.perf_counter() - start_time, get_peak_gigabytes(), result
    except Exception as error:  # The caller may retry with a smaller batch.
      traceback.print_exc()
      reply = f'{method}: {error!r}'
    print(json.dumps(reply), file=replies, flush=True)
