"""A trainer that takes no real step, for fast tests of plans and budgets."""

import json
import shutil

import numpy as np

from official_bar.configs.parsing import overrides, schema
from official_bar.training import launch
from official_bar.weights import checkpoints, model_directory

STACK = '{width: 16, num_layers: 1, num_heads: 2, mlp_width: 16}'
TINY_FIT = [
  f'tokenizer.task.model={{bits: 6, encoder: {STACK}, decoder: {STACK}}}',
  'tokenizer.task.model.patch_size=4',
  'task.model={width: 16, num_layers: 1, head: {width: 16, num_layers: 1}}',
]


class SimulatedTrainer:
  """Replaces `launch.run`. It leaves the files by which a recipe resumes.

  Attributes:
    time: The simulated `time.monotonic()`.
    seconds_per_step: What each step adds to it.
    start_seconds: What each start adds to it.
    compute_loss: From a stage's name and a step to the validation loss.
    interrupt_at: A stage's name and the step after which it is interrupted.
    on_start: Is called with the config of each start.
    starts: The stage's name, its first and last step, and `check_resume`, for
      each start that ended.
    configs: The latest config of each stage.
  """

  def __init__(self, model_path):
    self._model_path = model_path
    self.time, self.seconds_per_step, self.start_seconds = 0.0, 0.5, 1.0
    self.compute_loss = lambda stage, step: 1 / step
    self.interrupt_at = None
    self.on_start = lambda config: None
    self.starts, self.configs = [], {}

  def run(self, name, config, model_dir, callback, description, check_resume):
    self._stage = 'tokenizer' if name == 'bar_fsq_fit' else 'generator'
    self.config = self.configs[self._stage] = config
    self.on_start(config)
    steps = checkpoints.CheckpointStore(model_dir, 1).list_steps()
    self.step = first_step = max(steps, default=0)
    (model_dir / 'validation').mkdir(parents=True, exist_ok=True)
    self.time += self.start_seconds
    try:
      while self.step < self.config.trainer.last_step:
        self._take_step(model_dir, callback)
    finally:
      (model_dir / f'ckpt-{self.step}.index').touch()
      self._write_model(model_dir / 'model')
      self.starts.append((self._stage, first_step, self.step, check_resume))
    return launch.RunResult(self.config, self.step, {})

  def _write_model(self, path):
    """Writes a model whose weights depend on the step."""
    shutil.copytree(self._model_path, path, dirs_exist_ok=True)
    model = model_directory.ModelDirectory(path)
    arrays = {
      name: model.read('generator', name) + np.float32(self.step)
      for name in model.get_shapes('generator')
    }
    model_directory.write_weights(path, 'generator', arrays)

  def _take_step(self, model_dir, callback):
    self.step += 1
    self.time += self.seconds_per_step
    callback.on_step_end(self)
    if (self._stage, self.step) == self.interrupt_at:
      raise KeyboardInterrupt
    trainer = self.config.trainer
    if self.step % (trainer.validation_interval or 2**62) == 0 or (
      self.step == trainer.last_step
    ):
      metrics = {'loss': self.compute_loss(self._stage, self.step)}
      with (model_dir / 'validation' / 'metrics.jsonl').open('a') as file:
        print(json.dumps({'step': self.step, **metrics}), file=file)
      callback.on_evaluation_end(self, metrics)

  def reschedule(self, values):
    self.config = schema.replace(self.config, overrides.unflatten(values))
    self.configs[self._stage] = self.config


def read_files(directory):
  """Returns the content and the modification time of every file."""
  return {
    path: (path.read_bytes(), path.stat().st_mtime_ns)
    for path in directory.rglob('*')
    if path.is_file()
  }


def make_generator_inputs(labels):
  """Returns inputs of the tiny generator, with every bit masked."""
  shape = len(labels), 16, 6
  return {
    'tokens': np.random.default_rng(0).integers(2, size=shape, dtype='i'),
    'labels': np.int32(labels),
    'orders': np.tile(np.arange(16, dtype='i'), [len(labels), 1]),
    'masked': np.ones(shape, bool),
    'ratios': np.ones(shape[:2], 'f'),
  }
