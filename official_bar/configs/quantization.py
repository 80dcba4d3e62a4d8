"""The quantization config tree. `quantization_resolver` resolves it by layer.

Every value starts as `inherit`, which takes the value of its parent. Null
means "do not quantize", and overrides a parent like any other value.
"""

import dataclasses
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Le

from official_bar.configs.parsing import schema
from official_bar.configs.types import Count, Index, NonNegative, Positive
from official_bar.utils.errors import BarError

Inherit = Literal['inherit']
Prec = Annotated[int, Ge(1), Le(8)]
Exponent = Annotated[int, Ge(-100), Le(100)]


@dataclasses.dataclass
class FloatFormat(schema.Config):
  """A low-precision float. The defaults are those of an 8-bit E4M3.

  Attributes:
    exp_min: Magnitudes below 2 to this power become 0.
    exp_max: The largest exponent; larger values saturate.
    sig_bits: Bits of the fraction.
    is_scaled: Whether values are first scaled by the power of 2 that brings
      their bound into [1, 2).
  """

  exp_min: Exponent = -6
  exp_max: Exponent = 7
  sig_bits: Annotated[int, Ge(0), Le(23)] = 3
  is_scaled: bool = True

  def check(self) -> None:
    if self.exp_min > self.exp_max:
      raise BarError(
        f'exp_min ({self.exp_min}) must not exceed exp_max ({self.exp_max}).'
      )


@dataclasses.dataclass
class Numbers(schema.Config):
  """The number format of a node and its descendants.

  Attributes:
    prec: Bits of an integer. Null, the default, is floating point.
    fp_quant: A low-precision float, in place of `prec`.
    half_shift: Whether symmetric integers have 2^prec levels and no zero.
      The default is false.
  """

  prec: Prec | Inherit | None = 'inherit'
  fp_quant: FloatFormat | Inherit = 'inherit'
  half_shift: bool | Inherit = 'inherit'

  def check(self) -> None:
    if 'inherit' not in (self.prec, self.fp_quant):
      raise BarError('Set prec or fp_quant, not both.')


@dataclasses.dataclass
class Activation(Numbers):
  """How the input of a matmul is quantized.

  Attributes:
    input_distribution: `symmetric` (the default), or `positive` for inputs that
      are never negative.
    bounds: The clipping magnitude: a number, `dynamic` (the default) for
      that of the current input, or `auto` for one from running statistics.
    granularity: What shares a bound. The default is `per_token` for dynamic
      bounds and `per_tensor` for automatic ones.
    clipping_coeff: Scales a dynamic bound. The default is 1.
    initial_bound: An automatic bound before its first refresh. Null (the
      default) leaves the input in float until then.
    start_step: The update after which it is first refreshed. The default is 1.
    update_freq: Updates between refreshes (the default is 1); null for none.
    reset_stats: Whether each refresh clears the statistics.
    ema_coeff: The new batch's weight in them (the default is 0.1); null is 1/n.
    exclude_zeros: Whether they exclude zeros.
    fixed_bound: The constant term of an automatic bound.
    mean_of_max_coeff: Weight of the mean maximum. It is 1 if no term is given.
    stddev_coeff: Weight of the root mean square.
    absdev_coeff: Weight of the mean magnitude.
    cams_coeff: Weight of |mean| + cams_stddev_coeff × standard deviation.
    cams_stddev_coeff: See `cams_coeff`.
  """

  input_distribution: Literal['symmetric', 'positive', 'inherit'] = 'inherit'
  bounds: Positive | Literal['dynamic', 'auto', 'inherit'] = 'inherit'
  granularity: Literal['per_token', 'per_channel', 'per_tensor', 'inherit'] = (
    'inherit'
  )
  clipping_coeff: Positive | Inherit = 'inherit'
  initial_bound: Positive | Inherit | None = 'inherit'
  start_step: Count | Inherit = 'inherit'
  update_freq: Count | Inherit | None = 'inherit'
  reset_stats: bool | Inherit = 'inherit'
  ema_coeff: Annotated[float, Gt(0), Le(1)] | Inherit | None = 'inherit'
  exclude_zeros: bool | Inherit = 'inherit'
  fixed_bound: NonNegative | Inherit = 'inherit'
  mean_of_max_coeff: NonNegative | Inherit = 'inherit'
  stddev_coeff: NonNegative | Inherit = 'inherit'
  absdev_coeff: NonNegative | Inherit = 'inherit'
  cams_coeff: NonNegative | Inherit = 'inherit'
  cams_stddev_coeff: NonNegative | Inherit = 'inherit'


@dataclasses.dataclass
class AttentionActivations(Activation):
  """The operands of attention's two matmuls.

  Attributes:
    q: Queries, after their scaling.
    k: Keys.
    v: Values.
    probs: Attention weights: positive, with bound 1. Only the format applies.
  """

  q: Activation | Inherit = 'inherit'
  k: Activation | Inherit = 'inherit'
  v: Activation | Inherit = 'inherit'
  probs: Numbers | Inherit = 'inherit'


@dataclasses.dataclass
class Layer(Numbers):
  """A kind of layer. Its number format goes to both weights and inputs.

  Attributes:
    weight_prec: Bits of the weights alone.
    weight_granularity: What shares a weight's bound: each output channel (the
      default), or the whole tensor.
    quant_type: `fake_quant` (the default), or `aqt`, which moves an input's
      per-channel scales into the weights before it quantizes them.
    quant_act: The inputs alone.
  """

  weight_prec: Prec | Inherit | None = 'inherit'
  weight_granularity: Literal['per_channel', 'per_tensor', 'inherit'] = (
    'inherit'
  )
  quant_type: Literal['fake_quant', 'aqt', 'inherit'] = 'inherit'
  quant_act: Activation | Inherit = 'inherit'


@dataclasses.dataclass
class Attention(Layer):
  """Attention.

  Attributes:
    dense_kqv: The projection to queries, keys and values.
    dense_out: The projection after attention.
    attn_acts: Queries, keys, values and attention weights.
  """

  dense_kqv: Layer | Inherit = 'inherit'
  dense_out: Layer | Inherit = 'inherit'
  attn_acts: AttentionActivations | Inherit = 'inherit'


@dataclasses.dataclass
class Mlp(Layer):
  """A block's MLP.

  Attributes:
    dense_1: The layer before the activation.
    dense_2: The layer after it.
  """

  dense_1: Layer | Inherit = 'inherit'
  dense_2: Layer | Inherit = 'inherit'


@dataclasses.dataclass
class Scope(Layer):
  """A part of a model, by kind of layer.

  Attributes:
    dense: Every dense layer, those of the next four included.
    attention: Attention.
    mlp_block: MLPs.
    modulation: The layers that give shifts, scales and gates.
    logits: The head's last layer.
    embedding: The tables of classes and of bits.
    conv: The decoder's convolution.
  """

  dense: Layer | Inherit = 'inherit'
  attention: Attention | Inherit = 'inherit'
  mlp_block: Mlp | Inherit = 'inherit'
  modulation: Layer | Inherit = 'inherit'
  logits: Layer | Inherit = 'inherit'
  embedding: Layer | Inherit = 'inherit'
  conv: Layer | Inherit = 'inherit'


@dataclasses.dataclass
class Block(Scope):
  """One block of a stack.

  Attributes:
    index: Which block, from 0.
  """

  index: Index | None = None


@dataclasses.dataclass
class Stack(Scope):
  """A backbone, head, encoder or decoder.

  Attributes:
    blocks: Overrides for single blocks.
  """

  blocks: list[Block] | Inherit = 'inherit'

  def check(self) -> None:
    super().check()
    indices = [] if self.blocks == 'inherit' else [b.index for b in self.blocks]
    if None in indices or len(set(indices)) < len(indices):
      raise BarError(f'blocks needs distinct indices, got {indices}.')


@dataclasses.dataclass
class GeneratorTree(Scope):
  """The generator's quantization config.

  Attributes:
    backbone: The causal transformer.
    head: The bit head.
  """

  backbone: Stack | Inherit = 'inherit'
  head: Stack | Inherit = 'inherit'


@dataclasses.dataclass
class TokenizerTree(Scope):
  """The tokenizer's quantization config.

  Attributes:
    encoder: Images to bits.
    decoder: Bits to images.
  """

  encoder: Stack | Inherit = 'inherit'
  decoder: Stack | Inherit = 'inherit'
