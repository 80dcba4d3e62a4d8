"""Explicit maps from PyTorch keys to variable paths."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from official_bar.weights import state_dict_reader, variable_io

Shape = tuple[int, ...]


@dataclasses.dataclass
class WeightMapping:
  """Converts between one variable and its PyTorch tensors.

  Attributes:
    keys: The tensors' keys in the state dict.
    from_torch: Maps those tensors to the variable's value.
    get_torch_shape: Maps the variable's shape to the shape of each tensor.
    to_torch: Inverts `from_torch`, with the tensors concatenated on axis 0.
  """

  keys: Sequence[str]
  from_torch: Callable[..., np.ndarray] = lambda value: value
  get_torch_shape: Callable[[Shape], Shape] = lambda shape: shape
  to_torch: Callable[[np.ndarray], np.ndarray] = lambda value: value

  def permute_last_axis(self, order: np.ndarray) -> 'WeightMapping':
    """Returns this mapping, with the variable's last axis in `order`."""
    return dataclasses.replace(
      self,
      from_torch=lambda *tensors: self.from_torch(*tensors).take(order, -1),
      to_torch=lambda value: self.to_torch(value.take(np.argsort(order), -1)),
    )


WeightMappings = dict[str, WeightMapping]


def map_linear(path: str, *keys: str) -> WeightMappings:
  """Maps the dense layer `path` from the concatenated linear layers `keys`."""
  layer_count = len(keys)
  return {
    f'{path}/kernel': WeightMapping(
      [f'{key}.weight' for key in keys],
      # TensorFlow transposes several times as fast as NumPy copies a view.
      lambda *weights: tf.transpose(np.concatenate(weights)).numpy(),
      lambda shape: (shape[1] // layer_count, shape[0]),
      lambda kernel: tf.transpose(kernel).numpy(),
    ),
    f'{path}/bias': WeightMapping(
      [f'{key}.bias' for key in keys],
      lambda *biases: np.concatenate(biases),
      lambda shape: (shape[0] // layer_count,),
    ),
  }


def map_conv(path: str, key: str) -> WeightMappings:
  """Maps the convolution `path` from `key`, whose kernel is [out, in, H, W]."""
  return {
    f'{path}/kernel': WeightMapping(
      [f'{key}.weight'],
      lambda weight: weight.transpose(2, 3, 1, 0),
      lambda shape: (shape[3], shape[2], shape[0], shape[1]),
      lambda kernel: kernel.transpose(3, 2, 0, 1),
    ),
    f'{path}/bias': WeightMapping([f'{key}.bias']),
  }


def map_rms_norm(path: str, key: str) -> WeightMappings:
  return {f'{path}/scale': WeightMapping([f'{key}.weight'])}


def map_layer_norm(path: str, key: str) -> WeightMappings:
  return map_rms_norm(path, key) | {
    f'{path}/bias': WeightMapping([f'{key}.bias'])
  }


def map_timm_block(path: str, key: str) -> WeightMappings:
  """Maps the ViT block `path` from `key`, in timm's and the authors' layout."""
  return (
    map_layer_norm(f'{path}/norm_1', f'{key}.norm1')
    | map_linear(f'{path}/attention/qkv', f'{key}.attn.qkv')
    | map_linear(f'{path}/attention/out', f'{key}.attn.proj')
    | map_layer_norm(f'{path}/norm_2', f'{key}.norm2')
    | map_linear(f'{path}/mlp/dense_1', f'{key}.mlp.fc1')
    | map_linear(f'{path}/mlp/dense_2', f'{key}.mlp.fc2')
  )


def map_siglip_stack(
  path: str, layers: str, norm: str, num_layers: int
) -> WeightMappings:
  """Maps the ViT `path` from SigLIP's list of `layers` and its final `norm`."""
  mappings = map_layer_norm(f'{path}/norm', norm)
  for i in range(num_layers):
    block, key = f'{path}/block_{i}', f'{layers}.{i}'
    qkv = [f'{key}.self_attn.{part}_proj' for part in 'qkv']
    mappings |= (
      map_layer_norm(f'{block}/norm_1', f'{key}.layer_norm1')
      | map_linear(f'{block}/attention/qkv', *qkv)
      | map_linear(f'{block}/attention/out', f'{key}.self_attn.out_proj')
      | map_layer_norm(f'{block}/norm_2', f'{key}.layer_norm2')
      | map_linear(f'{block}/mlp/dense_1', f'{key}.mlp.fc1')
      | map_linear(f'{block}/mlp/dense_2', f'{key}.mlp.fc2')
    )
  return mappings


def check_tensors(
  mappings: WeightMappings,
  shapes: variable_io.Shapes,
  tensors: state_dict_reader.StateDict,
  unused_pattern: str,
) -> list[str]:
  """Checks that `tensors` are exactly what variables of `shapes` need.

  Args:
    mappings: The mapping of each variable.
    shapes: The shape of each variable.
    tensors: The state dict.
    unused_pattern: A regular expression for the keys that are ignored.

  Returns:
    The keys that match `unused_pattern` and are present.
  """
  expected: dict[str, Shape] = {
    key: mappings[path].get_torch_shape(tuple(shape))
    for path, shape in shapes.items()
    for key in mappings[path].keys
  }
  actual = {
    key: shape
    for key, shape in tensors.shapes.items()
    if key in expected or not re.fullmatch(unused_pattern, key)
  }
  variable_io.check_shapes(expected, actual, tensors.path)
  return sorted(tensors.keys() - actual.keys())


def from_torch_tensors(
  mapping: WeightMapping, tensors: Mapping[str, np.ndarray]
) -> np.ndarray:
  """Returns the value of the variable that `mapping` builds from `tensors`."""
  return np.ascontiguousarray(
    mapping.from_torch(*(tensors[key] for key in mapping.keys))
  )


def to_torch_tensors(
  mapping: WeightMapping, value: np.ndarray
) -> dict[str, np.ndarray]:
  """Inverts `from_torch_tensors` for the `value` of one variable."""
  parts = np.split(mapping.to_torch(value), len(mapping.keys))
  return dict(zip(mapping.keys, parts, strict=True))
