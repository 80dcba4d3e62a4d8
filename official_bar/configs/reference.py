"""Generates the configuration reference from the dataclasses.

python -m official_bar.configs.reference docs/configuration-reference.md
"""

import argparse
import inspect
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import tabulate
from official.core import exp_factory

from official_bar.configs import settings, training
from official_bar.configs.parsing import scalars, schema
from official_bar.configs.upstream import key_mapping
from official_bar.utils import files, tf_internals

COMMAND = (
  'python -m official_bar.configs.reference docs/configuration-reference.md'
)

_INTRODUCTION = f"""# Configuration reference

This page lists every config key, with the default of its class. An experiment
changes some of these defaults, and `--dry_run` prints its values.
[Configuration](configuration.md) explains how to set them. The page is
generated from the dataclasses by
`{COMMAND}`.
"""


def render() -> str:
  """Returns the page as Markdown."""
  registry = tf_internals.get_registered_experiments()
  summaries = {
    name: summary
    for name, summary in settings.list_experiments().items()
    if registry[name].__module__.startswith('official_bar.')
  }
  names_by_task: dict[type, list[str]] = {}
  for name in summaries:
    task_class = type(exp_factory.get_exp_config(name).task)
    names_by_task.setdefault(task_class, []).append(f'`{name}`')

  documented: dict[Any, str] = {}
  parts = [
    _INTRODUCTION,
    '## Experiments\n',
    _format_table(
      ('Experiment', 'What it trains'),
      [(f'`{name}`', summary) for name, summary in summaries.items()],
    ),
    '## Every experiment\n',
    *_format_sections(training.Experiment(), '', documented),
  ]
  # A base class precedes its subclasses, which list only their own keys.
  for task_class in sorted(names_by_task, key=lambda cls: len(cls.__mro__)):
    parts += [
      f'## {task_class.__name__}\n',
      f'The task of {", ".join(names_by_task[task_class])}.\n',
    ]
    if (base := task_class.__bases__[0]) in names_by_task:
      parts.append(f'It also has the keys of {base.__name__}.\n')
    parts += _format_sections(task_class(), 'task', documented)
  parts += [
    "## The authors' keys\n",
    '`*` stands for the selected optimizer.\n',
    _format_table(('Their key', 'Ours'), list(_iterate_upstream_keys())),
  ]
  return '\n'.join(parts)


def _parse_attribute_docs(cls: type) -> dict[str, str]:
  """Returns the `Attributes:` entries of a class and of its bases."""
  descriptions: dict[str, str] = {}
  for base in schema.get_project_bases(cls):
    section = inspect.cleandoc(base.__doc__ or '').partition('Attributes:\n')[2]
    entries = re.findall(r'^  (\w+): (.*(?:\n    .*)*)', section, re.MULTILINE)
    descriptions |= {name: ' '.join(text.split()) for name, text in entries}
  return descriptions


def _format_sections(
  config: Any, path: str, documented: dict[Any, str]
) -> Iterator[str]:
  """Yields a heading and a table for `config` and for each group in it.

  Args:
    config: The group to document.
    path: Its dotted key.
    documented: The path under which each row and group first appeared. A
      repeated row is only named. This function adds to it.
  """
  cls = config.__class__
  descriptions = _parse_attribute_docs(cls)
  root_class = schema.get_project_bases(cls)[0]
  rows, groups = [], []
  repeated_names: dict[str, list[str]] = {}
  for name, hint in schema.get_declared_fields(cls).items():
    if name not in descriptions:
      raise ValueError(f"Describe {name} in {cls.__name__}'s docstring.")
    value, key = getattr(config, name), f'{path}.{name}'.lstrip('.')
    group_class = schema.get_config_class(hint)
    is_group = group_class and isinstance(value, group_class)
    default = '' if is_group else f'`{json.dumps(value)}`'
    row = f'`{name}`', scalars.describe_type(hint), default, descriptions[name]
    if (root_class, row) in documented:
      repeated_names.setdefault(documented[root_class, row], []).append(row[0])
    else:
      documented[root_class, row] = path
      rows.append(row)
    if group_class and (key, group_class) not in documented:
      documented[key, group_class] = path
      # The quantization tree repeats a few classes at hundreds of paths.
      if value != 'inherit' or group_class not in documented:
        documented[group_class] = key
        groups.append((value if is_group else group_class(), key))
  if path:
    yield f'### `{path}`\n'
  for first_path, names in repeated_names.items():
    if first_path != path:
      yield f'As under `{first_path}`: {", ".join(names)}.\n'
  if rows:
    yield _format_table(('Key', 'Values', 'Default', 'Meaning'), rows)
  for group, key in groups:
    yield from _format_sections(group, key, documented)


def _iterate_upstream_keys() -> Iterator[tuple[str, str]]:
  tables = {
    'Generator': key_mapping.GENERATOR,
    'Tokenizer': key_mapping.TOKENIZER,
  }
  for key in sorted(key_mapping.GENERATOR | key_mapping.TOKENIZER):
    targets = {
      name: _describe_target(table[key])
      for name, table in tables.items()
      if key in table
    }
    if len(distinct := set(targets.values())) == 1:
      yield f'`{key}`', distinct.pop()
    else:
      sentences = [f'{name}: {target}.' for name, target in targets.items()]
      yield f'`{key}`', ' '.join(sentences)


def _describe_target(target: key_mapping.Target) -> str:
  if isinstance(target, key_mapping.DerivedKey):
    return f'must agree with {target.source}'
  if isinstance(target, key_mapping.ConvertedKey):
    return f'`{target.key}`, converted'
  return f'`{target}`' if target else 'no counterpart'


def _format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
  cells = [[cell.replace('|', '\\|') for cell in row] for row in rows]
  table = tabulate.tabulate(cells, header, 'github', disable_numparse=True)
  # Without padding, a change to one row changes one line.
  return re.sub('-{4,}', '---', re.sub(' +', ' ', table)) + '\n'


if __name__ == '__main__':
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('output', help='the Markdown file to write')
  with files.write_atomically(parser.parse_args().output) as staged:
    staged.write_text(render(), encoding='utf-8')
