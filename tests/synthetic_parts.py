"""Random weights in the layouts of the recipe's pretrained files.

The default sizes are those of the authors' networks.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

Shapes = dict[str, tuple[int, ...]]


def _expand_layers(prefix: str, shapes: Shapes) -> Shapes:
  """Returns a weight and a bias for each layer."""
  return {
    f'{prefix}{name}.{kind}': size
    for name, shape in shapes.items()
    for kind, size in (('weight', shape), ('bias', shape[:1]))
  }


def _write_weights(directory: Path, shapes: Shapes) -> str:
  rng = np.random.default_rng(0)

  def sample_values(key: str, shape: tuple[int, ...]) -> np.ndarray:
    noise = rng.standard_normal(shape, np.float32)
    if len(shape) > 1:
      return noise / math.sqrt(math.prod(shape[1:]))
    return noise / 10 + key.endswith('.weight')

  directory.mkdir(parents=True)
  safetensors.numpy.save_file(
    {key: sample_values(key, shape) for key, shape in shapes.items()},
    directory / 'model.safetensors',
  )
  return str(directory)


def write_siglip(
  directory: Path,
  width: int = 1152,
  num_layers: int = 27,
  num_heads: int = 16,
  mlp_width: int = 4304,
  patch_size: int = 16,
  grid: int = 16,
) -> str:
  """Writes a SigLIP2 NaFlex vision tower, as Transformers does."""
  outer = {
    'embeddings.patch_embedding': (width, 3 * patch_size**2),
    'post_layernorm': (width,),
  }
  block = {
    **{f'self_attn.{n}_proj': (width, width) for n in ('q', 'k', 'v', 'out')},
    'layer_norm1': (width,),
    'layer_norm2': (width,),
    'mlp.fc1': (mlp_width, width),
    'mlp.fc2': (width, mlp_width),
  }
  shapes = _expand_layers('vision_model.', outer)
  shapes['vision_model.embeddings.position_embedding.weight'] = (grid**2, width)
  for i in range(num_layers):
    shapes |= _expand_layers(f'vision_model.encoder.layers.{i}.', block)
  _write_weights(directory, shapes)
  config = {'vision_config': {'num_attention_heads': num_heads}}
  (directory / 'config.json').write_text(json.dumps(config))
  return str(directory)


def write_dino(
  directory: Path, width: int = 384, num_layers: int = 12, grid: int = 28
) -> str:
  """Writes a DINO with patches of 8 px, as timm does."""
  shapes = _expand_layers(
    '', {'patch_embed.proj': (width, 3, 8, 8), 'norm': (width,)}
  )
  shapes |= {'cls_token': (1, 1, width), 'pos_embed': (1, 1 + grid**2, width)}
  block = {
    'norm1': (width,),
    'attn.qkv': (3 * width, width),
    'attn.proj': (width, width),
    'norm2': (width,),
    'mlp.fc1': (4 * width, width),
    'mlp.fc2': (width, 4 * width),
  }
  for i in range(num_layers):
    shapes |= _expand_layers(f'blocks.{i}.', block)
  return _write_weights(directory, shapes)


def write_vgg(directory: Path) -> str:
  """Writes the convolutions of VGG16."""
  indices = 0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28
  widths = [3, 64, 64, 128, 128] + [256] * 3 + [512] * 6
  layers = {
    str(index): (widths[i + 1], widths[i], 3, 3)
    for i, index in enumerate(indices)
  }
  return _write_weights(directory, _expand_layers('features.', layers))


def write_convnext(
  directory: Path,
  widths: Sequence[int] = (96, 192, 384, 768),
  depths: Sequence[int] = (3, 3, 27, 3),
) -> str:
  """Writes a ConvNeXt classifier, as timm does."""
  outer = {
    'stem.0': (widths[0], 3, 4, 4),
    'stem.1': (widths[0],),
    'head.norm': (widths[-1],),
    'head.fc': (1000, widths[-1]),
  }
  shapes = _expand_layers('', outer)
  for i, (width, depth) in enumerate(zip(widths, depths, strict=True)):
    if i:
      merge = {'0': (widths[i - 1],), '1': (width, widths[i - 1], 2, 2)}
      shapes |= _expand_layers(f'stages.{i}.downsample.', merge)
    block = {
      'conv_dw': (width, 1, 7, 7),
      'norm': (width,),
      'mlp.fc1': (4 * width, width),
      'mlp.fc2': (width, 4 * width),
    }
    for j in range(depth):
      shapes |= _expand_layers(f'stages.{i}.blocks.{j}.', block)
      shapes[f'stages.{i}.blocks.{j}.gamma'] = (width,)
  return _write_weights(directory, shapes)
