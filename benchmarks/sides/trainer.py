"""This package's trainer, on random inputs."""

import tempfile
from pathlib import Path

from benchmarks import harness, synthetic

# isort: split
import tensorflow as tf

from official_bar.cli import logging_setup


class TrainerWorker:
  """Runs training steps one at a time."""

  def __init__(self, threads: int):
    logging_setup.configure_logging()
    tf.config.threading.set_intra_op_parallelism_threads(threads)

  def start_training(
    self, experiment: str, batch_size: int, overrides: list[str], dtype: str
  ) -> None:
    self.directory = tempfile.TemporaryDirectory()
    self.trainer = synthetic.build_trainer(
      Path(self.directory.name), experiment, batch_size, dtype, overrides
    )

  def train(self) -> float:
    return self.trainer.train(1)['loss']


if __name__ == '__main__':
  harness.serve_worker(TrainerWorker)
