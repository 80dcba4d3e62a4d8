"""Exports a model for LiteRT, as a directory that runs without TensorFlow."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from official_bar.configs import models, quantization_resolver
from official_bar.configs.parsing import overrides as overrides_lib
from official_bar.configs.parsing import schema
from official_bar.export import standalone
from official_bar.utils import outputs
from official_bar.utils.errors import BarError
from official_bar.weights import model_directory

DTYPES = ('int8', 'float32', 'float16')
_NETWORKS = {'generator': ['generator'], 'tokenizer': ['decoder', 'encoder']}
# The only quantization for which LiteRT has fast kernels.
_INT8 = quantization_resolver.Precision(
  weights=quantization_resolver.Operand(8, granularity='per_channel'),
  inputs=quantization_resolver.Operand(8, granularity='per_token'),
)


def export_litert(
  source: model_directory.ModelDirectory,
  output_directory: Path,
  dtype: str = 'int8',
  overrides: Sequence[str] = (),
) -> None:
  """Writes the export.

  Args:
    source: The model. It must have a generator.
    output_directory: A new directory.
    dtype: The dtype of the dense kernels, one of `DTYPES`.
    overrides: For int8, changes to the quantization config, such as
      `generator.logits.prec=null`.
  """
  config = _build_config(source, dtype, overrides)
  with outputs.create_output(
    output_directory, is_directory=True, inputs=[source.path]
  ) as staged:
    from official_bar.inference.runtimes import litert_converter

    for part, names in _NETWORKS.items():
      if part_config := getattr(config, part):
        litert_converter.convert_networks(
          source,
          names,
          model_directory.get_litert_path(staged, part),
          'float32' if dtype == 'int8' else dtype,
          part_config.resolve_quantization(),
        )
    standalone.write_common_files(
      source, staged, config, f'LiteRT in {dtype}', {'dtype': dtype}
    )


def _build_config(
  source: model_directory.ModelDirectory, dtype: str, overrides: Sequence[str]
) -> models.Model:
  """Returns the export's config, whose quantization is what the files have."""
  if dtype not in DTYPES:
    raise BarError(
      f'dtype of a litert export must be one of {", ".join(DTYPES)}, got '
      f'{dtype!r}.'
    )
  if overrides and dtype != 'int8':
    raise BarError(f'Quantization overrides need dtype int8, got {dtype!r}.')
  parts = {'generator': source.generator_config}
  if source.config.tokenizer is not None:
    parts |= {'tokenizer': source.config.tokenizer}  # type: ignore[dict-item]
  changes = overrides_lib.unflatten(overrides_lib.parse_overrides(overrides))
  if unknown := changes.keys() - parts.keys():
    raise BarError(
      f'A quantization override must start with {" or ".join(parts)}, got '
      f'{min(unknown)}.'
    )
  trees = {
    part: {
      'quantization': _build_int8_tree(config, changes.get(part, {}))
      if dtype == 'int8'
      else 'inherit'
    }
    for part, config in parts.items()
  }
  return schema.replace(source.config, {**trees, 'runtime': 'litert'})


def _build_int8_tree(
  config: models.Generator | models.Tokenizer, changes: Any
) -> dict[str, Any]:
  """Returns `prec: 8`, then the model's quantization config, then `changes`."""
  model_tree = schema.to_dict(config).get('quantization', {})
  default = {} if 'fp_quant' in model_tree else {'prec': 8}
  merged = schema.merge(
    schema.merge(config, {'quantization': default | model_tree}),
    {'quantization': changes},
  )
  tree = schema.to_dict(merged)['quantization']
  # A layer with no int8 kernel stays in float if it only inherits `prec: 8`.
  explicit = schema.merge(
    schema.merge(merged, {'quantization': 'inherit'}),
    {'quantization': _select_non_dense_nodes(tree)},
  ).resolve_quantization()
  for site, value in schema.replace(merged, {}).resolve_quantization().items():
    if not _is_dense(site):
      value = explicit.get(site, quantization_resolver.Precision())
    elif value._replace(quant_type='fake_quant') == _INT8:
      continue
    if value.weights or value.inputs:
      block = '' if site.block is None else f' block {site.block}'
      raise BarError(
        f'LiteRT cannot run {site.stack}{block} {site.kind} with {value}. It '
        'supports float, and dense layers with prec=8 and default bounds: set '
        'prec to 8 or null there.'
      )
  return tree


def _is_dense(site: quantization_resolver.Site) -> bool:
  return site.kind not in ('embedding', 'conv') and 'attn_acts' not in site.kind


def _select_non_dense_nodes(node: dict[str, Any]) -> dict[str, Any]:
  """Returns the part of a tree that names layers with no int8 kernel."""
  selected = {}
  for name, value in node.items():
    if name in ('embedding', 'conv', 'attn_acts', 'index'):
      selected[name] = value
    elif name == 'blocks':
      selected[name] = list(map(_select_non_dense_nodes, value))
    elif isinstance(value, dict) and (child := _select_non_dense_nodes(value)):
      selected[name] = child
  return selected
