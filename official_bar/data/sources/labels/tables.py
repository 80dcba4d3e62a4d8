"""Applies the labels, splits and captions of tables to a source's images."""

import functools
import os
import re
from collections.abc import Sequence

from official_bar.data import images
from official_bar.data.sources import source, source_options
from official_bar.data.sources.dataset_index import DatasetIndex
from official_bar.data.sources.labels import (
  captions,
  label_values,
  split_detection,
  table_parser,
)
from official_bar.data.sources.labels.path_matcher import PathMatcher
from official_bar.data.sources.labels.split_detection import EXCLUDED
from official_bar.data.sources.labels.table import Table
from official_bar.data.sources.source_options import AmbiguousLabelsError
from official_bar.utils.errors import BarError, format_list

EXTENSIONS = frozenset({'csv', 'tsv', 'jsonl', 'parquet', 'txt'})

_LABEL_TABLE_WORD = re.compile('metadata|label|class|annot', re.IGNORECASE)
_METADATA_TABLE_WORD = re.compile(
  'caption|prompt|meta|partition|split|attr|train|val|test', re.IGNORECASE
)
_LABEL_TABLE_NAME = re.compile(r'metadata\.(csv|jsonl|parquet)|.*labels?\.\w+')
_CAPTION_FILE = re.compile(r'(.*/)?(captions?|texts?|prompts?)/(.+)\.txt')
_OTHER_PROGRAMS_SUFFIXES = 'dataset.json', '_stats.json'

# Among more documents, text files are annotations of single images.
_MAX_FREE_TEXTS = 16

Rows = Sequence[int | None]


def may_be_table(path: str) -> bool:
  """Returns whether the file `path` may describe the images."""
  name = os.path.basename(path)
  if images.get_extension(name) != 'json':
    return images.get_extension(name) in EXTENSIONS
  # Most JSON files have other purposes.
  return name.endswith(_OTHER_PROGRAMS_SUFFIXES) or _is_named_for_metadata(name)


def _is_named_for_labels(name: str) -> bool:
  is_split = split_detection.find_split_name(name)
  return bool(_LABEL_TABLE_WORD.search(name) or is_split)


def _is_named_for_metadata(name: str) -> bool:
  return _is_named_for_labels(name) or bool(_METADATA_TABLE_WORD.search(name))


def _is_hugging_face_metadata(name: str) -> bool:
  return name.startswith('metadata.') and name != 'metadata.json'


def apply_splits(
  index: DatasetIndex, path: str, rows: Rows, splits: Sequence[str] | None
) -> None:
  """Assigns `splits`, from the table at `path`, to the images at `rows`."""
  if splits is None:
    return
  for row, split in zip(rows, splits, strict=True):
    # An image that both train.csv and val.csv list is a training image.
    if row is not None and index.splits[row] not in (
      *source.TRAIN_NAMES,
      EXCLUDED,
    ):
      index.splits[row] = split
  index.used_documents.add(path)


def apply_captions(
  index: DatasetIndex, path: str, rows: Rows, table: Table
) -> None:
  """Assigns the captions of `table`, at `path`, to the images at `rows`."""
  options = index.options
  if not (
    column := options.select_caption_field(table.location, table.columns)
  ):
    return
  index.report.caption_origin = f'the column {column} of {path}'
  index.used_documents.add(path)
  if options.needs_captions:
    for row, value in zip(rows, table.columns[column], strict=True):
      if row is not None and not index.captions[row]:
        index.captions[row] = captions.parse_caption(value, table.location)


def apply_labels(
  index: DatasetIndex,
  path: str,
  rows: Rows,
  table: Table,
  labels: Sequence[str],
) -> None:
  """Assigns labels, and the splits of their table, to images.

  Args:
    index: The source's index.
    path: The table's path in it.
    rows: The image of each row of the table, or None if it is missing.
    table: The table.
    labels: The label of each row of the table.
  """
  missing_names = []
  for row, name, label in zip(rows, table.files, labels, strict=True):
    if row is None:
      missing_names.append(name)
    elif label and index.labels[row] not in ('', label):
      raise AmbiguousLabelsError(
        f'{table.location} calls {name} {label!r}, but it is also labeled '
        f'{index.labels[row]!r}. A model takes one class, so remove one.'
      )
    else:
      index.labels[row] = label or index.labels[row]
  if index.options.split != source_options.NONE:
    splits = table.get_splits(index.options) or [table.split_name] * len(rows)
    apply_splits(index, path, rows, splits if any(splits) else None)
  report_missing(index, table, missing_names)
  index.allows_unlabeled = True
  index.report.add_note(f'labels in {path}')
  index.used_documents.add(path)


def report_missing(
  index: DatasetIndex, table: Table, names: Sequence[str]
) -> None:
  """Reports the missing images `names` of `table`, or raises if too many."""
  if len(names) > source.get_max_corrupt_count(len(table.files)):
    raise AmbiguousLabelsError(
      f'{len(names):,} of the {len(table.files):,} images that '
      f'{table.location} names are missing ({format_list(names, 3)}). Fix its '
      'paths, or remove those rows.'
    )
  index.report.record_skipped('listed images that are missing', names)


class TableSet:
  """The tables of a source, each parsed and matched with the images once."""

  def __init__(self, index: DatasetIndex):
    self._index = index
    self._tables: dict[str, Table | None] = {}
    self._rows: dict[str, Rows] = {}
    # Kaggle's sample_submission.csv holds placeholder labels.
    self._names = {
      path: name
      for path in index.documents
      if not (name := os.path.basename(path).lower()).endswith(
        _OTHER_PROGRAMS_SUFFIXES
      )
      and 'submission' not in name
    }

  @functools.cached_property
  def _matcher(self) -> PathMatcher:
    return PathMatcher(self._index.paths)

  def _parse_table(self, path: str) -> Table | None:
    if path not in self._tables:
      location = self._index.get_location(path)
      try:
        data = self._index.documents[path]()
      except source.CorruptExampleError as error:
        raise AmbiguousLabelsError(
          f'Cannot read {location}: {error}.'
        ) from None
      self._tables[path] = table_parser.parse_table(
        data, location, self._index.options
      )
    return self._tables[path]

  def _find_rows(self, path: str, table: Table) -> Rows:
    if path not in self._rows:
      self._rows[path] = self._matcher.find_rows(path, table.files)
    return self._rows[path]

  def apply_metadata(self, index: DatasetIndex) -> None:
    """Applies all but the labels: companion images, splits and captions."""
    self._apply_caption_directories(index)
    for path, name in self._names.items():
      if path in index.used_documents:
        continue
      if name.endswith('.txt') and not (
        _is_named_for_metadata(name) or len(self._names) <= _MAX_FREE_TEXTS
      ):
        continue
      try:
        if table := self._parse_table(path):
          self._apply_table_metadata(index, path, table)
      except AmbiguousLabelsError as error:
        is_table = isinstance(error, table_parser.MalformedTableError)
        may_be_data = is_table or not name.endswith('.txt')
        may_be_data |= _is_named_for_metadata(name)
        if not may_be_data:
          continue
        if index.options.needs_captions and not any(index.captions):
          raise BarError(str(error)) from None
        index.report.add_warning(str(error), topic='unreadable table')

  def _apply_table_metadata(
    self, index: DatasetIndex, path: str, table: Table
  ) -> None:
    options = index.options
    is_image_option = table.file_column == options.image
    has_captions = options.select_caption_field(table.location, table.columns)
    splits = table.get_splits(options)
    if not splits and table.is_split_list and not options.split:
      splits = [table.split_name] * len(table.files)
    if not (splits or has_captions or table.companion_files or is_image_option):
      return
    rows = self._find_rows(path, table)
    matched_rows = set(rows) - {None}
    if not matched_rows:
      return
    index.fields |= dict.fromkeys(table.columns)
    index.has_image_field |= is_image_option
    self._exclude_companions(index, path, table, matched_rows)
    apply_captions(index, path, rows, table)
    # A list of mostly absent images matches the others only by accident.
    if splits and 2 * len(matched_rows) > len(set(table.files)):
      apply_splits(index, path, rows, splits)
      if len(set(splits)) > 1 or splits[0] not in source.TRAIN_NAMES:
        index.report.add_note('splits from tables')

  def _exclude_companions(
    self,
    index: DatasetIndex,
    path: str,
    table: Table,
    retained_rows: set[int | None],
  ) -> None:
    if index.options.image == source_options.ALL_IMAGES:
      return
    for row in self._matcher.find_rows(path, table.companion_files):
      if row is not None and row not in retained_rows:
        index.splits[row] = EXCLUDED
        index.used_documents.add(path)

  def _apply_caption_directories(self, index: DatasetIndex) -> None:
    """Reads `captions/NAME.txt` beside `images/NAME.jpg`."""
    if index.options.caption:
      return
    for path in self._names:
      if not (match := _CAPTION_FILE.fullmatch(path)):
        continue
      try:
        (row,) = self._matcher.find_rows(path, [match[3]])
        if row is not None and index.options.needs_captions:
          data, location = index.documents[path](), index.get_location(path)
          index.captions[row] = captions.parse_caption(data, location)
      except (AmbiguousLabelsError, source.CorruptExampleError) as error:
        if index.options.needs_captions:
          raise BarError(f'Cannot use the caption {path}: {error}') from None
        continue
      if row is not None:
        index.report.caption_origin = f'the directory {match[2]}'
        index.used_documents.add(path)

  def apply_labels(
    self, index: DatasetIndex, only_metadata: bool, guess: bool
  ) -> None:
    """Labels the images of `index` from the tables that name them.

    Args:
      index: The index that the set was created from, or a copy of it.
      only_metadata: Whether to read only `metadata.*`, unless `::label` is set.
      guess: Whether a column with an unusual name may hold the labels.
    """
    has_option = bool(index.options.label)
    for path, name in self._names.items():
      if only_metadata and not (has_option or _is_hugging_face_metadata(name)):
        continue
      # Any text file may have something after a path, such as a bounding box.
      is_free_text = name.endswith('.txt') and not _is_named_for_labels(name)
      if _CAPTION_FILE.fullmatch(path) or (
        is_free_text and not (guess or has_option)
      ):
        continue
      try:
        table = self._parse_table(path)
      except AmbiguousLabelsError as error:
        header = getattr(error, 'header', ())
        if _is_named_for_labels(name) or index.options.select_label_field(
          index.get_location(path), header
        ):
          raise
        continue
      self._apply_table_labels(index, path, table, guess, is_free_text)
    label_values.clean_labels(index)

  def _apply_table_labels(
    self,
    index: DatasetIndex,
    path: str,
    table: Table | None,
    guess: bool,
    is_free_text: bool,
  ) -> None:
    name = self._names[path]
    if table and not guess and not table.get_labels(index.options, guess):
      index.fields |= dict.fromkeys(table.columns)
      return
    rows = self._find_rows(path, table) if table else ()
    if not table or all(row is None for row in rows):
      is_required = guess or (table and _is_hugging_face_metadata(name))
      if is_required and _LABEL_TABLE_NAME.fullmatch(name):
        raise AmbiguousLabelsError(
          f'{index.get_location(path)} names none of the images. Write their '
          'paths in a column called file_name, or add ::label=none to the '
          'source.'
        )
      return
    index.fields |= dict.fromkeys(table.columns)
    labels = table.get_labels(index.options, guess)
    is_trusted = index.options.label or not is_free_text
    if labels and (is_trusted or label_values.is_categorical(labels)):
      apply_labels(index, path, rows, table, labels)
