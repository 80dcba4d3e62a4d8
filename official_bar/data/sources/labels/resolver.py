"""Assigns each image of an index its class and split, and builds the store.

A label in the format itself takes precedence, then a table that names the
images, and then a class directory.
"""

import collections
import itertools
import re
import unicodedata
from collections.abc import Collection, Sequence

import numpy as np

from official_bar.data.sources import (
  dataset_index,
  filesystem,
  source,
  source_options,
)
from official_bar.data.sources.dataset_index import DatasetIndex
from official_bar.data.sources.labels import (
  captions,
  label_values,
  split_detection,
  stylegan,
  tables,
)
from official_bar.data.sources.labels.directory_layout import DirectoryLayout
from official_bar.data.sources.source_options import AmbiguousLabelsError
from official_bar.utils.errors import BarError, format_list

_UNLABELED_CLASS_NAME = '(no class)'


def _resolve_labels(
  index: DatasetIndex, table_set: tables.TableSet
) -> tuple[DatasetIndex, DirectoryLayout]:
  """Returns `index` with the labels of its tables, and its directory layout."""
  options = index.options
  # img2dataset writes 00000_stats.json beside each chunk.
  index.has_chunks |= any(
    re.search(r'(^|/)\d+_stats\.json$', path) for path in index.documents
  )
  if not options.label:
    # A downloader's metadata may give every image one `category`: its site.
    is_constant = len(set(index.labels) - {''}) == 1
    if index.has_sidecar_labels and not index.shards and is_constant:
      index.labels, index.has_sidecar_labels = [''] * len(index.labels), False
    stylegan.apply_labels(index)
  if index.has_sidecar_labels:
    index.report.add_note('a label beside each image')
  label_values.clean_labels(index)
  if options.reads_labels and not any(index.labels):
    table_set.apply_labels(index, only_metadata=True, guess=False)
  if any(index.labels) or not options.reads_labels:
    return index, DirectoryLayout(index)
  if options.label:
    fields = f' It has {format_list(index.fields)}.' if index.fields else ''
    raise BarError(f'{index.root} has no field {options.label!r}.{fields}')
  try:
    layout = DirectoryLayout(index)
  except AmbiguousLabelsError:
    layout = None
  if layout and len(set(layout.classes) - {''}) > 1:
    return _choose_tables_or_directories(index, layout, table_set)
  table_set.apply_labels(index, only_metadata=False, guess=True)
  if not layout or any(index.labels):
    layout = DirectoryLayout(index)  # Without labels, it raises again.
  return index, layout


def _choose_tables_or_directories(
  index: DatasetIndex, layout: DirectoryLayout, table_set: tables.TableSet
) -> tuple[DatasetIndex, DirectoryLayout]:
  """Chooses between class directories and any label table among them."""
  if not index.documents:
    return index, layout
  trial = index.copy_for_labeling()
  try:
    table_set.apply_labels(trial, only_metadata=False, guess=False)
  except AmbiguousLabelsError as error:
    index.report.add_warning(f'The directories give the classes. {error}')
    return index, layout
  pairs = [
    pair for pair in zip(trial.labels, layout.classes, strict=True) if all(pair)
  ]
  directory_by_label, distinct_pairs = dict(pairs), set(pairs)
  directory_count = len(set(directory_by_label.values()))
  is_one_to_one = (
    len(distinct_pairs) == len(directory_by_label) == directory_count
  )
  if is_one_to_one:  # The table is better only if it names numbered classes.
    prefers_table = all(
      name.isdecimal() and not label.isdecimal()
      for label, name in distinct_pairs
    )
  else:
    prefers_table = label_values.is_categorical([label for label, _ in pairs])
  if prefers_table and 2 * len(pairs) > sum(map(bool, layout.classes)):
    return trial, DirectoryLayout(trial)
  # A flat val/ beside class directories often has a table.
  class_by_label = {name: name for name in layout.classes}
  if is_one_to_one:
    class_by_label |= directory_by_label
  classes = [
    name or class_by_label.get(label, '')
    for name, label in zip(layout.classes, trial.labels, strict=True)
  ]
  if classes != layout.classes:
    index.used_documents, index.report = trial.used_documents, trial.report
    index.allows_unlabeled, layout.classes = True, classes
  return index, layout


def _report_truncated_shards(index: DatasetIndex) -> None:
  """Reports each truncated shard, or raises if there are too many."""
  counts = {
    path: count
    for path, (count, is_truncated) in index.shards.items()
    if is_truncated
  }
  if len(counts) > source.get_max_corrupt_count(len(index.shards)):
    raise BarError(
      f'Too many shards are truncated or corrupt: {len(counts)} of '
      f'{len(index.shards)} ({format_list(counts, 3)}). Copy them again.'
    )
  index.report.record_skipped(
    'the rest of corrupt shards',
    [f'{path} after {count} samples' for path, count in counts.items()],
  )


def _number_classes(
  index: DatasetIndex, counts: collections.Counter[str], are_stated: bool
) -> tuple[dict[str, int], list[str] | None]:
  """Returns the label of each name in `counts`, and the class names if any."""
  numbers = [x for x in counts if x.isdecimal() and label_values.is_integer(x)]
  are_mostly_numbers = 2 * sum(counts[x] for x in numbers) > counts.total()
  if are_stated and index.class_numbers is not None and are_mostly_numbers:
    labels = {x: int(x) for x in numbers if int(x) < source.MAX_CLASSES}
    count = max([*labels.values(), *index.class_numbers], default=0) + 1
    names = [index.class_numbers.get(label, '') for label in range(count)]
    return labels, names if all(names) and len(set(names)) == count else None
  names = sorted(counts)
  if all(map(label_values.is_integer, names)):
    names.sort(key=int)  # Label 2 is the directory 2, not the directory 10.
  are_indices = are_stated and names == [str(i) for i in range(len(names))]
  labels = {name: label for label, name in enumerate(names)}
  return labels, None if are_indices else names


def _choose_splits(
  splits: Sequence[str], names: Sequence[str], needs_labels: bool
) -> tuple[set[str], str | None]:
  """Returns the splits to train on, and the one to validate on."""
  present = dict.fromkeys(splits)
  train = present.keys() & {'', *source.TRAIN_NAMES}
  candidates = [split for split in source.VALIDATION_NAMES if split in present]
  train = train or {candidates.pop(0) if candidates else next(iter(present))}
  labeled_splits = set(itertools.compress(splits, names))
  if needs_labels and labeled_splits & train:
    candidates = [split for split in candidates if split in labeled_splits]
  return train, next(iter(candidates), None)


def _assign_labels(
  index: DatasetIndex,
  layout: DirectoryLayout,
  is_train: np.ndarray,
  is_used: np.ndarray,
) -> tuple[list[str], np.ndarray, list[str] | None]:
  """Returns each image's class name, its label or -1, and the class names."""
  are_stated = any(index.labels)
  names = index.labels if are_stated else layout.classes
  # A rare class of a table may occur only in the validation split.
  is_counted = is_used if are_stated else is_train
  counts = collections.Counter(itertools.compress(names, is_counted))
  del counts['']
  if not counts or index.options.label == source_options.NONE:
    names, are_stated = [layout.single_class_name] * len(names), False
    counts = collections.Counter([layout.single_class_name])
  if are_stated:
    _warn_about_similar_names(index, counts)
  elif len(counts) > 1:
    index.report.add_note(
      'classes by file' if index.has_arrays else 'class directories'
    )
  else:
    index.report.add_note('no labels')
    fields = [x for x in index.fields if not source_options.is_caption_name(x)]
    if fields and not index.options.label:
      index.report.add_warning(
        'No field is called label. To take the class from one of '
        f'{format_list(fields, 12)}, add ::label=FIELD to the source.'
      )
  label_by_name, class_names = _number_classes(index, counts, are_stated)
  labels = np.array([label_by_name.get(name, -1) for name in names], np.int32)
  return names, labels, class_names


def _warn_about_similar_names(
  index: DatasetIndex, names: Collection[str]
) -> None:
  name_by_key: dict[str, str] = {}
  for name in names:
    key = unicodedata.normalize('NFKC', name).casefold().rstrip('.')
    if name_by_key.setdefault(key, name) != name:
      index.report.add_warning(
        f'{name_by_key[key]!r} and {name!r} are taken as two classes.',
        topic='similar names',
      )


def _report_unused_splits(
  index: DatasetIndex, splits: Sequence[str], rows: np.ndarray
) -> None:
  paths_by_split = collections.defaultdict(list)
  for row in rows.tolist():
    paths_by_split[splits[row]].append(index.paths[row])
  for split, paths in paths_by_split.items():
    description = f'images of the split {split}'
    if split == split_detection.EXCLUDED:
      description = 'auxiliary images'
    index.report.record_skipped(description, paths)


def _report_unlabeled(
  index: DatasetIndex, names: Sequence[str], rows: list[int], total: int
) -> None:
  """Reports the `rows` without a class, or raises if they suggest a mistake."""
  paths = [index.paths[row] for row in rows]
  unknown_names = sorted({names[row] for row in rows} - {''})
  if unknown_names and not any(index.labels):
    raise AmbiguousLabelsError(
      f'The validation split of {index.root} has classes that training does '
      f'not: {format_list(unknown_names)}. Pass the directory of the training '
      'split alone.'
    )
  max_count = min(source.get_max_corrupt_count(total), total // 10)
  is_expected = index.allows_unlabeled or index.options.multilabel == 'skip'
  if len(rows) > max_count and not is_expected:
    raise AmbiguousLabelsError(
      f'{index.root} holds both images of a class and {len(rows):,} without a '
      f'class ({format_list(paths, 3)}). Give those a class or move them away, '
      'or add ::label=none to the source for one class.'
    )
  index.report.record_skipped('images without a class', paths)


def _collect_captions(
  index: DatasetIndex, is_used: np.ndarray
) -> source.PackedStrings | None:
  """Returns the captions of the used images, if they are needed and exist."""
  texts = list(itertools.compress(index.captions, is_used))
  if index.options.caption == source_options.FILENAMES:
    index.report.caption_origin = 'the file names'
    paths = list(itertools.compress(index.paths, is_used))
    if re.search(r'/(row|record) \d+$|\[\d+\]$', paths[0]):
      raise BarError(
        f'::caption=filenames needs image files, but {index.root} holds '
        f'records such as {paths[0]}. Choose a field with ::caption=FIELD.'
      )
    texts = list(map(captions.derive_from_filename, paths))
  if index.options.needs_captions and any(texts):
    return source.PackedStrings(texts)
  return None


def _check_options_were_used(index: DatasetIndex) -> None:
  options, fields = index.options, format_list(index.fields) or 'none'
  if options.image_field and not index.has_image_field:
    raise BarError(f'{index.root} has no images called {options.image!r}.')
  is_caption_field = options.caption not in (None, source_options.FILENAMES)
  if is_caption_field and not index.report.caption_origin:
    raise BarError(
      f'{index.root} has no caption field {options.caption!r}. Its fields are: '
      f'{fields}.'
    )
  if options.split not in (None, source_options.NONE, *index.fields):
    raise BarError(
      f'No table in {index.root} has the column {options.split!r}. Its fields '
      f'are: {fields}.'
    )


def _report_unused_documents(index: DatasetIndex) -> None:
  paths = [path for path in index.documents if path not in index.used_documents]
  index.report.record_skipped(dataset_index.OTHER_FILES, paths)


def build_store(index: DatasetIndex, needs_labels: bool) -> source.ExampleStore:
  """Returns the images of the training and validation splits of `index`.

  Args:
    index: The images that the format readers found.
    needs_labels: If false, images without a class form one more class.
  """
  _report_truncated_shards(index)
  if not index.paths:
    _report_unused_documents(index)
    details = [
      *index.report.format_warnings(),
      *index.report.format_conversions(),
    ]
    sentences = [f'There are no images in {index.root}.', *details]
    raise BarError(' '.join(map(str.strip, sentences)))
  table_set = tables.TableSet(index)
  table_set.apply_metadata(index)
  _check_options_were_used(index)
  index, layout = _resolve_labels(index, table_set)
  _report_unused_documents(index)
  splits = [
    stated or from_path
    for stated, from_path in zip(index.splits, layout.splits, strict=True)
  ]
  known_names = index.labels if any(index.labels) else layout.classes
  train, validation = _choose_splits(splits, known_names, needs_labels)
  is_train = np.array([split in train for split in splits])
  held_out = np.array([split == validation for split in splits])
  is_used = is_train | held_out
  names, labels, class_names = _assign_labels(index, layout, is_train, is_used)
  index.report.notes |= layout.notes
  _report_unused_splits(index, splits, np.flatnonzero(~is_used))
  unlabeled_class = None
  if needs_labels:
    unlabeled_rows = np.flatnonzero(is_used & (labels < 0)).tolist()
    _report_unlabeled(index, names, unlabeled_rows, is_used.sum())
    is_used &= labels >= 0
  elif (labels[is_used] < 0).any():
    unlabeled_class = len(class_names) if class_names else int(labels.max()) + 1
    labels[labels < 0] = unlabeled_class
    class_names = class_names and [*class_names, _UNLABELED_CLASS_NAME]

  rows, read_image = np.flatnonzero(is_used), index.build_reader()
  prefix = f'{index.root}/'
  paths = source.PackedStrings(itertools.compress(index.paths, is_used), prefix)
  image_option = ascii(index.options.image_field).encode()
  return source.ExampleStore(
    labels=labels[rows],
    class_names=class_names,
    read=lambda row: read_image(rows.item(row)),
    name=paths,
    digest=source.compute_digest(paths.packed, image_option),
    report=index.report,
    files=source.PackedStrings(index.disk_files, prefix),
    held_out=held_out[rows] if held_out[rows].any() else None,
    captions=_collect_captions(index, is_used),
    unlabeled_class=unlabeled_class,
    threaded=not index.has_arrays or filesystem.is_remote(index.root),
  )
