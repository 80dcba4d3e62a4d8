"""Exports a model in the authors' layout, by inverting the conversion."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from official_bar.configs import generator as generator_config
from official_bar.configs import models, settings
from official_bar.configs.parsing import overrides, schema, yaml_io
from official_bar.configs.upstream import key_mapping as config_key_mapping
from official_bar.modeling import backbone, conditioning
from official_bar.utils import outputs
from official_bar.utils.errors import BarError, format_list
from official_bar.weights import convert, key_mapping, model_directory

_MAX_CLASS_TOKENS = 100  # The spare rows of their `timesteps_embeddings`.
_UPSTREAM_TOKENIZER = models.Tokenizer()  # Their code hard-codes these sizes.
# What their tokenizer reads from its YAML file, or does not need to sample.
_CONFIGURABLE_KEYS = ('image_size', 'bits', 'align_')
_log = logging.getLogger(__name__)


def export_model(
  source: model_directory.ModelDirectory, output: Path, generator_only: bool
) -> None:
  """Writes the safetensors files, `config.yaml` and `class_names.txt`.

  Args:
    source: The model.
    output: A new directory.
    generator_only: Whether the tokenizer is left out.
  """
  config = source.config
  generator = source.generator_config if generator_only else config.generator
  tokenizer = None if generator_only else config.tokenizer
  if generator:
    _check_generator(generator)
  if tokenizer:
    _check_tokenizer(tokenizer)
  with outputs.create_output(
    output, is_directory=True, inputs=[source.path]
  ) as staged:
    if generator:
      mappings = convert.build_generator_mappings(generator)
      model_directory.write_weights(
        staged,
        'generator',
        _to_state_dict(source, 'generator', mappings)
        | _build_rope_tables(generator),
      )
      lines = (' '.join(name.split()) + '\n' for name in config.class_names)
      (staged / 'class_names.txt').write_text(
        ''.join(lines), 'utf-8', 'replace'
      )
    if tokenizer:
      mappings = convert.build_tokenizer_mappings(tokenizer)
      state_dict = _to_state_dict(source, 'tokenizer', mappings)
      model_directory.write_weights(staged, 'tokenizer', state_dict)
    text = yaml_io.dump(overrides.unflatten(_to_upstream_config(config)))
    (staged / 'config.yaml').write_text(text, 'utf-8')


def _check_generator(config: models.Generator) -> None:
  unsupported = {
    'generator.quantization': config.resolve_quantization(),
    'text conditioning': config.text_encoder,
    f'the classes {format_list(config.custom_classes)}': config.custom_classes,
    f'generator.num_class_tokens {config.num_class_tokens} (their maximum is '
    f'{_MAX_CLASS_TOKENS})': config.num_class_tokens > _MAX_CLASS_TOKENS,
  }
  if features := [name for name, is_used in unsupported.items() if is_used]:
    raise BarError(f"The authors' code cannot express {format_list(features)}.")
  if config.style_width:
    _log.warning(
      "The authors' code has no style vectors, so it will give other and less "
      'varied samples.'
    )


def _check_tokenizer(config: models.Tokenizer) -> None:
  changes = settings.diff_configs(
    schema.to_dict(config), schema.to_dict(_UPSTREAM_TOKENIZER)
  )
  if mismatches := [
    f'tokenizer.{key} {actual} (theirs is {expected})'
    for key, actual, expected in changes
    if not key.startswith(_CONFIGURABLE_KEYS)
  ]:
    raise BarError(
      f"The authors' code cannot express {format_list(mismatches, 20)}. Pass "
      '--generator_only to leave the tokenizer out.'
    )


def _to_state_dict(
  source: model_directory.ModelDirectory,
  part: str,
  mappings: key_mapping.WeightMappings,
) -> dict[str, np.ndarray]:
  state_dict: dict[str, np.ndarray] = {}
  for name in source.get_shapes(part):
    if conditioning.PATH_MARKER in name:
      continue  # The export computes as for a conditioning vector of zeros.
    value = source.read(part, name)
    state_dict |= key_mapping.to_torch_tensors(mappings[name], value)
  return state_dict


def _build_rope_tables(config: models.Generator) -> dict[str, np.ndarray]:
  """Returns the RoPE buffers that their blocks load instead of computing."""
  angles = backbone.compute_rope_angles(
    config.token_grid, config.width // config.num_heads
  )
  angles = np.pad(angles, [(config.num_class_tokens, 0), (0, 0)]).repeat(2, 1)
  return {
    f'blocks.{i}.attn.rope.freqs_{name}': table.astype(np.float32)
    for name, table in (('cos', np.cos(angles)), ('sin', np.sin(angles)))
    for i in range(config.num_layers)
  }


def _to_upstream_config(config: models.Model) -> dict[str, Any]:
  """Returns the architecture and sampling config under their dotted keys."""
  task, upstream = {}, dict[str, Any]()
  if generator := config.generator:
    allocation = list(config.sampling.get_allocation(generator.token_bits))
    task = {
      'model': schema.to_dict(generator),
      'preview_sampling': schema.to_dict(config.sampling)
      | {'tokens_allocation': allocation},
      'label_dropout': generator_config.GeneratorTask.label_dropout,
    }
    upstream['model.generator.image_seq_len'] = generator.grid_size**2
    upstream['model.generator.target_codebook_size'] = 2
  values = overrides.flatten({'task': task})
  upstream |= {
    upstream_key: values[key]
    for upstream_key, key in config_key_mapping.GENERATOR.items()
    if isinstance(key, str) and key in values
  }
  bits = (generator or config.tokenizer or _UPSTREAM_TOKENIZER).bits
  upstream['model.vq_model.token_size'] = bits
  upstream['model.vq_model.codebook_size'] = 2**bits
  if tokenizer := config.tokenizer:
    upstream['model.vq_model.vit_dec_patch_size'] = tokenizer.patch_size
    upstream['dataset.preprocessing.crop_size'] = tokenizer.image_size
  return upstream
