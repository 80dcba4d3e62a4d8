"""Writes summaries to TensorBoard and, optionally, to Weights & Biases."""

import contextlib
import textwrap
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from official_bar.configs import training
from official_bar.configs.parsing import schema
from official_bar.utils import image_io
from official_bar.utils.errors import BarError


class SummaryWriter:
  """Writes the `train` and `validation` summaries of a run."""

  def __init__(self, model_dir: Path, wandb_module: Any = None):
    """Creates no file until the first summary is written.

    Args:
      model_dir: The run directory.
      wandb_module: The value of `start_wandb_run`.
    """
    self._model_dir, self._wandb_module = model_dir, wandb_module
    self._writers: dict[str, tf.summary.SummaryWriter] = {}

  def write_scalars(
    self, split: str, step: int, scalars: Mapping[str, float]
  ) -> None:
    with self._open_split(split):
      for name, value in scalars.items():
        tf.summary.scalar(name, value, step)
    if self._wandb_module:
      values = {f'{split}/{name}': value for name, value in scalars.items()}
      self._wandb_module.log(values | {'step': step})

  def write_previews(self, step: int, grids: Mapping[str, np.ndarray]) -> None:
    """Writes uint8 `grids` [H, W, C] as image summaries and as PNG files."""
    for name, grid in grids.items():
      with self._open_split('train'):
        tf.summary.image(name, grid[None], step)
      path = self._model_dir / 'previews' / f'{name}-{step:07d}.png'
      image_io.save_png(path, grid)
      if self._wandb_module:
        image = self._wandb_module.Image(grid)
        self._wandb_module.log({f'train/{name}': image, 'step': step})

  def write_config(self, step: int, config_yaml: str) -> None:
    with self._open_split('train'):
      # TensorBoard renders Markdown, in which an indented block is verbatim.
      tf.summary.text('config', textwrap.indent(config_yaml, '    '), step)

  def close(self) -> None:
    for writer in self._writers.values():
      writer.close()

  @contextlib.contextmanager
  def _open_split(self, split: str) -> Iterator[None]:
    if split not in self._writers:
      directory = str(self._model_dir / split)
      self._writers[split] = tf.summary.create_file_writer(directory)
    with self._writers[split].as_default():  # It flushes on exit.
      yield


@contextlib.contextmanager
def start_wandb_run(
  config: training.Experiment, model_dir: Path, is_chief: bool
) -> Iterator[Any]:
  """Yields the `wandb` module with an active run, or None if it is disabled."""
  if not (config.trainer.enable_wandb and is_chief):
    yield None
    return
  try:
    import wandb
  except ImportError as error:
    raise BarError(
      'trainer.enable_wandb is true, but wandb is not installed. Install the '
      '`wandb` extra, or set trainer.enable_wandb=false.'
    ) from error
  try:
    run = wandb.init(
      project=config.trainer.wandb_project,
      name=model_dir.absolute().name,
      # A resumed run continues the same curves.
      id=f'{zlib.crc32(bytes(model_dir.absolute())):08x}',
      resume='allow',
      dir=model_dir,
      config=schema.to_dict(config),
    )
  except wandb.Error as error:
    raise BarError(
      f'Weights & Biases did not start ({str(error).splitlines()[0]}). Run '
      '`wandb login`, or set trainer.enable_wandb=false.'
    ) from error
  with run:
    run.define_metric('*', step_metric='step')
    yield wandb
