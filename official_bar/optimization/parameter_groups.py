"""Parameter groups: each variable's layer ID, learning rate scale and decay."""

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from official_bar.configs.optimization import check_layers
from official_bar.utils.errors import BarError, format_list


def get_variable_path(variable: tf.Variable) -> str:
  """Returns the variable's name, the same on every replica."""
  return re.sub(r'(/replica_\d+)?:\d+$', '', variable.name)


def index_by_path(variables: Sequence[tf.Variable]) -> dict[str, tf.Variable]:
  """Returns the variables by name, for state that is saved under it."""
  variables_by_path = {
    get_variable_path(variable): variable for variable in variables
  }
  if len(variables_by_path) < len(variables):
    counts = collections.Counter(map(get_variable_path, variables))
    duplicates = [path for path, count in counts.items() if count > 1]
    raise BarError(
      f'Several variables are named {format_list(duplicates)}; expected '
      'unique names, under which checkpoints store them.'
    )
  return variables_by_path


class Group(NamedTuple):
  layer_id: int
  scale: float
  decays: bool


@dataclasses.dataclass(frozen=True)
class Grouping:
  """The rules that put a variable into a group, by its name and rank.

  The first five fields are those of `configs.optimization.Grouped`.

  Attributes:
    include_in_weight_decay: Regular expressions of names that always decay.
    exclude_from_weight_decay: Regular expressions of names that otherwise
      do not.
    layer_prefixes: The model's name prefixes at each depth, which are the
      default for `vars_substr` and `layers_idx`. They may match nothing.
    no_weight_decay: The model's name substrings that get no weight decay.
    multipliers: A learning rate factor for the names under each prefix.
  """

  decay_filter: bool = False
  layer_decay: float | None = None
  layer_scales: Sequence[float] | None = None
  vars_substr: Sequence[str] | None = None
  layers_idx: Sequence[int] | None = None
  include_in_weight_decay: Sequence[str] | None = None
  exclude_from_weight_decay: Sequence[str] | None = None
  layer_prefixes: Sequence[Sequence[str]] = ()
  no_weight_decay: Sequence[str] = ()
  multipliers: Mapping[str, float] | None = None

  def __post_init__(self) -> None:
    for name, value in vars(self).items():
      if isinstance(value, str):  # It would be read letter by letter.
        raise BarError(f'{name} is the string {value!r}; expected a list.')
    check_layers(
      self.layer_decay, self.layer_scales, self.vars_substr, self.layers_idx
    )

  @property
  def last_layer_id(self) -> int:
    """The layer id of the variables that nothing matches."""
    if self.layers_idx:
      return max(self.layers_idx) + 1
    return len(self.layer_prefixes)

  def check(self, variables: Sequence[tf.Variable]) -> None:
    """Raises if a rule does not match the trained `variables`."""
    if self.layer_decay is not None and not self.last_layer_id:
      raise BarError(
        'layer_decay is set, but the model defines no layers. Set '
        'vars_substr and layers_idx.'
      )
    scales = self.layer_scales
    if scales is not None and len(scales) != self.last_layer_id + 1:
      raise BarError(
        f'layer_scales has {len(scales)} values; expected '
        f'{self.last_layer_id + 1}, '
        f'for the layer ids 0 to {self.last_layer_id}.'
      )
    paths = [get_variable_path(variable) for variable in variables]
    for name in (
      'vars_substr',
      'include_in_weight_decay',
      'exclude_from_weight_decay',
    ):
      for text in getattr(self, name) or ():
        pattern = re.escape(text) if name == 'vars_substr' else text
        try:
          matches = re.compile(pattern).search
        except (re.error, TypeError) as error:
          raise BarError(
            f'{text!r} in {name} is not a regular expression: {error}.'
          ) from None
        if not any(map(matches, paths)):
          raise BarError(
            f'{text!r} in {name} matches no trained variable. Their names '
            f'are {format_list(paths, 4)}.'
          )
    for path in paths:
      self._get_layer_id(path)

  def get_group(self, variable: tf.Variable) -> Group:
    path = get_variable_path(variable)
    layer_id = self._get_layer_id(path)
    scale = 1.0
    if self.layer_scales is not None:
      scale = self.layer_scales[layer_id]
    elif self.layer_decay is not None:
      scale = self.layer_decay ** (self.last_layer_id - layer_id)
    for prefix, factor in (self.multipliers or {}).items():
      if path.startswith(prefix):
        scale *= factor
    return Group(
      layer_id, scale, self._has_weight_decay(path, variable.shape.rank)
    )

  def _get_layer_id(self, path: str) -> int:
    if self.vars_substr and self.layers_idx:
      pairs = zip(self.vars_substr, self.layers_idx, strict=True)
      matched_layers = {i: text for text, i in pairs if text in path}
    else:
      layers = enumerate(self.layer_prefixes)
      matched_layers = {
        i: p for i, layer in layers for p in layer if path.startswith(p)
      }
    if len(matched_layers) > 1:
      matches = format_list(
        f'{text!r} (layer {i})' for i, text in matched_layers.items()
      )
      raise BarError(
        f'{path} matches more than one layer: {matches}. Lengthen the '
        "substrings, as in 'block_1/'."
      )
    return next(iter(matched_layers), self.last_layer_id)

  def _has_weight_decay(self, path: str, rank: int) -> bool:
    if any(re.search(p, path) for p in self.include_in_weight_decay or ()):
      return True
    if any(re.search(p, path) for p in self.exclude_from_weight_decay or ()):
      return False
    is_listed = any(text in path for text in self.no_weight_decay)
    is_exempt = rank <= 1 or path.endswith('bias') or is_listed
    return not (self.decay_filter and is_exempt)
