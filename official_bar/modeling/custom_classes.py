"""Lets a config name a user's subclass of a network or a layer.

A config stores only the class name. The class comes from code that the user has
imported, so loading a model never runs code from its files.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import tf_keras

from official_bar.utils import tf_internals
from official_bar.utils.errors import BarError

ReplaceableT = TypeVar('ReplaceableT', bound='Replaceable')

# By the built-in class and the name of its subclass. The module is not part of
# the key, because it differs between a script, a notebook and `--import`.
_subclasses: dict[tuple[type, str], Any] = {}


class Replaceable:
  """A mixin for a built-in class, which registers its subclasses by name."""

  def __init_subclass__(cls, **kwargs: Any):
    super().__init_subclass__(**kwargs)
    for base in cls.__mro__[1:]:
      if Replaceable in base.__bases__:
        _subclasses[base, cls.__name__] = cls


def get_class(base: type[ReplaceableT], name: str) -> type[ReplaceableT]:
  """Returns the subclass of `base` called `name`, or `base` for an empty name.

  Raises:
    BarError: If no such subclass has been defined in this process.
  """
  if not name:
    return base
  if (base, name) not in _subclasses:
    raise BarError(
      f'The model needs the class {name!r}, a subclass of {base.__module__}.'
      f'{base.__name__}, which has not been imported. Pass the file that '
      'defines it as --import=FILE, or import it in Python first.'
    )
  return _subclasses[base, name]


def get_class_name(base: type, instance: object) -> str:
  """Returns the name under which `get_class` finds the class of `instance`."""
  cls = type(instance)
  return cls.__name__ if issubclass(cls, base) and cls is not base else ''


def check_recorded(
  network: tf_keras.layers.Layer, parts: Sequence[Replaceable], advice: str
) -> None:
  """Checks that a saved config accounts for every user-defined layer.

  Args:
    network: A network that a task has built, and possibly modified.
    parts: Its parts whose classes the config names. Loading calls their
      constructors, and so recreates the layers inside them.
    advice: How to make another layer part of the config, for the error.

  Raises:
    BarError: If `network` has a user-defined layer outside the user-defined
      `parts`.
  """
  recorded = {
    id(layer)
    for part in filter(_is_user_defined, parts)
    for layer in tf_internals.list_layers(part)
  }
  for layer in tf_internals.list_layers(network)[1:]:
    if _is_user_defined(layer) and id(layer) not in recorded:
      raise BarError(
        f'The layer {layer.name} has the class {type(layer).__name__}, which '
        'the saved config cannot describe, so the model would load without '
        f'it. {advice}'
      )


def _is_user_defined(layer: object) -> bool:
  return not type(layer).__module__.startswith(f'{__package__}.')
