"""Reads and writes YAML without lossy implicit conversions.

YAML 1.1 reads `no` as false, `010` as 8 and `1e3` as a string. Here a scalar is
converted only if it is in the canonical form of its value. Any other stays a
string, which `scalars.convert` then converts to the type of its field.
"""

import contextlib
import functools
from typing import Any

import yaml

from official_bar.utils import files
from official_bar.utils.errors import BarError

MAX_BYTES = 4 * 2**20  # Also the limit after aliases are expanded.
_TAG_PREFIX = 'tag:yaml.org,2002:'


def format_scalar(value: str | float | None) -> str:
  """Returns the canonical YAML form of a scalar, without quotes."""
  if isinstance(value, str):
    return value
  return yaml.representer.SafeRepresenter().represent_data(value).value


class _Loader(yaml.SafeLoader):
  def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
    tag = super().resolve(kind, value, implicit)
    name = tag.removeprefix(_TAG_PREFIX)
    if name not in ('int', 'float', 'bool', 'timestamp', 'value'):
      return tag
    if name in ('int', 'float', 'bool'):
      with contextlib.suppress(ValueError):  # PyYAML takes `0x_` for an int.
        parsed = self.yaml_constructors[tag](self, yaml.ScalarNode(tag, value))
        if format_scalar(parsed) == value:
          return tag
    return f'{_TAG_PREFIX}str'


class _Dumper(yaml.SafeDumper):
  def ignore_aliases(self, data: Any) -> bool:
    return True

  def represent_str(self, data: str) -> yaml.ScalarNode:
    # Only double quotes keep every line break, such as U+0085.
    style = None if data.isprintable() else '"'
    return self.represent_scalar(f'{_TAG_PREFIX}str', data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def dump(values: Any) -> str:
  return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse(text: str | bytes, source: object) -> Any:
  """Parses `text` as one YAML document. Errors name its `source`."""
  try:
    if len(text) > MAX_BYTES:
      raise ValueError(f'it is over {MAX_BYTES >> 20} MiB')
    loader = _Loader(text)
    root = loader.get_single_node()
    if root is None:
      return None
    _validate_nodes(root)
    return loader.construct_document(root)
  except yaml.MarkedYAMLError as error:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    cause = ', '.join(filter(None, (error.context, error.problem)))
    if error.problem_mark and '\xa0' in (error.problem_mark.buffer or ''):
      cause += ' (it may have a no-break space instead of a space)'
    raise BarError(f'{source}, line {line}: bad YAML: {cause}.') from error
  except RecursionError as error:
    raise BarError(f'{source} is nested too deeply.') from error
  except yaml.reader.ReaderError as error:
    raise BarError(
      f'{source} is not YAML in UTF-8: {error.reason} at {error.position}.'
    ) from error
  except (ValueError, LookupError, AttributeError) as error:
    # PyYAML raises the last two for a wrong tag, as in `!!bool 3`.
    raise BarError(f'Cannot read {source} as a config: {error}.') from error


def read(path: files.PathLike) -> dict[str, Any]:
  """Returns the mapping in a YAML file."""
  try:
    with files.expand_path(path).open('rb') as file:
      values = parse(file.read(MAX_BYTES + 1), path)
  except OSError as error:
    raise BarError(f'Cannot read {path}: {error.strerror}.') from error
  if not isinstance(values, dict):
    raise BarError(f'{path} is not a mapping. Write `key: value` lines.')
  return values


def _validate_nodes(root: yaml.Node) -> None:
  """Rejects duplicate keys, and aliases that expand beyond `MAX_BYTES`."""

  @functools.cache
  def measure_size(node: yaml.Node) -> int:
    if isinstance(node, yaml.ScalarNode):
      return 1 + len(node.value)
    if isinstance(node, yaml.SequenceNode):
      return 1 + sum(map(measure_size, node.value))
    keys = set()
    for key, _ in node.value:
      if isinstance(key, yaml.ScalarNode):
        if key.value in keys:
          raise yaml.MarkedYAMLError(
            problem=f'{key.value!r} is given twice', problem_mark=key.start_mark
          )
        keys.add(key.value)
    return 1 + sum(
      measure_size(key) + measure_size(value) for key, value in node.value
    )

  if measure_size(root) > MAX_BYTES:
    raise ValueError(f'its aliases expand to over {MAX_BYTES >> 20} MiB')
