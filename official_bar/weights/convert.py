"""Converts the authors' state dicts into a model directory."""

import logging
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tf_keras

from official_bar.configs import models
from official_bar.configs.parsing import schema
from official_bar.configs.upstream import translator
from official_bar.modeling import generator, tokenizer
from official_bar.utils.errors import BarError, format_list
from official_bar.weights import (
  key_mapping,
  model_card,
  model_directory,
  provenance,
  state_dict_reader,
  variable_io,
)
from official_bar.weights.key_mapping import (
  WeightMapping,
  WeightMappings,
  map_layer_norm,
  map_linear,
  map_rms_norm,
)

_log = logging.getLogger(__name__)

# The authors' quantizer adds atanh(1 / 1.001), as float32 computes it, to every
# latent. Ours does not, so it goes into the bias.
LATENT_SHIFT = np.float32(3.800685)
# By width, in the released tokenizers. A wrong count would silently give noise.
_HEAD_COUNTS = {1152: 16, 1024: 16}

_UNUSED_IN_GENERATOR = r'blocks\.\d+\.attn\.rope\.freqs_(cos|sin)'
_UNUSED_IN_TOKENIZER = (
  r'encoder\.(siglip\.(encoder|post_layernorm|head)|frozen_\w+)\..*'
)


def write_generator(
  tensors: state_dict_reader.StateDict, config: models.Generator, output: Path
) -> None:
  """Writes the generator of `config` from `tensors` into `output`."""
  if 'decoder.class_embedding' in tensors:
    raise BarError(f'{tensors.path} is a tokenizer, not a generator.')
  values, _ = _convert_tensors(
    tensors,
    build_generator_mappings(config),
    lambda: generator.Generator(config),
    _UNUSED_IN_GENERATOR,
  )
  model_directory.write_weights(output, 'generator', values)


def write_tokenizer(
  tensors: state_dict_reader.StateDict, config: models.Tokenizer, output: Path
) -> None:
  """Writes the tokenizer in `tensors`, without its teacher, into `output`."""
  # The authors load their tokenizers with `strict=False`.
  values, unused = _convert_tensors(
    tensors,
    build_tokenizer_mappings(config),
    lambda: tokenizer.Tokenizer(config),
    '.*',
  )
  if unexpected := [
    k for k in unused if not re.fullmatch(_UNUSED_IN_TOKENIZER, k)
  ]:
    _log.warning(
      'The tokenizer does not need these keys of %s, which are left out: %s.',
      tensors.path,
      format_list(unexpected, 50),
    )
  model_directory.write_weights(output, 'tokenizer', values)


def _convert_tensors(
  tensors: state_dict_reader.StateDict,
  mappings: WeightMappings,
  build: Callable[[], tf_keras.Model],
  unused_pattern: str,
) -> tuple[dict[str, np.ndarray], list[str]]:
  """Returns the variables' values, and the keys that were not needed."""
  shapes = variable_io.get_variable_shapes(build)
  unused = key_mapping.check_tensors(mappings, shapes, tensors, unused_pattern)
  values = {
    path: key_mapping.from_torch_tensors(mappings[path], tensors)
    for path in shapes
  }
  return values, unused


def _get_rope_permutations(config: models.Generator) -> dict[str, np.ndarray]:
  """Returns the new order of the last axis, for a block's variables.

  The authors' RoPE rotates adjacent pairs, and ours rotates halves, which is
  faster. Queries and keys get the same order, so attention does not change.
  """
  indices = np.arange(3 * config.width).reshape(3, config.num_heads, -1)
  halves = np.argsort(indices[0, 0] % 2, kind='stable')
  indices[:2] = indices[:2, :, halves]
  return {
    'attention/qkv/kernel': indices.ravel(),
    'attention/qkv/bias': indices.ravel(),
    'q_norm/scale': halves,
    'k_norm/scale': halves,
  }


def build_generator_mappings(config: models.Generator) -> WeightMappings:
  """Returns the mapping of each variable of the generator of `config`."""
  prefix = config.num_class_tokens + 1

  def map_table(key: str, start: int, spare: int) -> WeightMapping:
    """Maps the rows from `start` of a table with `spare` unused rows."""
    return WeightMapping(
      [key],
      lambda rows: rows[0, start : start + rows.shape[1] - spare],
      lambda shape: (1, shape[0] + spare, shape[1]),
      lambda rows: np.pad(rows, [(start, spare - start), (0, 0)])[None],
    )

  def map_swiglu(path: str, key: str) -> WeightMappings:
    return (
      map_linear(f'{path}/modulation', f'{key}.adaLN_modulation.1')
      | map_linear(f'{path}/mlp/dense_1', f'{key}.mlp.w12')
      | map_linear(f'{path}/mlp/dense_2', f'{key}.mlp.w3')
    )

  mappings = {
    'backbone/input/start': map_table('cls_token', 0, 0),
    'backbone/input/own_positions': map_table('pos_embed', 0, 128 - prefix),
    'backbone/input/target_positions': map_table(
      'target_aware_pos_embed', prefix, 128
    ),
    'backbone/input/slot_positions': map_table(
      'timesteps_embeddings', 0, 101 - prefix
    ),
    'backbone/input/classes': WeightMapping(
      ['embeddings.weight'],
      lambda rows: rows[3:],
      lambda shape: (shape[0] + 3, shape[1]),
      lambda rows: np.pad(rows, [(3, 0), (0, 0)]),
    ),
    'backbone/input/embedding/table': WeightMapping(
      ['input_embeddings.weight']
    ),
    **map_linear('backbone/input/embedding/merge', 'input_merge'),
    **map_rms_norm('backbone/norm', 'norm'),
    **map_linear('backbone/to_condition', 'latent_condition_proj'),
    'head/ratio_embedding/frequencies': WeightMapping(['lm_head.t_embedder.W']),
    **map_linear('head/ratio_embedding/dense_1', 'lm_head.t_embedder.mlp.0'),
    **map_linear('head/ratio_embedding/dense_2', 'lm_head.t_embedder.mlp.2'),
    'head/embedding/table': WeightMapping(['lm_head.input_embed.weight']),
    **map_linear('head/embedding/merge', 'lm_head.input_proj'),
    **map_rms_norm('head/pre_norm', 'lm_head.ln_pre'),
    **map_linear(
      'head/modulation', 'lm_head.adaln_before_head.adaLN_modulation.1'
    ),
    **map_rms_norm('head/norm', 'lm_head.adaln_before_head.norm_final'),
    **map_linear('head/logits', 'lm_head.output_embed'),
  }
  orders = _get_rope_permutations(config)
  for i in range(config.num_layers):
    path, key = f'backbone/block_{i}', f'blocks.{i}'
    mappings |= (
      map_rms_norm(f'{path}/norm_1', f'{key}.norm1')
      | map_linear(f'{path}/attention/qkv', f'{key}.attn.qkv')
      | map_rms_norm(f'{path}/q_norm', f'{key}.attn.q_norm')
      | map_rms_norm(f'{path}/k_norm', f'{key}.attn.k_norm')
      | map_linear(f'{path}/attention/out', f'{key}.attn.proj')
      | map_rms_norm(f'{path}/norm_2', f'{key}.norm2')
      | map_swiglu(path, key)
    )
    for name, order in orders.items():
      mappings[f'{path}/{name}'] = mappings[f'{path}/{name}'].permute_last_axis(
        order
      )
  for i in range(config.head.num_layers):
    path, key = f'head/block_{i}', f'lm_head.transformer.{i}'
    mappings |= map_rms_norm(f'{path}/norm', f'{key}.in_ln') | map_swiglu(
      path, key
    )
  return mappings


def build_tokenizer_mappings(config: models.Tokenizer) -> WeightMappings:
  """Returns the mapping of each variable of the tokenizer of `config`."""
  embeddings = 'encoder.siglip.embeddings'
  mappings = {
    **map_linear('encoder/embedding/patches', f'{embeddings}.patch_embedding'),
    'encoder/embedding/positions': WeightMapping(
      [f'{embeddings}.position_embedding.weight']
    ),
    **key_mapping.map_siglip_stack(
      'encoder',
      'encoder.trainable_encoder.layers',
      'encoder.trainable_post_layernorm',
      config.encoder.num_layers,
    ),
    **map_linear('encoder/to_latents', 'quantize.in_proj'),
    'encoder/to_latents/bias': WeightMapping(
      ['quantize.in_proj.bias'],
      lambda bias: bias + LATENT_SHIFT,
      to_torch=lambda bias: bias - LATENT_SHIFT,
    ),
    **map_linear('decoder/from_codes', 'quantize.out_proj'),
    'decoder/class_token': WeightMapping(
      ['decoder.class_embedding'],
      lambda row: row[0],
      lambda shape: (1, *shape),
      lambda row: row[None],
    ),
    'decoder/positions': WeightMapping(['decoder.positional_embedding']),
    **map_layer_norm('decoder/pre_norm', 'decoder.ln_pre'),
    **map_layer_norm('decoder/norm', 'decoder.ln_post'),
    'decoder/to_patches/kernel': WeightMapping(
      ['decoder.ffn.0.weight'],
      lambda weight: weight[:, :, 0, 0].T,
      lambda shape: (shape[1], shape[0], 1, 1),
      lambda kernel: kernel.T[:, :, None, None],
    ),
    'decoder/to_patches/bias': WeightMapping(['decoder.ffn.0.bias']),
    **key_mapping.map_conv('decoder/conv', 'decoder.conv_out'),
  }
  for i in range(config.decoder.num_layers):
    mappings |= key_mapping.map_timm_block(
      f'decoder/block_{i}', f'decoder.transformer.{i}'
    )
  for i in range(0 if config.align_layer is None else 3):
    mappings |= map_linear(
      f'decoder/projector/dense_{i + 1}', f'decoder.clip_projector.{2 * i}'
    )
  return mappings


def infer_tokenizer_config(
  tensors: state_dict_reader.StateDict,
  encoder_heads: int | None = None,
  decoder_heads: int | None = None,
  align_layer: int | None = None,
) -> models.Tokenizer:
  """Returns the config of a tokenizer, inferred from its shapes.

  Args:
    tensors: Its state dict.
    encoder_heads: Needed unless the encoder has a released width.
    decoder_heads: Likewise.
    align_layer: The decoder block of the alignment loss; by default, 2.
  """
  if 'cls_token' in tensors:
    raise BarError(f'{tensors.path} is a generator, not a tokenizer.')

  def get_size(key: str, axis: int = 0) -> int:
    if len(tensors.shapes.get(key, ())) <= axis:
      raise BarError(f'{tensors.path} is not a BAR tokenizer; missing: {key}.')
    return tensors.shapes[key][axis]

  def infer_stack(key: str, num_heads: int | None) -> dict[str, Any]:
    matches = [re.match(rf'{key}\.(\d+)\.', name) for name in tensors]
    width, part = get_size(f'{key}.0.mlp.fc1.weight', 1), key.partition('.')[0]
    if not num_heads and width not in _HEAD_COUNTS:
      raise BarError(
        f'{tensors.path} does not show how many attention heads its {part} '
        f'has, and no released one is {width} wide. Pass --{part}_heads.'
      )
    return {
      'width': width,
      'mlp_width': get_size(f'{key}.0.mlp.fc1.weight'),
      'num_layers': 1 + max(int(match[1]) for match in matches if match),
      'num_heads': num_heads or _HEAD_COUNTS[width],
    }

  patch_size = math.isqrt(get_size('decoder.ffn.0.weight') // 3)
  decoder = infer_stack('decoder.transformer', decoder_heads)
  positions = get_size('encoder.siglip.embeddings.position_embedding.weight')
  values = {
    'image_size': patch_size
    * math.isqrt(get_size('decoder.positional_embedding')),
    'patch_size': patch_size,
    'bits': get_size('quantize.in_proj.weight'),
    'position_grid': math.isqrt(positions),
    'encoder': infer_stack('encoder.trainable_encoder.layers', encoder_heads),
    'decoder': decoder,
    'align_layer': align_layer,
  }
  # A tokenizer that was trained without the alignment term has no projector.
  projector = 'decoder.clip_projector.0.weight'
  if projector in tensors or align_layer is not None:
    values['align_width'] = get_size(projector)
    if align_layer is None:
      values['align_layer'] = min(2, decoder['num_layers'] - 1)
  try:
    return schema.build(models.Tokenizer, values)
  except BarError as error:
    raise BarError(
      f'{tensors.path}: {error} Are --encoder_heads and --decoder_heads right?'
    ) from error


def write_model(
  output: Path,
  config: models.Model,
  generator_file: state_dict_reader.StateDict | None,
  tokenizer_file: state_dict_reader.StateDict | None,
) -> None:
  """Writes a model directory.

  Args:
    output: The directory.
    config: The model's config.
    generator_file: The generator's state dict, or None to skip it.
    tokenizer_file: Likewise.
  """
  if generator_file is not None and config.generator is not None:
    write_generator(generator_file, config.generator, output)
  if tokenizer_file is not None and config.tokenizer is not None:
    write_tokenizer(tokenizer_file, config.tokenizer, output)
  model_directory.write_config(output, config)


def build_model_config(
  generator_config_file: str | None,
  class_names: list[str] | None,
  tokenizer_file: state_dict_reader.StateDict | None,
  **tokenizer_options: int,
) -> models.Model:
  """Returns the config of a converted model.

  Args:
    generator_config_file: The authors' YAML file, if there is a generator.
    class_names: None numbers the classes.
    tokenizer_file: The tokenizer's state dict, if there is one.
    **tokenizer_options: As in `infer_tokenizer_config`.
  """
  values: dict[str, Any] = {}
  if generator_config_file:
    config, sampling = translator.read_generator_config(generator_config_file)
    if class_names is None:
      class_names = [str(label) for label in range(config.num_classes or 0)]
    values['class_names'] = class_names
    values['generator'] = schema.to_dict(config)
    values['sampling'] = schema.to_dict(sampling)
  if tokenizer_file is not None:
    values['tokenizer'] = schema.to_dict(
      infer_tokenizer_config(tokenizer_file, **tokenizer_options)
    )
  return schema.build(models.Model, values)


def write_model_card(directory: Path) -> None:
  """Writes the card of a model whose source files have unknown terms."""
  terms = 'Those of the converted files apply. If they are the released ones:'
  history = provenance.Provenance(
    records=[provenance.Record(action='convert')],
    terms=[terms, *provenance.RELEASED_TERMS],
  )
  model_card.write_model_card(directory, history)
