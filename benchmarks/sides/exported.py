"""Samples from a StableHLO export with its own scripts, on random weights."""

import importlib
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.sides import program


class ExportWorker(program.ProgramWorker):
  """Has the methods of `ProgramWorker`, for the directory of an export."""

  def __init__(self, device: str):
    super().__init__(device, enable_x64=False)

  def open_runner(self, path: str) -> Any:
    sys.path.insert(0, path)
    return importlib.import_module('runner').Runner(Path(path))

  def compile(self, path: str, executable_path: str) -> float:
    runner, start_time = self.open_runner(path), time.perf_counter()
    for name, signature in runner.metadata['signatures'].items():
      for size in signature['batch_sizes']:
        if signature['part'] == 'generator':
          executable = runner.compile(name, size)
          self.save_executable(executable, f'{executable_path}-{name}-{size}')
    return time.perf_counter() - start_time

  def load(self, path: str, executable_path: str) -> None:
    self.runner = runner = self.open_runner(path)
    self.script = importlib.import_module('sample')
    metadata, read_stored = runner.metadata, runner.read_weight

    def read_weight(part: str, name: str) -> np.ndarray:
      spec = metadata['weights'][part][name]
      if 'float' not in spec['dtype']:
        return read_stored(part, name)
      return self.make_random_array(spec['shape'], spec['dtype'])

    runner.read_weight = read_weight
    runner.compile = lambda name, size: self.load_executable(
      f'{executable_path}-{name}-{size}'
    )
    count = max(metadata['signatures']['step']['batch_sizes']) // 2
    self.request = self.script.Request(
      labels=np.arange(count)[:, None] % metadata['num_classes'],
      class_weights=np.ones([count, 1]),
      seeds=np.zeros(count, int),
      indices=np.arange(count),
      guidance_scales=np.full(count, metadata['guidance_scale']),
      temperatures=np.full(count, metadata['temperature']),
      tokens_allocation=tuple(metadata['tokens_allocation']),
    )

  def execute(self) -> np.ndarray:
    return self.script.sample_bits(self.runner, self.request)


if __name__ == '__main__':
  harness.serve_worker(ExportWorker)
