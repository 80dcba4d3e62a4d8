"""Adapts a model's weights to another image size, or from RGBA to RGB.

The result is a start for training, and not an equivalent model.
"""

import numpy as np

from official_bar.configs import models
from official_bar.configs.parsing import schema
from official_bar.modeling import tokenizer, vit
from official_bar.weights import model_directory

Arrays = dict[str, np.ndarray]
_PATCHES = 'encoder/embedding/patches/kernel'
_POSITIONS = 'encoder/embedding/positions'


def resize_config(
  config: models.Model, image_size: int, channels: int
) -> models.Model:
  """Returns `config` with the same patch size, for other images.

  Args:
    config: A model whose generator's tokens are single cells.
    image_size: A multiple of the tokenizer's patch size.
    channels: Those of `config`, or 3.
  """
  assert config.tokenizer is not None
  grid_size = image_size // config.tokenizer.patch_size
  changes = {
    'generator': {'grid_size': grid_size},
    'tokenizer': {
      'image_size': image_size,
      'position_grid': grid_size,
      'channels': channels,
    },
  }
  return schema.replace(config, changes)


def resize_weights(
  source: model_directory.ModelDirectory, config: models.Model
) -> dict[str, Arrays]:
  """Returns each part of `source` for a `config` from `resize_config`."""
  old, new = source.tokenizer_config, config.tokenizer
  assert new is not None

  def read_resized(part: str, name: str) -> np.ndarray:
    array = source.read(part, name)
    if name.endswith('positions'):
      size = old.position_grid if name == _POSITIONS else old.grid_size
      return _resize_positions(array, size, new.grid_size)
    return array

  parts = {
    part: {name: read_resized(part, name) for name in source.get_shapes(part)}
    for part in model_directory.PARTS
  }
  if new.channels < old.channels:
    parts['tokenizer'] |= _remove_encoder_alpha(parts['tokenizer'], new)
    parts['tokenizer'] |= _remove_decoder_alpha(parts['tokenizer'])
  return parts


def _resize_positions(
  table: np.ndarray, old_size: int, new_size: int
) -> np.ndarray:
  """Interpolates the last `old_size`² rows of `table`, which are the cells."""
  prefix, cells = np.split(table, [len(table) - old_size**2])
  matrix = vit.build_resize_matrix(old_size, new_size)
  cells = cells.reshape(old_size, old_size, -1)
  cells = np.einsum('yh,xw,hwd->yxd', matrix, matrix, cells, optimize=True)
  return np.concatenate([prefix, cells.reshape(new_size**2, -1)])


def _remove_encoder_alpha(arrays: Arrays, config: models.Tokenizer) -> Arrays:
  """Moves an opaque alpha's constant term into the position embeddings."""
  kernel = arrays[_PATCHES].reshape(config.window, config.window, 4, -1)
  # Alpha is 1 inside the image, and 0 where a window is padded.
  alpha = tokenizer.build_window_matrix(config).sum(1)
  alpha = alpha.reshape(config.grid_size, config.window)
  term = np.einsum('yi,xj,ijd->yxd', alpha, alpha, kernel[:, :, 3])
  width = kernel.shape[-1]
  return {
    _PATCHES: kernel[:, :, :3].reshape(-1, width),
    _POSITIONS: arrays[_POSITIONS] + term.reshape(-1, width),
  }


def _remove_decoder_alpha(arrays: Arrays) -> Arrays:
  """Keeps the three mixtures of hidden channels that matter most to color."""
  conv = arrays['decoder/conv/kernel'][..., :3]  # [3, 3, hidden, color]
  basis = np.linalg.svd(np.moveaxis(conv, 2, 0).reshape(4, -1))[0][:, :3]
  result = {
    'decoder/conv/kernel': basis.T @ conv,
    'decoder/conv/bias': arrays['decoder/conv/bias'][:3],
  }
  for name in 'decoder/to_patches/kernel', 'decoder/to_patches/bias':
    mixed = arrays[name].reshape(-1, 4) @ basis
    result[name] = mixed.reshape(*arrays[name].shape[:-1], -1)
  return result
