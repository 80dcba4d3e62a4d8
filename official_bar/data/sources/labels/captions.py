"""Normalizes captions, and derives them from file names."""

import os
import re
from typing import Any

from official_bar.data.sources.dataset_index import normalize_unicode
from official_bar.utils.errors import BarError

# The counter at the end of `red_car_001` or `red car (2)`.
_COUNTER = re.compile(r'([-_]+\d+|\s*\(\d+\))$')


def parse_caption(value: Any, location: str) -> str:
  """Returns a field's `value` as one line, or '' if it is empty.

  Args:
    value: A string, UTF-8 bytes, None, or a list, whose first item is used.
    location: The file that holds it, for error messages.
  """
  if isinstance(value, list):
    value = next(iter(value), None)
  if isinstance(value, bytes):
    try:
      value = value.decode('utf-8-sig')
    except UnicodeError:
      raise BarError(
        f'A caption in {location} is not UTF-8 text. Save it as UTF-8.'
      ) from None
  caption = '' if value is None or value != value else str(value)
  if '\0' in caption:
    raise BarError(
      f'A caption in {location} has NUL characters, as UTF-16 does. Save it as '
      'UTF-8.'
    )
  return normalize_unicode(' '.join(caption.split()))


def is_numeric_annotation(data: bytes) -> bool:
  """Returns whether a text file holds only numbers, as YOLO's boxes do."""
  return re.fullmatch(rb'[-+.,\deE\s]*', data) is not None


def derive_from_filename(path: str) -> str:
  """Returns `red car` for `cars/red_car_001.png`."""
  stem = os.path.splitext(os.path.basename(path))[0]
  words = re.split(r'[-_\s]+', _COUNTER.sub('', stem) or stem)
  return normalize_unicode(' '.join(filter(None, words)))
