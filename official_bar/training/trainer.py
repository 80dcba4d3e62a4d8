"""Model Garden's trainer, with one graph per objective and a Python loop."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras
from official.core import base_trainer

from official_bar import data, optimization
from official_bar.configs import training
from official_bar.modeling import layers
from official_bar.tasks import base
from official_bar.tasks import train_step as train_step_lib
from official_bar.utils import progress
from official_bar.utils.errors import BarError


class Trainer(base_trainer.Trainer):
  """Trains and evaluates a `base.Task`. Create it under the strategy's scope.

  Attributes:
    learners: The learners of the task's objectives, by name. Empty if the
      trainer only evaluates.
    has_ema: Whether it keeps a moving average of the trained variables.
    current_step: `global_step`, readable without waiting for the device.
  """

  def __init__(
    self,
    config: training.Experiment,
    task: base.Task,
    model: tf_keras.Model,
    train: bool = True,
  ):
    """Builds the optimizers, unless `train` is false."""
    optimizer, self.learners = tf.Module(), {}
    if train:
      # `train_step` checks for non-finite steps itself, also under XLA.
      self.learners = task.create_train_step(model, asserts=False).learners
      optimizer = self.learners['model'].optimizer
    super().__init__(config, task, model, optimizer, train)
    self.has_ema = isinstance(optimizer, optimization.Ema)
    self.current_step = 0
    self._step_functions: dict[str, _PackedFunction] = {}
    self._stop_flags = tf.constant(0.0), tf.constant(1.0)

  def get_state(self) -> dict[str, tf.Variable]:
    """Returns every variable of a checkpoint, by its stored name."""
    weights = layers.get_named_weights(self.model)
    state = {f'model/{name}': weight for name, weight in weights.items()}
    if self.learners:
      state |= self.task.step.get_state()
      extra_state = self.task.get_extra_state()
      state |= {f'task/{name}': value for name, value in extra_state.items()}
    return {'step': self.global_step} | state

  def restore(self, load: Callable[[dict[str, tf.Variable]], None]) -> None:
    """Calls `load` to fill the variables of `get_state`."""
    load(self.get_state())
    self.current_step = int(self.global_step.numpy())

  def initialize(self) -> None:
    super().initialize()
    if self.has_ema:
      self.optimizer.reset()

  def use_final_weights(self) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which the model holds the weights to export."""
    if self.has_ema:
      return self.optimizer.use_averages()
    return contextlib.nullcontext()

  # Training.

  def create_train_loop_fn(self) -> Callable[[Iterator[Any], tf.Tensor], None]:
    def run_steps(iterator: Iterator[Any], num_steps: tf.Tensor) -> None:
      for _ in range(int(num_steps)):
        self.train_step(iterator)

    return run_steps

  def train_loop_begin(self) -> None:
    self._totals: base.MetricTotals = {}
    self._step_seconds: list[float] = []

  def train_step(self, iterator: Iterator[Any], stop: bool = False) -> bool:
    """Takes one step. Returns whether `stop` was true on any worker."""
    start_time = time.monotonic()
    name = self.task.get_objective_name(self.current_step)
    notice: Any = contextlib.nullcontext()
    if name not in self._step_functions:
      self._step_functions[name] = self._build_step_function(name)
      notice = progress.log_if_slow('Compiling the training step.')
    with notice, data.reraise_input_errors():
      logs, stop_count, bad_step_count = self._step_functions[name](
        iterator, self._stop_flags[stop]
      )
    self.current_step += 1
    self._totals = self.task.aggregate_logs(self._totals, logs)
    if bad_step_count >= self.config.trainer.max_bad_steps:
      raise BarError(
        f'The loss or its gradient was not finite in {bad_step_count:.0f} '
        f'consecutive steps (trainer.max_bad_steps), up to step '
        f'{self.current_step}. None of them was applied. Lower the learning '
        'rate, or set runtime.mixed_precision_dtype to bfloat16 or float32.'
      )
    self._step_seconds.append(time.monotonic() - start_time)
    return bool(stop_count)

  def _build_step_function(self, objective_name: str) -> '_PackedFunction':
    """Returns the step of one objective, so that each is traced when needed."""
    # A task with one objective may override `train_step` with Model Garden's
    # signature.
    has_one_objective = len(self.task.step.objectives) == 1
    options = {} if has_one_objective else {'objective_name': objective_name}

    def run_replica(batch: train_step_lib.Batch, stop: tf.Tensor) -> Any:
      logs = self.task.train_step(
        batch, self.model, self.optimizer, [], **options
      )
      return logs, train_step_lib.all_reduce(stop)

    def run_replicas(batch: train_step_lib.Batch, stop: tf.Tensor) -> Any:
      results = self.strategy.run(run_replica, (batch, stop))
      return self.strategy.experimental_local_results(results)[0]

    # With nothing to all-reduce, XLA can fuse the update too.
    is_single_replica = self.strategy.num_replicas_in_sync == 1
    if is_single_replica and self.task.plan.device.kind == 'GPU':
      run = train_step_lib.compile_function(
        run_replicas, self.model, self.config
      )
    else:
      run = run_replicas

    def take_step(iterator: Iterator[Any], stop: tf.Tensor) -> Any:
      logs, stop_count = run(next(iterator), stop)
      self.global_step.assign_add(1)
      return logs, stop_count, self.task.step.consecutive_bad_steps.read_value()

    return _PackedFunction(take_step)

  def get_train_metrics(self) -> dict[str, float]:
    """Returns the task's metrics and the speed since `train_loop_begin`."""
    batch_size = self.config.task.train_data.global_batch_size
    steps_per_second = len(self._step_seconds) / sum(self._step_seconds)
    return self.task.reduce_aggregated_logs(self._totals) | {
      'steps_per_second': steps_per_second,
      'images_per_second': batch_size * steps_per_second,
    }

  def train_loop_end(self) -> dict[str, float]:
    metrics = self.get_train_metrics()
    for name, learner in self.learners.items():
      key = 'learning_rate' if name == 'model' else f'{name}_learning_rate'
      optimizer = learner.optimizer
      metrics[key] = float(optimizer.learning_rate(optimizer.iterations))
    metrics['skipped_steps'] = float(self.task.step.skipped_steps.numpy())
    return metrics

  # Evaluation of the weights that the model currently holds.

  def evaluate(self, num_steps: tf.Tensor | int) -> dict[str, float]:
    with data.reraise_input_errors():
      return super().evaluate(num_steps)

  def eval_begin(self) -> None:
    pass  # The controller swaps in the EMA, also for scores and the best model.

  def eval_end(
    self, totals: base.MetricTotals | None = None
  ) -> dict[str, float]:
    return self.task.reduce_aggregated_logs(totals)


class _PackedFunction:
  """A `tf.function` whose small outputs reach NumPy in one float32 transfer."""

  def __init__(self, function: Callable[..., Any]):
    self._function = function
    self._specs: Any = None
    self._run_packed = tf.function(self._pack_outputs, autograph=False)

  def _pack_outputs(self, *args: Any) -> tf.Tensor:
    outputs = tf.nest.map_structure(tf.convert_to_tensor, self._function(*args))
    self._specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, outputs)
    vectors = [
      tf.reshape(tf.cast(output, tf.float32), [-1])
      for output in tf.nest.flatten(outputs)
    ]
    return tf.concat(vectors, 0)

  def __call__(self, *args: Any) -> Any:
    packed, arrays = self._run_packed(*args).numpy(), []
    for spec in tf.nest.flatten(self._specs):
      vector, packed = np.split(packed, [math.prod(spec.shape)])
      arrays.append(vector.reshape(spec.shape))
    return tf.nest.pack_sequence_as(self._specs, arrays)
