"""Compiles and runs a program of `benchmarks.stablehlo` with JAX's backend."""

import collections
import json
import lzma
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.extend
import numpy as np

from benchmarks import harness

_RANDOM_POOL_SIZE = 2**20 + 7  # Odd, so that the rows of a matrix differ.
_WEIGHT_STDDEV = 0.02
_MAX_REPORTED_VALUES = 8


class ProgramWorker:
  """Holds one compiled program and its arguments on the device."""

  def __init__(self, device: str, enable_x64: bool = True):
    jax.config.update('jax_enable_x64', enable_x64)  # RNG keys have 64 bits.
    self.rng = np.random.default_rng(0)
    self.pool = _WEIGHT_STDDEV * self.rng.standard_normal(_RANDOM_POOL_SIZE)
    self.backend = jax.extend.backend.get_backend(device)
    self.device = self.backend.devices()[0]

  def describe(self) -> str:
    return f'{self.device.device_kind}, JAX {jax.__version__}'

  def compile(self, path: str, executable_path: str) -> float:
    """Saves the executable of a program, and returns the seconds to compile."""
    text = lzma.decompress(Path(path).read_bytes()).decode()
    start_time = time.perf_counter()
    executable = self.backend.compile_and_load(text, [self.device])
    seconds = time.perf_counter() - start_time
    self.save_executable(executable, executable_path)
    return seconds

  def save_executable(self, executable: Any, path: str) -> None:
    Path(path).write_bytes(self.backend.serialize_executable(executable))

  def load_executable(self, path: str) -> Any:
    serialized = Path(path).read_bytes()
    return self.backend.deserialize_executable(serialized, [self.device], None)

  def make_random_array(self, shape: list[int], dtype: str) -> np.ndarray:
    """Tiles a pool of random values, which is faster than sampling them."""
    values = np.roll(self.pool, self.rng.integers(_RANDOM_POOL_SIZE))
    return np.resize(values.astype(dtype), shape)

  def load(self, path: str, executable_path: str) -> None:
    """Loads an executable, with the same random weights in every process."""
    self.executable = self.load_executable(executable_path)
    metadata = json.loads(Path(path).with_suffix('.json').read_text())
    stored = np.load(Path(path).with_suffix('.npz'))
    self.arguments = []
    for index, (shape, dtype, source) in enumerate(metadata['arguments']):
      if source == 'stored':
        value = stored[str(index)].astype(dtype)
      elif source == 'zeros':
        value = np.zeros(shape, dtype)
      else:
        value = self.make_random_array(shape, dtype)
      self.arguments.append(jax.device_put(value, self.device))

  def execute(self) -> np.ndarray:
    """Runs the program, and returns its first result."""
    results = jax.block_until_ready(self.executable.execute(self.arguments))
    # A training step takes over its variables, and returns them last.
    donated = [i for i, x in enumerate(self.arguments) if x.is_deleted()]
    for index, value in zip(donated[::-1], results[::-1], strict=False):
      self.arguments[index] = value
    # The copy to the host is a part of the work, as on the authors' side.
    return np.asarray(results[0])

  def run(self) -> list[float]:
    """Runs the program, and returns the start of its first result."""
    first = self.execute()
    if first.dtype.kind == 'f' and not np.isfinite(first).all():
      raise ValueError(f'The result is not finite: {first}.')
    return first.flat[:_MAX_REPORTED_VALUES].astype(float).tolist()

  def time_runs(self, repeats: int) -> float:
    """Returns the median seconds of `repeats` runs."""
    durations = []
    for _ in range(repeats):
      start_time = time.perf_counter()
      self.run()
      durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)

  def profile(self) -> list[tuple[str, int, float]]:
    """Returns each kernel's name, launch count and seconds, costliest first."""
    totals: Any = collections.defaultdict(lambda: [0, 0.0])
    with tempfile.TemporaryDirectory() as directory:
      with jax.profiler.trace(directory):
        self.run()
      [path] = Path(directory).rglob('*.xplane.pb')
      trace = jax.profiler.ProfileData.from_file(str(path))
    is_gpu = self.device.platform != 'cpu'
    for plane in trace.planes:
      for line in plane.lines:
        if line.name.startswith('Stream' if is_gpu else 'tf_XLA'):
          for event in line.events:
            total = totals[re.sub(r'[._]\d+$', '', event.name)]
            total[0] += 1
            total[1] += event.duration_ns / 1e9
    rows = [(name, *total) for name, total in totals.items()]
    return sorted(rows, key=lambda row: -row[2])


if __name__ == '__main__':
  harness.serve_worker(ProgramWorker)
