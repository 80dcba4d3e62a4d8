"""The tokenizer's task and its experiments."""

import dataclasses
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le
from official.core import exp_factory

from official_bar.configs import models, training
from official_bar.configs.parsing import schema
from official_bar.configs.types import (
  Count,
  Index,
  NonNegative,
  Positive,
  make_field,
)
from official_bar.utils.errors import BarError


@dataclasses.dataclass
class Losses(schema.Config):
  """The weight of each term. A term of weight 0 loads nothing.

  Attributes:
    l1: Mean absolute error of the pixels.
    l2: Mean squared error of the pixels.
    texture: Difference in local contrast. It rewards sharpness even where
      the exact detail is unknown.
    clipped: Whether overshooting a saturated value costs nothing, since images
      are clipped. It gives clean backgrounds.
    perceptual: The weighted mean of LPIPS and the ConvNeXt term.
    lpips_share: LPIPS's weight in that mean.
    convnext_share: The ConvNeXt term's weight in that mean.
    gram: Distance between the Gram matrices of VGG16's features.
    alignment: Distance of the decoder's prediction from the teacher's features.
    adversarial: Minus the discriminator's mean logit.
    image_size: Input size of the Gram, ConvNeXt and adversarial terms.
  """

  l1: NonNegative = 0.1
  l2: NonNegative = 1.0
  texture: NonNegative = 0.0
  clipped: bool = False
  perceptual: NonNegative = 1.1
  lpips_share: NonNegative = 1.0
  convnext_share: NonNegative = 0.1
  gram: NonNegative = 10.0
  alignment: NonNegative = 0.7
  adversarial: NonNegative = 0.05
  image_size: Annotated[int, Ge(32), Le(4096)] = 224

  def weights(self) -> dict[str, float]:
    """Returns the weight of each enabled term."""
    share_sum = self.lpips_share + self.convnext_share
    scale = self.perceptual and self.perceptual / share_sum
    weights = {
      'l1': self.l1,
      'l2': self.l2,
      'texture': self.texture,
      'lpips': scale * self.lpips_share,
      'convnext': scale * self.convnext_share,
      'gram': self.gram,
      'alignment': self.alignment,
      'adversarial': self.adversarial,
    }
    return {name: weight for name, weight in weights.items() if weight}

  def check(self) -> None:
    if self.perceptual and not (self.lpips_share or self.convnext_share):
      raise BarError(
        'lpips_share and convnext_share are both 0. Set perceptual to 0 too.'
      )
    if not self.weights().keys() - {'alignment', 'adversarial'}:
      raise BarError(
        'No term compares an image with its reconstruction. Give l1, l2, '
        'perceptual or gram a weight.'
      )


@dataclasses.dataclass
class Pretrained(schema.Config):
  """Pretrained networks: each a Hugging Face name, a directory or a file.

  Attributes:
    siglip: The encoder's initial weights, and the alignment term's teacher.
      Empty initializes the encoder randomly.
    vgg: VGG16, for LPIPS and Gram.
    convnext: The ConvNeXt classifier.
    dino: DINO or DINOv2, the discriminator's backbone.
  """

  siglip: str = 'google/siglip2-so400m-patch16-naflex'
  vgg: str = 'timm/vgg16.tv_in1k'
  convnext: str = 'timm/convnext_small.fb_in1k'
  dino: str = 'timm/vit_small_patch8_224.dino'


@dataclasses.dataclass
class Discriminator(schema.Config):
  """The GAN discriminator, which exists if `losses.adversarial` is above 0.

  Attributes:
    start: From this step, tokenizer and discriminator take alternate steps.
    learning_rate: Its peak learning rate. Null is the tokenizer's.
    factor: Scales its own loss and the adversarial term.
    norm_type: Its heads' norm; `bn` is batch norm over groups of images.
    group_size: Images in such a group. It must divide the micro-batch size.
  """

  start: Index = 100_000
  learning_rate: Positive | None = None
  factor: Positive = 1.0
  norm_type: Literal['bn'] = 'bn'
  group_size: Count = 8


@dataclasses.dataclass
class TokenizerTask(training.Task):
  """Trains a tokenizer to reconstruct images.

  Attributes:
    model: The tokenizer.
    model_from_checkpoint: Whether `init_checkpoint` supplies `model` instead.
    frozen: As for any task. SigLIP2's embeddings stay as they are.
    losses: The weight of each term.
    pretrained: The pretrained networks of those terms.
    discriminator: The GAN discriminator.
    encoder_lr_mult: The encoder's learning rate relative to the decoder's.
    bit_noise: Each training image's bits are flipped at a rate that is uniform
      between 0 and this, so that the decoder tolerates a generator's errors.
  """

  model: models.Tokenizer = make_field(models.Tokenizer)
  model_from_checkpoint: bool = False
  frozen: list[str] = make_field(lambda: ['encoder/embedding/'])
  losses: Losses = make_field(Losses)
  pretrained: Pretrained = make_field(Pretrained)
  discriminator: Discriminator = make_field(Discriminator)
  encoder_lr_mult: Positive = 0.1
  bit_noise: Annotated[float, Ge(0), Le(0.5)] = 0.0

  def check(self) -> None:
    if self.model_from_checkpoint and (
      schema.to_dict(self.model) != schema.to_dict(models.Tokenizer())
    ):
      raise BarError(
        'model has no effect while model_from_checkpoint is true. Remove its '
        'overrides, or set model_from_checkpoint to false.'
      )
    weights = self.losses.weights()
    networks = {
      'lpips': 'vgg',
      'gram': 'vgg',
      'convnext': 'convnext',
      'alignment': 'siglip',
      'adversarial': 'dino',
    }
    for term, network in networks.items():
      if term in weights and not getattr(self.pretrained, network):
        raise BarError(
          f'The {term} term needs pretrained.{network}. Name that network, or '
          'give the term a weight of 0.'
        )
    if self.losses.alignment and self.model.align_layer is None:
      raise BarError(
        'The alignment term needs model.align_layer. Set it, or set '
        'losses.alignment to 0.'
      )
    if 'lpips' in weights and self.model.image_size < 16:
      raise BarError(
        'LPIPS needs a model.image_size of at least 16, got '
        f'{self.model.image_size}. Set losses.perceptual to 0.'
      )


def _build_experiment(**changes: Any) -> training.Experiment:
  """Returns the released 16-bit recipe, with `changes` over it."""
  recipe = {
    'task': {
      'train_data': {'global_batch_size': 256, 'random_crop': True},
      'num_previews': 2,
    },
    'trainer': {
      'optimizer_config': {
        'optimizer': {'vit_adamw': {'beta_2': 0.999, 'weight_decay_rate': 0.0}},
        'learning_rate': {'base_rate': 1e-4, 'warmup_steps': 10_000},
        'ema': {'enabled': True},
      },
      'train_steps': 200_000,
      'validation_interval': 25_000,
      'checkpoint_interval': 25_000,
      'wandb_project': 'bar_fsq',
    },
  }
  config = training.Experiment(task=TokenizerTask())
  return config.replace(**recipe).replace(**changes)


@exp_factory.register_config_factory('bar_fsq_16bits')
def bar_fsq_16bits() -> training.Experiment:
  """The 256 px tokenizer: 16×16 cells of 16 bits."""
  return _build_experiment()


@exp_factory.register_config_factory('bar_fsq_10bits_res512')
def bar_fsq_10bits_res512() -> training.Experiment:
  """The 512 px tokenizer: 32×32 cells of 10 bits."""
  return _build_experiment(task={'model': {'image_size': 512, 'bits': 10}})


@exp_factory.register_config_factory('bar_fsq_16bits_decoder')
def bar_fsq_16bits_decoder() -> training.Experiment:
  """Fine-tunes the decoder of task.init_checkpoint, with the same tokens."""
  task = {
    'model_from_checkpoint': True,
    'frozen': ['encoder/'],
    # Alignment trains the encoder's tokens, which are frozen here.
    'losses': {'alignment': 0.0},
    'discriminator': {'start': 0},
  }
  return _build_experiment(task=task)


@exp_factory.register_config_factory('bar_fsq_demo')
def bar_fsq_demo() -> training.Experiment:
  """A 28 px tokenizer for the demo set, with pixel losses alone."""
  stack = {'width': 96, 'num_heads': 4, 'mlp_width': 384}
  task = {
    'model': {
      'image_size': 28,
      'patch_size': 7,
      'bits': 12,
      'position_grid': 4,
      'encoder': {**stack, 'num_layers': 1},
      'decoder': {**stack, 'num_layers': 2},
      'align_layer': None,
    },
    'train_data': {
      'input_path': 'demo',
      'global_batch_size': 64,
      'random_crop': False,
      'random_flip': False,
    },
    'frozen': [],
    'losses': dict.fromkeys(
      ['perceptual', 'gram', 'alignment', 'adversarial'], 0.0
    ),
    'pretrained': {'siglip': ''},
    'encoder_lr_mult': 1.0,
    'num_previews': 10,
  }
  trainer = {
    'optimizer_config': {
      'learning_rate': {'base_rate': 3e-3, 'warmup_steps': 100},
      'ema': {'enabled': False},
    },
    'train_steps': 1700,
    'preview_interval': 850,
    'validation_interval': 850,
  }
  runtime = {'mixed_precision_dtype': 'float32'}
  return _build_experiment(task=task, trainer=trainer, runtime=runtime)
