"""The generator's task and its experiments."""

import dataclasses
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le
from official.core import exp_factory

from official_bar.configs import models, optimization, presets, training
from official_bar.configs.types import (
  Fraction,
  NonNegative,
  Positive,
  Probability,
  make_field,
)
from official_bar.utils.errors import BarError


@dataclasses.dataclass
class GeneratorTask(training.Task):
  """Trains a generator on a frozen tokenizer's bits.

  Attributes:
    model: The generator. Its `grid_size` and `bits` default to the tokenizer's.
    tokenizer: The tokenizer, in any form that `--model` accepts.
    rank: LoRA rank. Trains only LoRA adapters and the class and conditioning
      embeddings, over the frozen weights of `init_checkpoint`. Null trains all
      weights.
    replay: Fraction of the examples that are samples of `init_checkpoint`,
      which preserves its classes beside the data's. Null drops those classes.
    match_classes: How the data's classes are matched with those of
      `init_checkpoint`. `auto` is by name, and raises an error where labels
      without names could also be the model's own.
    label_dropout: Fraction of the examples that lose both class and caption,
      for classifier-free guidance.
    text_dropout: Fraction of the other examples that lose only their caption.
    class_dropout: Fraction of the examples with a caption that lose only their
      class, so that a prompt needs no class.
    text_noise: Norm of the Gaussian noise added to each caption's embedding,
      relative to the spread of the captions. It reduces memorization.
    style_dropout: Fraction of the examples with a class and no caption that
      lose their style vector, as in inpainting and likelihoods.
    style_noise: Norm of the Gaussian noise in each style vector, relative to
      the spread of the images. It limits what a style reveals of its image.
    augmentation_labels: Whether the model is conditioned on each example's
      flip and shift, so that its samples show neither.
    even_masks: Whether the number of masked bits is uniform in training. The
      authors' masks concentrate around half of a token, but the first round of
      sampling masks all of it. Evaluation always uses the authors' masks.
    random_order_fraction: Fraction of the examples in a random token order
      before annealing starts. The others are in raster order.
    randomness_anneal_start: The step from which that fraction falls to 0. By
      default, this step and the next scale with `trainer.train_steps`.
    randomness_anneal_end: From this step, every order is raster. Both at -1
      means raster throughout.
    sampling: The default sampling config of the trained model.
    preview_sampling: The sampling config of previews during training.
  """

  model: models.Generator = make_field(models.Generator)
  tokenizer: str = ''
  rank: Annotated[int, Ge(1), Le(1024)] | None = None
  replay: Fraction | None = None
  match_classes: Literal['auto', 'name', 'index'] = 'auto'
  label_dropout: Probability = models.LABEL_DROPOUT
  text_dropout: Probability = 0.1
  class_dropout: Probability = 0.5
  text_noise: NonNegative = 0.5
  style_dropout: Probability = 0.15
  style_noise: Positive = 0.4
  augmentation_labels: bool = False
  even_masks: bool = False
  random_order_fraction: Probability = 1.0
  randomness_anneal_start: Annotated[int, Ge(-1)] = 125_000
  randomness_anneal_end: Annotated[int, Ge(-1)] = 187_500
  sampling: models.Sampling = make_field(models.Sampling)
  preview_sampling: models.Sampling = make_field(models.Sampling)

  def scale_step_values(self, factor: float) -> dict[str, Any]:
    names = 'randomness_anneal_start', 'randomness_anneal_end'
    steps = {name: getattr(self, name) for name in names}
    return {name: round(n * factor) for name, n in steps.items() if n > 0}

  def check(self) -> None:
    for name in 'rank', 'replay':
      if getattr(self, name) is not None and not self.init_checkpoint:
        raise BarError(f'{name} needs an init_checkpoint, but that is empty.')
    if self.rank and self.model.resolve_quantization():
      raise BarError(
        f'rank={self.rank} cannot be combined with model.quantization, which '
        'rounds merged kernels. Quantize the result, or set rank to null.'
      )
    start, end = self.randomness_anneal_start, self.randomness_anneal_end
    if start > end or (start == -1) != (end == -1):
      raise BarError(
        f'randomness_anneal_start ({start}) and randomness_anneal_end ({end}) '
        'must be in order, or both -1.'
      )
    for name in ('sampling', 'preview_sampling'):
      try:
        getattr(self, name).get_allocation(self.model.token_bits)
      except BarError as error:
        raise BarError(
          f'{name}.{error} Change it, or set it to null.'
        ) from None


def _build_experiment(
  name: str,
  preview_temperature: float,
  preview_allocation: list[int],
  train_steps: int = 250_000,
) -> training.Experiment:
  """Returns the experiment of the released generator `name`."""
  model, sampling, tokenizer = presets.GENERATORS[name]
  task = GeneratorTask(
    model=model,
    tokenizer=tokenizer,
    randomness_anneal_start=train_steps // 2,
    randomness_anneal_end=train_steps * 3 // 4,
    sampling=sampling,
    preview_sampling=models.Sampling(
      guidance_scale=5.0,
      temperature=preview_temperature,
      tokens_allocation=preview_allocation,
    ),
  )
  learning_rate = optimization.LearningRate(warmup_steps=train_steps // 4)
  trainer = training.Trainer(
    optimizer_config=optimization.Optimization(learning_rate=learning_rate),
    train_steps=train_steps,
  )
  return training.Experiment(task=task, trainer=trainer)


@exp_factory.register_config_factory('bar_b')
def bar_b() -> training.Experiment:
  """BAR-B: 415M parameters, 256 tokens of 16 bits, 256 px."""
  return _build_experiment('bar_b', 1.0, [4] * 4)


@exp_factory.register_config_factory('bar_b_patch2')
def bar_b_patch2() -> training.Experiment:
  """BAR-B/2: 415M parameters, 64 tokens of 64 bits, 256 px."""
  return _build_experiment('bar_b_patch2', 2.0, [16] * 4)


@exp_factory.register_config_factory('bar_b_patch4')
def bar_b_patch4() -> training.Experiment:
  """BAR-B/4: 416M parameters, 16 tokens of 256 bits, 256 px."""
  return _build_experiment('bar_b_patch4', 2.0, [64] * 4)


@exp_factory.register_config_factory('bar_l')
def bar_l() -> training.Experiment:
  """BAR-L: 1.1B parameters, 256 tokens of 16 bits, 256 px."""
  return _build_experiment('bar_l', 1.0, [4] * 4)


@exp_factory.register_config_factory('bar_l_res512')
def bar_l_res512() -> training.Experiment:
  """BAR-L: 1.1B parameters, 1024 tokens of 10 bits, 512 px."""
  return _build_experiment('bar_l_res512', 1.0, [2, 2, 2, 4], 125_000)
