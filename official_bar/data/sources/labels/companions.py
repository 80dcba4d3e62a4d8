"""Recognizes masks and conditioning images that accompany the real images."""

import os
import re
from collections.abc import Sequence

from official_bar.data.sources import source_options
from official_bar.data.sources.dataset_index import DatasetIndex

DESCRIPTION = 'masks and other companion images'

# Words that distinguish the path of a companion from that of its image.
_COMPANION_STEMS = (
  *('mask', 'seg', 'label', 'anno', 'gt', 'ground', 'trimap', 'matte'),
  *('alpha', 'depth', 'normal', 'edge', 'canny', 'cond', 'control'),
  *('pose', 'superpixel'),
)
_COMPANION_WORD = re.compile(
  r'(mask(label)?|seg(mentation)?(class|object)?|label|anno(tation)?|gt|trimap'
  r'|ground|truth|groundtruth|matte|alpha|depth|normal|edge|canny'
  r'|cond(ition(ing)?|label)?|control|pose|superpixel)s?'
)
_IMAGE_WORD = re.compile(r'(jpeg)?(image|img)s?|rgb|color|input|raw|sat|maps?')
# Directories whose files pair up with the images by their names alone.
_COMPANION_DIRECTORY = re.compile(
  r'(^|/)(masks|annotations|segmentations?|trimaps|conditioning(_images)?)/'
)
# Fewer matches are coincidences, such as `face.png` and `face_mask.png`.
_MIN_COMPANION_FRACTION = 0.05

Key = tuple[str, ...]


def is_companion_name(name: str) -> bool:
  """Returns whether a field's `name` is like `mask` or `conditioning_image`."""
  words = re.findall('[A-Z]?[a-z]+|[A-Z]+(?![a-z])', name)
  return any(_COMPANION_WORD.fullmatch(word.lower()) for word in words)


def _split_path(path: str, uses_directories: bool) -> tuple[Key, bool]:
  """Returns the key shared with companions, and whether `path` is one."""
  stem = path.rpartition('.')[0] or path
  directory = ''
  if not uses_directories:
    directory, stem = os.path.split(stem)
  # `a1mask` and `aMask` end in the word `mask`.
  stem = re.sub(r'(?<=[a-z])(?=Mask)|(?<=\d)(?=[mM]ask)', '_', stem)
  words = re.findall(r'[^\W_]+', stem.lower())
  roles = [i for i, word in enumerate(words) if _COMPANION_WORD.fullmatch(word)]
  if roles and 0 < roles[-1] == len(words) - 2 and len(words[-1]) == 1:
    # `a_mask_1` is a second mask of `a`, but `a/mask/1` is the mask of `a/1`.
    words = words[:-1] if re.search(r'[^/][-_][a-z]+[-_]\d$', stem) else words
  key = [
    word
    for i, word in enumerate(words)
    if i not in roles and not _IMAGE_WORD.fullmatch(word)
  ]
  return (directory, *key), bool(roles)


def _get_stem(path: str) -> str:
  return os.path.splitext(os.path.basename(path))[0]


def remove_companions(
  index: DatasetIndex, prefix: str, paths: Sequence[str], files: Sequence[int]
) -> list[int]:
  """Returns `files` without companion images, and reports those as skipped.

  A companion has the path of another image, but for a word such as `mask`:
  `a_mask.png` beside `a.jpg`, or `depth/a.png` beside `images/a.jpg`.

  Args:
    index: The source's index.
    prefix: The path of the directory or archive in the index.
    paths: The paths within it.
    files: The indices into `paths` of the images.
  """
  if index.options.image or index.has_explicit_paths:
    return list(files)
  all_paths = '\n'.join(paths[i] for i in files).lower()
  stems = [stem for stem in _COMPANION_STEMS if stem in all_paths]
  min_count = max(1, _MIN_COMPANION_FRACTION * len(files))
  if sum(map(all_paths.count, stems)) < min_count:  # The usual, fast case.
    return list(files)
  uses_directories = index.options.label != source_options.FOLDERS
  parsed = {i: _split_path(paths[i], uses_directories) for i in files}
  image_files = [i for i in files if not parsed[i][1]]
  image_keys = {parsed[i][0] for i in image_files}
  image_stems = {_get_stem(paths[i]) for i in image_files}
  companion_files = {
    i
    for i, (key, has_companion_word) in parsed.items()
    if has_companion_word
    and (
      key in image_keys
      or (
        _COMPANION_DIRECTORY.search(paths[i].lower())
        and _get_stem(paths[i]) in image_stems
      )
    )
  }
  if len(companion_files) < min_count:
    return list(files)
  index.report.record_skipped(
    DESCRIPTION, [prefix + paths[i] for i in sorted(companion_files)]
  )
  return [i for i in files if i not in companion_files]
