"""Converts one value to the type of its field, and describes types."""

import contextlib
import dataclasses
import decimal
import functools
import os
import re
import reprlib
import types
import typing
from typing import Annotated, Any, Literal, NoReturn

# pydantic's validators, without the 0.1 s that importing pydantic takes.
import pydantic_core

from official_bar.configs.parsing import yaml_io
from official_bar.utils.errors import BarError

_TYPE_DESCRIPTIONS = {
  int: 'an integer',
  float: 'a number',
  bool: 'true or false',
  str: 'a string',
  types.NoneType: 'null',
}
_BOUND_OPERATORS = {'ge': '>=', 'gt': '>', 'le': '<=', 'lt': '<'}


def get_union_members(hint: Any) -> tuple[Any, ...]:
  """Returns the members of a union type, or else the type itself."""
  is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
  return typing.get_args(hint) if is_union else (hint,)


def get_literal_values(hint: Any) -> list[Any]:
  """Returns the values of the `Literal` members of a type."""
  return [
    value
    for member in get_union_members(hint)
    if typing.get_origin(member) is Literal
    for value in typing.get_args(member)
  ]


def describe_type(hint: Any) -> str:
  """Returns the valid values of a type, in words."""
  origin, args = typing.get_origin(hint), typing.get_args(hint)
  if origin is Annotated:
    bounds = [
      f'{operator} {getattr(constraint, name)}'
      for constraint in args[1:]
      for name, operator in _BOUND_OPERATORS.items()
      if hasattr(constraint, name)
    ]
    return f'{describe_type(args[0])} {" and ".join(bounds)}'.strip()
  if origin is Literal:
    return ', '.join(map(yaml_io.format_scalar, args))
  if origin is list:
    return f'a list, each {describe_type(args[0])}'
  if len(get_union_members(hint)) > 1:
    return ', or '.join(map(describe_type, args))
  return _TYPE_DESCRIPTIONS.get(hint, 'a group of keys')


def raise_type_error(hint: Any, value: Any, key: str) -> NoReturn:
  """Reports that `value`, given for `key`, is not of type `hint`."""
  prefix = 'one of ' if typing.get_origin(hint) is Literal else ''
  actual = 'null' if value is None else reprlib.repr(value)
  raise BarError(f'{key} must be {prefix}{describe_type(hint)}; got {actual}.')


def convert(hint: Any, value: Any, key: str) -> Any:
  """Returns a scalar, or its string form, as a value of a field's type.

  Args:
    hint: The field's type annotation.
    value: The value to convert.
    key: The field's dotted key, for error messages.
  """
  value = to_builtin(value)
  if not isinstance(value, str | int | float | None):
    raise_type_error(hint, value, key)
  # Converting from a string keeps true from being a number, and lets digits be
  # a name.
  text = yaml_io.format_scalar(value)
  for choice in get_literal_values(hint):
    if yaml_io.format_scalar(choice).lower() == text.lower():
      return choice
  members = get_union_members(hint)
  if types.NoneType in members and value in (None, 'None', 'none', ''):
    return None
  for member in members:
    base = member.__origin__ if hasattr(member, '__metadata__') else member
    if value is not None and base in (int, float, bool, str):
      with contextlib.suppress(ValueError):
        return _build_validator(base, member).validate_python(
          _expand_integer(text) if base is int else text
        )
  raise_type_error(hint, value, key)


def to_builtin(value: Any) -> Any:
  """Converts a path or a NumPy value to a built-in type."""
  if isinstance(value, os.PathLike):
    return os.fspath(value)
  return value.tolist() if hasattr(value, 'tolist') else value


def _expand_integer(text: str) -> str:
  """Returns the digits of an integer in scientific notation, such as 1.5e4."""
  if re.search(r'\.\d{3}$', text):
    raise ValueError('250.000 may mean 250 or 250000.')
  if re.fullmatch(r'\d+(\.\d*)?[eE]\+?\d\d?', text):
    return format(decimal.Decimal(text), 'f')
  return text


@functools.cache
def _build_validator(base: type, hint: Any) -> pydantic_core.SchemaValidator:
  """Returns a validator of `base` with the constraints that `hint` carries."""
  core_schema: Any = {'type': base.__name__}
  # The fields of `annotated_types.Ge` and the like are keys of a core schema.
  for constraint in getattr(hint, '__metadata__', ()):
    core_schema |= dataclasses.asdict(constraint)
  return pydantic_core.SchemaValidator(core_schema, {'allow_inf_nan': False})
