"""Resolves `${a.b}` references with OmegaConf, without its custom resolvers."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from official_bar.configs.parsing import overrides
from official_bar.utils.errors import BarError, format_suggestion

_REFERENCE_PATTERN = re.compile(r'(\\*)\$\{(?:\s*([A-Za-z][\w.]*)\s*\})?')
_MAX_EXPANSION_FACTOR = 4096


def has_reference(value: Any) -> bool:
  return '${' in str(value)


def escape(value: Any) -> Any:
  """Escapes `${` in nested data, so that it is read back literally."""
  if isinstance(value, dict):
    return {key: escape(item) for key, item in value.items()}
  if isinstance(value, list):
    return [escape(item) for item in value]
  if isinstance(value, str):
    return re.sub(r'(\\*)\$\{', r'\1\1\\${', value)
  return value


def build_resolver(
  values: Mapping[str, Any], expressions: Mapping[str, Any]
) -> Callable[[str, Any], Any]:
  """Returns a function `resolve(key, value)` that replaces references.

  Args:
    values: The values that can be referenced, by dotted key.
    expressions: The keys among them, or groups of them, that have references.
  """
  import omegaconf  # It is slow to import, and few configs need it.

  counts = [len(_list_references(*item)) or 1 for item in expressions.items()]
  if math.prod(counts) > _MAX_EXPANSION_FACTOR:
    raise BarError(
      'Too many config values have several ${...}. Replace some with values.'
    )
  group_prefixes = tuple(f'{key}.' for key in expressions)
  literals = {
    key: escape(value)
    for key, value in values.items()
    if not key.startswith(group_prefixes)
  }
  namespace = overrides.unflatten({**literals, **expressions})

  def resolve(key: str, value: Any) -> Any:
    if isinstance(value, dict):
      return {name: resolve(key, item) for name, item in value.items()}
    if isinstance(value, list):
      return [resolve(key, item) for item in value]
    if not has_reference(value):
      return value
    for name in _list_references(key, value):
      if not any(f'{other}.'.startswith(f'{name}.') for other in values):
        hint = format_suggestion(name, values)
        raise BarError(f'{key} refers to {name}, which is not set.{hint}')
    try:
      root = omegaconf.OmegaConf.create({**namespace, '_': {'value': value}})
      resolved: Any = omegaconf.OmegaConf.to_container(root['_'], resolve=True)
    except (omegaconf.errors.OmegaConfBaseException, RecursionError) as error:
      cause = str(error).splitlines()[0]
      raise BarError(f'Cannot resolve {key} = {value}: {cause}') from error
    return resolved['value']

  return resolve


def _list_references(key: str, value: Any) -> list[str]:
  """Returns the keys that `value` references, and rejects any other `${`."""
  if isinstance(value, dict):
    value = list(value.values())
  if isinstance(value, list):
    return [name for item in value for name in _list_references(key, item)]
  matches = _REFERENCE_PATTERN.findall(str(value))
  names = [name for backslashes, name in matches if len(backslashes) % 2 == 0]
  if not all(names):
    raise BarError(
      f'{key}: ${{...}} must contain only a full config key; got {value!r}. '
      'Write \\${ for the literal characters.'
    )
  return names
