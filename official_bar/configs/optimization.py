"""The optimizer, schedule and EMA configs, with the generator's defaults."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from annotated_types import Gt, Le, Lt
from official.modeling import hyperparams
from official.modeling.optimization.configs import optimizer_config

from official_bar.configs.parsing import schema
from official_bar.configs.types import (
  Count,
  Fraction,
  Index,
  NonNegative,
  Positive,
  make_field,
)
from official_bar.utils.errors import BarError

Factor = Annotated[float, Gt(0), Le(1)]
OptimizerName = Literal[
  'vit_adamw',
  'adamw',
  'muon',
  'adam',
  'sgd',
  'nesterov',
  'momentum',
  'nadam',
  'radam',
  'adadelta',
  'rmsprop',
]
# The layers that read or write bits, pixels and mask ratios. They have few
# independent directions, and equalizing those amplifies noise.
DEFAULT_ADAMW_SUBSTRINGS = (
  'logits/',
  'ratio_embedding/',
  'to_latents/',
  'from_codes/',
  'to_patches/',
)


def check_layers(
  layer_decay: float | None,
  layer_scales: Sequence[float] | None,
  vars_substr: Sequence[str] | None,
  layers_idx: Sequence[int] | None,
) -> None:
  """Raises if the layer fields contradict each other or have no effect."""
  lengths = len(vars_substr or ()), len(layers_idx or ())
  if lengths[0] != lengths[1]:
    raise BarError(
      f'vars_substr has {lengths[0]} entries and layers_idx {lengths[1]}. '
      'Expected one index for each substring.'
    )
  if layer_decay is not None and layer_scales is not None:
    raise BarError(
      'layer_decay and layer_scales are both set. Set one to null.'
    )
  if vars_substr and layer_decay is None and layer_scales is None:
    raise BarError(
      'vars_substr and layers_idx scale nothing by themselves. Add '
      'layer_decay or layer_scales.'
    )


@dataclasses.dataclass
class Grouped(schema.Config, optimizer_config.BaseOptimizerConfig):
  """The fields of every optimizer: gradient clipping and parameter groups.

  Attributes:
    global_clipnorm: The maximum global gradient norm. Null disables clipping.
    weight_decay_rate: Decoupled weight decay: each update shrinks a weight by
      this times its learning rate.
    decay_filter: Whether 1-D variables, biases and the model's skip list are
      exempt from weight decay.
    layer_decay: Layer-wise decay: each layer's learning rate is this times that
      of the next.
    layer_scales: Instead of layer_decay, the learning rate scale of each layer
      ID, from 0 to the last.
    vars_substr: Substrings of variable names. Null uses the model's layers.
    layers_idx: The layer ID of each substring. Other variables come last.
  """

  global_clipnorm: Positive | None = 1.0
  weight_decay_rate: NonNegative = 0.03
  decay_filter: bool = True
  layer_decay: Factor | None = None
  layer_scales: list[NonNegative] | None = None
  vars_substr: list[str] | None = None
  layers_idx: list[Index] | None = None

  def check(self) -> None:
    check_layers(
      self.layer_decay, self.layer_scales, self.vars_substr, self.layers_idx
    )


@dataclasses.dataclass
class Moments(Grouped):
  """An optimizer that averages the gradient and its square.

  Attributes:
    beta_1: Decay of the gradient's average.
    beta_2: Decay of the squared gradient's average.
    epsilon: Added to the square root of the latter, after its bias correction.
  """

  beta_1: Fraction = 0.9
  beta_2: Fraction = 0.96
  epsilon: Positive = 1e-8


@dataclasses.dataclass
class ViTAdamW(Moments):
  """AdamW.

  Attributes:
    amsgrad: Whether to divide by the largest second moment so far.
  """

  amsgrad: bool = False


@dataclasses.dataclass
class Muon(Moments):
  """Muon for dense kernels. The betas and epsilon are those of AdamW.

  Attributes:
    momentum: Decay of a kernel's velocity.
    newton_schulz_steps: The iterations that orthogonalize an update. 5 is the
      published algorithm; 4 is faster, with coefficients fitted for it.
    adamw_substr: Kernels whose name contains one of these use AdamW, as do
      all other variables.
  """

  momentum: Fraction = 0.95
  newton_schulz_steps: Literal[4, 5] = 5
  adamw_substr: list[str] = make_field(lambda: list(DEFAULT_ADAMW_SUBSTRINGS))


@dataclasses.dataclass
class Adam(ViTAdamW):
  """Adam, whose decay is an L2 penalty.

  Attributes:
    weight_decay_rate: This times a weight is added to its gradient.
  """

  weight_decay_rate: NonNegative = 0.0


@dataclasses.dataclass
class Momentum(Grouped):
  """An optimizer with a velocity.

  Attributes:
    momentum: Decay of the velocity.
  """

  momentum: Fraction = 0.9


@dataclasses.dataclass
class Adadelta(Grouped):
  """Adadelta.

  Attributes:
    rho: Decay of the averages of squared gradients and squared updates.
    epsilon: Added to both, under the square root.
  """

  rho: Fraction = 0.9
  epsilon: Positive = 1e-6


@dataclasses.dataclass
class RMSprop(Momentum):
  """RMSprop with momentum.

  Attributes:
    rho: Decay of the squared gradient's average.
    epsilon: Added to its square root.
  """

  rho: Fraction = 0.9
  epsilon: Positive = 1e-8


@dataclasses.dataclass
class Optimizer(schema.Config, hyperparams.OneOfConfig):
  """One optimizer, whose fields are nested under its name.

  Attributes:
    type: The name of one of the fields below, in any letter case.
    vit_adamw: AdamW with parameter groups.
    adamw: The same optimizer, under its usual name.
    muon: Muon for dense kernels, and AdamW for the rest.
    adam: Adam with an L2 penalty.
    sgd: Gradient descent with Nesterov momentum.
    nesterov: The same optimizer as sgd.
    momentum: Gradient descent with plain momentum.
    nadam: Adam with Nesterov momentum.
    radam: Rectified Adam.
    adadelta: Adadelta.
    rmsprop: RMSprop with momentum.
  """

  type: OptimizerName = 'vit_adamw'
  vit_adamw: ViTAdamW = make_field(ViTAdamW)
  adamw: ViTAdamW = make_field(ViTAdamW)
  muon: Muon = make_field(Muon)
  adam: Adam = make_field(Adam)
  sgd: Momentum = make_field(Momentum)
  nesterov: Momentum = make_field(Momentum)
  momentum: Momentum = make_field(Momentum)
  nadam: Moments = make_field(Moments)
  radam: Moments = make_field(Moments)
  adadelta: Adadelta = make_field(Adadelta)
  rmsprop: RMSprop = make_field(RMSprop)

  def _set(self, k: str, v: Any) -> None:
    # Model Garden's own ways of setting a field end here.
    super()._set(k, v.lower() if k == 'type' and isinstance(v, str) else v)


class Phases(NamedTuple):
  """The lengths and boundaries of a schedule, in steps."""

  warmup: int
  cooldown: int
  boundaries: list[int]


@dataclasses.dataclass
class LearningRate(schema.Config):
  """A warm-up from 0 to the peak, a decay, and a cool-down to 0.

  Attributes:
    type: The shape of the decay.
    base_rate: The peak learning rate, before scaling_rule.
    end_rate: Where a cosine or linear decay ends, and the floor of a step
      decay. It is never scaled.
    scaling_rule: How the peak follows the global batch.
    warmup_steps: Length of the warm-up.
    warmup_epochs: The same in epochs; warmup_steps must then be null.
    cooldown_steps: Length of the linear fall to 0 that ends the run.
    cooldown_epochs: The same in epochs.
    boundary_steps: Where a step decay drops, from the start of the run.
    boundary_epochs: The same in epochs.
    step_factor: What each drop multiplies the learning rate by. Null is 0.1.
  """

  type: Literal['cosine', 'linear', 'step'] = 'cosine'
  base_rate: Positive = 4e-4
  end_rate: NonNegative = 1e-5
  scaling_rule: Literal['none', 'sqrt_wrt_1024', 'linear_wrt_256'] = 'none'
  warmup_steps: Index | None = 62_500
  warmup_epochs: NonNegative | None = None
  cooldown_steps: Index | None = None
  cooldown_epochs: NonNegative | None = None
  boundary_steps: list[Count] | None = None
  boundary_epochs: list[Positive] | None = None
  step_factor: Annotated[float, Gt(0), Lt(1)] | None = None

  def check(self) -> None:
    for name in ('warmup', 'cooldown', 'boundary'):
      steps, epochs = f'{name}_steps', f'{name}_epochs'
      if None not in (getattr(self, steps), getattr(self, epochs)):
        raise BarError(
          f'{steps} ({getattr(self, steps)}) and {epochs} '
          f'({getattr(self, epochs)}) are both set. Set one to null.'
        )
    if self.type != 'step':
      for name in ('boundary_steps', 'boundary_epochs', 'step_factor'):
        if getattr(self, name) is not None:
          raise BarError(
            f'{name} does not act on a {self.type} decay. Remove it, or set '
            'type to step.'
          )
    elif not (self.boundary_steps or self.boundary_epochs):
      raise BarError('A step decay needs boundary_steps or boundary_epochs.')
    boundaries = list(self.boundary_steps or self.boundary_epochs or ())
    if boundaries != sorted(set(boundaries)):
      raise BarError(f'The boundaries {boundaries} must increase.')
    if self.scaling_rule == 'none':
      self.get_peak_rate(1)

  def get_peak_rate(self, global_batch_size: int) -> float:
    """Returns the peak learning rate after `scaling_rule`."""
    factors = {
      'none': 1.0,
      'sqrt_wrt_1024': math.sqrt(global_batch_size / 1024),
      'linear_wrt_256': global_batch_size / 256,
    }
    peak = self.base_rate * factors[self.scaling_rule]
    if self.end_rate > peak:
      raise BarError(
        f'end_rate ({self.end_rate:g}) is above the peak rate ({peak:g}), so '
        'the rate would never decay. Lower end_rate.'
      )
    return peak

  def get_phases(
    self, train_steps: int, steps_per_epoch: float | None
  ) -> Phases:
    """Returns the phases in steps, and raises if they do not fit the run.

    Args:
      train_steps: Length of the schedule.
      steps_per_epoch: None, before the data's size is known, ignores
        the lengths in epochs.
    """

    def to_steps(epochs: float | None) -> int:
      return round((epochs or 0) * (steps_per_epoch or 0))

    warmup = self.warmup_steps or to_steps(self.warmup_epochs)
    cooldown = self.cooldown_steps or to_steps(self.cooldown_epochs)
    if warmup + cooldown > train_steps:
      raise BarError(
        f'A warm-up of {warmup} steps and a cool-down of {cooldown} do not '
        f'fit in {train_steps} steps. Lower warmup_steps or cooldown_steps '
        '(or their _epochs), or end a long schedule with early_stop_steps.'
      )
    boundaries = list(self.boundary_steps or ())
    if steps_per_epoch:
      boundaries += [to_steps(epochs) for epochs in self.boundary_epochs or ()]
    if not all(warmup < b < train_steps - cooldown for b in boundaries):
      raise BarError(
        f'The boundaries (steps {boundaries}) must lie after the warm-up '
        f'(step {warmup}) and before step {train_steps - cooldown}.'
      )
    return Phases(warmup, cooldown, boundaries)


@dataclasses.dataclass
class Ema(schema.Config):
  """An exponential moving average of the weights.

  Attributes:
    enabled: Whether to keep one. The final model then holds it.
    decay: The maximum decay, which early updates stay below.
  """

  enabled: bool = False
  decay: Fraction = 0.999


@dataclasses.dataclass
class Optimization(schema.Config):
  """The optimizer, its learning rate schedule and EMA.

  Attributes:
    optimizer: The update rule and its parameter groups.
    learning_rate: The learning rate schedule.
    ema: The moving average of the weights.
  """

  optimizer: Optimizer = make_field(Optimizer)
  learning_rate: LearningRate = make_field(LearningRate)
  ema: Ema = make_field(Ema)
