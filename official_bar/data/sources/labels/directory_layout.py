"""Decides whether directories are wrappers, splits, chunks or classes.

An archive or an array file counts as a directory, and the numbered shards of
one name count as one directory.
"""

import collections
import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Iterator

from official_bar.data.sources import (
  file_types,
  filesystem,
  source,
  source_options,
)
from official_bar.data.sources.dataset_index import (
  DatasetIndex,
  normalize_unicode,
)
from official_bar.data.sources.labels import companions, split_detection
from official_bar.data.sources.labels.split_detection import EXCLUDED
from official_bar.data.sources.source_options import AmbiguousLabelsError
from official_bar.utils.errors import format_list

# What distinguishes shards: `-00001-of-00064`, `3fa8c1d2`, ` (2)` or `-b`.
_SHARD_SUFFIX = re.compile(
  r'\W?\b(?=[a-f]*\d)[0-9a-f]{4,}\b|-of(?=-)|[\W_]*\d+\)?|[-_][a-z]$'
)
_NUMBERED_CLASS = re.compile(r'n\d{8}|(class|label)[-_]?\d+', re.IGNORECASE)
_CHUNK_NAME = re.compile(
  r'(part|chunk|shard|batch|images?|imgs?|data)[-_ ]?\d+', re.IGNORECASE
)
_AUXILIARY_NAME = re.compile(
  r'masks?|annotations?|labels|trimaps|segmentation\w*|thumbnails'
  r'|conditioning\w*|(reg|regulari[sz]ation)(_\w+)?',
  re.IGNORECASE,
)
_IMAGE_DIRECTORY = re.compile(
  r'^([iI]mages?|imgs?|rgb)(?![a-z])|JPEGImages|Img8bit'
)
# The inputs and targets of image-to-image data sets.
_PAIRED_NAMES = (
  *({'source', 'target'}, {'input', 'target'}, {'input', 'output'}),
  *({'input', 'gt'}, {'lr', 'hr'}),
)


@dataclasses.dataclass
class _Directory:
  """A directory of images.

  Attributes:
    path: Its path from the source's root.
    rows: The images directly in it.
    children: Its subdirectories, by name.
    is_sharded: Whether it represents numbered shards.
  """

  path: str
  rows: list[int] = dataclasses.field(default_factory=list)
  children: dict[str, '_Directory'] = dataclasses.field(default_factory=dict)
  is_sharded: bool = False

  def iterate_rows(self) -> Iterator[int]:
    """Yields the images at any depth."""
    yield from self.rows
    for child in self.children.values():
      yield from child.iterate_rows()

  def list_classes(self) -> list[str]:
    """Returns the names of its subdirectories, below any wrappers."""
    if len(self.children) == 1:
      (child,) = self.children.values()
      if names := child.list_classes():
        return names
    return [x for x in self.children if not split_detection.is_generic_name(x)]


def _build_tree(index: DatasetIndex) -> _Directory:
  rows_by_directory = collections.defaultdict(list)
  for row, path in enumerate(index.paths):
    if index.splits[row] != EXCLUDED:
      rows_by_directory[path.rpartition('/')[0]].append(row)
  root = _Directory('')
  merges_shards = index.options.label != source_options.FOLDERS
  for path, rows in rows_by_directory.items():
    directory, parts = root, path.split('/')
    for depth, part in enumerate(parts, 1):
      name = stem = file_types.remove_container_suffix(part)
      if stem != part and merges_shards and not _NUMBERED_CLASS.fullmatch(stem):
        name = _SHARD_SUFFIX.sub('', stem).strip('-_. ')
      if name:
        child = _Directory('/'.join(parts[:depth]))
        directory = directory.children.setdefault(
          normalize_unicode(name), child
        )
        directory.is_sharded |= name != stem or '-of-' in part
    directory.rows += rows
  return root


class DirectoryLayout:
  """The class and the split that each image has by its path.

  Attributes:
    classes: The class of each image, or ''.
    splits: The split of each image, or ''.
    single_class_name: The name to use if there is only one class.
    notes: Phrases about the layout, as an ordered set.
  """

  def __init__(self, index: DatasetIndex):
    self._index, self._label_option = index, index.options.label
    self._stated_labels = set(index.labels) - {''}
    self._needs_classes = (
      not self._stated_labels and self._label_option != source_options.NONE
    )
    self._train_classes: set[str] = set()
    self.classes = [''] * len(index.paths)
    self.splits = [''] * len(index.paths)
    root = filesystem.get_absolute_path(index.root)
    self.single_class_name = os.path.basename(root)
    self.notes: dict[str, None] = {}
    self._visit_directory(_build_tree(index), '', '')

  def _assign_rows(self, rows: Iterable[int], split: str, name: str) -> None:
    for row in rows:
      self.splits[row], self.classes[row] = split, name
    if split in source.TRAIN_NAMES:
      self._train_classes.add(name)

  def _visit_directory(
    self, directory: _Directory, split: str, wrapper_name: str
  ) -> None:
    """Assigns the images of a `directory` that is above the class level."""
    children = dict(directory.children)
    self._assign_rows(directory.rows, split, '' if children else wrapper_name)
    if not children:
      return
    if not split and (roles := self._detect_splits(directory)):
      self.single_class_name = wrapper_name or self.single_class_name
      self._assign_rows(directory.rows, roles.pop('', EXCLUDED), '')
      for key in sorted(
        roles, key=lambda k: roles[k] not in source.TRAIN_NAMES
      ):
        self._visit_directory(children[key], roles[key], '')
      return
    for key in self._list_auxiliary_directories(directory):
      self._assign_rows(children.pop(key).iterate_rows(), EXCLUDED, '')
    if len(children) > 1 or children.keys() & self._train_classes:
      self._visit_siblings(directory, children, split, wrapper_name)
      return
    ((key, child),) = children.items()
    is_generic = split_detection.is_generic_name(key)
    if not is_generic and not self._are_chunks(directory, children):
      wrapper_name = key
    is_archive = file_types.get_archive_type(child.path)
    if child.children and not split and not is_archive:
      self.notes[f'inside {child.path}/'] = None
    self._visit_directory(child, split, wrapper_name)

  def _visit_siblings(
    self,
    parent: _Directory,
    children: dict[str, _Directory],
    split: str,
    wrapper_name: str,
  ) -> None:
    """Assigns the images of `children`, which are chunks or classes."""
    are_chunks = self._are_chunks(parent, children)
    if are_chunks and not self._label_option:
      self.notes['numbered directories taken as chunks'] = None
    if not (are_chunks or self._label_option) and self._needs_classes:
      self._check_not_image_pairs(parent, children)
      self._check_single_class_level(parent, children)
    split_classes = {}
    if not split and not self._label_option:
      split_classes = split_detection.parse_split_prefixes(children)
    for key, child in children.items():
      if are_chunks and self._label_option and not child.children:
        self._assign_rows(child.rows, split, key)
      elif are_chunks or not self._needs_classes:
        self._visit_directory(child, split, wrapper_name)
      elif split_classes:
        self._assign_rows(child.iterate_rows(), *split_classes[key])
      elif not split and _holds_only_splits(child):  # cat/train, cat/val
        for name, part in child.children.items():
          self._assign_rows(part.iterate_rows(), name.lower(), key)
        self._assign_rows(child.rows, split, key)
      else:
        self._assign_rows(child.iterate_rows(), split, key)
        for name in self._list_auxiliary_directories(child):
          self._assign_rows(child.children[name].iterate_rows(), EXCLUDED, '')

  def _detect_splits(self, directory: _Directory) -> dict[str, str] | None:
    """Returns the split of each child, or None if they are not splits."""
    children = directory.children
    classes = {name: child.list_classes() for name, child in children.items()}
    split_names = set(map(split_detection.find_split_name, classes))
    if directory.rows and split_names.isdisjoint(source.TRAIN_NAMES):
      classes[''] = []  # Images beside val/.
    if len(classes) < 2 or self._stated_labels & classes.keys():
      return None
    cannot_be_classes = bool(self._stated_labels) or all(
      child.is_sharded for child in children.values()
    )
    try:
      return split_detection.detect_splits(
        self._index.get_location(directory.path), classes, cannot_be_classes
      )
    except AmbiguousLabelsError:
      if self._label_option:
        return None
      raise

  def _check_single_class_level(
    self, parent: _Directory, children: dict[str, _Directory]
  ) -> None:
    """Rejects `2023/cat` beside `2024/cat`, and `pets/cat` beside `cat`."""
    nested = {name: set(x.list_classes()) for name, x in children.items()}
    first_name = next(iter(nested))
    are_identical = len(nested[first_name]) > 1 and all(
      names == nested[first_name] for names in nested.values()
    )
    wrappers = [x for x in nested if len(nested[x] & children.keys()) > 1]
    if are_identical or wrappers:
      nested_names = sorted(nested[next(iter(wrappers), first_name)])
      raise AmbiguousLabelsError(
        f'The classes in {self._index.get_location(parent.path)} could be '
        f'{format_list(children, 3)}, or {format_list(nested_names, 3)} within '
        'them. Add ::label=folders or ::label=subfolders to the source.'
      )

  def _check_not_image_pairs(
    self, parent: _Directory, children: dict[str, _Directory]
  ) -> None:
    """Rejects `source/1.png` beside `target/1.png`, and the like."""
    image_names = list(filter(_IMAGE_DIRECTORY.search, children))
    if {name.lower() for name in children} in _PAIRED_NAMES:
      name = max(children)
    elif image_names and len(image_names) < len(children):
      name = image_names[0]
    else:
      return

    def list_stems(key: str) -> set[str]:
      rows = children[key].iterate_rows()
      return {_get_stem(self._index.paths[row]) for row in rows}

    for other in children:
      if (
        other != name
        and other not in image_names
        and (
          (image_names and companions.is_companion_name(other))
          or list_stems(other) == list_stems(name)
        )
      ):
        location = self._index.get_location(parent.path)
        raise AmbiguousLabelsError(
          f'{name} and {other} in {location} could be two classes, or two '
          'versions of the same images. For classes, add ::label=folders to '
          f'the source; for one version, pass {location}/{name}.'
        )

  def _list_auxiliary_directories(self, directory: _Directory) -> list[str]:
    """Returns `masks` and the like, if they are all that is beside `images`."""
    if self._label_option == source_options.FOLDERS:
      return []
    names = list(filter(_AUXILIARY_NAME.fullmatch, directory.children))
    others = [name for name in directory.children if name not in names]
    if len(others) == 1 and split_detection.is_generic_name(others[0]):
      return names
    return []

  def _are_chunks(
    self, parent: _Directory, children: dict[str, _Directory]
  ) -> bool:
    """Returns whether `children` only limit the number of files in each."""
    if self._label_option == source_options.SUBFOLDERS:
      has_classes = any(child.list_classes() for child in children.values())
      return len(children) > 1 and has_classes
    if self._label_option or not self._needs_classes:
      return False
    names = sorted(children)
    if all(map(_CHUNK_NAME.fullmatch, names)):
      return True
    if all(self._is_hash_prefix(name, children[name]) for name in names):
      return True
    widths = set(map(len, names))
    if not all(map(str.isdecimal, names)) or len(widths) > 1:
      return False
    if self._index.has_chunks:
      return True
    if len(names) < 2 or min(widths) < 2 or not names[0].startswith('0'):
      return False
    if all(children[name].children for name in names):
      return len({tuple(children[name].list_classes()) for name in names}) == 1
    # Chunks have one size, and their files are numbered consecutively.
    paths = self._index.paths
    file_numbers = [
      [_parse_last_number(paths[row]) for row in children[name].iterate_rows()]
      for name in names
    ]
    pairs = itertools.pairwise(file_numbers)
    are_consecutive = all(max(first) < min(second) for first, second in pairs)
    sizes = [len(numbers) for numbers in file_numbers]
    have_one_size = set(sizes[:-1]) == {max(sizes)}
    # Few data sets have so many classes that their numbers need four digits.
    evidence_count = are_consecutive + have_one_size + (min(widths) > 3)
    if evidence_count == 2:
      raise AmbiguousLabelsError(
        f'The directories {format_list(names, 3)} in '
        f'{self._index.get_location(parent.path)} could be classes, or chunks '
        'of one class. Add ::label=folders or ::label=none to the source.'
      )
    return evidence_count == 3

  def _is_hash_prefix(self, name: str, directory: _Directory) -> bool:
    """Returns whether `directory` holds files as `3f` holds `3fa8…c1.jpg`."""
    paths = (self._index.paths[row] for row in directory.iterate_rows())
    pattern = rf'{re.escape(name)}[0-9a-f]{{16,}}\.'
    return all(re.match(pattern, os.path.basename(path)) for path in paths)


def _holds_only_splits(directory: _Directory) -> bool:
  names = {name.lower() for name in directory.children}
  split_names = {*source.TRAIN_NAMES, *source.VALIDATION_NAMES}
  return names <= split_names and not names.isdisjoint(source.TRAIN_NAMES)


def _get_stem(path: str) -> str:
  return os.path.splitext(os.path.basename(path))[0]


def _parse_last_number(path: str) -> int:
  """Returns the last number in the stem of `path`, or -1."""
  return int([-1, *re.findall('[0-9]{1,18}', _get_stem(path))][-1])
