"""Parses config files and overrides into flat mappings with dotted keys."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from official_bar.configs.parsing import scalars, yaml_io
from official_bar.utils import files
from official_bar.utils.errors import BarError

FlatConfig = dict[str, Any]
# A `KEY=VALUE` string, or a mapping with nested or dotted keys.
Override = str | Mapping[str, Any]
Overrides = Override | Iterable[Override] | None

_KEY_PATTERN = r'[A-Za-z_][\w.\[\]]*\s*='
# A value extends to the next key, so it may contain commas, braces and spaces.
_ASSIGNMENT_PATTERN = re.compile(
  rf"""({_KEY_PATTERN}(?:\s*'[^']*'|\s*"[^"]*"|.*?))"""
  rf"""(?:[,\s]+(?={_KEY_PATTERN})|,?$)""",
  re.DOTALL,
)
_YAML_VALUE_PATTERN = re.compile(
  r"""null|\[.*\]|\{.*:.*\}|'.*'|".*\"""", re.DOTALL
)


def read_file(path: files.PathLike) -> FlatConfig:
  """Returns the values of a YAML file by dotted key."""
  return flatten(yaml_io.read(path))


def parse_overrides(overrides: Overrides) -> FlatConfig:
  """Returns overrides by dotted key. The last value of a key wins.

  Args:
    overrides: A `KEY=VALUE` string, a mapping of typed values with nested or
      dotted keys, or a sequence of either. The result is also accepted.
  """
  if isinstance(overrides, str | Mapping):
    overrides = [overrides]
  if not isinstance(overrides, Iterable | None):
    overrides = [overrides]  # Rejected below.
  flat: FlatConfig = {}
  for item in overrides or ():
    if isinstance(item, Mapping):
      flat |= flatten(item)
    elif isinstance(item, str):
      flat |= _flatten_items([_parse_assignment(item)])
    else:
      raise BarError(
        f'An override must be a KEY=VALUE string or a mapping; got {item!r}.'
      )
  return flat


def parse_params_override(text: str) -> FlatConfig:
  """Parses `a=1,b=2`, YAML or JSON text, or the path of such a file."""
  text = text.strip()
  if not text:
    return {}
  if re.match(_KEY_PATTERN, text):
    assignments = _ASSIGNMENT_PATTERN.findall(text)
    return _flatten_items(map(_parse_assignment, assignments))
  if not re.search(r'^\{|:\s', text):
    return read_file(text)
  values = yaml_io.parse(text, '--params_override')
  if not isinstance(values, dict):
    raise BarError(
      f'--params_override must be `a=1,b=2` or a mapping; got {text!r}.'
    )
  return flatten(values)


def flatten(values: Mapping[str, Any]) -> FlatConfig:
  """Returns the leaves of nested mappings by their dotted keys."""
  return _flatten_items(values.items())


def unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
  """Returns the nested mappings that `flatten` turns into `flat`."""
  nested: dict[str, Any] = {}
  # Shortest first, so that a value precedes any key beneath it.
  for key in sorted(flat, key=lambda key: key.count('.')):
    *parents, name = key.split('.')
    group = nested
    for parent in parents:
      group = group.setdefault(parent, {})
      if not isinstance(group, dict):
        raise BarError(f'Both {parent} and {key} are set. Remove one.')
    group[name] = {} if flat[key] == {} else flat[key]
  return nested


def _flatten_items(
  items: Iterable[tuple[Any, Any]], prefix: str = ''
) -> FlatConfig:
  flat: FlatConfig = {}
  for name, value in items:
    key = f'{prefix}{name}'
    if isinstance(value, Mapping) and value:
      leaves = _flatten_items(value.items(), f'{key}.')
    else:
      leaves = {key: scalars.to_builtin(value)}
    if duplicates := flat.keys() & leaves.keys():
      raise BarError(f'{min(duplicates)} is given twice. Remove one.')
    flat |= leaves
  return flat


def _parse_assignment(argument: str) -> tuple[str, Any]:
  key, separator, text = (part.strip() for part in argument.partition('='))
  if not (key and separator):
    raise BarError(f'{argument!r} is not KEY=VALUE. Put no space around `=`.')
  # Any other value stays a string as typed, even a glob or one with a `#`.
  if _YAML_VALUE_PATTERN.fullmatch(text):
    return key, yaml_io.parse(text, key)
  return key, text
