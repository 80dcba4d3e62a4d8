"""This package's inference, through `official_bar.load`."""

import os

import numpy as np

import official_bar
from benchmarks import harness
from official_bar.cli import logging_setup


class PackageWorker:
  """A model directory or an export."""

  def __init__(self, path: str, threads: int, xla: bool | None = None):
    logging_setup.configure_logging()
    # Every runtime starts one thread for each core that it may use.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    self.model = official_bar.load(path, xla)

  def sample(self, labels: list[int]) -> None:
    self.model.sample_bits(labels, batch_size=len(labels))

  def sample_images(self, labels: list[int]) -> None:
    self.model.sample(labels)

  def decode(self, count: int) -> None:
    self.model.decode(
      np.random.default_rng(0).integers(2, size=(count, 256, 16))
    )


if __name__ == '__main__':
  harness.serve_worker(PackageWorker)
