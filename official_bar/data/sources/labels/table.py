"""A table with one row for each image, and the meaning of its columns."""

import collections
import dataclasses
import functools
import os
import re
from typing import Any

from official_bar.data.sources import source, source_options
from official_bar.data.sources.labels import label_values, split_detection
from official_bar.data.sources.source_options import (
  SourceOptions,
  normalize_field,
)
from official_bar.utils.errors import BarError, format_list

_NON_CLASS_COLUMN = re.compile(
  'text|caption|prompt|description|url|width|height|size|status|licen[cs]e'
  '|split|subset|partition|^set$|^k?fold$|valid|^is_(train|test)|^unnamed|^$'
)
_SPLIT_COLUMN = re.compile(
  r'(\w+_)?(split|partition)|subset|(data_?)?set|usage|phase'
)
_SPLIT_FLAG_COLUMN = re.compile(
  r'is_(train|val|valid|validation|test)(ing)?\w*'
)
_SPLIT_NAMES = {*source.TRAIN_NAMES, *source.VALIDATION_NAMES}
# The codes of CelebA's partition list.
_SPLIT_BY_CODE = {'0': 'train', '1': 'val', '2': 'test'}
_TRUE, _FALSE = ('1', 'true'), ('0', 'false')
_LIST_WORDS = re.compile(
  'lists?|labels?|annotations?|files?|ids?|split|names?|meta(data)?'
)


@dataclasses.dataclass
class Table:
  """A table with one row for each image.

  Attributes:
    location: Its path.
    files: The name of each row's image.
    columns: The other columns, by name.
    file_column: The name of the column that `files` came from.
    companion_files: The images that its other columns name, such as masks.
  """

  location: str
  files: list[str]
  columns: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
  file_column: str = ''
  companion_files: list[str] = dataclasses.field(default_factory=list)

  def get_labels(self, options: SourceOptions, guess: bool) -> list[str] | None:
    """Returns the label of each row, or None if no column holds labels.

    Args:
      options: May name the column.
      guess: Whether a column with an unusual name may hold the labels.
    """
    field = options.select_label_field(self.location, self.columns)
    if field and not options.label and self._holds_split_names(field):
      field = None
    if guess and not field and not options.label:
      candidates = [
        name
        for name in self.columns
        if not _NON_CLASS_COLUMN.search(normalize_field(name))
        and name not in (options.caption, options.split)
        and not self._holds_split_names(name)
      ]
      if labels := self._decode_one_hot(candidates):
        return labels
      categorical = [
        name
        for name in candidates
        if label_values.is_categorical(self.columns[name])
      ]
      if categorical and len(candidates) > 1:
        raise source_options.build_ambiguous_field_error(
          self.location, categorical
        )
      field = next(iter(categorical), None)
    return self._parse_column(field) if field else None

  def _parse_column(self, name: str) -> list[str]:
    parse = functools.partial(label_values.parse_label, location=self.location)
    parse_string = functools.cache(parse)  # Labels repeat.
    return [
      parse_string(value) if isinstance(value, str) else parse(value)
      for value in self.columns[name]
    ]

  def _decode_one_hot(self, names: list[str]) -> list[str] | None:
    """Returns the columns with each row's 1s, if most rows have exactly one."""
    if len(names) < 2:
      return None
    hot_names = []
    for row in zip(*(self.columns[name] for name in names), strict=True):
      cells = [str(value).strip().lower().removesuffix('.0') for value in row]
      if not set(cells) <= {*_TRUE, *_FALSE}:
        return None
      pairs = zip(names, cells, strict=True)
      hot_names.append([name for name, cell in pairs if cell in _TRUE])
    if 2 * sum(len(row) == 1 for row in hot_names) <= len(hot_names):
      return None
    return [label_values.parse_label(row, self.location) for row in hot_names]

  def _holds_split_names(self, column: str) -> bool:
    names = set()
    for value in self.columns[column]:
      if (name := str(value).strip().lower()) not in _SPLIT_NAMES:
        return False
      names.add(name)
    return len(names) > 1

  def get_splits(self, options: SourceOptions) -> list[str] | None:
    """Returns the split of each row, or None if no column holds splits."""
    if options.split == source_options.NONE:
      return None
    for name in self.columns:
      field = normalize_field(name)
      if name == options.label or options.split not in (None, name):
        continue
      if flag := _SPLIT_FLAG_COLUMN.fullmatch(field):
        by_flag = ('val', 'train') if flag[1] == 'train' else ('train', flag[1])
        return [by_flag[x.lower() in _TRUE] for x in self._parse_column(name)]
      is_named = options.split or _SPLIT_COLUMN.fullmatch(field)
      if (is_named or self._holds_split_names(name)) and (
        splits := self._parse_splits(name, is_required=bool(options.split))
      ):
        return splits
    return None

  def _parse_splits(self, column: str, is_required: bool) -> list[str] | None:
    values = [value.lower() for value in self._parse_column(column)]
    values = ['val' if value == 'dev' else value for value in values]
    counts = collections.Counter(filter(None, values))
    has_train = not counts.keys().isdisjoint(source.TRAIN_NAMES)
    if has_train or (counts and counts.keys() <= _SPLIT_NAMES):
      return values
    if counts.keys() <= _SPLIT_BY_CODE.keys() and 2 * counts['0'] > len(values):
      return [_SPLIT_BY_CODE.get(value, '') for value in values]
    are_codes = len(counts) in (2, 3) and all(map(str.isdecimal, counts))
    if are_codes or is_required or counts.keys() & _SPLIT_NAMES:
      raise BarError(
        f'The column {column} of {self.location} has the values '
        f'{format_list(sorted(counts))}, any of which could be the training '
        'split. Write train, val and test instead, or add ::split=none to the '
        'source to ignore it.'
      )
    return None

  @property
  def is_split_list(self) -> bool:
    """Whether the table is named only as a split, as `val_list.txt` is."""
    stem = os.path.splitext(os.path.basename(self.location))[0]
    words = re.findall('[A-Z]?[a-z]+|[A-Z]+(?![a-z])', stem)
    return self.split_name in _SPLIT_NAMES and all(
      split_detection.is_generic_name(word)
      or _LIST_WORDS.fullmatch(word.lower())
      for word in words
    )

  @property
  def split_name(self) -> str:
    """The split in the table's file name, or ''."""
    name = re.sub('(?<=[a-z])(?=[A-Z])', ' ', os.path.basename(self.location))
    return split_detection.find_split_name(name)
