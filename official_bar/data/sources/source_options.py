"""Parses a source spec: a path, followed by options `::NAME=VALUE`."""

import dataclasses
import os
import re
from collections.abc import Collection, Iterable, Sequence

from PIL import ImageColor

from official_bar.utils.errors import BarError, format_list, format_suggestion

# Option values that do not name a field.
NONE, FOLDERS, SUBFOLDERS = 'none', 'folders', 'subfolders'
ALL_IMAGES, FILENAMES = 'all', 'filenames'

# The usual names of fields, by preference.
_IMAGE_FIELDS = ('image', 'img|rgb|image_raw|image/encoded')
_LABEL_FIELDS = (
  'label',
  '(class|label|category)_?name',
  'labels|cls|class|category|target|(class|label|category)_(id|idx|index)',
)
_CAPTION_FIELDS = (
  'caption',
  'text|txt',
  r'prompt|captions|description|sentences?|alt_?text|\w+_caption|caption_\w+',
)
_CHOICES = {
  'square': ('crop', 'pad'),
  'multilabel': ('first', 'combine', 'skip'),
}


class AmbiguousLabelsError(BarError):
  """The labels have no single reading. Jobs that need no labels ignore it."""


@dataclasses.dataclass(frozen=True)
class SourceOptions:
  """The options of a source spec, which docs/data.md describes.

  Attributes:
    label: The field with the class, or `none`, `folders` or `subfolders`.
    image: The field with the image, or `all` to read companion images too.
    caption: The field with the caption, or `filenames`.
    split: The table column with the split, or `none` to ignore tables' splits.
    missing: The comma-separated labels that mean "no label".
    multilabel: What to do with an image that has several labels.
    square: Whether images are cropped or padded to a square.
    background: The color behind transparent images and of padding.
    needs_captions: Whether the job uses captions. A spec cannot set it.
  """

  label: str | None = None
  image: str | None = None
  caption: str | None = None
  split: str | None = None
  missing: str | None = None
  multilabel: str | None = None
  square: str = 'crop'
  background: str | None = None
  needs_captions: bool = False

  @property
  def reads_labels(self) -> bool:
    """Whether labels may come from a field or a table."""
    return self.label not in (NONE, FOLDERS, SUBFOLDERS)

  @property
  def image_field(self) -> str | None:
    return None if self.image == ALL_IMAGES else self.image

  def parse_background(self) -> tuple[int, int, int] | None:
    """Returns `background` as RGB, from a CSS color or six hex digits."""
    if self.background is None:
      return None
    is_hex = re.fullmatch('[0-9a-fA-F]{6}', self.background)
    color = f'#{self.background}' if is_hex else self.background
    try:
      red, green, blue = ImageColor.getrgb(color)  # type: ignore[misc]
    except ValueError:
      raise BarError(
        f'The background is {self.background!r}; expected an opaque color, '
        'such as white, black or #336699.'
      ) from None
    return red, green, blue

  def select_image_field(self, location: str, fields: Collection[str]) -> str:
    """Returns which of the image `fields` in the file `location` to read."""
    if self.image_field and self.image_field not in fields:
      raise BarError(
        f'{location} has no images called {self.image!r}, only '
        f'{format_list(fields)}.'
      )
    matches = _match_fields(fields, _IMAGE_FIELDS) or list(fields)
    if not self.image_field and len(matches) > 1:
      raise BarError(
        f'Any of {format_list(matches)} could be the image in {location}. Add '
        f'::image={matches[0]}, or another, to the source.'
      )
    return self.image_field or matches[0]

  def select_label_field(
    self, location: str, fields: Collection[str], preferred: Sequence[str] = ()
  ) -> str | None:
    """Returns the field with the class, or None.

    Args:
      location: The file, for error messages.
      fields: The names of its fields.
      preferred: Fields that the format marks as labels.
    """
    if self.label:
      return self.label if self.reads_labels and self.label in fields else None
    matches = _match_fields(preferred, _LABEL_FIELDS) or preferred
    matches = matches or _match_fields(fields, _LABEL_FIELDS)
    if len(matches) > 1:
      raise build_ambiguous_field_error(location, matches)
    return next(iter(matches), None)

  def select_caption_field(
    self, location: str, fields: Collection[str]
  ) -> str | None:
    """Returns which of the `fields` in the file `location` is the caption."""
    if self.caption:
      return self.caption if self.caption in fields else None
    matches = _match_fields(set(fields) - {self.label or ''}, _CAPTION_FIELDS)
    if len(matches) > 1 and self.needs_captions:
      raise BarError(
        f'Any of {format_list(sorted(matches))} could be the caption in '
        f'{location}. Add ::caption={min(matches)}, or another, to the source.'
      )
    return min(matches, default=None)


_OPTION_NAMES = [field.name for field in dataclasses.fields(SourceOptions)][:-1]


def _match_fields(fields: Iterable[str], patterns: Sequence[str]) -> list[str]:
  """Returns the `fields` that match the first pattern that matches any."""
  for pattern in patterns:
    if matches := [
      field for field in fields if re.fullmatch(pattern, normalize_field(field))
    ]:
      return matches
  return []


def is_caption_name(field: str) -> bool:
  return bool(_match_fields([field], _CAPTION_FIELDS))


def normalize_field(name: str) -> str:
  """Returns a field's name in snake case: `File Name` is `file_name`."""
  return re.sub(r'[\s-]+', '_', name.strip().lower())


def build_ambiguous_field_error(
  location: str, fields: Sequence[str]
) -> AmbiguousLabelsError:
  return AmbiguousLabelsError(
    f'The class in {location} could be {" or ".join(fields[:8])}. Add '
    f'::label={fields[0]} or another to the source, or ::label=none for one '
    'class.'
  )


def parse_spec(spec: str) -> tuple[str, SourceOptions]:
  """Returns the path and the options of `spec`. A later option wins."""
  path, *assignments = re.split(r'::(?=\w+=)', spec)
  values: dict = dict(assignment.split('=', 1) for assignment in assignments)
  for name, value in values.items():
    if name not in _OPTION_NAMES:
      raise BarError(
        f'{spec} has the unknown option ::{name}; expected one of '
        f'{format_list(_OPTION_NAMES)}.{format_suggestion(name, _OPTION_NAMES)}'
      )
    if value not in _CHOICES.get(name, [value]):
      raise BarError(
        f'::{name} is {value!r}; expected one of {format_list(_CHOICES[name])}.'
      )
    if not value and name != 'missing':
      raise BarError(f'::{name} has no value in {spec}.')
  if not path:
    raise BarError(
      'The data source is empty; expected a directory, an archive or `demo`.'
    )
  options = SourceOptions(**values)
  options.parse_background()
  return os.path.expanduser(path), options


def add_source_options(spec: str, **options: str | None) -> str:
  """Returns `spec` followed by `::NAME=VALUE` for each value but None."""
  spec += ''.join(
    f'::{name}={value}' for name, value in options.items() if value is not None
  )
  parse_spec(spec)
  return spec
