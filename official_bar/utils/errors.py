"""The exception for invalid input, and helpers that format its messages."""

import difflib
from collections.abc import Iterable


class BarError(ValueError):
  """Invalid input. The message is one line with the cause and the fix."""


def format_suggestion(word: str, candidates: Iterable[str]) -> str:
  """Returns ' Did you mean ...?' for the candidate closest to `word`, or ''."""
  matches = difflib.get_close_matches(word, list(candidates), n=1)
  return f' Did you mean {matches[0]!r}?' if matches else ''


def format_list(items: Iterable[object], max_count: int = 8) -> str:
  """Joins the first `max_count` of `items` with commas, and counts the rest."""
  strings = [str(item) for item in items]
  omitted_count = len(strings) - max_count
  suffix = f' and {omitted_count} more' if omitted_count > 0 else ''
  return ', '.join(strings[:max_count]) + suffix


def format_count(count: int, noun: str) -> str:
  """Returns `1 image` or `2,000 images`, for the `noun` image."""
  suffix = 'es' if noun.endswith('s') else 's'
  return f'{count:,} {noun}{suffix * (count != 1)}'
