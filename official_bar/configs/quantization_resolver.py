"""Resolves each layer's precision from a `quantization` config tree.

A layer takes each value from the nearest node that sets it. Nodes are ranked
first by scope (its block, its stack, the top), then by kind
(`attention.dense_kqv`, `attention`, `dense`, any layer).
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from official_bar.utils.errors import BarError, format_list

Tree = Mapping[str, Any]  # From `schema.to_dict`, which omits `inherit`.

_ATTENTION = ['attention.dense_kqv', 'attention.dense_out']
_MLP = ['mlp_block.dense_1', 'mlp_block.dense_2']
_ATTENTION_OPERANDS = [
  f'attention.attn_acts.{name}' for name in ('q', 'k', 'v', 'probs')
]
# Each stack's kinds of layer: inside its blocks, and outside them.
_KINDS = {
  'backbone': (
    ['modulation', *_ATTENTION, *_ATTENTION_OPERANDS, *_MLP],
    ['dense', 'embedding'],
  ),
  'head': (
    ['modulation', *_MLP],
    ['dense', 'embedding', 'modulation', 'logits'],
  ),
  'encoder': ([*_ATTENTION, *_ATTENTION_OPERANDS, *_MLP], ['dense']),
  'decoder': ([*_ATTENTION, *_ATTENTION_OPERANDS, *_MLP], ['dense', 'conv']),
}
_BOUND_TERMS = (
  'fixed_bound',
  'mean_of_max_coeff',
  'stddev_coeff',
  'absdev_coeff',
  'cams_coeff',
)


class Site(NamedTuple):
  """A kind of layer, in one block of a stack or outside its blocks."""

  stack: str
  block: int | None
  kind: str


class FloatFormat(NamedTuple):
  exp_min: int
  exp_max: int
  sig_bits: int
  is_scaled: bool


@dataclasses.dataclass(frozen=True)
class Operand:
  """How one operand is quantized; see `quantization.Activation`."""

  prec: int | FloatFormat
  half_shift: bool = False
  input_distribution: str = 'symmetric'
  bounds: float | str = 'dynamic'
  granularity: str = 'per_tensor'
  clipping_coeff: float = 1.0
  initial_bound: float | None = None
  start_step: int = 1
  update_freq: int | None = 1
  reset_stats: bool = False
  ema_coeff: float | None = 0.1
  exclude_zeros: bool = False
  fixed_bound: float = 0.0
  mean_of_max_coeff: float = 0.0
  stddev_coeff: float = 0.0
  absdev_coeff: float = 0.0
  cams_coeff: float = 0.0
  cams_stddev_coeff: float = 0.0

  def __str__(self) -> str:
    changed = [
      f'{field.name}={getattr(self, field.name)}'
      for field in dataclasses.fields(self)[1:]
      if getattr(self, field.name) != field.default
      or field.name == 'granularity'
    ]
    name = f'int{self.prec}' if isinstance(self.prec, int) else self.prec
    return f'{name} ({", ".join(changed)})'


class Precision(NamedTuple):
  """The resolved formats of a site. None is floating point."""

  weights: Operand | None = None
  inputs: Operand | None = None
  quant_type: str = 'fake_quant'

  def __str__(self) -> str:
    parts = (
      f'weights {self.weights or "float"}',
      f'inputs {self.inputs or "float"}',
    )
    return ', '.join(parts) + ', aqt' * (self.quant_type == 'aqt')


def resolve_sites(
  tree: Tree, depths: Mapping[str, int]
) -> dict[Site, Precision]:
  """Returns every site's precision, and rejects keys that affect none.

  An empty tree gives no sites.

  Args:
    tree: A model's `quantization`.
    depths: The number of blocks in each of its stacks.
  """
  if not tree:
    return {}
  used_keys: set[str] = set()
  result = {}
  for stack, depth in depths.items():
    inside, outside = _KINDS[stack]
    for block, kinds in [*((i, inside) for i in range(depth)), (None, outside)]:
      for kind in kinds:
        site = Site(stack, block, kind)
        result[site] = _InheritanceResolver(
          tree, site, used_keys
        ).resolve_precision()
  if unused_keys := [
    key for key in _iterate_leaf_keys(tree) if key not in used_keys
  ]:
    raise BarError(
      f'These quantization keys act on no layer: {format_list(unused_keys)}. '
      'Check the block indices, the kinds of layer, and that prec and bounds '
      'are set where other keys need them.'
    )
  return result


def describe_sites(sites: Mapping[Site, Precision]) -> list[str]:
  """Returns a line for each kind of layer and range of equal blocks."""
  lines = []
  ordered = sorted(sites, key=lambda s: (s.stack, s.block is None, s.kind))
  for (stack, outside, kind, value), run in itertools.groupby(
    ordered, lambda s: (s.stack, s.block is None, s.kind, sites[s])
  ):
    first, *rest = (site.block for site in run)
    blocks = f' block {first}' if not rest else f' blocks {first}-{rest[-1]}'
    lines.append(f'{stack}{"" if outside else blocks} {kind}: {value}')
  return lines


def _iterate_leaf_keys(node: Tree, prefix: str = '') -> Iterator[str]:
  for name, value in node.items():
    if name == 'blocks':
      for block in value:
        yield from _iterate_leaf_keys(
          block, f'{prefix}blocks[{block["index"]}].'
        )
    elif isinstance(value, Mapping) and name != 'fp_quant':
      yield from _iterate_leaf_keys(value, f'{prefix}{name}.')
    elif name != 'index':
      yield prefix + name


class _InheritanceResolver:
  """Resolves one site from its ancestor nodes, and records the keys used."""

  def __init__(self, tree: Tree, site: Site, used_keys: set[str]):
    self._kind, self._used_keys = site.kind, used_keys
    stack = tree.get(site.stack, {})
    scopes = [('', tree), (f'{site.stack}.', stack)] + [
      (f'{site.stack}.blocks[{site.block}].', block)
      for block in stack.get('blocks', ())
      if block['index'] == site.block
    ]
    parts = site.kind.split('.')
    paths = [parts[:n] for n in range(len(parts) + 1)]
    if site.kind not in ('dense', 'embedding', 'conv', *_ATTENTION_OPERANDS):
      paths.insert(1, ['dense'])
    self._nodes = []  # (prefix, node), the farthest first.
    for (prefix, node), path in itertools.product(scopes, paths):
      for name in path:
        prefix, node = f'{prefix}{name}.', node.get(name, {})
      self._nodes += [
        (prefix, node),
        (f'{prefix}quant_act.', node.get('quant_act', {})),
      ]

  def _look_up(
    self, names: list[str], default: Any, for_inputs: bool = True
  ) -> Any:
    """Returns the nearest value of any of `names`; in a node, the last wins."""
    for prefix, node in self._nodes:
      for name in names:
        if name in node and (for_inputs or not prefix.endswith('quant_act.')):
          self._used_keys.add(prefix + name)
          default = node[name]
    return FloatFormat(**default) if isinstance(default, Mapping) else default

  def resolve_precision(self) -> Precision:
    weights = (
      None if self._kind in _ATTENTION_OPERANDS else self._resolve_weights()
    )
    inputs = None if self._kind == 'embedding' else self._resolve_inputs()
    if not (weights or inputs):
      return Precision()
    return Precision(
      weights, inputs, self._look_up(['quant_type'], 'fake_quant')
    )

  def _resolve_weights(self) -> Operand | None:
    prec = self._look_up(
      ['prec', 'fp_quant', 'weight_prec'], None, for_inputs=False
    )
    if prec is None:
      return None
    granularity = self._look_up(['weight_granularity'], 'per_channel')
    if self._kind == 'embedding' and granularity == 'per_channel':
      granularity = 'per_token'  # A table's outputs are its rows.
    return Operand(
      prec,
      isinstance(prec, int)
      and self._look_up(['half_shift'], False, for_inputs=False),
      granularity=granularity,
    )

  def _resolve_inputs(self) -> Operand | None:
    prec = self._look_up(['prec', 'fp_quant'], None)
    if prec is None:
      return None
    if self._kind.endswith('probs'):
      return Operand(prec, input_distribution='positive', bounds=1.0)
    values: dict[str, Any] = {}

    def inherit(*names: str) -> None:
      values.update({n: self._look_up([n], getattr(Operand, n)) for n in names})

    if isinstance(prec, int):
      inherit('input_distribution')
      if values['input_distribution'] == 'symmetric':
        inherit('half_shift')
    elif not prec.is_scaled:
      return Operand(prec)
    inherit('bounds')
    if values['bounds'] == 'dynamic':
      inherit('clipping_coeff')
    elif values['bounds'] == 'auto':
      inherit('initial_bound', 'start_step', 'update_freq', 'reset_stats')
      inherit('ema_coeff', 'exclude_zeros', *_BOUND_TERMS)
      if values['cams_coeff']:
        inherit('cams_stddev_coeff')
      if not any(values[term] for term in _BOUND_TERMS):
        values['mean_of_max_coeff'] = 1.0
    if isinstance(values['bounds'], str):
      values['granularity'] = self._resolve_granularity(values['bounds'])
    return Operand(prec, **values)

  def _resolve_granularity(self, bounds: str) -> str:
    allowed = ['per_token', 'per_tensor', 'per_channel'][bounds == 'auto' :]
    if (
      self._kind in _ATTENTION_OPERANDS
      and self._look_up(['quant_type'], None) == 'aqt'
    ):
      allowed = ['per_tensor']
    granularity = self._look_up(['granularity'], allowed[0])
    if granularity not in allowed:
      raise BarError(
        f'{self._kind} cannot have {granularity} {bounds} bounds under its '
        f'quant_type. Set its granularity to {" or ".join(allowed)}.'
      )
    return granularity
