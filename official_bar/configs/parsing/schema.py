"""Converts between plain data and validated, locked configs.

Importing Model Garden imports TensorFlow, so this module does not: a model's
config must load in the runtimes that have neither.
"""

import copy
import dataclasses
import functools
import inspect
import logging
import sys
import typing
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NoReturn, Self, TypeVar

from official_bar.configs.parsing import scalars, yaml_io
from official_bar.utils import files
from official_bar.utils.errors import BarError, format_list, format_suggestion

_log = logging.getLogger(__name__)

ConfigT = TypeVar('ConfigT')

_LOCKED_MESSAGE = 'The Config has been locked. No change is allowed.'


@dataclasses.dataclass
class Config:
  """A typed config with the methods of Model Garden's `hyperparams.Config`.

  Model Garden's methods check no types, drop some keys and lock only one level.
  To extend one of its classes, list this one first among the bases. A subclass
  validates the relations between its fields in a `check` method.
  """

  # Attributes that are not fields. `Experiment` sets `experiment` on its parts.
  RESERVED_ATTR: ClassVar = ('_locked', '_restrictions', 'experiment')
  # The types of the inherited fields that only Model Garden's driver reads.
  MODEL_GARDEN_DRIVER_FIELDS: ClassVar[Mapping[str, Any]] = {}

  default_params: dataclasses.InitVar[Mapping[str, Any] | None] = None
  restrictions: dataclasses.InitVar[list[str] | None] = None

  def __post_init__(self, default_params: Any, restrictions: Any) -> None:
    vars(self).update(_locked=False, _restrictions=restrictions or [])
    if default_params:
      self.override(default_params)

  def __setattr__(self, name: str, value: Any) -> None:
    if name in self.RESERVED_ATTR:
      vars(self)[name] = value
    else:
      self._check_unlocked()
      self._set(name, value)

  def __contains__(self, name: str) -> bool:
    return name in vars(self)

  def override(self, override_params: Any, is_strict: bool = True) -> None:
    """Sets fields from nested values, converted to the fields' types.

    Args:
      override_params: A mapping or a config.
      is_strict: Accepted for Model Garden. An unknown key is always an error,
        since nothing would read it.
    """
    self._check_unlocked()
    if hasattr(override_params, 'as_dict'):
      override_params = override_params.as_dict()
    if override_params:
      _update_fields(self, override_params)

  def replace(self, **values: Any) -> Self:
    """Returns an unlocked copy with `values` applied."""
    return _update_fields(_set_locked(copy.deepcopy(self), False), values)

  def validate(self) -> None:
    """Checks every value, however it was set, and the rules between them."""
    _run_checks(_update_fields(self, {}), '')
    if restrictions := vars(self)['_restrictions']:
      from official.modeling import hyperparams

      hyperparams.ParamsDict(self.as_dict(), restrictions).validate()

  def lock(self) -> None:
    """Validates the config, and makes it immutable at every depth."""
    self.validate()
    _set_locked(self, True)

  def as_dict(self) -> dict[str, Any]:
    """Returns all values as plain data, with Model Garden's own fields."""
    names = get_active_fields(self) if _is_one_of(type(self)) else vars(self)
    return {
      name: _export_value(vars(self)[name], lambda group: group.as_dict())
      for name in names
      if name not in self.RESERVED_ATTR
    }

  def _check_unlocked(self) -> None:
    if vars(self).get('_locked'):
      raise ValueError(_LOCKED_MESSAGE)

  def _set(self, name: str, value: Any) -> None:
    """Stores a copy of `value`. Model Garden's overrides call this too."""
    items = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, Mapping) for item in items) and (
      hint := _get_type_hints(typing.cast(type, type(self))).get(name)
    ):
      vars(self)[name] = _convert_value(hint, value, vars(self).get(name), name)
    else:
      vars(self)[name] = copy.deepcopy(value)


def build(cls: type[ConfigT], values: Mapping[str, Any]) -> ConfigT:
  """Returns a validated, locked `cls` with `values` over its defaults."""
  return replace(_get_defaults(typing.cast(type, cls)), values)


def replace(config: ConfigT, values: Mapping[str, Any]) -> ConfigT:
  """Returns a validated, locked copy of `config` with nested `values`."""
  config = merge(config, values)
  _run_checks(config, '')
  return config


def merge(config: ConfigT, values: Mapping[str, Any]) -> ConfigT:
  """Like `replace`, but skips the `check` methods, for intermediate steps."""
  return _set_locked(_update_fields(copy.deepcopy(config), values), True)


def to_dict(config: Any) -> dict[str, Any]:
  """Returns the active fields as plain data, except those set to `inherit`."""
  values = {}
  for name, hint in get_active_fields(config).items():
    value = _export_value(getattr(config, name), to_dict)
    inherits = value == 'inherit' and value in scalars.get_literal_values(hint)
    if value != {} and not inherits:
      values[name] = value
  return values


def to_yaml(config: Any) -> str:
  return yaml_io.dump(to_dict(config))


def read_yaml(path: files.PathLike) -> dict[str, Any]:
  return yaml_io.read(path)


def get_active_fields(config: Any) -> dict[str, Any]:
  """Returns the type of each field that has an effect in `config`."""
  hints = get_declared_fields(config.__class__)
  if _is_one_of(config.__class__):
    return {
      name: hints[name] for name in hints if name in ('type', config.type)
    }
  return hints


@functools.cache
def get_declared_fields(cls: type) -> dict[str, Any]:
  """Returns the types of the fields that are declared outside Model Garden."""
  names = ['type'] if _is_one_of(cls) else []
  for base in get_project_bases(cls):
    names += inspect.get_annotations(base)
  hints, defaults = _get_type_hints(cls), vars(_get_defaults(cls))
  return {name: hints[name] for name in names if name in defaults}


def get_project_bases(cls: type) -> list[type]:
  """Returns `cls` and its bases outside Model Garden, the most basic first."""
  return [
    base
    for base in reversed(cls.__mro__[:-1])
    if base is not Config and not base.__module__.startswith('official.')
  ]


def get_config_class(hint: Any) -> Any:
  """Returns the config class that a field of type `hint` can hold, or None."""
  return next(filter(_is_config_class, scalars.get_union_members(hint)), None)


class _LockedList(list):
  """An immutable list that compares and prints like any other."""

  def _raise_locked(self, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(_LOCKED_MESSAGE)

  append = clear = extend = insert = pop = remove = _raise_locked
  reverse = sort = __setitem__ = __delitem__ = _raise_locked
  __iadd__ = __imul__ = _raise_locked

  def __reduce__(self) -> tuple[Any, ...]:
    return list, (list(self),)


def _get_model_garden_class(name: str) -> Any:
  """Returns a class of `hyperparams`, or None if that is not imported."""
  return getattr(sys.modules.get('official.modeling.hyperparams'), name, None)


def _is_config_class(cls: Any) -> bool:
  bases = getattr(cls, '__mro__', ())
  return Config in bases or _get_model_garden_class('Config') in bases


def _is_one_of(cls: type) -> bool:
  return _get_model_garden_class('OneOfConfig') in cls.__mro__


@functools.cache
def _get_type_hints(cls: Any) -> dict[str, Any]:
  return typing.get_type_hints(cls, include_extras=True)


@functools.cache
def _get_defaults(cls: Any) -> Any:
  """Returns a shared default instance of `cls`, which must not be changed."""
  return cls()


def _export_value(value: Any, export_config: Any) -> Any:
  if _is_config_class(type(value)):
    return export_config(value)
  if isinstance(value, list | tuple):
    return [_export_value(item, export_config) for item in value]
  return value


def _set_locked(config: ConfigT, locked: bool) -> ConfigT:
  state = vars(config)
  for name in get_active_fields(config):
    if isinstance(state[name], list):
      state[name] = (_LockedList if locked else list)(state[name])
  for _, group in _iterate_groups(config):
    _set_locked(group, locked)
  state['_locked'] = locked  # Model Garden's classes read the same attribute.
  return config


def _update_fields(
  config: ConfigT, values: Mapping[str, Any], prefix: str = ''
) -> ConfigT:
  """Writes `values` into `config`, and converts every field to its type."""
  if _is_one_of(type(config)):
    _select_branch(config, values, prefix)
  driver_fields = getattr(config, 'MODEL_GARDEN_DRIVER_FIELDS', {})
  hints, state = get_active_fields(config) | driver_fields, vars(config)
  # Attribute assignment validates nothing, so current values are checked too.
  current = {k: v for k, v in state.items() if k not in Config.RESERVED_ATTR}
  for name, value in (current | dict(values)).items():
    if name not in hints:
      _check_inactive_key(config, str(name), value, prefix)
      continue
    if hints[name] is str and name in values and value in (None, 'None'):
      value = ''  # An empty string disables a string option.
    state[name] = _convert_value(hints[name], value, state[name], prefix + name)
  return config


def _convert_value(hint: Any, value: Any, current: Any, key: str) -> Any:
  """Returns `value` as type `hint`. A mapping updates the `current` config."""
  if cls := get_config_class(hint):
    if isinstance(value, cls):
      group = value if value is current else copy.deepcopy(value)
      return _update_fields(group, {}, f'{key}.')
    # Model Garden's classes turn an assigned dict into its base class.
    if type(value) is _get_model_garden_class('Config'):
      value = value.as_dict()
    if isinstance(value, Mapping):
      if not isinstance(current, cls):
        current = copy.deepcopy(_get_defaults(cls))
      return _update_fields(current, value, f'{key}.')
  for member in scalars.get_union_members(hint):
    if typing.get_origin(member) is list and isinstance(value, list | tuple):
      (item_hint,) = typing.get_args(member)
      return (_LockedList if type(current) is _LockedList else list)(
        _convert_value(item_hint, item, None, f'{key}[{index}]')
        for index, item in enumerate(value)
      )
  return scalars.convert(hint, value, key)


def _select_branch(config: Any, values: Mapping[str, Any], prefix: str) -> None:
  """Sets a one-of's `type`. The new branch keeps the values of the old one."""
  cls, state = config.__class__, vars(config)
  hints, defaults = get_declared_fields(cls), _get_defaults(cls)
  old_type, new_type = (
    scalars.convert(hints['type'], name, f'{prefix}type')
    for name in (config.type, values.get('type', config.type))
  )
  branch_values = values.get(new_type, {})
  if new_type != old_type and isinstance(branch_values, Mapping):
    _copy_shared_fields(
      state[old_type], state[new_type], branch_values, prefix + new_type
    )
    state[old_type] = copy.deepcopy(getattr(defaults, old_type))
  state['type'] = new_type
  for name in hints.keys() - {'type', new_type}:
    if name in values or state[name] != getattr(defaults, name):
      raise BarError(
        f'{prefix}{name} has no effect while {prefix}type is {new_type}. Set '
        f'type to {name}, or move its values under {new_type}.'
      )


def _copy_shared_fields(
  source: Any, target: Any, overrides: Mapping[str, Any], key: str
) -> None:
  """Copies the fields that mean the same in both branches of a one-of."""
  source_defaults = _get_defaults(source.__class__)
  target_defaults = _get_defaults(target.__class__)
  for name in get_active_fields(source):
    if name not in get_active_fields(target):
      continue
    value = getattr(source, name)
    # A different default marks a different meaning, such as Adam's L2 penalty.
    if getattr(source_defaults, name) == getattr(target_defaults, name):
      vars(target)[name] = value
    elif value != getattr(target, name) and name not in overrides:
      _log.warning(
        '%s.%s is %s, its own default, instead of %s.',
        *(key, name, getattr(target, name), value),
      )


def _check_inactive_key(
  config: Any, name: str, value: Any, prefix: str
) -> None:
  """Rejects an unknown key, or a change to a field that nothing reads."""
  defaults = vars(_get_defaults(config.__class__))
  if name.startswith('_') or name not in defaults:
    fields = get_declared_fields(config.__class__)
    nested = [key for key in _iterate_keys(config) if key.endswith(f'.{name}')]
    hint = (
      f' Did you mean {prefix + nested[0]!r}?'
      if nested
      else format_suggestion(name, fields)
      or f' Valid keys: {format_list(fields, 12)}.'
    )
    raise BarError(f'Unknown config key {prefix + name!r}.{hint}')
  if value != defaults[name]:
    raise BarError(
      f"{prefix}{name} is Model Garden's and has no effect here. Remove it."
    )


def _iterate_groups(config: Any) -> Iterator[tuple[str, Any]]:
  """Yields the configs directly inside `config`, with their keys."""
  for name in get_active_fields(config):
    value = getattr(config, name)
    if _is_config_class(type(value)):
      yield name, value
    elif isinstance(value, list):
      for index, item in enumerate(value):
        if _is_config_class(type(item)):
          yield f'{name}[{index}]', item


def _iterate_keys(config: Any) -> Iterator[str]:
  yield from get_active_fields(config)
  for name, group in _iterate_groups(config):
    yield from (f'{name}.{key}' for key in _iterate_keys(group))


def _run_checks(config: Any, path: str) -> None:
  """Calls every `check` method, the innermost first."""
  for name, group in _iterate_groups(config):
    _run_checks(group, f'{path}.{name}' if path else name)
  if hasattr(config, 'check'):
    try:
      config.check()
    except BarError as error:
      raise BarError(f'{path}: {error}' if path else str(error)) from None
