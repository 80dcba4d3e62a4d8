"""Loads the pretrained networks of the tokenizer's losses and of the scores.

A spec is a Hugging Face repository, a directory or a file. The architecture is
inferred from the shapes of the weights.
"""

import json
import math
import re
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from official_bar.configs import models
from official_bar.configs.parsing import overrides, schema
from official_bar.modeling import layers, pretrained_vit
from official_bar.modeling.losses import convnext, vgg
from official_bar.utils import files, hub
from official_bar.utils.errors import BarError
from official_bar.weights import (
  key_mapping,
  pretrained_key_mappings,
  state_dict_reader,
  variable_io,
)

_WEIGHT_FILES = ('model.safetensors', 'pytorch_model.bin')
_SUFFIXES = ('.safetensors', '.bin', '.pt', '.pth')


class _PretrainedWeights:
  """The open files of one network."""

  def __init__(self, spec: str, kind: str):
    self.spec, self._kind = spec, kind
    path = files.expand_path(spec)
    self._directory: Path | None = None
    if path.is_file():
      self._directory = path.parent
    elif path.is_dir():
      paths = [path / name for name in _WEIGHT_FILES if (path / name).is_file()]
      if not paths:
        raise BarError(f'{path} holds no {" or ".join(_WEIGHT_FILES)}.')
      self._directory, path = path, paths[0]
    elif (
      re.fullmatch(r'\w[\w.-]*/[\w.-]+', spec) and path.suffix not in _SUFFIXES
    ):
      path = hub.download_file(spec, _WEIGHT_FILES[0])
    else:
      raise BarError(
        f'There is no {kind} at {spec!r}. Expected a file, a directory, '
        'or a Hugging Face name such as owner/model.'
      )
    self.tensors = state_dict_reader.open_state_dict(path)

  def read_config(self) -> dict[str, Any]:
    """Returns the vision config in `config.json`."""
    path = (
      self._directory / 'config.json'
      if self._directory
      else hub.download_file(self.spec, 'config.json')
    )
    try:
      values = json.loads(path.read_bytes())
      return dict(values.get('vision_config', values))
    except (OSError, ValueError, TypeError, AttributeError) as error:
      raise BarError(
        f'Cannot read {path} ({error}). {self._kind} needs the config.json '
        'that comes with its weights.'
      ) from error

  def get_dimension(self, key: str, axis: int = 0) -> int:
    """Returns the length of one axis of a tensor."""
    shape = self.tensors.shapes.get(key, ())
    if len(shape) <= axis:
      raise BarError(f'{self.spec} is not a {self._kind}; missing: {key}.')
    return shape[axis]

  def count_modules(self, prefix: str) -> int:
    """Returns how many numbered modules are under `prefix`."""
    matches = (
      re.match(rf'{re.escape(prefix)}\.(\d+)\.', k) for k in self.tensors
    )
    return len({match[1] for match in matches if match})

  def infer_vit_config(self, blocks: str, **options: Any) -> models.ViT:
    """Returns the config of the ViT whose blocks have the prefix `blocks`."""
    sizes = {
      'width': self.get_dimension(f'{blocks}.0.mlp.fc1.weight', 1),
      'mlp_width': self.get_dimension(f'{blocks}.0.mlp.fc1.weight'),
      'num_layers': self.count_modules(blocks),
    }
    try:
      return schema.build(models.ViT, sizes | options)
    except BarError as error:
      raise BarError(f'{self.spec}: {error}') from error

  def load_layer(
    self,
    build: Callable[[], variable_io.LayerT],
    mappings: key_mapping.WeightMappings,
    unused_pattern: str,
  ) -> variable_io.LayerT:
    """Returns the layer that `build` creates, with these weights."""
    shapes = variable_io.get_variable_shapes(build)
    key_mapping.check_tensors(mappings, shapes, self.tensors, unused_pattern)
    return variable_io.build_with_values(
      build,
      shapes,
      lambda path: key_mapping.from_torch_tensors(mappings[path], self.tensors),
      self.spec,
    )


def _parse_transformers_config(
  config: dict[str, Any], activation: str
) -> dict[str, Any]:
  """Reads a `config.json`, which may omit the defaults of its class."""
  activation = str(config.get('hidden_act', activation))
  return {
    'num_heads': config.get('num_attention_heads', 12),
    'epsilon': config.get('layer_norm_eps', 1e-6),
    'activation': activation.replace('pytorch_', ''),
  }


class Siglip:
  """A SigLIP or SigLIP2 vision tower, checked against a tokenizer's config.

  The tokenizer's encoder may be shallower, and then takes the first blocks.
  """

  def __init__(self, spec: str, tokenizer: models.Tokenizer):
    self._weights = weights = _PretrainedWeights(spec, 'SigLIP')
    # A tower that was saved by itself may lack the prefix.
    has_no_prefix = 'post_layernorm.weight' in weights.tensors
    self._root = root = '' if has_no_prefix else 'vision_model.'
    patches = f'{root}embeddings.patch_embedding.weight'
    weights.get_dimension(patches)  # Raises if the key is missing.
    self._kernel_shape = weights.tensors.shapes[patches]
    self._vit_config = weights.infer_vit_config(
      f'{root}encoder.layers',
      **_parse_transformers_config(weights.read_config(), 'gelu_pytorch_tanh'),
    )
    positions = weights.get_dimension(
      f'{root}embeddings.position_embedding.weight'
    )
    self._grid = math.isqrt(positions)
    self._patch_size = math.isqrt(math.prod(self._kernel_shape[1:]) // 3)
    depth = min(self._vit_config.num_layers, tokenizer.encoder.num_layers)
    sizes = {
      'patch_size': self._patch_size,
      'overlap': None,
      'position_grid': self._grid,
      'encoder': schema.to_dict(self._vit_config) | {'num_layers': depth},
    }
    check_tokenizer_config(tokenizer, sizes, spec)
    self._channels = tokenizer.channels

  def load_teacher(self) -> pretrained_vit.Teacher:
    return self._weights.load_layer(
      lambda: pretrained_vit.Teacher(
        self._vit_config, self._patch_size, self._grid
      ),
      self._build_mappings('teacher'),
      pretrained_key_mappings.UNUSED_IN_SIGLIP,
    )

  def initialize_encoder(self, encoder: layers.Layer) -> None:
    """Copies the tower into a tokenizer's encoder, all but `to_latents`."""
    if self._channels != 3:
      raise BarError(
        f'task.model.channels is {self._channels}, but SigLIP takes RGB. Set '
        'it to 3, or set task.pretrained.siglip to "" and task.frozen to [].'
      )
    mappings, tensors = self._build_mappings('encoder'), self._weights.tensors
    variables = {
      path: variable
      for path, variable in layers.get_named_weights(encoder).items()
      if path in mappings
    }
    shapes = {path: variable.shape for path, variable in variables.items()}
    key_mapping.check_tensors(mappings, shapes, tensors, unused_pattern='.*')
    for path, variable in variables.items():
      variable.assign(key_mapping.from_torch_tensors(mappings[path], tensors))

  def _build_mappings(self, path: str) -> key_mapping.WeightMappings:
    return pretrained_key_mappings.build_siglip_mappings(
      path, self._root, self._vit_config.num_layers, self._kernel_shape
    )


def check_tokenizer_config(
  tokenizer: models.Tokenizer, expected: dict[str, Any], source: object
) -> None:
  """Checks that `tokenizer` has the `expected` values of `source`."""
  actual = overrides.flatten(schema.to_dict(tokenizer))
  if required_overrides := [
    f'task.model.{key}={json.dumps(value)}'
    for key, value in overrides.flatten(expected).items()
    if value != actual[key]
  ]:
    raise BarError(
      f'{source} has another architecture. Set {" ".join(required_overrides)}'
    )


def load_dino(
  spec: str, image_size: int, remat: bool = False
) -> pretrained_vit.Dino:
  """Returns DINOv2 (Transformers' layout) or DINO (original or timm's).

  Args:
    spec: Where the weights are.
    image_size: The input size, to which the position embeddings are resized.
    remat: Whether the blocks use gradient checkpointing.
  """
  weights = _PretrainedWeights(spec, 'DINO or DINOv2')
  is_v2 = 'embeddings.cls_token' in weights.tensors
  keys = (
    pretrained_key_mappings.DINOV2 if is_v2 else pretrained_key_mappings.DINO
  )
  patch_size = weights.get_dimension(f'{keys.patches}.weight', 2)
  if image_size % patch_size:
    raise BarError(
      f'{spec} has patches of {patch_size} px, which do not divide images of '
      f'{image_size} px. Change task.losses.image_size.'
    )
  if is_v2:
    options = _parse_transformers_config(weights.read_config(), 'gelu')
  else:
    options = {
      'num_heads': weights.get_dimension(f'{keys.patches}.weight') // 64,
      'epsilon': 1e-6,
      'activation': 'gelu_tanh',  # As in the authors' discriminator.
    }
  vit_config = weights.infer_vit_config(
    keys.blocks, layer_scale=is_v2, **options
  )
  weights.get_dimension(keys.positions, 2)
  grid, table = image_size // patch_size, weights.tensors[keys.positions]
  return weights.load_layer(
    lambda: pretrained_vit.Dino(vit_config, patch_size, grid, remat),
    pretrained_key_mappings.build_dino_mappings(
      keys, vit_config, patch_size, grid, table
    ),
    unused_pattern=r'embeddings\.mask_token',
  )


def load_dinov2(spec: str) -> pretrained_vit.Dino:
  """Returns a float32 layer from pixels [B, 224, 224, 3] to features [B, D]."""
  with layers.compute_dtype_scope('float32'):
    return load_dino(spec, 224)


def load_vgg(spec: str) -> vgg.VGG:
  """Returns VGG16, from timm's or torchvision's weights."""
  return _PretrainedWeights(spec, 'VGG16').load_layer(
    vgg.VGG,
    pretrained_key_mappings.build_vgg16_mappings(),
    r'(classifier|pre_logits|head)\..*',
  )


def load_lpips() -> list[np.ndarray]:
  """Returns LPIPS 0.1's weight for each channel of each stage of VGG16."""
  file = resources.files(__package__) / 'lpips' / 'vgg.safetensors'
  stored = safetensors.numpy.load(file.read_bytes())
  return [stored[key].ravel() for key in sorted(stored)]


def load_convnext(spec: str) -> convnext.ConvNeXt:
  """Returns a ConvNeXt classifier, from timm's or torchvision's weights."""
  weights = _PretrainedWeights(spec, 'ConvNeXt classifier')
  keys = (
    pretrained_key_mappings.TORCHVISION_CONVNEXT
    if 'classifier.2.weight' in weights.tensors
    else pretrained_key_mappings.TIMM_CONVNEXT
  )
  widths = [
    weights.get_dimension(f'{stage}.0.{keys.scale}') for stage in keys.stages
  ]
  depths = [weights.count_modules(stage) for stage in keys.stages]
  num_classes = weights.get_dimension(f'{keys.head}.weight')
  return weights.load_layer(
    lambda: convnext.ConvNeXt(widths, depths, num_classes),
    pretrained_key_mappings.build_convnext_mappings(keys, depths),
    unused_pattern='',
  )
