"""Finds the image that a table's cell refers to."""

import collections
import functools
import itertools
import os
from collections.abc import Iterable, Sequence

from official_bar.data import images
from official_bar.data.sources.dataset_index import normalize_unicode
from official_bar.data.sources.labels import split_detection
from official_bar.data.sources.source_options import AmbiguousLabelsError


def _normalize_stem(path: str) -> str:
  """Returns `path` without its image extension, and with single spaces."""
  path = ' '.join(path.split())
  has_extension = images.has_image_extension(path) or path.endswith('.npy')
  return path.rpartition('.')[0] if has_extension else path


class PathMatcher:
  """Matches the names in tables with the paths of a source's images."""

  def __init__(self, paths: Sequence[str]):
    self._paths = [normalize_unicode(path) for path in paths]
    self._row_by_path = {path: row for row, path in enumerate(self._paths)}

  @functools.cached_property
  def _rows_by_stem(self) -> dict[str, list[int]]:
    rows = collections.defaultdict(list)
    for row, path in enumerate(self._paths):
      rows[_normalize_stem(os.path.basename(path))].append(row)
    return rows

  def find_rows(
    self, table_path: str, names: Iterable[str]
  ) -> list[int | None]:
    """Returns the row of each of `names`, or None where no image matches.

    Args:
      table_path: The table's path, which `names` may be relative to.
      names: Paths, file names or stems.
    """
    directory = os.path.dirname(normalize_unicode(table_path))
    rows, prefix = [], f'{directory}/'.lstrip('/')
    for name in map(normalize_unicode, names):
      if (row := self._row_by_path.get(prefix + name)) is None:
        row = self._row_by_path.get(
          os.path.normpath(os.path.join(directory, name))
        )
      rows.append(self._match_suffix(table_path, name) if row is None else row)
    return rows

  def _match_suffix(self, table_path: str, name: str) -> int | None:
    """Matches a bare name or stem, or a path from another machine."""
    name_parts = _normalize_stem(os.path.normpath(name)).split('/')
    rows = self._rows_by_stem.get(name_parts[-1], [])
    if len(rows) < 2:
      return next(iter(rows), None)
    table_split = split_detection.find_split_name(table_path)

    def score_row(row: int) -> tuple[int, int, bool]:
      path = self._paths[row]
      path_parts = _normalize_stem(path).split('/')
      pairs = zip(reversed(path_parts), reversed(name_parts), strict=False)
      common_parts = itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)
      return (
        len(list(common_parts)),
        len(os.path.commonpath([path, table_path])),
        split_detection.find_split_name(os.path.dirname(path)) == table_split,
      )

    best, second = sorted(rows, key=score_row, reverse=True)[:2]
    if score_row(best) == score_row(second):
      raise AmbiguousLabelsError(
        f'{name!r} in {table_path} could be {self._paths[best]} or '
        f'{self._paths[second]}. Write its path relative to the table.'
      )
    return best
