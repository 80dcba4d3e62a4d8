"""Parses CSV, JSON, Parquet and text files into tables that name images."""

import csv
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from official_bar.data import images
from official_bar.data.sources import filesystem
from official_bar.data.sources.labels import companions, split_detection
from official_bar.data.sources.labels.table import Table
from official_bar.data.sources.source_options import (
  AmbiguousLabelsError,
  SourceOptions,
  normalize_field,
)
from official_bar.utils.errors import format_list

# The names of the column that names the image, by preference.
_FILE_COLUMNS = (
  'file_?name',
  r'(\w+_)?file_?name|(image_?|img_?|file_?)?paths?|files?|(image|img)_?name',
  'image|img',
  '(image_?|img_?)?id|name',
)
_DELIMITERS = ',;\t|'
_MAX_HEADER_LINE = 20  # Spreadsheets often have a title above the header.
_PROBE_ROW_COUNT = 8

Columns = dict[str, list[Any]]


class MalformedTableError(AmbiguousLabelsError):
  """A table's header names images, but its rows cannot be parsed.

  Attributes:
    header: The column names.
  """

  def __init__(self, message: str, header: Sequence[str]):
    super().__init__(message)
    self.header = header


def _is_image_path(value: Any) -> bool:
  return isinstance(value, str) and images.has_image_extension(value.strip())


def _find_file_column(
  names: Iterable[str], patterns: Sequence[str] = _FILE_COLUMNS
) -> str | None:
  for pattern, name in itertools.product(patterns, names):
    if re.fullmatch(pattern, normalize_field(name)):
      return name
  return None


def _infer_value_column(location: str) -> str:
  """Returns the meaning of the values of a table that has no header."""
  name = os.path.basename(location).lower()
  if re.search('partition|split', name) and not re.search('label|class', name):
    return 'split'
  return 'caption' if re.search('caption|prompt', name) else 'label'


def _split_line(line: str) -> tuple[list[str], str]:
  """Returns the cells of one line, and its most frequent delimiter."""
  delimiter = max(_DELIMITERS, key=line.count)
  row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
  return [cell.strip() for cell in row], delimiter


def _find_header(
  lines: Sequence[str], location: str
) -> tuple[list[str], str, int]:
  """Returns the column names, the delimiter, and the first row's line index."""
  # Of the lines above the first path, the header has the most names.
  best_header: tuple[list[str], str, int] | None = None
  max_name_count = 2
  for index, line in enumerate(lines):
    cells, delimiter = _split_line(line)
    if not any(cells):
      continue
    has_path = any(map(_is_image_path, cells))
    if _find_file_column(cells) and not has_path:
      return cells, delimiter, index + 1
    if has_path:
      if best_header:
        return best_header
      header = [f'column_{i + 1}' for i in range(len(cells))]
      if len(cells) == 2:
        header = [_infer_value_column(location)] * 2
      header[list(map(_is_image_path, cells)).index(True)] = 'file_name'
      return header, delimiter, index
    if (name_count := sum(map(bool, cells))) >= max_name_count:
      best_header, max_name_count = (cells, delimiter, index + 1), name_count
  # The images may be named by IDs without an extension.
  return *_split_line(lines[0] if lines else ''), 1


def _parse_delimited(text: str, location: str) -> Columns:
  lines = io.StringIO(text, newline=None).readlines()
  header, delimiter, start = _find_header(lines[:_MAX_HEADER_LINE], location)
  if repeated := [name for name in header if name and header.count(name) > 1]:
    raise MalformedTableError(
      f'{location} has two columns called {repeated[0]!r}. Rename one.', header
    )
  dialect: dict[str, Any] = {'delimiter': delimiter, 'skipinitialspace': True}
  reader = csv.reader(lines[start:], **dialect)
  columns: list[list[Any]] = [[] for _ in header]
  first_line = start  # Of the current row.
  try:
    for row in reader:
      if start + reader.line_num > first_line + 1:
        # A quoted cell may span lines, but then its quote must be closed.
        row_lines = lines[first_line : start + reader.line_num]
        list(csv.reader(row_lines, strict=True, **dialect))
      if any(row[len(header) :]):
        raise MalformedTableError(
          f'Line {first_line + 1} of {location} has more cells than its '
          f'header. Put quotes around a value that holds {delimiter!r}.',
          header,
        )
      # Concatenated tables repeat their header.
      if [cell.strip() for cell in row] != header:
        row += [''] * len(header)
        for column, cell in zip(columns, row, strict=False):
          column.append(cell)
      first_line = start + reader.line_num
  except csv.Error as error:
    raise MalformedTableError(
      f'The row at line {first_line + 1} of {location} has an unclosed quote '
      f'({error}). Close or remove it.',
      header,
    ) from None
  return dict(zip(header, columns, strict=True))


def _to_columns(rows: list[dict[str, Any]]) -> Columns:
  names = dict.fromkeys(name for row in rows for name in row)
  return {name: [row.get(name) for row in rows] for name in names}


def _parse_json_lines(text: str, location: str) -> Columns:
  rows = []
  for number, line in enumerate(io.StringIO(text, newline=None), 1):
    try:
      if line.strip():
        rows.append(dict(json.loads(line).items()))
    except (ValueError, AttributeError):
      raise AmbiguousLabelsError(
        f'Line {number} of {location} is not a JSON object.'
      ) from None
  return _to_columns(rows)


def _parse_json(text: str, location: str) -> Columns:
  """Parses [{...}], {path: {...} or value}, {split: [path]} or JSON Lines."""
  if re.match(r'\s*\{.*\}\s*\n\s*\{', text):
    return _parse_json_lines(text, location)
  rows, value_column = json.loads(text), _infer_value_column(location)
  if isinstance(rows, dict) and isinstance(rows.get('train'), list):
    rows = [
      {'file_name': path, 'split': split}
      for split, paths in rows.items()
      if split_detection.find_split_name(split) and isinstance(paths, list)
      for path in paths
    ]
  elif isinstance(rows, dict):
    rows = [
      {'file_name': path}
      | (row if isinstance(row, dict) else {value_column: row})
      for path, row in rows.items()
      if _is_image_path(path) or (isinstance(row, dict) and 'caption' in row)
    ]
  rows = rows if isinstance(rows, list) else []
  return _to_columns([row for row in rows if isinstance(row, dict)])


def _parse_attribute_list(lines: Sequence[str]) -> Columns | None:
  """Parses CelebA's format: a row count, names, and space-delimited rows."""
  lines = [line for line in lines if line]
  if lines and lines[0].isdecimal():
    lines = lines[1:]
  if len(lines) < 2:
    return None
  header, first_row = lines[0].split(), lines[1].split()
  if any(map(_is_image_path, header)) or not _is_image_path(first_row[0]):
    return None
  if len(header) == len(first_row) - 1:
    header = ['file_name', *header]
  rows = [line.split() for line in lines[1:]]
  if len(header) < 2 or any(len(row) != len(header) for row in rows):
    return None
  return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))


def _parse_text(text: str, location: str) -> Columns:
  """Parses a list of paths, each of which a value may follow."""
  lines = [line.strip() for line in io.StringIO(text, newline=None)]
  lines = [line for line in lines if not line.startswith('#')]
  header = _split_line(lines[0])[0] if lines else []
  if len(header) > 1 and _find_file_column(header):  # A CSV file named .txt.
    return _parse_delimited(text, location)
  if columns := _parse_attribute_list(lines):
    return columns
  value_column = _infer_value_column(location)
  value = '.+' if value_column == 'caption' else r'[^\t/]+'
  extensions = '|'.join(images.EXTENSIONS)
  pattern = re.compile(
    rf'(.*\.(?:{extensions}))"?[\s,;]+({value})(\t.*)?', re.IGNORECASE
  )
  names, values = [], []
  for line in lines:
    match = None if _is_image_path(line.strip('"')) else pattern.fullmatch(line)
    names.append((match[1] if match else line).strip('"'))
    values.append(match and match[2])
  return {'file_name': names} | ({value_column: values} if any(values) else {})


def _parse_parquet(data: bytes) -> Columns:
  from pyarrow import parquet

  file = parquet.ParquetFile(io.BytesIO(data))
  # img2dataset writes a large table without paths beside each shard.
  for batch in itertools.islice(file.iter_batches(_PROBE_ROW_COUNT), 1):
    columns = batch.to_pydict()
    if _find_file_column(columns) or _list_path_columns(columns):
      return file.read().to_pydict()
  return {}


def _parse_columns(data: bytes, location: str) -> Columns:
  extension = images.get_extension(location)
  if data.startswith(filesystem.LFS_SIGNATURE):
    raise AmbiguousLabelsError(
      f'Cannot read {location}: {filesystem.LFS_MESSAGE}.'
    )
  parse_text = {
    'jsonl': _parse_json_lines,
    'json': _parse_json,
    'csv': _parse_delimited,
    'tsv': _parse_delimited,
  }.get(extension, _parse_text)
  try:
    if extension == 'parquet':
      return _parse_parquet(data)
    return parse_text(data.decode('utf-8-sig'), location)
  except AmbiguousLabelsError:
    raise
  except UnicodeError:
    raise AmbiguousLabelsError(
      f'{location} is not UTF-8 text. Save it as UTF-8.'
    ) from None
  except (ValueError, OSError, csv.Error, RecursionError) as error:
    raise AmbiguousLabelsError(f'Cannot read {location}: {error}') from None


def _list_path_columns(columns: Columns) -> list[str]:
  """Returns the columns whose first values are paths of images, not URLs."""

  def has_paths(values: list[Any]) -> bool:
    first_values = list(
      itertools.islice(filter(None, values), _PROBE_ROW_COUNT)
    )
    return bool(first_values) and all(
      _is_image_path(value) and not value.startswith('http')
      for value in first_values
    )

  return [name for name, values in columns.items() if has_paths(values)]


def _select_file_column(
  columns: Columns, options: SourceOptions, location: str
) -> str | None:
  if options.image in columns:
    return options.image
  primary = [x for x in columns if not companions.is_companion_name(x)]
  if column := _find_file_column(primary, _FILE_COLUMNS[:-1]):
    return column
  path_columns = [x for x in _list_path_columns(columns) if x in primary]
  column = _find_file_column(path_columns or columns)
  if not column and len(path_columns) > 1:
    raise MalformedTableError(
      f'Any of {format_list(path_columns)} could be the image in {location}. '
      f'Add ::image={path_columns[-1]}, or another, to the source.',
      list(columns),
    )
  if column or path_columns:
    return column or path_columns[0]
  # An ID with another name, as in `id_code,diagnosis`.
  first_name = next(iter(columns), '')
  is_id = re.search(
    '(^|_)(id|key|code|index)(_|$)', normalize_field(first_name)
  )
  return first_name if is_id and len(columns) > 1 else None


def parse_table(
  data: bytes, location: str, options: SourceOptions
) -> Table | None:
  """Returns a table, or None if none of its columns names images.

  Args:
    data: The content of the file.
    location: Its path, whose extension determines its format.
    options: May name the image column.
  """
  columns = _parse_columns(data, location)
  if (file_column := _select_file_column(columns, options, location)) is None:
    return None

  def normalize_paths(values: list[Any]) -> list[str]:
    return [
      '' if x is None else str(x).strip().replace('\\', '/') for x in values
    ]

  names = normalize_paths(columns.pop(file_column))
  companion_files = [
    path
    for name in _list_path_columns(columns)
    if companions.is_companion_name(name) or file_column == options.image
    for path in normalize_paths(columns.pop(name))
    if path
  ]
  return Table(
    location,
    list(filter(None, names)),
    {name: list(itertools.compress(x, names)) for name, x in columns.items()},
    file_column,
    companion_files,
  )
