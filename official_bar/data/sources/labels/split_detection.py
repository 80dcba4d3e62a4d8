"""Decides whether directories or shards are splits. A name is not enough."""

import re
from collections.abc import Collection, Mapping

from official_bar.data.sources import source
from official_bar.data.sources.source_options import AmbiguousLabelsError
from official_bar.utils.errors import format_list

# The split of images that belong to none, such as masks.
EXCLUDED = '(excluded)'

_TRAIN, _VALIDATION = set(source.TRAIN_NAMES), set(source.VALIDATION_NAMES)
_UNUSED = ('extra', 'unlabeled', 'unlabelled', 'pred')
_SPLIT_NAMES = (*source.TRAIN_NAMES, *source.VALIDATION_NAMES, *_UNUSED)
# Words that do not name a class.
_GENERIC_WORDS = frozenset(
  {'images', 'image', 'imgs', 'img', 'jpegimages', 'jpg', 'png'}
  | {'data', 'dataset', 'set', 'shard', 'shards', 'part', 'unknown'}
)


def _split_words(name: str) -> set[str]:
  return set(re.findall(r'[^\W\d_]+', name.lower()))


def find_split_name(name: str) -> str:
  """Returns the split that is a word of `name`, or ''."""
  words = _split_words(name)
  return next((split for split in _SPLIT_NAMES if split in words), '')


def is_generic_name(name: str) -> bool:
  """Returns whether `name` cannot be a class, as `images` and `val2017`."""
  words = _split_words(name)
  return not name or (bool(words) and words <= {*_GENERIC_WORDS, *_SPLIT_NAMES})


def detect_splits(
  location: str,
  directories: Mapping[str, Collection[str]],
  cannot_be_classes: bool,
) -> dict[str, str] | None:
  """Returns the split of each directory, or None if they are not splits.

  Args:
    location: Their parent, for error messages.
    directories: The names of the subdirectories of each.
    cannot_be_classes: Whether the classes are known to come from elsewhere.
  """
  words = {name: _split_words(name) for name in directories}
  common_words = set.intersection(*words.values()) | _GENERIC_WORDS
  roles = {}
  for name in directories:
    distinct_words = words[name] - common_words
    may_be_split = cannot_be_classes or len(distinct_words) == 1
    roles[name] = find_split_name(' '.join(distinct_words)) * may_be_split
  train = [name for name in directories if roles[name] in _TRAIN]
  held_out = [name for name in directories if roles[name] in _VALIDATION]
  others = [name for name in directories if not roles[name]]

  def have_common_class(first: list[str], second: list[str]) -> bool:
    return any(
      set(directories[a]) & set(directories[b]) for a in first for b in second
    )

  if not train:
    if not held_out:
      return None
    is_remainder = len(others) == 1 and not words[others[0]] - common_words
    are_alike = len(others) <= 1 and have_common_class(
      held_out[:1], others or held_out
    )
    if cannot_be_classes or is_remainder or are_alike:
      return {name: role or 'train' for name, role in roles.items()}
    return None
  if cannot_be_classes:
    return {name: role or 'train' for name, role in roles.items()}
  is_nested = any(directories[name] for name in train)
  if not others or have_common_class(train, held_out):
    return {name: role or EXCLUDED for name, role in roles.items()}
  if not held_out and not (is_nested and len(others) == 1):
    return None  # Beside `car` and `ship`, `train` is a class.
  if len(others) > 1 and not is_nested:
    return None
  raise AmbiguousLabelsError(
    f'{format_list(directories)} in {location} could be splits or classes. For '
    f'splits, pass {location}/{train[0]}; for classes, add ::label=folders to '
    'the source.'
  )


def parse_split_prefixes(names: Collection[str]) -> dict[str, tuple[str, str]]:
  """Returns the split and class of `names`, if all are like `trainA`."""
  pattern = f'((?i:{"|".join(_SPLIT_NAMES)}))(?:[-_ ]|(?=[A-Z]))(.+)'
  matches = [re.fullmatch(pattern, name) for name in names]
  pairs = {match[0]: (match[1].lower(), match[2]) for match in matches if match}
  train_classes = {name for split, name in pairs.values() if split in _TRAIN}
  other_classes = {
    name for split, name in pairs.values() if split not in _TRAIN
  }
  if all(matches) and other_classes and other_classes <= train_classes:
    return pairs
  return {}
