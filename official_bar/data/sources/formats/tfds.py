"""Reads prepared TFDS data sets, whose shards are ordinary TFRecord files."""

import dataclasses
import re
from typing import Any

from official_bar.data.sources import disk_cache, filesystem
from official_bar.data.sources.dataset_index import DatasetIndex
from official_bar.data.sources.formats import tfrecord
from official_bar.data.sources.source_options import NONE, SourceOptions
from official_bar.utils.errors import BarError, format_list

_METADATA_FILES = 'dataset_info.json', 'features.json'


def find_dataset(directory: str) -> str | None:
  """Returns `directory`, or its newest version, if TFDS prepared it."""
  names = filesystem.list_directory(directory or '/')[0]
  versions = [name for name in names if re.fullmatch(r'\d+\.\d+\.\d+', name)]
  if versions:
    directory += '/' + max(versions, key=lambda v: [*map(int, v.split('.'))])
  if all(filesystem.exists(f'{directory}/{x}') for x in _METADATA_FILES):
    return directory
  return None


def build_index(directory: str, options: SourceOptions) -> DatasetIndex:
  """Returns the index of the prepared data set in `directory`."""
  import tensorflow_datasets as tfds  # Slow, and needed only here.

  try:
    info = tfds.builder_from_directory(directory).info
    features: dict[str, Any] = dict(info.features.items())
  except Exception as error:
    cause = str(error).partition('\n')[0]
    raise BarError(f'TFDS cannot read {directory}: {cause}') from None
  if info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
    raise BarError(f"Prepare {directory} again with file_format='tfrecord'.")

  def list_keys(feature_type: type) -> list[str]:
    return [key for key in features if isinstance(features[key], feature_type)]

  if not (image_keys := list_keys(tfds.features.Image)):
    raise BarError(f'{directory} has no images, only {format_list(features)}.')
  class_keys = list_keys(tfds.features.ClassLabel)
  label_key = options.select_label_field(directory, features, class_keys)
  shard_options = dataclasses.replace(
    options,
    label=label_key or NONE,
    image=options.select_image_field(directory, image_keys),
  )
  # Without a label, the shards' names must not be taken for classes.
  if not label_key and not options.label:
    options = dataclasses.replace(options, label=NONE)
  index = DatasetIndex(directory, options)
  index.report.add_note('a TFDS data set')
  for split, split_info in info.splits.items():
    for name in split_info.filenames:
      path = f'{directory}/{name}'
      content = filesystem.ByteRange(path)
      filesystem.check_not_lfs_pointer(content, path)
      limit = disk_cache.DecompressionLimit(path, content.size)
      shard = tfrecord.open_shard(content, limit, shard_options, path)
      tfrecord.add_images(index, f'{name}/', shard, split)
      index.disk_files.append(name)
      index.report.file_counts['TFRecord'] += 1
  if label_key in class_keys and features[label_key].num_classes:
    index.add_class_numbers(
      directory, dict(enumerate(features[label_key].names))
    )
  return index
