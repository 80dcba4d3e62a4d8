"""Finds the images and labels among the arrays of a directory's files."""

import collections
import contextlib
import functools
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from official_bar.data import high_bit_depth, image_arrays
from official_bar.data.image_arrays import ArrayLayout
from official_bar.data.sources import file_types, filesystem, source
from official_bar.data.sources.dataset_index import DatasetIndex, FileListing
from official_bar.data.sources.formats import array_files
from official_bar.data.sources.formats.named_array import (
  IMAGE_WORDS,
  LABEL_WORDS,
  NamedArray,
  split_words,
)
from official_bar.data.sources.labels import (
  captions,
  companions,
  label_values,
)
from official_bar.data.sources.source_options import (
  AmbiguousLabelsError,
  SourceOptions,
  build_ambiguous_field_error,
)
from official_bar.utils.errors import BarError, format_list

# Formats that only hold data sets, and whose file names are never classes.
_DATASET_FORMATS = 'IDX', 'CIFAR'
_PROBE_IMAGE_COUNT = 256


def list_label_files(root: str, name: str) -> list[str]:
  """Returns the files in `root` that have labels for the file `name`."""
  stem_words = set(split_words(file_types.remove_container_suffix(name)))

  def is_label_file(other: str) -> bool:
    if other == name or not file_types.get_array_format(other):
      return False
    words = set(split_words(file_types.remove_container_suffix(other)))
    if file_types.get_array_format(name) == 'CIFAR':
      return 'meta' in words
    has_same_qualifier = words - LABEL_WORDS == stem_words - IMAGE_WORDS
    return bool(words & LABEL_WORDS) and has_same_qualifier

  return list(filter(is_label_file, filesystem.list_directory(root or '/')[1]))


def _open_arrays(
  index: DatasetIndex, prefix: str, listing: FileListing, files: Iterable[int]
) -> list[NamedArray]:
  paths = {listing.paths[i]: i for i in files}
  arrays = []
  for path, i in paths.items():
    # torchvision keeps each IDX file beside its compressed download.
    if not (path.endswith('.gz') and path.removesuffix('.gz') in paths):
      location = index.get_location(prefix + path)
      content = listing.open_container(i, location)
      by_key = array_files.open_arrays(content, location)
      # With one array under a generic key, the file's name gives its role.
      if len(by_key) == 1 and by_key.keys() <= {'arr_0', 'x', 'y'}:
        by_key = {'': by_key.popitem()[1]}
      arrays += [NamedArray(i, path, *item) for item in by_key.items()]
  return arrays


def _select_image_arrays(
  index: DatasetIndex, prefix: str, arrays: list[NamedArray]
) -> list[NamedArray]:
  """Returns the arrays of images, without masks and other alternatives."""
  candidates = [array for array in arrays if array.layout]
  candidates = [
    array for array in candidates if not array.words & LABEL_WORDS
  ] or candidates
  alternatives = collections.defaultdict(list)
  for array in candidates:
    # Separate files, and single images in HDF5, are further examples.
    is_single = (
      array.layout is ArrayLayout.IMAGE and array.file_format == 'HDF5'
    )
    is_example = is_single or not (array.key or array.file_format == 'IDX')
    alternatives[array if is_example else (array.group, array.split)].append(
      array
    )
  selected = []
  for group in alternatives.values():
    if len(group) > 1 or (group[0].key and index.options.image_field):
      group = [_select_alternative(index, prefix, group)]
    selected += group
  paths = [f'{array.path}/{array.key}'.rstrip('/') for array in selected]
  indices = companions.remove_companions(
    index, prefix, paths, range(len(paths))
  )
  return [selected[i] for i in indices]


def _select_alternative(
  index: DatasetIndex, prefix: str, group: list[NamedArray]
) -> NamedArray:
  """Returns which of one split's arrays holds the images."""
  location = index.get_location(prefix + group[0].group[0])
  if not group[0].key:
    raise BarError(
      f'{location} holds several data sets '
      f'({format_list(array.path for array in group)}). Pass a pattern that '
      'matches the files of one.'
    )
  candidates = group
  if not index.options.image_field:
    candidates = [x for x in group if x.words & IMAGE_WORDS] or group
  by_field = {array.field_name: array for array in candidates}
  selected = by_field[index.options.select_image_field(location, by_field)]
  index.has_image_field = True
  index.report.record_skipped(
    'other arrays of images', [x.describe() for x in group if x is not selected]
  )
  return selected


def _find_fields(
  images: NamedArray, others: Sequence[NamedArray]
) -> dict[str, NamedArray]:
  """Returns those of `others` that have a value for each image, by field."""
  return {
    array.field_name: array
    for array in others
    if array.is_field
    and (array.values.shape or (1,))[0] == images.image_count
    and array.split in (images.split, '')
  }


def _select_label_array(
  images: NamedArray,
  others: Sequence[NamedArray],
  options: SourceOptions,
  location: str,
) -> NamedArray | None:
  """Returns the labels among `others`, the arrays beside `images`."""
  fields = _find_fields(images, others)
  if options.label:
    field = options.select_label_field(location, fields)
    return fields[field] if field else None
  # Names pair `x_train` with `y_train`, and `images_1` with `labels_1`.
  named = [
    array
    for array in others
    if array.words & LABEL_WORDS
    and array.words - LABEL_WORDS == images.words - IMAGE_WORDS
    and array.is_field
  ]
  if mismatched := [array for array in named if array not in fields.values()]:
    raise AmbiguousLabelsError(
      f'{mismatched[0].describe()} does not have one label for each image of '
      f'{images.describe()}. Fix it, or add ::label=none to the source.'
    )
  candidates = named or [
    array
    for array in fields.values()
    if array.words & LABEL_WORDS and array.name != 'coarse_labels'  # CIFAR-100
  ]
  if len(candidates) > 1:
    raise build_ambiguous_field_error(
      location, [array.field_name for array in candidates]
    )
  return next(iter(candidates), None)


def _read_rows(array: NamedArray, location: str) -> list[Any]:
  """Returns the value of each row. One-hot rows become class indices."""
  if array.values.dtype.hasobject:
    raise AmbiguousLabelsError(
      f'{array.name} in {location} is an array of pickled objects, which is '
      'not loaded. Save it with .astype(str), or add ::label=none.'
    )
  try:
    values = np.atleast_1d(array.values[...])
  except Exception as error:  # zipfile, zlib and h5py have their own types.
    raise BarError(
      f'Cannot read {array.name} in {location}: {error}.'
    ) from None
  values = values.reshape(len(values), -1)
  if values.shape[1] > 1 and np.isin(values, (0, 1)).all():
    return [np.flatnonzero(row).tolist() for row in values]
  return values.tolist()


def _infer_value_ranges(
  arrays: Sequence[NamedArray], location: str
) -> dict[np.dtype, tuple[int, int]]:
  """Returns the black and white levels of each dtype but uint8.

  They come from a sample of all files, so that a dark image stays dark.
  """
  ranges = {}
  for dtype in {array.values.dtype for array in arrays} - {np.dtype(np.uint8)}:
    group = [array for array in arrays if array.values.dtype == dtype]
    group = group[:: math.ceil(len(group) / _PROBE_IMAGE_COUNT)]
    samples = []
    for array in group:
      step = math.ceil(array.image_count * len(group) / _PROBE_IMAGE_COUNT)
      for row in range(0, array.image_count, step):
        with contextlib.suppress(source.CorruptExampleError):
          values = array.read_values(row)
          samples += [values.min(), values.max()]
    try:
      ranges[dtype] = image_arrays.infer_value_range(np.array(samples, dtype))
    except ValueError as error:
      raise BarError(
        f'Cannot read {group[0].describe()} in {location} as images: {error}.'
      ) from None
  return ranges


def _read_pixels(
  array: NamedArray, value_range: tuple[int, int] | None, row: int
) -> np.ndarray:
  """Returns the image at `row` as uint8 [H, W, 3 or 4]."""
  values = array.read_values(row)
  if value_range:
    if not np.isfinite(values).all():
      raise source.CorruptExampleError('it has NaN or infinite values')
    black_level, white_level = value_range
    values = high_bit_depth.scale_to_uint8(values, white_level, black_level)
  return np.ascontiguousarray(image_arrays.expand_channels(values))


def _build_example_paths(array: NamedArray) -> list[str]:
  """Returns a path for each image. Files and HDF5 groups act as directories."""
  is_single = array.layout is ArrayLayout.IMAGE
  if is_single and not (array.key and array.file_format == 'HDF5'):
    return [array.path]
  if is_single:
    return [f'{array.path}/{array.key}']
  stem = array.path
  if array.file_format not in _DATASET_FORMATS:
    stem = f'{array.path}/{array.key}'
  return [f'{stem}[{row}]' for row in range(array.image_count)]


def _check_unambiguous_shape(array: NamedArray, location: str) -> None:
  shape = array.values.shape
  is_batch = array.layout is ArrayLayout.CHANNELS_LAST
  if is_batch and len(shape) == shape[0] == 3 and array.path.endswith('.npy'):
    raise BarError(
      f'{location} has shape {list(shape)}, which could be one RGB image or '
      'three gray images. Save it as [H, W, 3] or as [3, H, W, 1].'
    )


def _add_array(
  index: DatasetIndex,
  prefix: str,
  array: NamedArray,
  others: Sequence[NamedArray],
  value_range: tuple[int, int] | None,
) -> list[NamedArray]:
  """Adds the images of `array`, and returns those of `others` that it used."""
  options, location = index.options, index.get_location(prefix + array.path)
  _check_unambiguous_shape(array, location)
  fields = _find_fields(array, others)
  label_array = _select_label_array(array, others, options, location)
  labels = _read_rows(label_array, location) if label_array else []
  caption_field = options.select_caption_field(location, fields)
  texts = []
  if caption_field:
    index.report.caption_origin = f'the array {caption_field}'
    if options.needs_captions:
      texts = _read_rows(fields[caption_field], location)
  has_stated_split = array.key or array.file_format in _DATASET_FORMATS
  index.add_images(
    prefix,
    _build_example_paths(array),
    functools.partial(_read_pixels, array, value_range),
    labels=[label_values.parse_label(label, location) for label in labels],
    captions=[captions.parse_caption(text, location) for text in texts],
    split=array.split if has_stated_split else '',
  )
  index.fields |= dict.fromkeys(fields)
  return [label_array] if label_array else []


def _add_class_names(
  index: DatasetIndex,
  prefix: str,
  label_array: NamedArray,
  arrays: Sequence[NamedArray],
) -> list[NamedArray]:
  """Records the names of numeric labels, and returns the arrays with them."""
  location = index.get_location(prefix + label_array.path)
  # `fine_label_names` goes with `fine_labels`.
  qualifier = label_array.words & {'fine', 'coarse'}
  class_lists = [
    array
    for array in arrays
    if array.is_class_list
    and array.words & {'fine', 'coarse'} == qualifier
    and os.path.dirname(array.path) == os.path.dirname(label_array.path)
  ]
  for class_list in class_lists:
    names = _read_rows(class_list, location)
    names = [label_values.parse_label(name, location) for name in names]
    index.add_class_numbers(location, dict(enumerate(names)))
  return class_lists


def add_images(
  index: DatasetIndex,
  prefix: str,
  listing: FileListing,
  files: Sequence[int],
  *,
  min_count: int,
  is_beside_archives: bool,
) -> list[int]:
  """Adds the images in array files to `index`, and returns the files used.

  Args:
    index: The source's index.
    prefix: The path of `listing` in the index.
    listing: A directory or an archive.
    files: The indices of its array files.
    min_count: With fewer uint8 images than this, the arrays are not the data.
    is_beside_archives: Whether `listing` has archives, which are then the data
      unless the arrays are IDX or CIFAR files.
  """
  if is_beside_archives:
    files = [
      i
      for i in files
      if file_types.get_array_format(listing.paths[i]) in _DATASET_FORMATS
    ]
  location = index.get_location(prefix)
  try:
    arrays = _open_arrays(index, prefix, listing, files)
    # Beside image files, float arrays are weights, latents or embeddings.
    if min_count > sum(
      array.image_count
      for array in arrays
      if array.layout and array.values.dtype == np.uint8
    ):
      return []
    selected = _select_image_arrays(index, prefix, arrays)
    value_ranges = _infer_value_ranges(selected, location)
  except BarError:
    if min_count or is_beside_archives:  # The data is in those files.
      return []
    raise
  if arrays and not selected:
    index.report.add_warning(
      f'No array has the shape of images, [N, H, W] or [N, H, W, C]: '
      f'{format_list([array.describe() for array in arrays], 4)}.',
      topic='arrays',
    )
  others_by_group = collections.defaultdict(list)
  for array in arrays:
    if not array.layout:
      others_by_group[array.group].append(array)
  label_arrays = []
  for array in selected:
    others, dtype = others_by_group[array.group], array.values.dtype
    label_arrays += _add_array(
      index, prefix, array, others, value_ranges.get(dtype)
    )
  used_arrays = [*selected, *label_arrays]
  class_lists = [array for array in arrays if array.is_class_list]
  for label_array in label_arrays:
    used_arrays += _add_class_names(index, prefix, label_array, class_lists)
    index.allows_unlabeled = True
    index.report.add_note('labels in arrays')
  used_files = {array.file_index: array.file_format for array in used_arrays}
  index.report.file_counts.update(map(str, used_files.values()))
  index.has_arrays |= bool(selected)
  return sorted(used_files)
