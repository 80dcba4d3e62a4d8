"""The experiments of `bar fit`, sized for the data and for the time budget."""

import dataclasses
import math
from collections.abc import Iterable

from official.core import exp_factory

from official_bar.configs import generator as generator_config
from official_bar.configs import models, training
from official_bar.configs import tokenizer as tokenizer_config
from official_bar.configs.parsing import overrides, schema
from official_bar.configs.parsing.overrides import FlatConfig
from official_bar.utils.errors import BarError

# Of a fit's time. The pretrained base's tokenizer needs only to be adapted.
TOKENIZER_TIME_FRACTION, PRETRAINED_TOKENIZER_TIME_FRACTION = 0.3, 0.18
MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 16, 1024
# What a plan assumes in place of a measurement, where it must be repeatable.
NOMINAL_CPU_FLOPS, NOMINAL_ACCELERATOR_FLOPS = 2e11, 1e14
# The fraction of its peak matmul speed that a device sustains in training.
_UTILIZATION = 0.17
# From these numbers of epochs on, a stage uses flips; then shifts, dropout and
# early stopping. A timed stage never exceeds the last.
_FLIP_EPOCHS, _REGULARIZATION_EPOCHS, _MAX_EPOCHS = 10, 100, 4000
_BIT_NOISE = 0.14
# A pretrained generator's style width and noise, guidance scale and
# temperature, by whether it has styles: after few epochs, and after many. After
# many, strong guidance leaves speckles, and a wide style identifies its image.
_PRETRAINED_SETTINGS = {
  True: ((32, 0.35, 2.8, 2.6), (16, 0.4, 2.0, 1.7)),
  False: ((0, 0.4, 4.5, 2.6), (0, 0.4, 2.5, 2.2)),
}
_FEW_EPOCHS = 25
_TOKENS_PER_PARAMETER = 20  # The usual compute-optimal ratio.
_MAX_PARAMETERS_PER_DATA_TOKEN = 20
_MAX_GRID_SIZE = 32
_WIDTHS = 32, 48, 64, 96, 128, 192, 256, 384, 512, 768
# The learning rate times the width: from random, and from pretrained weights.
_LEARNING_RATE_SCALES = {'tokenizer': (0.5, 0.25), 'generator': (0.7, 0.56)}
_LEARNING_RATE = 'trainer.optimizer_config.learning_rate'
_BATCH_SIZE = 'task.train_data.global_batch_size'
_NEWTON_SCHULZ_STEPS = (
  'trainer.optimizer_config.optimizer.muon.newton_schulz_steps'
)
_DEBLOCKING = 'task.model.deblocking'
_BEST_SUBDIRECTORY = 'trainer.best_checkpoint_export_subdir'


@dataclasses.dataclass(frozen=True)
class FitBudget:
  """The data and the compute of a fit. The defaults are icons on two cores.

  Attributes:
    example_count: The number of training images.
    native_size: Their median size in pixels.
    is_grayscale: Whether they have no color.
    channels: 4 to model transparency, or else 3.
    flops: The peak speed of all devices together.
    replica_count: The number of devices.
    is_accelerator: Whether they are GPUs.
    dtype: Their fastest compute dtype.
    image_size: The model's size in pixels.
    minutes: The time budget.
    is_pretrained: Whether the fit starts from the pretrained base.
    allows_styles: Whether a pretrained generator gets style vectors.
  """

  example_count: int = 5000
  native_size: int = 32
  is_grayscale: bool = False
  channels: int = 3
  flops: float = NOMINAL_CPU_FLOPS
  replica_count: int = 1
  is_accelerator: bool = False
  dtype: str = 'float32'
  image_size: int = 32
  minutes: float = 10
  is_pretrained: bool = False
  allows_styles: bool = True

  @property
  def tokenizer_time_fraction(self) -> float:
    if self.is_pretrained:
      return PRETRAINED_TOKENIZER_TIME_FRACTION
    return TOKENIZER_TIME_FRACTION

  @property
  def total_flops(self) -> float:
    """The floating-point operations for which there is time."""
    return 60 * self.minutes * self.flops * _UTILIZATION

  def apply_options(
    self, image_size: int | None, minutes: float | None
  ) -> 'FitBudget':
    """Returns the budget with these values. None chooses one for the data."""
    if minutes is None:
      minutes = min(max(round(self.example_count / 200), 10), 480)
    budget = dataclasses.replace(self, minutes=minutes)
    if image_size is None:
      # Twice the size takes about a hundred times the compute to learn.
      doublings = min(max(int(math.log(budget.total_flops / 1e13, 100)), 0), 3)
      image_size = min(self.native_size, 32 << doublings) // 4 * 4
      image_size = max(image_size, MIN_IMAGE_SIZE)
    if image_size % 4 or not MIN_IMAGE_SIZE <= image_size <= MAX_IMAGE_SIZE:
      raise BarError(
        f'image_size is {image_size}; expected a multiple of 4 from '
        f'{MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE}.'
      )
    return dataclasses.replace(budget, image_size=image_size)


def build_schedule(stage: str, steps: int) -> FlatConfig:
  """Returns the values that follow from the length `steps` of a new stage."""
  warmup = {f'{_LEARNING_RATE}.warmup_steps': min(steps // 25, 200)}
  return warmup | build_ending(stage, steps, steps // 2)


def build_ending(stage: str, steps: int, cooldown_steps: int) -> FlatConfig:
  """Returns the values on which no step before the cool-down depends.

  Args:
    stage: `tokenizer` or `generator`.
    steps: The length of the stage.
    cooldown_steps: The last steps, in which the learning rate falls to 0. In
      their first half, the generator's token order anneals to raster order.
  """
  values = {
    'trainer.train_steps': steps,
    f'{_LEARNING_RATE}.cooldown_steps': cooldown_steps,
  }
  if stage == 'generator':
    values['task.randomness_anneal_start'] = steps - cooldown_steps
    values['task.randomness_anneal_end'] = steps - cooldown_steps // 2
  return values


def get_max_steps(example_count: int, batch_size: int) -> int:
  """Returns the length past which no stage has more to learn from the data."""
  return max(math.ceil(_MAX_EPOCHS * example_count / batch_size), 2000)


def uses_early_stopping(trainer: training.Trainer) -> bool:
  """Returns whether the run's model is that of its best evaluation."""
  return trainer.best_checkpoint_export_subdir == 'model'


def plan_regularization(
  stage: str, steps: int, batch_size: int, example_count: int, image_size: int
) -> FlatConfig:
  """Returns the augmentation, dropout and early stopping for a stage's epochs.

  Args:
    stage: `tokenizer` or `generator`.
    steps: The expected length of the stage.
    batch_size: Its global batch size.
    example_count: The number of training images.
    image_size: Their size in pixels.
  """
  steps_per_epoch = example_count / batch_size
  epochs = steps / steps_per_epoch
  values: FlatConfig = {'task.train_data.random_flip': epochs > _FLIP_EPOCHS}
  if stage == 'generator':
    # Raster order learns faster. Random orders regularize, and teach
    # inpainting.
    is_many_epochs = epochs > _REGULARIZATION_EPOCHS
    values['task.random_order_fraction'] = 0.5 if is_many_epochs else 0.2
  if epochs <= _REGULARIZATION_EPOCHS:
    return values
  values |= {
    'task.train_data.random_shift': image_size // 16,
    'trainer.validation_interval': max(math.ceil(10 * steps_per_epoch), 100),
    _BEST_SUBDIRECTORY: 'model',
  }
  if stage == 'generator':
    values['task.model.dropout'] = 0.1
  return values


def plan_tokenizer(
  budget: FitBudget,
  steps: int | None = None,
  model: models.Tokenizer | None = None,
) -> FlatConfig:
  """Returns the values of `bar_fsq_fit` for a budget.

  Args:
    budget: The data and the compute.
    steps: The length, if the user set one.
    model: The architecture, if training starts from another model.
  """
  flops = budget.tokenizer_time_fraction * budget.total_flops
  model = model or _select_tokenizer(budget, flops)
  layer_count = model.encoder.num_layers + model.decoder.num_layers
  width = model.decoder.width
  # On a CPU, VGG16 would take all of the time.
  is_perceptual = budget.is_accelerator and model.image_size >= 64
  image_flops = 6.0 * 12 * layer_count * width**2 * model.grid_size**2
  image_flops += (2e6 if is_perceptual else 6e4) * model.image_size**2
  return {
    **_plan_training('tokenizer', budget, flops / image_flops, width, steps),
    **overrides.flatten({'task.model': schema.to_dict(model)}),
    _DEBLOCKING: None,
    'task.losses.perceptual': float(is_perceptual),
    # The pretrained generator knows the tokens of the pretrained encoder.
    'task.encoder_lr_mult': 0.5 if budget.is_pretrained else 1.0,
    'task.bit_noise': _BIT_NOISE if budget.is_pretrained else 0.0,
  }


def plan_generator(
  budget: FitBudget,
  tokenizer: models.Tokenizer,
  steps: int | None = None,
  model: models.Generator | None = None,
) -> FlatConfig:
  """Returns the values of `bar_fit` for a budget.

  Args:
    budget: The data and the compute.
    tokenizer: The architecture of the tokenizer.
    steps: The length, if the user set one.
    model: The architecture, if training starts from another model.
  """
  flops = (1 - budget.tokenizer_time_fraction) * budget.total_flops
  model = model or _select_generator(budget, flops, tokenizer)
  image_count = flops / (6 * _count_parameters(model) * model.num_tokens)
  # Small models gain much from unmasking few bits in each round.
  round_count = min(model.token_bits, 12)
  allocation = [
    (model.token_bits + i) // round_count for i in range(round_count)
  ]
  values = _plan_training('generator', budget, image_count, model.width, steps)
  sampling: FlatConfig = {'tokens_allocation': allocation}
  if budget.is_pretrained:
    seen_count = values['trainer.train_steps'] * values[_BATCH_SIZE]
    is_many_epochs = seen_count > _FEW_EPOCHS * budget.example_count
    settings = _PRETRAINED_SETTINGS[budget.allows_styles][is_many_epochs]
    style_width, values['task.style_noise'], scale, temperature = settings
    model = schema.replace(model, {'style_width': style_width})
    sampling |= {'guidance_scale': scale, 'temperature': temperature}
  task = {
    'model': schema.to_dict(model) | {'num_classes': None},
    'sampling': sampling,
    'preview_sampling': sampling,
  }
  return overrides.flatten({'task': task}) | values


def can_train_larger_model(budget: FitBudget, model: models.Generator) -> bool:
  """Returns whether `budget` suits a generator well above `model`'s size."""
  flops = (1 - TOKENIZER_TIME_FRACTION) * budget.total_flops
  parameter_count = _get_parameter_count(budget, flops, model.num_tokens)
  return parameter_count > 1.5 * _count_parameters(model)


def _plan_training(
  stage: str,
  budget: FitBudget,
  image_count: float,
  width: int,
  steps: int | None,
) -> FlatConfig:
  """Returns the values of a stage that has time to train on `image_count`."""
  image_count = min(image_count, _MAX_EPOCHS * budget.example_count)
  batch_size = _find_nearest(
    (2**n for n in range(4, 10)), math.sqrt(image_count) / 10
  )
  batch_size = max(batch_size, 64 * budget.is_accelerator)
  if budget.is_pretrained and stage == 'generator':
    # At 16, the base model trains on a fifth fewer images per second.
    batch_size = max(batch_size, 32)
  batch_size += -batch_size % budget.replica_count
  steps = steps or max(round(image_count / batch_size), 50)
  regularization = plan_regularization(
    stage, steps, batch_size, budget.example_count, budget.image_size
  )
  learning_rate = _LEARNING_RATE_SCALES[stage][budget.is_pretrained] / width
  interval = max(math.ceil(steps / 8), 500)
  return {
    _BATCH_SIZE: batch_size,
    'task.train_data.balance': 4,
    'trainer.train_steps': steps,
    'trainer.summary_interval': 100,
    # Previews would cost a short run much of its time. It gets the report's.
    'trainer.preview_interval': interval if budget.minutes >= 30 else None,
    'trainer.validation_interval': interval,
    'trainer.validation_steps': 16,
    'trainer.checkpoint_minutes': min(max(budget.minutes / 10, 1), 30),
    'trainer.max_to_keep': 2,
    'trainer.optimizer_config.optimizer.type': 'muon',
    _NEWTON_SCHULZ_STEPS: 5 if budget.is_accelerator else 4,
    # The best evaluation may come before the cool-down. An average of the
    # weights has much of the cool-down's effect.
    'trainer.optimizer_config.ema.enabled': _BEST_SUBDIRECTORY
    in regularization,
    f'{_LEARNING_RATE}.type': 'linear',
    f'{_LEARNING_RATE}.base_rate': learning_rate,
    f'{_LEARNING_RATE}.end_rate': learning_rate,
    'runtime.mixed_precision_dtype': budget.dtype,
    # On a CPU, XLA takes long to start and is then no faster.
    'runtime.enable_xla': None if budget.is_accelerator else False,
  } | regularization


def _select_tokenizer(budget: FitBudget, flops: float) -> models.Tokenizer:
  size = budget.image_size
  grid_size = _find_nearest(
    (n for n in range(4, min(size // 2, _MAX_GRID_SIZE) + 1) if not size % n),
    8 if size < 96 else 16,
  )
  patch_size = size // grid_size
  # It gains more from many steps than the generator does.
  parameter_count = min(
    _get_parameter_count(budget, flops / 7, grid_size**2), 2e7
  )
  depth = 1 if parameter_count < 3e5 else 2 if parameter_count < 3e6 else 4
  width = _find_nearest(_WIDTHS, math.sqrt(parameter_count / (36 * depth)))
  encoder, decoder = (
    models.ViT(
      width=width,
      num_layers=layer_count,
      num_heads=_get_head_count(width),
      mlp_width=3 * width,
    )
    for layer_count in (depth, 2 * depth)
  )
  return models.Tokenizer(
    image_size=size,
    channels=budget.channels,
    patch_size=patch_size,
    overlap=min(math.ceil(patch_size / 4), 16),
    bits=32,
    position_grid=grid_size,
    encoder=schema.replace(
      encoder, {'activation': 'gelu_tanh', 'epsilon': 1e-6}
    ),
    decoder=decoder,
    align_layer=None,
  )


def _select_generator(
  budget: FitBudget, flops: float, tokenizer: models.Tokenizer
) -> models.Generator:
  parameter_count = _get_parameter_count(budget, flops, tokenizer.grid_size**2)
  depth = _find_nearest((2, 3, 4, 6, 8, 12), (parameter_count / 4e4) ** (1 / 3))
  width = _find_nearest(
    _WIDTHS, math.sqrt(parameter_count / _count_squares(depth))
  )
  return models.Generator(
    width=width,
    num_layers=depth,
    num_heads=_get_head_count(width),
    grid_size=tokenizer.grid_size,
    bits=tokenizer.bits,
    num_class_tokens=1,
    head=models.BitHead(width=width, num_layers=2),
  )


def _get_parameter_count(
  budget: FitBudget, flops: float, tokens_per_image: int
) -> float:
  """Returns the network size that both `flops` and the data can train."""
  return min(
    math.sqrt(flops / (6 * _TOKENS_PER_PARAMETER)),
    _MAX_PARAMETERS_PER_DATA_TOKEN * budget.example_count * tokens_per_image,
  )


def _count_parameters(model: models.Generator) -> int:
  return _count_squares(model.num_layers) * model.width**2


def _count_squares(layer_count: int) -> int:
  """Returns a generator's parameter count over its squared width."""
  return 18 * layer_count + 27


def _get_head_count(width: int) -> int:
  """Returns an even number of heads, each about 64 wide."""
  return 2 * max(1, round(width / 128))


def _find_nearest(values: Iterable[int], target: float) -> int:
  """Returns the one of `values` whose ratio to `target` is nearest to 1."""
  return min(values, key=lambda value: abs(math.log(value / target)))


def _apply_plan(
  config: training.Experiment, stage: str, values: FlatConfig
) -> training.Experiment:
  values |= build_schedule(stage, values['trainer.train_steps'])
  # A stored run that predates a key takes the experiment's value for it.
  for key in 'task.random_order_fraction', _NEWTON_SCHULZ_STEPS, _DEBLOCKING:
    values.pop(key, None)
  values['task.train_data.random_flip'] = True
  return config.replace(**overrides.unflatten(values))


@exp_factory.register_config_factory('bar_fsq_fit')
def bar_fsq_fit() -> training.Experiment:
  """The tokenizer of `bar fit`, sized for 32 px and two cores."""
  unused_losses = dict.fromkeys(
    ['gram', 'alignment', 'adversarial', 'convnext_share'], 0
  )
  task = {
    'frozen': [],
    'losses': unused_losses | {'l1': 1.0, 'texture': 2.0, 'clipped': True},
    'pretrained': {'siglip': ''},
    'encoder_lr_mult': 1.0,
  }
  config = training.Experiment(task=tokenizer_config.TokenizerTask())
  values = plan_tokenizer(FitBudget())
  return _apply_plan(config.replace(task=task), 'tokenizer', values)


@exp_factory.register_config_factory('bar_fit')
def bar_fit() -> training.Experiment:
  """The generator of `bar fit`, sized likewise. Give it a task.tokenizer."""
  sampling = {'guidance_scale': 5.0, 'temperature': 2.3}
  task = {
    'even_masks': True,
    'sampling': sampling,
    'preview_sampling': sampling,
  }
  config = training.Experiment(task=generator_config.GeneratorTask())
  budget = FitBudget()
  values = plan_generator(budget, _select_tokenizer(budget, budget.total_flops))
  return _apply_plan(config.replace(task=task), 'generator', values)
