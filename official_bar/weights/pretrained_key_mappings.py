"""Maps each pretrained network's variables to the keys of its files."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from official_bar.configs import models
from official_bar.modeling import resize_matrices
from official_bar.modeling.losses import vgg
from official_bar.weights import key_mapping
from official_bar.weights.key_mapping import (
  WeightMapping,
  WeightMappings,
  map_layer_norm,
  map_linear,
)

UNUSED_IN_SIGLIP = r'(text_model\.|(vision_model\.)?head\.|logit_).*'


def _map_patch_convolution(path: str, key: str, size: int) -> WeightMappings:
  """Maps a convolution with stride `size` to a dense layer over patches."""
  return {
    f'{path}/kernel': WeightMapping(
      [f'{key}.weight'],
      lambda weight: weight.transpose(2, 3, 1, 0).reshape(-1, len(weight)),
      lambda shape: (shape[1], shape[0] // size**2, size, size),
    ),
    f'{path}/bias': WeightMapping([f'{key}.bias']),
  }


def build_siglip_mappings(
  path: str, root: str, num_layers: int, kernel: key_mapping.Shape
) -> WeightMappings:
  """Maps SigLIP's vision tower, whose patch kernel has shape `kernel`."""
  names = f'{path}/embedding/patches', f'{root}embeddings.patch_embedding'
  return {
    # NaFlex has a linear layer there, and the others a convolution.
    **(
      map_linear(*names)
      if len(kernel) == 2
      else _map_patch_convolution(*names, kernel[-1])
    ),
    f'{path}/embedding/positions': WeightMapping(
      [f'{root}embeddings.position_embedding.weight']
    ),
    **key_mapping.map_siglip_stack(
      path, f'{root}encoder.layers', f'{root}post_layernorm', num_layers
    ),
  }


class DinoKeys(NamedTuple):
  patches: str
  class_token: str
  positions: str
  blocks: str
  norm: str


DINO = DinoKeys('patch_embed.proj', 'cls_token', 'pos_embed', 'blocks', 'norm')
DINOV2 = DinoKeys(
  'embeddings.patch_embeddings.projection',
  'embeddings.cls_token',
  'embeddings.position_embeddings',
  'encoder.layer',
  'layernorm',
)


def build_dino_mappings(
  keys: DinoKeys,
  config: models.ViT,
  patch_size: int,
  grid: int,
  table: np.ndarray,
) -> WeightMappings:
  """Maps DINO or DINOv2, whose position `table` is resized to `grid`."""
  stored_grid, width = math.isqrt(table.shape[1]), config.width
  resize = resize_matrices.build_bicubic_matrix(stored_grid, grid)

  def resize_positions(table: np.ndarray) -> np.ndarray:
    cells = table[0, 1:].reshape(stored_grid, stored_grid, width)
    cells = np.einsum('yh,hwc,xw->yxc', resize, cells, resize, optimize=True)
    return cells.reshape(-1, width)

  mappings = {
    **_map_patch_convolution(
      'dino/embedding/patches', keys.patches, patch_size
    ),
    'dino/embedding/class_token': WeightMapping(
      [keys.class_token],
      lambda token: token[0, 0] + table[0, 0],  # With its position.
      lambda _: (1, 1, width),
    ),
    'dino/embedding/positions': WeightMapping(
      [keys.positions],
      resize_positions,
      lambda _: (1, 1 + stored_grid**2, width),
    ),
    **map_layer_norm('dino/norm', keys.norm),
  }
  map_block = (
    _map_dinov2_block if keys is DINOV2 else key_mapping.map_timm_block
  )
  for i in range(config.num_layers):
    mappings |= map_block(f'dino/block_{i}', f'{keys.blocks}.{i}')
  return mappings


def _map_dinov2_block(path: str, key: str) -> WeightMappings:
  qkv = [f'{key}.attention.attention.{n}' for n in ('query', 'key', 'value')]
  return {
    **key_mapping.map_timm_block(path, key),
    **map_linear(f'{path}/attention/qkv', *qkv),
    **map_linear(f'{path}/attention/out', f'{key}.attention.output.dense'),
    f'{path}/scale_1': WeightMapping([f'{key}.layer_scale1.lambda1']),
    f'{path}/scale_2': WeightMapping([f'{key}.layer_scale2.lambda1']),
  }


def build_vgg16_mappings() -> WeightMappings:
  """Maps VGG16, whose keys number the ReLUs and pools too."""
  mappings: WeightMappings = {}
  index = 0
  for i, depth in enumerate(vgg.DEPTHS):
    for j in range(depth):
      mappings |= key_mapping.map_conv(
        f'vgg/stage_{i}/conv_{j}', f'features.{index}'
      )
      index += 2
    index += 1
  return mappings


class ConvNeXtKeys(NamedTuple):
  """The keys of one layout; `block` and `scale` are relative to a block."""

  merges: Sequence[str]  # Each holds a convolution and a norm.
  stages: Sequence[str]
  block: Sequence[str]  # The convolution, the norm and the two dense layers.
  scale: str
  scale_axes: key_mapping.Shape
  norm: str
  head: str


TIMM_CONVNEXT = ConvNeXtKeys(
  ['stem', *(f'stages.{i}.downsample' for i in (1, 2, 3))],
  [f'stages.{i}.blocks' for i in range(4)],
  ['conv_dw', 'norm', 'mlp.fc1', 'mlp.fc2'],
  'gamma',
  (),
  'head.norm',
  'head.fc',
)
TORCHVISION_CONVNEXT = ConvNeXtKeys(
  [f'features.{i}' for i in (0, 2, 4, 6)],
  [f'features.{i}' for i in (1, 3, 5, 7)],
  [f'block.{i}' for i in (0, 2, 3, 5)],
  'layer_scale',
  (1, 1),
  'classifier.0',
  'classifier.2',
)


def build_convnext_mappings(
  keys: ConvNeXtKeys, depths: Sequence[int]
) -> WeightMappings:
  """Maps a ConvNeXt classifier with `depths` blocks in its stages."""
  mappings = map_layer_norm('convnext/norm', keys.norm)
  mappings |= map_linear('convnext/head', keys.head)
  for i, depth in enumerate(depths):
    stage, merge = f'convnext/stage_{i}', keys.merges[i]
    # The stem alone has its norm after its convolution.
    if i == 0:
      mappings |= _map_patch_convolution(f'{stage}/merge', f'{merge}.0', 4)
      mappings |= map_layer_norm(f'{stage}/norm', f'{merge}.1')
    else:
      mappings |= map_layer_norm(f'{stage}/norm', f'{merge}.0')
      mappings |= _map_patch_convolution(f'{stage}/merge', f'{merge}.1', 2)
    for j in range(depth):
      path, key = f'{stage}/block_{j}', f'{keys.stages[i]}.{j}'
      conv, norm, dense_1, dense_2 = (f'{key}.{name}' for name in keys.block)
      mappings |= {
        **key_mapping.map_conv(f'{path}/conv', conv),
        **map_layer_norm(f'{path}/norm', norm),
        **map_linear(f'{path}/dense_1', dense_1),
        **map_linear(f'{path}/dense_2', dense_2),
        f'{path}/scale': WeightMapping(
          [f'{key}.{keys.scale}'],
          np.ravel,
          lambda shape: (*shape, *keys.scale_axes),
        ),
      }
  return mappings
