"""One step on one replica: accumulate, all-reduce, and update if finite.

It is all graph code, so it is the same step in the loop of any driver.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gin
import numpy as np
import tensorflow as tf
import tf_keras

from official_bar import optimization
from official_bar.configs import training
from official_bar.modeling import random, xla_utils
from official_bar.modeling.quantization import bounds, quantizers
from official_bar.tasks import memory_planner, replica_function
from official_bar.utils import hardware

Batch = Mapping[str, tf.Tensor]
# Each metric's mean over the global batch and, under NAME + WEIGHT_SUFFIX, its
# weight.
Logs = dict[str, tf.Tensor]
WEIGHT_SUFFIX = '/weight'


class Mean(NamedTuple):
  """A metric whose value over any examples is Σ total / Σ weight.

  Attributes:
    total: [B, ...] each example's part of the numerator.
    weight: [B] its part of the denominator, of order 1.
  """

  total: tf.Tensor
  weight: tf.Tensor


Sums = dict[str, Mean]
# What is summed over micro-batches and replicas: gradients, metrics, and the
# statistics of each automatic quantization bound.
Totals = tuple[list[tf.Tensor], Sums, dict[str, tf.Tensor]]


@dataclasses.dataclass(eq=False)
class Learner:
  """Variables, and the optimizer that updates them.

  Attributes:
    name: Its prefix in checkpoints. Drivers see the one named `model`.
    variables: The variables that it trains.
    optimizer: The result of `optimization.build_optimizer`.
    after_update: Runs after each applied update, in cross-replica context.
  """

  name: str
  variables: list[tf.Variable]
  optimizer: tf_keras.optimizers.legacy.Optimizer
  after_update: Callable[[], None] = lambda: None


class Objective(NamedTuple):
  """One kind of training step.

  Attributes:
    learner: The variables that the step updates, and their optimizer.
    losses: Maps a micro-batch, its RNG keys [B] and the int64 step to metrics
      by name, of which `loss` is minimized. It must compile under XLA and
      change no state.
  """

  learner: Learner
  losses: Callable[[Batch, tf.Tensor, tf.Tensor], Sums]


def sum_metrics(metrics: Sums, is_counted: tf.Tensor | None = None) -> Sums:
  """Sums `metrics` over all examples, or over those where `is_counted` [B]."""

  def sum_examples(values: tf.Tensor) -> tf.Tensor:
    if is_counted is not None:
      shape = [-1] + [1] * (values.shape.rank - 1)
      values = tf.where(tf.reshape(is_counted, shape), values, 0.0)
    return tf.reduce_sum(values, 0)

  return tf.nest.map_structure(sum_examples, metrics)


def all_reduce(values: Any) -> Any:
  """Returns the sum of a nest of tensors over all replicas."""
  context = tf.distribute.get_replica_context()
  if context.num_replicas_in_sync == 1:  # Packing would copy every gradient.
    return values
  # A value that came from outside the replica has no device yet.
  values = tf.nest.map_structure(tf.identity, values)
  return context.all_reduce(tf.distribute.ReduceOp.SUM, values)


def build_logs(
  sums: Sums, metrics: Sequence[Any], is_counted: Any = True
) -> Logs:
  """Returns the means of `sums`, and updates the Keras `metrics` by name.

  Args:
    sums: Metrics summed over the global batch.
    metrics: Keras metrics. One whose name is not in `sums` is left alone.
    is_counted: A boolean scalar. False gives the whole step a weight of 0.
  """
  logs = {}
  for name, (total, weight) in sums.items():
    logs[name] = tf.math.divide_no_nan(total, weight)
    logs[name + WEIGHT_SUFFIX] = weight * tf.cast(is_counted, tf.float32)
  for metric in metrics:
    if metric.name in sums:
      mean = tf.where(is_counted, logs[metric.name], 0.0)
      metric.update_state(mean, logs[metric.name + WEIGHT_SUFFIX])
  return logs


# Saved `operative_config.gin` files have their bindings under this name.
@gin.configurable(
  'BarTrainer', allowlist=['initial_loss_scale', 'loss_scale_period']
)
class TrainStep:
  """A task's update, equal to that of one large batch.

  Attributes:
    model: The model that it trains.
    objectives: Each kind of step, by name.
    learners: The learners of the objectives, by name.
    skipped_steps: The number of steps whose loss or gradient was not finite.
    consecutive_bad_steps: How many of the latest steps were skipped, not
      counting those that only lowered the loss scale.
    compute_gradients: The compiled forward and backward pass over a replica's
      batch.
  """

  def __init__(
    self,
    model: tf_keras.Model,
    config: training.Experiment,
    objectives: Mapping[str, Objective],
    get_objective_name: Callable[[int], str],
    plan: memory_planner.MemoryPlan,
    asserts: bool = True,
    initial_loss_scale: float = 2.0**15,
    loss_scale_period: int = 1000,
  ):
    """Creates the step's variables; call it under the strategy's scope.

    Args:
      model: The result of `task.build_model`.
      config: The config of the run.
      objectives: Each kind of step, by name.
      get_objective_name: Maps a step to the name of its objective.
      plan: Divides a replica's batch into micro-batches.
      asserts: Whether the graph fails at `trainer.max_bad_steps`.
      initial_loss_scale: The first loss scale in float16. It halves at each
        overflow.
      loss_scale_period: The steps between doublings of the float16 loss scale.
    """
    self.model, self._config, self._asserts = model, config, asserts
    self._plan = plan
    self.objectives, self._get_objective_name = objectives, get_objective_name
    self.learners = {
      objective.learner.name: objective.learner
      for objective in objectives.values()
    }
    self._scales_loss = config.runtime.mixed_precision_dtype == 'float16'
    self._initial_loss_scale = initial_loss_scale if self._scales_loss else 1.0
    self._loss_scale_period = loss_scale_period
    # The loss scale is the initial one times 2 to the power of `_doublings`.
    self._doublings, self.skipped_steps, self.consecutive_bad_steps = (
      tf.Variable(0, dtype=tf.int64, trainable=False) for _ in range(3)
    )
    # The update stays outside: with it, XLA cannot compile for several CPUs.
    self.compute_gradients = compile_for_replicas(
      self._accumulate_gradients, model, config
    )

  def get_counters(self) -> dict[str, tf.Variable]:
    return {
      'trainer/loss_scale_doublings': self._doublings,
      'trainer/skipped_steps': self.skipped_steps,
    }

  def get_state(self) -> dict[str, tf.Variable]:
    """Returns all that a step changes besides the weights, by stored name."""
    state = self.get_counters()
    for name, learner in self.learners.items():
      optimizer = learner.optimizer
      if isinstance(optimizer, optimization.Ema):
        state |= {f'ema/{k}': v for k, v in optimizer.get_state().items()}
      slots = optimization.get_optimizer_state(optimizer, learner.variables)
      state |= {f'optimizers/{name}/{k}': v for k, v in slots.items()}
    return state

  def count_steps(self) -> tf.Tensor:
    """Returns the int64 number of steps taken so far."""
    update_counts = [x.optimizer.iterations for x in self.learners.values()]
    return tf.add_n([self.skipped_steps, *update_counts])

  def __call__(
    self,
    batch: Batch,
    metrics: Sequence[Any] = (),
    objective_name: str | None = None,
  ) -> Logs:
    """Takes a step in replica context.

    Args:
      batch: This replica's part of the global batch.
      metrics: Keras metrics to update.
      objective_name: The objective to train. With None, the graph has a branch
        for each, and returns only the loss if there are several.
    """
    if objective_name is None and len(self.objectives) == 1:
      [objective_name] = self.objectives
    if objective_name:
      logs = self._train_objective(objective_name, batch, metrics)
    else:
      loss = tf.distribute.get_replica_context().merge_call(
        functools.partial(self._train_current_objective, metrics), (batch,)
      )
      logs = {'loss': loss}
    if self._asserts:
      tf.debugging.assert_less(
        self.consecutive_bad_steps,
        tf.constant(self._config.trainer.max_bad_steps, tf.int64),
        'The loss or its gradient was not finite in trainer.max_bad_steps '
        'consecutive steps.',
      )
    return logs

  def _train_current_objective(
    self, metrics: Sequence[Any], strategy: tf.distribute.Strategy, batch: Any
  ) -> tf.Tensor:
    """Branches across replicas, since they synchronize inside each branch."""
    names = list(self.objectives)
    # TensorFlow keeps a `numpy_function` until the process exits.
    step_proxy = weakref.proxy(self)

    def get_branch_index(step: np.ndarray) -> np.int32:
      return np.int32(names.index(step_proxy._get_objective_name(int(step))))

    def run_branch(name: str) -> tf.Tensor:
      logs = strategy.extended.call_for_each_replica(
        self._train_objective, (name, batch, metrics)
      )
      return strategy.experimental_local_results(logs['loss'])[0]

    index = tf.numpy_function(get_branch_index, [self.count_steps()], tf.int32)
    return tf.switch_case(
      tf.reshape(index, []),
      [functools.partial(run_branch, name) for name in names],
    )

  def _train_objective(
    self, name: str, batch: Batch, metrics: Sequence[Any]
  ) -> Logs:
    step = self.count_steps()
    doublings = tf.cast(self._doublings, tf.float32)
    loss_scale = self._initial_loss_scale * 2**doublings
    gradients, sums, bound_statistics = all_reduce(
      self.compute_gradients(name, batch, step, loss_scale)
    )
    # Only now is the weight of the whole batch known.
    global_batch_size = self._config.task.train_data.global_batch_size
    factor = global_batch_size / (sums['loss'].weight * loss_scale)
    gradients = [gradient * factor for gradient in gradients]
    norm = tf.linalg.global_norm(gradients)
    is_loss_finite = tf.math.is_finite(sums['loss'].total)
    is_finite = is_loss_finite & tf.math.is_finite(norm)
    # Dynamic loss scaling expects these, so they are not bad steps.
    is_overflow = is_loss_finite & ~is_finite & (loss_scale > 1)
    is_period_end = (step + 1) % self._loss_scale_period == 0
    doubles_scale = is_finite & is_period_end & self._scales_loss
    outcome = tf.cast([is_finite, is_overflow, doubles_scale], tf.int64)
    # Optimizers synchronize replicas, which cannot happen inside a tf.cond.
    tf.distribute.get_replica_context().merge_call(
      functools.partial(self._update_if_finite, self.objectives[name].learner),
      (outcome, gradients, bound_statistics),
    )
    sums['gradient_norm'] = Mean(norm, tf.constant(1.0))
    return build_logs(sums, metrics, is_finite)

  def _compute_micro_batch_gradients(
    self, name: str, batch: Batch, step: tf.Tensor, loss_scale: tf.Tensor
  ) -> Totals:
    (learner, compute_losses), task = self.objectives[name], self._config.task
    rng_keys = random.make_keys(task.seed, batch['position'])
    auto_bounds = quantizers.get_auto_bounds(self.model, learner.variables)
    with (
      tf.GradientTape(watch_accessed_variables=False) as tape,
      bounds.collect_statistics(auto_bounds) as bound_statistics,
    ):
      tape.watch(learner.variables)
      sums = sum_metrics(compute_losses(batch, rng_keys, step))
      scale = loss_scale / task.train_data.global_batch_size
      loss = sums['loss'].total * scale
    gradients = tape.gradient(
      loss, learner.variables, unconnected_gradients='zero'
    )
    return list(map(tf.convert_to_tensor, gradients)), sums, bound_statistics

  def _accumulate_gradients(
    self, name: str, batch: Batch, step: tf.Tensor, loss_scale: tf.Tensor
  ) -> Totals:
    batch_size = batch['position'].shape[0]
    count = batch_size // math.gcd(batch_size, self._plan.size)
    if count == 1:
      return self._compute_micro_batch_gradients(name, batch, step, loss_scale)
    stacked = {
      key: tf.reshape(value, [count, batch_size // count, *value.shape[1:]])
      for key, value in batch.items()
    }

    def get_micro_batch(index: tf.Tensor | int) -> Batch:
      return {key: value[index] for key, value in stacked.items()}

    if self._plan.is_concurrent:
      compute = tf.function(
        functools.partial(self._compute_micro_batch_gradients, name),
        autograph=False,
      )
      results = [
        compute(get_micro_batch(index), step, loss_scale)
        for index in range(count)
      ]
      return tf.nest.map_structure(lambda *parts: tf.add_n(parts), *results)

    # A gradient that is added inside the call is freed at once. Its negative is
    # subtracted because, short of memory, Grappler gives a sum a temporary
    # variable, which the loop would leave allocated during the next step.
    @tf.function(autograph=False)
    def add_gradients(batch: Batch, gradient_sums: list[tf.Tensor]) -> Totals:
      negatives, sums, statistics = self._compute_micro_batch_gradients(
        name, batch, step, -loss_scale
      )
      return list(map(tf.subtract, gradient_sums, negatives)), sums, statistics

    def add_micro_batch(index: tf.Tensor, totals: Totals) -> Totals:
      gradients, *others = traced(get_micro_batch(index), totals[0])
      return gradients, *tf.nest.map_structure(tf.add, totals[1:], (*others,))

    variables = self.objectives[name].learner.variables
    specs = [tf.TensorSpec(variable.shape) for variable in variables]
    traced = add_gradients.get_concrete_function(get_micro_batch(0), specs)
    zero = tf.minimum(loss_scale, 0.0)  # A constant would be folded, and kept.
    zeros = tf.nest.map_structure(
      lambda output: tf.fill(output.shape, zero), traced.structured_outputs
    )
    return xla_utils.fori_loop(count, add_micro_batch, zeros)

  def _update_if_finite(
    self,
    learner: Learner,
    strategy: tf.distribute.Strategy,
    outcome: Any,
    gradients: Any,
    bound_statistics: Any,
  ) -> None:
    get_local_values = strategy.experimental_local_results
    is_finite, is_overflow, doubles_scale = tf.unstack(
      get_local_values(outcome)[0]
    )

    def apply_gradients(gradients: list[tf.Tensor]) -> None:
      learner.optimizer.apply_gradients(
        zip(gradients, learner.variables, strict=True),
        experimental_aggregate_gradients=False,
      )

    def update_state() -> None:
      strategy.extended.call_for_each_replica(apply_gradients, (gradients,))
      learner.after_update()
      for bound in quantizers.get_auto_bounds(self.model, learner.variables):
        bound.update(get_local_values(bound_statistics[bound.name])[0])

    tf.cond(is_finite > 0, update_state, lambda: None)
    self.skipped_steps.assign_add(1 - is_finite)
    self._doublings.assign_add(doubles_scale - is_overflow)
    self.consecutive_bad_steps.assign(
      (1 - is_finite) * (self.consecutive_bad_steps + 1 - is_overflow)
    )


def compile_function(
  function: Callable[..., Any],
  model: tf_keras.Model,
  config: training.Experiment,
) -> Any:
  """Returns `function` as a graph, under XLA if that suits `config`."""
  uses_xla = hardware.get_device().should_use_xla(
    config.runtime.enable_xla, model.count_params()
  )
  return tf.function(function, autograph=False, jit_compile=uses_xla)


def compile_for_replicas(
  function: Callable[..., Any],
  model: tf_keras.Model,
  config: training.Experiment,
) -> replica_function.ReplicaFunction:
  """Is `compile_function`, with one trace for all mirrored replicas."""
  return replica_function.ReplicaFunction(
    compile_function(function, model, config)
  )
