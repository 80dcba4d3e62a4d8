"""Records how a source was read, and which of its files were skipped."""

import collections
import dataclasses
import os
from collections.abc import Collection, Sequence

from official_bar.data.sources import file_types
from official_bar.utils.errors import format_count, format_list

_MAX_EXAMPLES = 3


@dataclasses.dataclass
class ScanReport:
  """What the format readers report to the user. No logic reads its strings.

  Attributes:
    notes: Phrases about the layout, as an ordered set.
    file_counts: The number of archives and array files read, by format.
    caption_origin: Where captions were found, or ''.
  """

  notes: dict[str, None] = dataclasses.field(default_factory=dict)
  file_counts: collections.Counter[str] = dataclasses.field(
    default_factory=collections.Counter
  )
  caption_origin: str = ''
  _warnings: dict[str, str] = dataclasses.field(default_factory=dict)
  _skipped: dict[str, tuple[int, list[str]]] = dataclasses.field(
    default_factory=dict
  )

  def add_note(self, phrase: str) -> None:
    self.notes[phrase] = None

  def add_warning(self, sentence: str, topic: str = '') -> None:
    """Records `sentence`, unless there is already a warning about `topic`."""
    self._warnings.setdefault(topic or sentence, sentence)

  def record_non_utf8(self, paths: Sequence[str]) -> None:
    if paths:
      self.add_warning(
        f'Some file names are not UTF-8, such as {paths[0]!a}, so class names '
        'may be garbled. Their encoding is not detected: rename the files, or '
        'extract the archive with its encoding.',
        topic='encoding',
      )

  def record_skipped(
    self, description: str, names: Collection[str], replace: bool = False
  ) -> None:
    """Counts skipped files, and keeps a few with different extensions.

    Args:
      description: What they are, as a plural noun phrase.
      names: Their paths.
      replace: Whether to discard the earlier count for `description`.
    """
    if replace:
      self._skipped.pop(description, None)
    if not names:
      return
    count, examples = self._skipped.get(description, (0, []))
    candidates = [*examples, *names]
    by_extension = {os.path.splitext(x)[1]: x for x in reversed(candidates)}
    examples = [*sorted(by_extension.values()), *candidates[:_MAX_EXAMPLES]]
    examples = list(dict.fromkeys(examples))[:_MAX_EXAMPLES]
    self._skipped[description] = count + len(names), examples

  def format_layout(self) -> str:
    file_counts = [
      format_count(count, f'{file_format} file')
      for file_format, count in self.file_counts.items()
    ]
    return format_list([*file_counts, *self.notes])

  def format_skipped(self) -> list[str]:
    """Returns one sentence for each kind of skipped file."""
    return [
      f'Skipped {description} ({count:,}): {", ".join(examples)}'
      + ('.' if count == len(examples) else ' and more.')
      for description, (count, examples) in self._skipped.items()
    ]

  def format_warnings(self) -> list[str]:
    """Returns the indented lines that follow a source's summary."""
    sentences = [*self.format_skipped(), *self._warnings.values()]
    return [f'  {sentence}' for sentence in sentences]

  def format_conversions(self) -> list[str]:
    """Returns advice on skipped data files whose format is not supported."""
    return [
      f'{name}: {advice}'
      for _, examples in self._skipped.values()
      for name in examples
      if (advice := file_types.describe_conversion(name))
    ][:1]
