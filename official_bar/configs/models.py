"""The network and sampling configs that a model directory stores.

`schema` calls each `check` method, which validates constraints between fields.
"""

import dataclasses
from typing import Annotated, Literal

from annotated_types import Ge, Le

from official_bar.configs import quantization_resolver
from official_bar.configs.parsing import schema
from official_bar.configs.quantization import (
  GeneratorTree,
  Inherit,
  TokenizerTree,
)
from official_bar.configs.types import (
  Count,
  Depth,
  Fraction,
  Index,
  NonNegative,
  Positive,
  make_field,
)
from official_bar.utils.errors import BarError

Bits = Annotated[int, Ge(1), Le(256)]
VectorSize = Annotated[int, Ge(0), Le(16384)]
LABEL_DROPOUT = 0.1  # The default fraction of examples with the null class.
_MAX_LOGIT_SCALE = 1e6  # Larger values overflow the logits.


@dataclasses.dataclass
class ViT(schema.Config):
  """A stack of pre-norm transformer blocks with full attention.

  Attributes:
    width: Size of each token's vector.
    num_layers: Number of blocks.
    num_heads: Number of attention heads. It must divide `width`.
    mlp_width: Hidden size of each block's MLP.
    activation: Exact GELU, or its tanh approximation.
    epsilon: Added to the variance in LayerNorm.
    layer_scale: Whether each branch ends in a learned scale, as in DINOv2.
  """

  width: Count = 1024
  num_layers: Depth = 24
  num_heads: Count = 16
  mlp_width: Count = 4096
  activation: Literal['gelu', 'gelu_tanh'] = 'gelu'
  epsilon: Positive = 1e-5
  layer_scale: bool = False

  def check(self) -> None:
    if self.width % self.num_heads:
      raise BarError(
        f'num_heads ({self.num_heads}) must divide width ({self.width}).'
      )


@dataclasses.dataclass
class Tokenizer(schema.Config):
  """An autoencoder between images and grids of bits.

  Attributes:
    image_size: Height and width of the images, in pixels.
    channels: 3 for RGB images, or 4 for RGBA.
    patch_size: Size in pixels of the square patch that one cell encodes.
    overlap: Pixels by which patches extend on each side, which hides the seams
      between them. Null is no overlap, as in the released tokenizers.
    deblocking: Strength of the edge-preserving filter that removes the patch
      grid from decoded images, or 0 for none. It is the range σ of a bilateral
      filter on values in [-1, 1]. With null, training saves the highest
      strength that lowers the reconstruction loss.
    bits: Number of bits in each cell.
    position_grid: Grid size of the encoder's position embeddings, which are
      resized to the grid of cells.
    encoder: The encoder's blocks.
    decoder: The decoder's blocks.
    align_layer: Index of the decoder block whose output predicts the teacher's
      features. Null omits the projector.
    align_width: Hidden size of that projector.
    quantization: The quantization config; `inherit` disables it.
    encoder_class: Name of an imported subclass of `tokenizer.Encoder`. Empty
      selects the built-in class.
    decoder_class: Likewise for `tokenizer.Decoder`.
  """

  image_size: Annotated[int, Ge(1), Le(4096)] = 256
  channels: Annotated[int, Ge(3), Le(4)] = 3
  patch_size: Count = 16
  overlap: Annotated[int, Ge(1), Le(16)] | None = None
  deblocking: Annotated[float, Ge(0), Le(1)] | None = 0.0
  bits: Bits = 16
  position_grid: Count = 16
  encoder: ViT = make_field(
    ViT,
    width=1152,
    num_layers=27,
    mlp_width=4304,
    activation='gelu_tanh',
    epsilon=1e-6,
  )
  decoder: ViT = make_field(ViT)
  align_layer: Index | None = 2
  align_width: Count = 2048
  quantization: TokenizerTree | Inherit = 'inherit'
  encoder_class: str = ''
  decoder_class: str = ''

  @property
  def grid_size(self) -> int:
    return self.image_size // self.patch_size

  @property
  def window(self) -> int:
    """The size of a patch in pixels, including its overlap."""
    return self.patch_size + 2 * (self.overlap or 0)

  @property
  def custom_classes(self) -> list[str]:
    """The names of the user-defined classes that the network needs."""
    return list(filter(None, [self.encoder_class, self.decoder_class]))

  @property
  def has_uniform_blocks(self) -> bool:
    """Whether the blocks of a stack differ only in their weights."""
    return not (self.custom_classes or self.resolve_quantization())

  def resolve_quantization(
    self,
  ) -> dict[quantization_resolver.Site, quantization_resolver.Precision]:
    depths = {
      'encoder': self.encoder.num_layers,
      'decoder': self.decoder.num_layers,
    }
    return quantization_resolver.resolve_sites(
      schema.to_dict(self).get('quantization', {}), depths
    )

  def check(self) -> None:
    self.resolve_quantization()
    if self.image_size % self.patch_size:
      raise BarError(
        f'patch_size ({self.patch_size}) must divide image_size '
        f'({self.image_size}).'
      )
    if (self.align_layer or 0) >= self.decoder.num_layers:
      raise BarError(
        f'align_layer ({self.align_layer}) must be less than '
        f'decoder.num_layers ({self.decoder.num_layers}).'
      )


@dataclasses.dataclass
class BitHead(schema.Config):
  """The network that predicts the masked bits of a token.

  Attributes:
    width: Hidden size.
    num_layers: Number of blocks.
  """

  width: Count = 2048
  num_layers: Depth = 3


@dataclasses.dataclass
class Generator(schema.Config):
  """A causal transformer over a grid of bits, with its bit head.

  Attributes:
    width: Hidden size of the backbone.
    num_layers: Number of blocks.
    num_heads: Number of attention heads. It must be even, and the head size a
      multiple of 4.
    grid_size: Number of the tokenizer's cells along each axis.
    bits: Number of bits in each of the tokenizer's cells.
    patch_size: Number of cells along each axis of one token.
    num_classes: Number of classes. Null takes it from the data.
    num_class_tokens: Number of class tokens in the prefix.
    dropout: Dropout rate after attention and inside the MLP.
    attention_dropout: Dropout rate of the attention weights. 0 matches the
      authors' released code, which never applies it.
    head: The bit head.
    quantization: The quantization config; `inherit` disables it.
    text_encoder: The sentence encoder that embeds captions and prompts. Empty
      means no text conditioning. Training on captions sets it.
    text_width: Embedding size of `text_encoder`. Training sets it.
    style_width: Size of the style vector, or 0 for none. It summarizes each
      training image, and is drawn at random for each sample.
    augmentation_width: Size of the augmentation label, or 0 for none.
      `task.augmentation_labels` sets it.
    generator_class: Name of an imported subclass of `generator.Generator`.
      Empty selects the built-in class.
    block_class: Likewise for `backbone.Block`.
    head_class: Likewise for `bit_head.BitHead`.
  """

  width: Count = 768
  num_layers: Depth = 24
  num_heads: Count = 12
  grid_size: Annotated[int, Ge(1), Le(256)] = 16
  bits: Bits = 16
  patch_size: Count = 1
  num_classes: Count | None = None
  num_class_tokens: Count = 32
  dropout: Fraction = 0.0
  attention_dropout: Fraction = 0.0
  head: BitHead = make_field(BitHead)
  quantization: GeneratorTree | Inherit = 'inherit'
  text_encoder: str = ''
  text_width: VectorSize = 0
  style_width: Annotated[int, Ge(0), Le(256)] = 0
  augmentation_width: VectorSize = 0
  generator_class: str = ''
  block_class: str = ''
  head_class: str = ''

  @property
  def token_grid(self) -> int:
    return self.grid_size // self.patch_size

  @property
  def num_tokens(self) -> int:
    return self.token_grid**2

  @property
  def token_bits(self) -> int:
    return self.bits * self.patch_size**2

  @property
  def conditioning_width(self) -> int:
    """The size of the conditioning vector: text, style and augmentation."""
    return self.text_width + self.style_width + self.augmentation_width

  @property
  def style_feature_count(self) -> int:
    """The features of a style: each bit, and each pair of adjacent cells."""
    size = self.grid_size
    return size**2 * self.bits + 2 * size * (size - 1)

  @property
  def custom_classes(self) -> list[str]:
    """The names of the user-defined classes that the network needs."""
    names = self.generator_class, self.block_class, self.head_class
    return list(filter(None, names))

  @property
  def has_uniform_blocks(self) -> bool:
    """Whether the blocks of a stack differ only in their weights."""
    return not (self.custom_classes or self.resolve_quantization())

  def resolve_quantization(
    self,
  ) -> dict[quantization_resolver.Site, quantization_resolver.Precision]:
    depths = {'backbone': self.num_layers, 'head': self.head.num_layers}
    return quantization_resolver.resolve_sites(
      schema.to_dict(self).get('quantization', {}), depths
    )

  def check(self) -> None:
    self.resolve_quantization()
    if self.num_heads % 2 or self.width % (4 * self.num_heads):
      raise BarError(
        f'num_heads ({self.num_heads}) must be even, and width ({self.width}) '
        'a multiple of 4 * num_heads.'
      )
    if self.grid_size % self.patch_size:
      raise BarError(
        f'patch_size ({self.patch_size}) must divide grid_size '
        f'({self.grid_size}).'
      )


@dataclasses.dataclass
class Sampling(schema.Config):
  """Configures how the bits of each token are sampled.

  Attributes:
    guidance_scale: Final weight of classifier-free guidance, which rises
      linearly from 1, or is constant in a model with style vectors. A value of
      1 or less disables it.
    temperature: Scale of the noise in a token's first round; 0 is greedy.
    tokens_allocation: Number of bits unmasked in each round; sums to the bits
      of a token. Null is four rounds of about equal size.
  """

  guidance_scale: NonNegative = 3.0
  temperature: NonNegative = 2.0
  tokens_allocation: list[Count] | None = None

  def check(self) -> None:
    for name in 'guidance_scale', 'temperature':
      if (value := getattr(self, name)) > _MAX_LOGIT_SCALE:
        raise BarError(f'{name} must be at most 1e6, got {value}.')

  def get_allocation(self, token_bits: int) -> tuple[int, ...]:
    """Returns how many of `token_bits` bits each round unmasks."""
    if self.tokens_allocation is None:
      rounds = min(4, token_bits)
      return tuple((token_bits + i) // rounds for i in range(rounds))
    if sum(self.tokens_allocation) != token_bits:
      raise BarError(
        f'tokens_allocation {self.tokens_allocation} sums to '
        f'{sum(self.tokens_allocation)}, but a token has {token_bits} bits.'
      )
    return tuple(self.tokens_allocation)


@dataclasses.dataclass
class Model(schema.Config):
  """The `config.yaml` of a model directory.

  Attributes:
    format_version: Version of the directory's layout.
    runtime: `litert` or `stablehlo` in an export for that runtime.
    class_names: The name of each label.
    generator: Null in a directory that has only a tokenizer.
    tokenizer: Null in a directory that has only a generator.
    sampling: The default sampling config.
    distilled_guidance_scale: In a distilled model, the teacher's guidance
      scale, which the student reproduces without guidance.
  """

  format_version: Count = 1
  runtime: Literal['tensorflow', 'litert', 'stablehlo'] = 'tensorflow'
  class_names: list[str] = make_field(list)
  generator: Generator | None = None
  tokenizer: Tokenizer | None = None
  sampling: Sampling = make_field(Sampling)
  distilled_guidance_scale: NonNegative | None = None

  def check(self) -> None:
    if self.generator is None:
      return
    self.sampling.get_allocation(self.generator.token_bits)
    if len(self.class_names) != self.generator.num_classes:
      raise BarError(
        f'There are {len(self.class_names)} class names for '
        f'{self.generator.num_classes} classes.'
      )
    if bool(self.generator.text_encoder) != bool(self.generator.text_width):
      raise BarError(
        f'generator.text_encoder is {self.generator.text_encoder!r} and '
        f'text_width is {self.generator.text_width}; expected both or neither.'
      )
    if self.tokenizer is not None:
      actual = self.tokenizer.grid_size, self.tokenizer.bits
      expected = self.generator.grid_size, self.generator.bits
      if actual != expected:
        raise BarError(
          f'The tokenizer has (grid_size, bits) = {actual} and the generator '
          f'{expected}. Use the tokenizer that goes with the generator.'
        )
