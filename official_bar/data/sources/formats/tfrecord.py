"""Reads TFRecord files of examples from Model Garden, img2dataset or TFDS."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from official_bar.data import images
from official_bar.data.sources import disk_cache, source
from official_bar.data.sources.dataset_index import DatasetIndex
from official_bar.data.sources.filesystem import ByteRange
from official_bar.data.sources.labels import captions, label_values
from official_bar.data.sources.source_options import (
  AmbiguousLabelsError,
  SourceOptions,
)
from official_bar.utils.errors import BarError

# The keys of Model Garden's ImageNet, whose labels count from 1.
_IMAGE_KEY, _LABEL_KEY = 'image/encoded', 'image/class/label'
_CLASS_NAME_KEYS = 'image/class/text', 'image/class/synset'
# A record is framed by its length with a checksum, and by its own checksum.
_HEADER_BYTES, _FOOTER_BYTES = 12, 4


def _parse_features(record: bytes) -> Mapping[str, Any]:
  """Returns the features of `record`. A missing key reads as empty."""
  import tensorflow as tf
  from google.protobuf import message

  try:
    return tf.train.Example.FromString(record).features.feature
  except message.DecodeError:
    return tf.train.Example().features.feature


def _get_values(features: Mapping[str, Any], key: str | None) -> list[Any]:
  kind = key and features[key].WhichOneof('kind')
  return list(getattr(features[key], kind).value) if key and kind else []


def _select_keys(
  features: Mapping[str, Any], options: SourceOptions, location: str
) -> tuple[str, str | None, str | None]:
  """Returns the keys of the image, the label and the caption."""
  keys = sorted(features)
  image_keys = [
    key
    for key in keys
    if key in (_IMAGE_KEY, options.image)
    or any(map(images.is_image, features[key].bytes_list.value[:1]))
  ]
  preferred_labels = [_LABEL_KEY] if _LABEL_KEY in keys else []
  return (
    options.select_image_field(location, image_keys or [_IMAGE_KEY]),
    options.select_label_field(location, keys, preferred_labels),
    options.select_caption_field(location, keys),
  )


def _read_label(
  features: Mapping[str, Any], key: str | None, location: str
) -> tuple[str, str]:
  """Returns a record's label, counted from 0, and its class name or ''."""
  label = label_values.parse_label(_get_values(features, key), location)
  if key != _LABEL_KEY or not label.isdecimal():
    return label, ''
  if label == '0':
    raise AmbiguousLabelsError(
      f"{location} has the label 0, but Model Garden's ImageNet records count "
      'from 1. Write them again with 1 added.'
    )
  names = [
    name for key in _CLASS_NAME_KEYS for name in _get_values(features, key)[-1:]
  ]
  name = next(filter(None, reversed(names)), None)
  return str(int(label) - 1), label_values.parse_label(name, location)


def _scan_records(
  path: str, options: SourceOptions, location: str
) -> disk_cache.Index:
  import tensorflow as tf

  from official_bar.utils import tf_internals

  extents, labels, texts, class_names, keys = [], [], [], {}, list[str]()
  image_key, label_key, caption_key = _IMAGE_KEY, None, None
  offset, is_truncated = _HEADER_BYTES, False
  try:
    # Building a `tf.data` pipeline takes longer than reading a small shard.
    for record in tf_internals.iterate_tfrecords(path):
      features = _parse_features(record)
      if features and not keys:
        keys = sorted(features)
        image_key, label_key, caption_key = _select_keys(
          features, options, location
        )
      extents.append((offset, len(record)))
      offset += len(record) + _FOOTER_BYTES + _HEADER_BYTES
      label, class_name = _read_label(features, label_key, location)
      labels.append(label)
      if class_name:
        class_names[label] = class_name
      if options.needs_captions:
        values = _get_values(features, caption_key)
        texts.append(captions.parse_caption(values, location))
  except tf.errors.DataLossError:
    is_truncated = True
  except tf.errors.OpError as error:
    cause = error.message.partition('\n')[0]
    raise BarError(f'Cannot read {location}: {cause}') from None
  metadata = {
    'image_key': image_key,
    'caption_key': caption_key,
    'keys': keys,
    'class_names': class_names,
    'is_truncated': is_truncated,
  }
  return {
    'extents': np.array(extents, np.int64).reshape(-1, 2),
    'labels': disk_cache.pack_strings(labels),
    'captions': disk_cache.pack_strings(texts),
    'metadata': np.array(json.dumps(metadata)),
  }


@dataclasses.dataclass
class Shard:
  """The index of one TFRecord file.

  Attributes:
    content: The decompressed file.
    extents: The offset and size of each record, [N, 2].
    labels: The label of each record, as a string.
    captions: The caption of each record, if captions were requested.
    image_key: The key of the image.
    caption_key: The key of the caption, if there is one.
    keys: The keys of the first record.
    class_names: Class names by label, where the records have them.
    is_truncated: Whether the file is truncated or corrupt after these records.
  """

  content: ByteRange
  extents: np.ndarray
  labels: list[str]
  captions: list[str]
  image_key: str
  caption_key: str | None
  keys: list[str]
  class_names: dict[str, str]
  is_truncated: bool

  def read_image(self, index: int) -> bytes:
    offset, size = self.extents[index].tolist()
    images.check_file_size(size)
    features = _parse_features(self.content.read(size, offset))
    if values := features[self.image_key].bytes_list.value:
      return values[0]
    raise source.CorruptExampleError(f'it has no {self.image_key}')


def open_shard(
  content: ByteRange,
  limit: disk_cache.DecompressionLimit,
  options: SourceOptions,
  location: str,
) -> Shard:
  """Returns the index of a TFRecord file, from the cache if possible.

  Args:
    content: The file, compressed or not.
    limit: Bounds its decompressed size.
    options: Selects its fields.
    location: Its path, for error messages.
  """
  if content.offset:  # TensorFlow reads only whole files.
    content = disk_cache.copy_to_local_file(content, limit)
  index = disk_cache.load_or_build_index(
    ('records', content.get_cache_key(), options),
    functools.partial(_scan_records, content.path, options, location),
  )
  # Compressed files often have the same names as uncompressed ones.
  if not len(index['extents']) and (
    decompressed := disk_cache.decompress(content, limit)
  ):
    return open_shard(decompressed, limit, options, location)
  return Shard(
    content,
    index['extents'],
    disk_cache.unpack_strings(index['labels']),
    disk_cache.unpack_strings(index['captions']),
    **json.loads(index['metadata'].item()),
  )


def add_images(
  index: DatasetIndex, prefix: str, shard: Shard, split: str = ''
) -> None:
  """Adds the records of `shard`, at the path `prefix`, to `index`."""
  location, count = index.get_location(prefix), len(shard.labels)
  index.add_images(
    prefix,
    [f'record {i}' for i in range(count)],
    # The reader outlives the index, so it must not hold the strings.
    dataclasses.replace(shard, labels=[], captions=[]).read_image,
    labels=shard.labels,
    captions=shard.captions,
    split=split,
  )
  if any(map(str.isdecimal, shard.labels)):
    names = {int(label): name for label, name in shard.class_names.items()}
    index.add_class_numbers(location, names)
  if shard.caption_key:
    index.report.caption_origin = f'the field {shard.caption_key}'
  index.has_image_field = True
  index.fields |= dict.fromkeys(k for k in shard.keys if k != shard.image_key)
  index.shards[location] = count, shard.is_truncated
