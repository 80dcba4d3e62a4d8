"""Estimates the bytes that one example keeps for the backward pass, in 16 bits.

The factors are fitted to the buffers that XLA assigns on an H100, which
`benchmarks.h100` prints. Each pair is without and with remat.
"""

from collections.abc import Sequence
from typing import NamedTuple

from official_bar.configs import models
from official_bar.configs import tokenizer as tokenizer_config

_DINO = models.ViT(width=384, num_layers=12, num_heads=6, mlp_width=1536)
_DINO_PATCH = 8
# Per input pixel of the default network of each loss term.
_LOSS_BYTES_PER_PIXEL = {'lpips': 1500, 'gram': 1200, 'convnext': 2000}


class _Stack(NamedTuple):
  """Equal blocks, and the bytes that each keeps without and with remat."""

  depth: int
  block_bytes: float
  remat_block_bytes: float


def _sum_stacks(
  stacks: Sequence[_Stack], other_bytes: float = 0
) -> tuple[float, float]:
  full_bytes = sum(stack.depth * stack.block_bytes for stack in stacks)
  remat_bytes = sum(stack.depth * stack.remat_block_bytes for stack in stacks)
  # With remat, one block at a time has all of its activations.
  remat_bytes += max(stack.block_bytes for stack in stacks)
  return other_bytes + full_bytes, other_bytes + remat_bytes


def estimate_generator_bytes(config: models.Generator) -> tuple[float, float]:
  length = config.num_class_tokens + config.num_tokens
  backbone_elements = length * config.width
  head_elements = config.num_tokens * config.head.width
  score_elements = config.num_heads * length**2
  block_bytes = (59 + 8 * bool(config.dropout)) * backbone_elements
  block_bytes += (2 + 2 * bool(config.attention_dropout)) * score_elements
  head_depth = config.head.num_layers + 1
  return _sum_stacks(
    [
      _Stack(config.num_layers, block_bytes, 12 * backbone_elements),
      _Stack(head_depth, 33 * head_elements, 16 * head_elements),
    ]
  )


def estimate_tokenizer_bytes(
  task: tokenizer_config.TokenizerTask,
) -> tuple[float, float]:
  def build_stack(vit: models.ViT, length: int) -> _Stack:
    token_bytes = 30 * vit.width + 4 * vit.mlp_width
    token_bytes += 2 * vit.num_heads * length
    return _Stack(vit.num_layers, length * token_bytes, length * 4 * vit.width)

  config, terms = task.model, task.losses.weights()
  loss_image_size = task.losses.image_size
  stacks = [
    build_stack(vit, config.grid_size**2)
    for vit in (config.encoder, config.decoder)
  ]
  if 'adversarial' in terms:
    stacks.append(build_stack(_DINO, (loss_image_size // _DINO_PATCH) ** 2))
  loss_bytes = sum(
    pixel_bytes
    * (config.image_size if term == 'lpips' else loss_image_size) ** 2
    for term, pixel_bytes in _LOSS_BYTES_PER_PIXEL.items()
    if term in terms
  )
  return _sum_stacks(stacks, loss_bytes)
