"""Opens a source spec as training and validation splits, and describes it."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import Literal

import numpy as np

from official_bar.data.sources import (
  disk_cache,
  legacy_v1,
  source_options,
  validation_split,
)
from official_bar.data.sources.source import (
  ExampleStore,
  Source,
  compute_digest,
)
from official_bar.data.sources.source_cache import get_source_cache
from official_bar.utils.errors import BarError, format_count, format_list

Split = Literal['train', 'validation', 'all']


def get_validation_mask(store: ExampleStore) -> np.ndarray:
  """Returns the validation rows, bool [N], without checking for duplicates."""
  if store.held_out is None:
    return validation_split.select_validation_rows(store.labels)
  return store.held_out


def describe_store(
  spec: str, store: ExampleStore, max_classes: int = 8
) -> list[str]:
  """Returns lines about a source's layout, classes and captions.

  Args:
    spec: The source, as the user wrote it.
    store: Its examples.
    max_classes: The maximum number of classes to list.
  """
  names, count = store.names, len(store.labels)
  sizes = np.bincount(store.labels, minlength=len(names)).tolist()
  classes = [f'{name} ({n:,})' for name, n in zip(names, sizes, strict=True)]
  lines = [
    f'{spec}: {store.report.format_layout()}.',
    f'  {format_count(count, "image")} in {format_count(len(names), "class")}: '
    f'{format_list(classes, max_classes)}.',
  ]
  if store.captions is not None:
    lines.append(
      f'  Captions: {store.captions.count_nonempty():,} of {count:,} images, '
      f'from {store.report.caption_origin}.'
    )
  return lines


def describe_splits(
  store: ExampleStore, train_count: int, validation_count: int
) -> str:
  """Returns a line about the sizes of the two splits of `store`."""
  method = 'as a fixed slice' if store.held_out is None else 'by the source'
  return (
    f'  Splits: {train_count:,} for training, and {validation_count:,} held '
    f'out {method}.'
  )


def _open_all_rows(
  spec: str, needs_labels: bool, needs_captions: bool
) -> Source:
  spec = os.fspath(spec)
  store = get_source_cache().open_store(spec, needs_labels, needs_captions)
  return Source.from_store(spec, store)


def _log_summary(source: Source, *extra_lines: str) -> None:
  cache, store = get_source_cache(), source.store
  lines = [*describe_store(source.spec, store), *extra_lines]
  cache.log_once(logging.INFO, '\n'.join(lines), key=source.spec)
  for line in store.report.format_warnings():
    cache.log_once(logging.WARNING, line)


def _remove_training_duplicates(validation: Source, train: Source) -> Source:
  """Returns the examples of `validation` whose image is not in `train`."""
  train_hashes, validation_hashes = (
    validation_split.get_image_hashes(split.store)[split.rows]
    for split in (train, validation)
  )
  is_duplicate = np.isin(validation_hashes, train_hashes)
  validation.store.report.record_skipped(
    'validation images that are also training images',
    list(map(validation.get_name, np.flatnonzero(is_duplicate).tolist())),
    replace=True,
  )
  return validation.take(~is_duplicate)


def split_train_validation(source: Source) -> tuple[Source, Source]:
  """Returns the two splits of a `source` that has every row of its store."""
  store = source.store
  if store.held_out is not None:
    train = source.take(~store.held_out)
    validation = _remove_training_duplicates(source.take(store.held_out), train)
    if validation or store.is_cache:
      return train, validation
    store.report.add_warning(
      'No validation image is left, so a fixed slice is held out instead.'
    )
    source = train
  hashes = validation_split.get_image_hashes(store)[source.rows]
  held_out = validation_split.select_validation_rows(source.labels, hashes)
  return source.take(~held_out), source.take(held_out)


def _remap_labels(source: Source, class_names: Sequence[str]) -> Source:
  """Returns `source` with labels that are indices into `class_names`."""
  label_by_name = {name: label for label, name in enumerate(class_names)}
  labels, stored_names = source.labels, source.store.class_names
  used_labels = np.unique(labels).tolist()
  used_names = [source.class_names[label] for label in used_labels]
  unknown_names = [name for name in used_names if name not in label_by_name]
  # Bare numbers are already such indices, and a single class needs no name.
  is_unnamed = (
    stored_names is None or len(stored_names) == len(class_names) == 1
  )
  if not unknown_names:
    table = np.array([label_by_name[name] for name in used_names], np.int32)
    labels = table[np.searchsorted(used_labels, labels)]
  elif not is_unnamed or used_labels[-1] >= len(class_names):
    raise BarError(
      f'{source.spec} has classes that training does not: '
      f'{format_list(unknown_names)}. The training classes are '
      f'{format_list(class_names)}.'
    )
  return dataclasses.replace(
    source, labels=labels, class_names=list(class_names)
  )


def open_source(
  spec: str,
  split: Split = 'all',
  *,
  needs_labels: bool = True,
  needs_captions: bool = False,
) -> Source:
  """Returns one split of a data set, and logs a summary of the data set.

  Args:
    spec: `demo`, a directory, a file or a pattern, with any options.
    split: `train` and `validation` are the data set's own splits or, if it has
      none, a fixed division. `all` is both.
    needs_labels: If false, images without a class are included.
    needs_captions: Whether to read the captions. There must be some.
  """
  if split != 'all':
    train, validation = open_splits(
      spec, needs_labels=needs_labels, needs_captions=needs_captions
    )
    if split == 'train':
      return train
    return validation.take(np.argsort(validation.rows))
  source = _open_all_rows(spec, needs_labels, needs_captions)
  _log_summary(source)
  return source


def open_splits(
  spec: str,
  validation_spec: str = '',
  *,
  needs_labels: bool = True,
  needs_captions: bool = False,
  identity: str | None = None,
) -> tuple[Source, Source]:
  """Returns a run's training and validation splits, and logs a summary.

  Args:
    spec: The training data.
    validation_spec: The validation data, if it is another source.
    needs_labels: If false, images without a class are included.
    needs_captions: Whether to read the captions. There must be some.
    identity: The `Source.identity` in the checkpoint that the run resumes.
  """
  source = _open_all_rows(spec, needs_labels, needs_captions)
  train, validation = split_train_validation(source)
  if identity not in (None, train.identity):
    legacy_source = legacy_v1.reindex_source(source)
    held_out = get_validation_mask(legacy_source.store)
    if legacy_source.take(~held_out).identity == identity:
      train = legacy_source.take(~held_out)
      validation = legacy_source.take(held_out)
      validation = _remove_training_duplicates(validation, train)
  _log_summary(
    source, describe_splits(source.store, len(train), len(validation))
  )
  if validation_spec not in ('', spec):
    validation = _open_validation_source(validation_spec, train, needs_labels)
  # `trainer.validation_steps` and previews use only the first examples.
  order = validation_split.get_stratified_order(validation.labels)
  return train, validation.take(order)


def _open_validation_source(
  spec: str, train: Source, needs_labels: bool
) -> Source:
  """Returns the examples of `spec` to validate on, labeled as `train` is."""
  _, train_options = source_options.parse_spec(train.spec)
  _, options = source_options.parse_spec(spec)
  uses_filenames = train_options.caption == source_options.FILENAMES
  spec = source_options.add_source_options(
    spec,
    background=None if options.background else train_options.background,
    caption=source_options.FILENAMES if uses_filenames else None,
  )
  source = _open_all_rows(spec, needs_labels, train.store.captions is not None)
  # A token cache does not record whether its split is only a fixed slice.
  if source.store.held_out is not None and not source.store.is_cache:
    source = source.take(source.store.held_out)
  validation = _remove_training_duplicates(source, train)
  _log_summary(source)
  if not validation:
    raise BarError(
      f'Every image in {spec} is a training image. Validate on other images, '
      'or leave task.validation_data.input_path unset.'
    )
  if needs_labels:
    return _remap_labels(validation, train.class_names)
  return validation


def compute_image_hash(source: Source) -> str:
  """Returns a string that changes when any image or label of `source` does."""
  store = source.store
  if store.files is None:  # The store's digest already covers its content.
    parts = [source.identity]
  else:
    hashes = validation_split.get_image_hashes(store)[source.rows]
    parts = [compute_digest(hashes, source.labels)]
  if store.pads:
    parts.append('padded')
  if store.background:
    parts.append(f'background #{bytes(store.background).hex()}')
  return ', '.join(parts)


def compute_content_hash(source: Source) -> str:
  """Returns `compute_image_hash`, extended by any captions that were read."""
  if (captions := source.captions) is None:
    return compute_image_hash(source)
  caption_hash = compute_digest(disk_cache.pack_strings(captions))
  return f'{compute_image_hash(source)}, captions {caption_hash}'
