"""Interprets labels: numbers, missing-value markers and multiple labels."""

import collections
import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from official_bar.data.sources.dataset_index import (
  DatasetIndex,
  normalize_unicode,
)
from official_bar.data.sources.source_options import AmbiguousLabelsError
from official_bar.utils.errors import format_list

# Joins the items of a list of labels until `clean_labels` resolves them.
_LIST_SEPARATOR = '\x1f'
# How spreadsheets, pandas, R and databases write a missing value.
_MISSING_MARKERS = frozenset(
  {'nan', 'NaN', 'NAN', '-nan', 'N/A', 'n/a', '#N/A', '#NA', '<NA>', 'NaT'}
  | {'null', 'NULL', 'Null', '\\N', '?', '-', '--', '.'}
  | {'#DIV/0!', '#VALUE!', '#REF!', '#NAME?', '#NUM!', '#NULL!'}
)
# These are also plausible class names among names that are spelled like them.
_AMBIGUOUS_MARKERS = {'NA': str.isupper, 'None': lambda name: name[0].isupper()}
_INTEGER = re.compile(r'-?\d{1,18}')
# pandas stores integers with gaps as floats, and spreadsheets reformat them.
_FORMATTED_NUMBER = re.compile(r'-\d{1,9}|-?\d{1,15}(\.0+|(\.\d+)?[eE]\+0\d)')
# If fewer classes look like combinations, they are names: `baseball bat`.
_MIN_COMBINATION_FRACTION = 0.1


def is_integer(label: str) -> bool:
  return _INTEGER.fullmatch(label) is not None


def is_categorical(values: Sequence[Any]) -> bool:
  """Returns whether `values` repeat as classes do, and as captions do not."""
  return 1 < len(set(map(str, values))) <= len(values) / 2


def parse_label(value: Any, location: str) -> str:
  """Returns a field's `value` as a string, or '' if it is empty.

  Args:
    value: A string, bytes, a number, None, or a list of those.
    location: The file that holds it, for error messages.
  """
  if isinstance(value, list):
    labels = [parse_label(item, location) for item in value]
    return _LIST_SEPARATOR.join(filter(None, labels))
  if isinstance(value, dict):
    raise AmbiguousLabelsError(
      f'{location} has the label {str(value)[:40]}; expected a name or a '
      'number. Add ::label=FIELD to the source for another field, or '
      '::label=none for one class.'
    )
  if isinstance(value, bytes):
    value = value.decode('utf-8-sig', 'replace')
  label = '' if value is None or value != value else str(value).strip()
  number = label.replace('\N{MINUS SIGN}', '-')
  if _FORMATTED_NUMBER.fullmatch(number) and float(number).is_integer():
    label = str(int(float(number)))
  return normalize_unicode(label.replace('\0', ''))


def are_literal(names: Collection[str]) -> bool:
  """Returns whether `clean_labels` takes each of `names` as one class."""
  markers = {'-1', *_MISSING_MARKERS, *_AMBIGUOUS_MARKERS}
  return markers.isdisjoint(names) and not _split_multilabels(names)


def clean_labels(index: DatasetIndex) -> None:
  """Resolves missing values and multiple labels, over the whole of `index`."""
  values = set(index.labels) - {''}
  replacements = dict.fromkeys(_find_missing_markers(index, values), '')
  if '-1' in values - replacements.keys():
    index.class_numbers = None  # -1 is not an index into a list of classes.
  multilabels = _split_multilabels(values - replacements.keys())
  if multilabels and not index.options.multilabel:
    example = format_list(multilabels[min(multilabels)], 3)
    raise AmbiguousLabelsError(
      f'{index.root} gives some images several labels ({example}), but a model '
      'takes one class. Add ::multilabel=first, ::multilabel=skip or '
      '::multilabel=combine (a class for each combination) to the source, or '
      'choose another field with ::label=FIELD.'
    )
  for value, parts in multilabels.items():
    replacements[value] = {
      'first': parts[0],
      'skip': '',
      'combine': value.replace(_LIST_SEPARATOR, '|'),
    }[str(index.options.multilabel)]
  if replacements:
    index.labels = [replacements.get(label, label) for label in index.labels]


def _find_missing_markers(index: DatasetIndex, values: set[str]) -> set[str]:
  """Returns the `values` that mean "no label"."""
  if index.options.missing is not None:
    return values & set(index.options.missing.split(','))
  markers = values & _MISSING_MARKERS
  names = values - markers - _AMBIGUOUS_MARKERS.keys()
  if len(markers) > 2 and all(len(marker) == 1 for marker in markers):
    return set()  # A data set of characters.
  for marker, is_spelled_alike in _AMBIGUOUS_MARKERS.items():
    if marker in values:
      if names and all(map(is_spelled_alike, names)):
        raise _build_marker_error(index, marker, names)
      markers.add(marker)
  if '-1' in names and _is_minus_one_missing(index, names):
    markers.add('-1')
  return markers


def _is_minus_one_missing(index: DatasetIndex, names: set[str]) -> bool:
  """Attributes are -1 or 1, but test splits also hide their labels as -1."""
  if index.class_numbers:
    return True
  integers = {int(name) for name in names if is_integer(name)}
  if integers == {-1, 1} or min(integers) < -1:
    return False
  if integers != {-1, 0, 1}:
    return True
  hidden_by_part = collections.defaultdict(set)
  for path, split, label in zip(
    index.paths, index.splits, index.labels, strict=True
  ):
    if label:
      hidden_by_part[split or os.path.dirname(path)].add(label == '-1')
  if any(len(is_hidden) > 1 for is_hidden in hidden_by_part.values()):
    raise _build_marker_error(index, '-1', names - {'-1'})
  return True


def _build_marker_error(
  index: DatasetIndex, marker: str, names: set[str]
) -> AmbiguousLabelsError:
  return AmbiguousLabelsError(
    f'The label {marker} in {index.root} could be a missing value, or a class '
    f'beside {format_list(sorted(names), 3)}. Add ::missing={marker} to the '
    'source to skip those images, or ::missing= to keep it as a class.'
  )


def _split_multilabels(values: Collection[str]) -> dict[str, list[str]]:
  """Returns the parts of each of the distinct `values` that has several."""
  multilabels = {}
  for value in values:
    if _LIST_SEPARATOR in value:
      multilabels[value] = value.split(_LIST_SEPARATOR)
    elif re.fullmatch(r'\[.+,.+\]', value):  # pandas writes a list thus.
      multilabels[value] = [x.strip('\'" ') for x in value[1:-1].split(',')]
  for separator in '|;,+/ ':
    multilabels = multilabels or _find_combinations(values, separator)
  return multilabels


def _find_combinations(
  values: Collection[str], separator: str
) -> dict[str, list[str]]:
  """Returns the `values` with `separator`, if it joins labels and not words."""
  parts_by_value = {
    value: [part.strip() for part in value.split(separator) if part.strip()]
    for value in values
  }
  joined = {x: parts for x, parts in parts_by_value.items() if len(parts) > 1}
  if separator == '|':
    return joined
  counts = collections.Counter(
    part for parts in parts_by_value.values() for part in set(parts)
  )

  def is_label(part: str) -> bool:
    # `red car` and `blue car` share a word, but are not lists of labels.
    return part in parts_by_value if separator in '/ ' else counts[part] > 1

  count = sum(all(map(is_label, parts)) for parts in joined.values())
  return joined if count > _MIN_COMBINATION_FRACTION * len(values) else {}
