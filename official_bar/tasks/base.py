"""The base class of tasks.

A task defines its losses as pure functions of a batch and its RNG keys.
`TrainStep` does the rest: accumulation, replicas, XLA, EMA and skipped steps.
"""

import abc
import contextlib
import functools
import random as python_random
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras
from official.modeling import performance

from official_bar import data, optimization
from official_bar.configs import training
from official_bar.configs.parsing import overrides, schema
from official_bar.modeling import attention, layers, random
from official_bar.tasks import (
  indexed_data_task,
  memory_planner,
  model_garden_driver,
  scoring,
)
from official_bar.tasks import train_step as train_step_lib
from official_bar.tasks.indexed_data_task import (  # noqa: F401
  DATA_CONTENT_KEY,
  DATA_IDENTITY_KEY,
  ResumeState,
)
from official_bar.tasks.train_step import Batch, Learner, Mean, Objective
from official_bar.utils import hardware
from official_bar.utils.errors import BarError, format_list
from official_bar.weights import variable_io

# Each metric's weighted sum and its weight.
MetricTotals = dict[str, tuple[Any, float]]

# Besides the keys of `get_config_variable`.
_RESCHEDULABLE_KEYS = (
  'trainer.train_steps',
  'trainer.early_stop_steps',
  'trainer.validation_interval',
  'trainer.preview_interval',
  'trainer.optimizer_config.learning_rate.cooldown_steps',
)


def mean(values: tf.Tensor) -> Mean:
  """Returns the unweighted mean of `values` [B, ...] over the examples."""
  return Mean(values, tf.ones(values.shape[:1]))


class Task(indexed_data_task.IndexedDataTask):
  """A Model Garden task whose update is exact for any division of the batch.

  A subclass implements `image_size`, `build_model`, `build_objectives`,
  `validation_losses` and `save_model`.

  Attributes:
    experiment: The validated, locked config of the whole run.
    step: The training step, once there is an optimizer.
  """

  def __init__(self, params: training.Task, logging_dir: str | None = None):
    experiment = params.get('experiment') or training.Experiment(
      runtime=training.Runtime(mixed_precision_dtype='float32')
    )
    self.experiment = schema.replace(experiment, {'task': params})
    super().__init__(self.experiment.task, logging_dir)
    cls = type(self)
    if (
      cls.build_losses is not Task.build_losses
      and cls.example_losses is not Task.example_losses
    ):
      raise BarError(
        f'The training step would not call {cls.__name__}.build_losses. '
        'Override example_losses or build_objectives instead.'
      )
    self.step: Any = None
    self._model: tf_keras.Model | None = None
    self._optimizer_override: Any = None
    self._config_variables: dict[str, tf.Variable] = {}
    self._validation_functions: dict[tf_keras.Model, Callable[..., Any]] = {}
    # Drivers call a subclass's `build_model` directly, so the seed and the
    # dtype policy can only be applied by wrapping it.
    self._build_unseeded_model: Any = self.build_model
    self.build_model: Any = self._build_seeded_model

  # What a subclass defines.

  @abc.abstractmethod
  def build_objectives(
    self, model: tf_keras.Model, config: training.Experiment
  ) -> dict[str, Objective]:
    """Returns each kind of step by name. Called under the strategy's scope."""

  def get_objective_name(self, step: int) -> str:
    """Returns the name of the objective that trains at `step`."""
    return 'model'

  def get_extra_state(self) -> dict[str, tf.Variable]:
    """Returns what checkpoints need besides the model and the optimizers.

    Called after `build_objectives`, and only when training.
    """
    return {}

  @abc.abstractmethod
  def validation_losses(
    self, model: tf_keras.Model, batch: Batch, keys: tf.Tensor
  ) -> dict[str, Mean]:
    """Returns the validation metrics, with `loss`. It must compile under XLA.

    Args:
      model: The model to evaluate.
      batch: A batch of `build_inputs`.
      keys: The RNG key of each example.
    """

  def example_losses(self, labels: Any, model_outputs: Any) -> Mean:
    """Returns each example's part of `build_losses`."""
    raise NotImplementedError(f'{type(self).__name__} has no example_losses.')

  def get_metric_names(self) -> list[str]:
    """Returns the training metrics that Model Garden's driver logs."""
    return []

  def summarize_metrics(
    self, means: Mapping[str, np.ndarray]
  ) -> dict[str, float]:
    """Returns the scalars to log, given each metric's mean over examples."""
    return {name: float(value) for name, value in means.items()}

  def build_previews(self, model: tf_keras.Model) -> dict[str, np.ndarray]:
    """Returns uint8 grids [H, W, C] by name. Runs eagerly, on the chief."""
    return {}

  def compute_scores(self, model: tf_keras.Model) -> dict[str, float]:
    """Returns the scores of `task.scoring`. Runs eagerly, on the chief."""
    raise BarError('This task has no scores. Unset task.scoring.extractor.')

  def get_score_names(self) -> list[str]:
    """Returns the keys of `compute_scores` without computing the scores."""
    has_scores = self.task_config.scoring.extractor
    return self.scorer.get_score_names() if has_scores else []

  @abc.abstractmethod
  def save_model(self, model: tf_keras.Model, path: Path) -> None:
    """Writes or updates the model directory `path`."""

  def footprint(self, *sources: data.Source) -> memory_planner.Footprint:
    """Returns what a device holds. A dry run may pass no `sources`."""
    return memory_planner.Footprint(
      variable_io.get_variable_shapes(self._build_unseeded_model)
    )

  def check_inputs(self) -> None:
    super().check_inputs()
    if self.task_config.scoring.extractor:
      _ = self.scorer
    runtime = self.experiment.runtime
    if runtime.attention_kernel == 'cudnn':
      device = hardware.get_device()
      is_supported = device.kind == 'GPU' and device.has_bfloat16
      if not is_supported or runtime.enable_xla is False:
        raise BarError(
          'runtime.attention_kernel=cudnn needs XLA and a GPU of compute '
          f'capability 8 or more; this is {device}, and runtime.enable_xla is '
          f'{runtime.enable_xla}.'
        )

  def prepare_training(self) -> None:
    """Does slow work that needs the device, before the model is built."""

  # Building the model and the training step.

  @functools.cached_property
  def plan(self) -> memory_planner.MemoryPlan:
    """The micro-batch size and remat. Read it first in the strategy's scope."""
    state = self.resume_state
    return memory_planner.select_plan(
      self.experiment,
      self.footprint(self.train_source, self.validation_source),
      tf.distribute.get_strategy().num_replicas_in_sync,
      hardware.get_device(),
      (state.micro_batch_size, state.remat) if state else None,
    )

  @functools.cached_property
  def scorer(self) -> scoring.Scorer:
    return scoring.Scorer(
      self.task_config,
      self.validation_source,
      self.image_size,
      self.image_channels,
    )

  def _build_seeded_model(self) -> tf_keras.Model:
    _ = self.plan  # Before seeding, since it builds a model of its own.
    with self._construction_scope(self.task_config.seed):
      self._model = self._build_unseeded_model()
    return self._model

  @contextlib.contextmanager
  def _construction_scope(self, seed: int) -> Iterator[None]:
    """Sets the seed, dtype and attention kernel of layers built in a block."""
    dtype = self.experiment.runtime.mixed_precision_dtype
    policy = tf_keras.mixed_precision.global_policy()
    python_state, numpy_state = python_random.getstate(), np.random.get_state()
    tf_keras.utils.set_random_seed(seed % (2**32 - 5))  # NumPy takes 32 bits.
    performance.set_mixed_precision_policy(dtype)  # For Keras' own layers.
    try:
      with (
        layers.compute_dtype_scope(dtype),
        attention.kernel_scope(self.experiment.runtime.attention_kernel),
      ):
        yield
    finally:
      tf_keras.mixed_precision.set_global_policy(policy)
      python_random.setstate(python_state)
      np.random.set_state(numpy_state)

  def create_train_step(
    self,
    model: tf_keras.Model,
    optimizer: Any = None,
    *,
    config: training.Experiment | None = None,
    asserts: bool = True,
  ) -> train_step_lib.TrainStep:
    """Builds the objectives and sets `step`. Call it in the strategy's scope.

    Args:
      model: The result of `build_model`.
      optimizer: Replaces the optimizer that the config describes.
      config: Replaces `experiment`, if its trainer has changed since.
      asserts: Whether the graph fails at `trainer.max_bad_steps`.
    """
    self.experiment = config or self.experiment
    self._optimizer_override = optimizer
    with (
      tf.init_scope(),
      tf.name_scope(''),
      self._construction_scope(self.task_config.seed + 1),
    ):
      self.step = train_step_lib.TrainStep(
        model,
        self.experiment,
        self.build_objectives(model, self.experiment),
        self.get_objective_name,
        self.plan,
        asserts,
      )
    return self.step

  def build_learner(
    self,
    model: tf_keras.Model,
    config: training.Experiment,
    *,
    also_frozen: tuple[str, ...] = (),
    multipliers: Mapping[str, float] | None = None,
  ) -> Learner:
    """Returns the learner of the model's variables that are not frozen.

    Args:
      model: The model to train.
      config: The argument of `build_objectives`.
      also_frozen: Name substrings to freeze besides `task.frozen`.
      multipliers: A learning rate factor for the names under each prefix.
    """
    frozen = [*self.task_config.frozen, *also_frozen]
    variables = get_trainable_variables(model, frozen)
    optimizer = optimization.build_optimizer(
      config.trainer.optimizer_config,
      variables,
      train_steps=config.trainer.train_steps,
      global_batch_size=self.task_config.train_data.global_batch_size,
      steps_per_epoch=self.steps_per_epoch,
      layer_prefixes=getattr(model, 'layer_prefixes', list)(),
      no_weight_decay=getattr(model, 'no_weight_decay', list)(),
      multipliers=multipliers,
      optimizer=self._optimizer_override,
    )
    return Learner('model', variables, optimizer)

  def get_config_variable(self, key: str) -> tf.Variable:
    """Returns an int64 variable that follows a config value in `reschedule`.

    Call it in `build_objectives`, with a dotted `key` such as
    `task.randomness_anneal_start`.
    """
    if key not in self._config_variables:
      value = overrides.flatten(schema.to_dict(self.experiment))[key]
      self._config_variables[key] = tf.Variable(
        value, dtype=tf.int64, trainable=False
      )
    return self._config_variables[key]

  def reschedule(self, config: training.Experiment) -> None:
    """Adopts the step counts of `config` without retracing the step."""
    old, new = (
      overrides.flatten(schema.to_dict(x)) for x in (self.experiment, config)
    )
    allowed_keys = [*_RESCHEDULABLE_KEYS, *self._config_variables]
    for key in new:
      if key not in allowed_keys and old.get(key) != new[key]:
        raise BarError(
          f'{key} cannot change while training; expected one of '
          f'{format_list(allowed_keys, len(allowed_keys))}.'
        )
    trainer = config.trainer
    phases = trainer.optimizer_config.learning_rate.get_phases(
      trainer.train_steps, self.steps_per_epoch
    )
    added_steps = trainer.train_steps - self.experiment.trainer.train_steps
    for learner in self.step.learners.values():
      schedule = learner.optimizer.learning_rate
      schedule.resize(schedule.train_steps + added_steps, phases.cooldown)
    for key, variable in self._config_variables.items():
      variable.assign(new[key])
    self.experiment = config

  def export_model(self, model: tf_keras.Model, path: Path, step: int) -> None:
    """Calls `save_model` for weights that were trained for `step` steps."""
    self._exported_step = step
    self.save_model(model, path)

  # Model Garden's interface, which both drivers call.

  def create_optimizer(
    self, optimizer_config: Any, runtime_config: Any = None
  ) -> tf_keras.optimizers.legacy.Optimizer:
    """Returns the optimizer of the model that was built last."""
    if self._model is None:
      raise BarError('Call task.build_model before task.create_optimizer.')
    return model_garden_driver.create_optimizer(
      self, self._model, optimizer_config
    )

  def build_losses(
    self, labels: Any, model_outputs: Any, aux_losses: Any = None
  ) -> tf.Tensor:
    """Returns the scalar loss. The training step uses `example_losses`."""
    total, weight = self.example_losses(labels, model_outputs)
    return sum(aux_losses or (), tf.reduce_sum(total) / tf.reduce_sum(weight))

  def build_metrics(self, training: bool = True) -> list[Any]:
    names = ['gradient_norm', *self.get_metric_names()] if training else []
    return [tf_keras.metrics.Mean(name, dtype=tf.float32) for name in names]

  @tf.autograph.experimental.do_not_convert
  def train_step(
    self,
    inputs: Batch,
    model: tf_keras.Model,
    optimizer: Any,
    metrics: Sequence[Any] | None = None,
    objective_name: str | None = None,
  ) -> train_step_lib.Logs:
    """Takes one step, and returns the means over the global batch.

    Args:
      inputs: This replica's batch of `build_inputs`.
      model: The result of `build_model`.
      optimizer: Any `tf_keras` optimizer.
      metrics: Keras metrics, each updated with the metric of the same name.
      objective_name: The objective to train. None selects it in the graph.
    """
    if (
      not self.step
      or self.step.model is not model
      or self.step.learners['model'].optimizer is not optimizer
    ):
      tf.distribute.get_replica_context().merge_call(
        lambda _: self.create_train_step(model, optimizer)
      )
    return self.step(inputs, metrics or (), objective_name)

  def count_steps_taken(self) -> int:
    return int(self.step.count_steps()) if self.step else 0

  def get_micro_batch_size(self) -> int:
    return self.plan.size

  @tf.autograph.experimental.do_not_convert
  def validation_step(
    self,
    inputs: Batch,
    model: tf_keras.Model,
    metrics: Sequence[Any] | None = None,
  ) -> train_step_lib.Logs:
    """Returns the means over the global batch, without its padding."""
    if inputs['position'].shape[0] is None:  # With several workers.
      replica_count = tf.distribute.get_strategy().num_replicas_in_sync
      size = self.get_validation_batch_size(replica_count)
      inputs = {
        key: tf.ensure_shape(value, [size, *value.shape[1:]])
        for key, value in inputs.items()
      }
    if model not in self._validation_functions:
      self._validation_functions[model] = train_step_lib.compile_for_replicas(
        functools.partial(self._sum_validation_metrics, model),
        model,
        self.experiment,
      )
    sums = train_step_lib.all_reduce(self._validation_functions[model](inputs))
    return train_step_lib.build_logs(sums, metrics or ())

  def _sum_validation_metrics(
    self, model: tf_keras.Model, batch: Batch
  ) -> train_step_lib.Sums:
    # The noise is the same in every run and at every step, so losses compare.
    keys = random.fold(random.make_keys(0, batch['position']), 'validation')
    is_counted = batch['weight'] > 0 if 'weight' in batch else None
    metrics = self.validation_losses(model, batch, keys)
    return train_step_lib.sum_metrics(metrics, is_counted)

  def aggregate_logs(
    self, state: MetricTotals | None, step_logs: Any
  ) -> MetricTotals:
    """Adds `step_logs`, one value or one per replica, to `state` in float64."""
    state, suffix = state or {}, train_step_lib.WEIGHT_SUFFIX
    for name, values in step_logs.items():
      if name.endswith(suffix):
        continue
      if weight := float(np.mean(step_logs.get(name + suffix, 1.0))):
        value = np.mean(tf.nest.flatten(values), 0, np.float64)
        total, total_weight = state.get(name, (0.0, 0.0))
        state[name] = total + weight * value, total_weight + weight
    return state

  def reduce_aggregated_logs(
    self, aggregated_logs: MetricTotals | None, global_step: Any = None
  ) -> dict[str, float]:
    """Returns the means over all examples.

    Args:
      aggregated_logs: The result of `aggregate_logs`.
      global_step: Only Model Garden's driver passes it, after an evaluation.
    """
    totals = aggregated_logs or {}
    metrics = self.summarize_metrics(
      {name: total / weight for name, (total, weight) in totals.items()}
    )
    if global_step is None:
      return metrics
    return model_garden_driver.finish_evaluation(
      self, self._model, metrics, int(tf.convert_to_tensor(global_step))
    )


def get_trainable_variables(
  model: tf_keras.Model, frozen: list[str]
) -> list[tf.Variable]:
  """Returns the trainable variables whose names contain none of `frozen`."""
  weights = layers.get_named_weights(model)
  for substring in frozen:
    if not any(substring in name for name in weights):
      raise BarError(
        f'task.frozen: no variable has {substring!r} in its name. Names look '
        f'like {list(weights)[len(weights) // 2]!r}.'
      )
  variables = [
    variable
    for name, variable in weights.items()
    if variable.trainable and not any(substring in name for substring in frozen)
  ]
  if not variables:
    raise BarError(f'task.frozen={frozen} leaves no variable to train.')
  return variables
