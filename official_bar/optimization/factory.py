"""Builds an optimizer from its config, and lists its groups and state."""

import collections
import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from official.modeling import hyperparams, optimization

from official_bar.configs import training
from official_bar.configs.optimization import LearningRate, Optimization
from official_bar.optimization import optimizers
from official_bar.optimization.base_optimizer import GroupedOptimizer
from official_bar.optimization.ema import Ema
from official_bar.optimization.muon import Muon
from official_bar.optimization.parameter_groups import (
  get_variable_path,
  index_by_path,
)
from official_bar.optimization.schedule import Schedule
from official_bar.optimization.vit_adamw import ViTAdamW
from official_bar.utils.errors import BarError

_OPTIMIZER_CLASSES = {
  'adamw': ViTAdamW,
  'muon': Muon,
  'adam': optimizers.Adam,
  'sgd': optimizers.Nesterov,
  'nesterov': optimizers.Nesterov,
  'momentum': optimizers.Momentum,
  'nadam': optimizers.Nadam,
  'radam': optimizers.RAdam,
  'adadelta': optimizers.Adadelta,
  'rmsprop': optimizers.RMSprop,
}
# Model Garden uses several of the plain names, for optimizers without groups.
for _name, _optimizer_class in _OPTIMIZER_CLASSES.items():
  optimization.register_optimizer_cls(f'vit_{_name}', _optimizer_class)


class Factory(optimization.OptimizerFactory):
  """Model Garden's `OptimizerFactory` for an `Optimization` config."""

  def __init__(self, config: Optimization):
    config.validate()
    self._bar_config = config
    key = 'vit_' + config.optimizer.type.removeprefix('vit_')
    one_of = {'type': key, key: config.optimizer.get().as_dict()}
    super().__init__(
      optimization.OptimizationConfig(
        optimizer=hyperparams.OneOfConfig(one_of),
        learning_rate=optimization.LrConfig(type='constant'),  # Required.
      )
    )

  def build_learning_rate(self) -> Schedule:
    rate, config = (
      self._bar_config.learning_rate,
      training.get_experiment(self._bar_config),
    )
    if rate.warmup_epochs or rate.cooldown_epochs or rate.boundary_epochs:
      raise BarError(
        'learning_rate has a length in epochs, which needs the data. Use '
        'task.create_optimizer.'
      )
    return build_schedule(
      rate,
      train_steps=config.trainer.train_steps,
      global_batch_size=config.task.train_data.global_batch_size,
      steps_per_epoch=None,
    )

  def build_optimizer(self, *args: Any, **options: Any) -> Any:
    optimizer, ema = (
      super().build_optimizer(*args, **options),
      self._bar_config.ema,
    )
    return Ema(optimizer, ema.decay) if ema.enabled else optimizer


def _create_factory(cls: type, config: Any = None) -> Any:
  return object.__new__(Factory if isinstance(config, Optimization) else cls)


# The factory has no registry for configs, and gives `adamw`, `cosine` and `ema`
# other meanings. Any other config still gets Model Garden's own factory.
optimization.OptimizerFactory.__new__ = _create_factory


def build_schedule(
  config: LearningRate,
  *,
  train_steps: int,
  global_batch_size: int,
  steps_per_epoch: float | None,
) -> Schedule:
  """Returns the learning rate schedule of a run.

  Args:
    config: The schedule's config.
    train_steps: The length of the schedule.
    global_batch_size: The examples in an update, which can scale the peak.
    steps_per_epoch: Converts lengths in epochs. None ignores them.
  """
  config.check()
  return Schedule(
    config.type,
    config.get_peak_rate(global_batch_size),
    config.end_rate,
    train_steps,
    *config.get_phases(train_steps, steps_per_epoch),
    step_factor=config.step_factor or 0.1,
  )


def build_optimizer(
  config: Optimization,
  variables: Sequence[tf.Variable],
  *,
  train_steps: int,
  global_batch_size: int,
  steps_per_epoch: float,
  layer_prefixes: Sequence[Sequence[str]] = (),
  no_weight_decay: Sequence[str] = (),
  multipliers: Mapping[str, float] | None = None,
  optimizer: Any = None,
) -> GroupedOptimizer | Ema:
  """Returns an optimizer with slots for `variables`; call it in their scope.

  Args:
    config: The config of the optimizer, its schedule and the EMA.
    variables: The variables to train.
    train_steps: The length of the schedule.
    global_batch_size: The examples in an update, over all replicas.
    steps_per_epoch: The updates in one pass over the data.
    layer_prefixes: The model's name prefixes at each depth.
    no_weight_decay: The model's name substrings that get no weight decay.
    multipliers: A learning rate factor for the names under each prefix.
    optimizer: An optimizer to use instead of building one. It gets parameter
      groups only if it is a `GroupedOptimizer`.
  """
  optimizer = optimizer or Factory(config).build_optimizer(
    build_schedule(
      config.learning_rate,
      train_steps=train_steps,
      global_batch_size=global_batch_size,
      steps_per_epoch=steps_per_epoch,
    )
  )
  if isinstance(inner := _unwrap_ema(optimizer), GroupedOptimizer):
    inner.grouping = dataclasses.replace(
      inner.grouping,
      layer_prefixes=layer_prefixes,
      no_weight_decay=no_weight_decay,
      multipliers=multipliers,
    )
    inner.build(variables)
  if isinstance(optimizer, Ema):
    optimizer.track_variables(variables)
  return optimizer


def _unwrap_ema(optimizer: GroupedOptimizer | Ema) -> GroupedOptimizer:
  return optimizer.optimizer if isinstance(optimizer, Ema) else optimizer


def describe_groups(optimizer: GroupedOptimizer | Ema) -> list[dict[str, Any]]:
  """Returns the parameter groups as plain data, from the first layer up."""
  optimizer, members = _unwrap_ema(optimizer), collections.defaultdict(list)
  for variable in optimizer.trained_variables:
    layer_id, scale, decays = optimizer.grouping.get_group(variable)
    decay = optimizer.weight_decay_rate if decays else 0.0
    members[layer_id, scale, decay].append(variable)
  return [
    {
      'layer_id': layer_id,
      'scale': scale,
      'weight_decay': decay,
      'variables': [get_variable_path(v) for v in variables],
      'parameters': sum(v.shape.num_elements() for v in variables),
    }
    for (layer_id, scale, decay), variables in sorted(members.items())
  ]


def get_optimizer_state(
  optimizer: GroupedOptimizer | Ema, variables: Sequence[tf.Variable]
) -> dict[str, tf.Variable]:
  """Returns all that an update changes: 'iterations' and each 'SLOT/PATH'."""
  optimizer, variables_by_path = (
    _unwrap_ema(optimizer),
    index_by_path(variables),
  )
  state = {'iterations': optimizer.iterations}
  for slot in optimizer.get_slot_names():
    for path, variable in variables_by_path.items():
      with contextlib.suppress(KeyError):  # Muon's kernels have one slot.
        state[f'{slot}/{path}'] = optimizer.get_slot(variable, slot)
  return state
