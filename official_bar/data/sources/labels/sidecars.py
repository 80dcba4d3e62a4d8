"""Groups images with their sidecar files, as in WebDataset and img2dataset.

A sample's key is a file's name up to its first dot, and the rest names a field:
`0001.image.jpg`, `0001.mask.png`, `0001.cls`. But `cat.1.jpg` and `cat.2.jpg`
are two photographs, so files are grouped only where the fields repeat.
"""

import collections
import contextlib
import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from official_bar.data import images
from official_bar.data.sources import disk_cache, source
from official_bar.data.sources.dataset_index import DatasetIndex, FileListing
from official_bar.data.sources.labels import captions, companions, label_values
from official_bar.data.sources.source_options import SourceOptions
from official_bar.utils.errors import BarError

EXTENSIONS = frozenset({'cls', 'class', 'label', 'json', 'txt', 'caption'})

_COMPANION_FIELD = re.compile('mask|seg|depth|normal|label|alpha|edge|thumb')
_LABEL_FIELDS = frozenset({'cls', 'class', 'label'})
_CAPTION_FIELDS = 'caption', 'txt', 'caption.txt', 'text.txt', 'prompt.txt'
_MAX_LABEL_BYTES = 256
# If this many samples lack a field, the files of the others are not searched.
_PROBE_SAMPLE_COUNT = 16

Key = tuple[str, int]  # A name, and the number of its earlier occurrences.
FilesByField = dict[str, int]


class Samples(NamedTuple):
  """The samples of a directory or an archive.

  Attributes:
    image_files: The index of each sample's image in the listing, [N].
    labels: The label of each sample; empty if there are none.
    captions: The caption of each sample; empty if there are none.
    unused_sidecars: The indices of the sidecar files of no sample.
  """

  image_files: np.ndarray
  labels: list[str]
  captions: list[str]
  unused_sidecars: list[int]


def _split_key_and_field(path: str) -> tuple[str, str]:
  dot = path.find('.', path.rfind('/') + 1)
  return (path, '') if dot < 0 else (path[:dot], path[dot + 1 :])


def _group_samples(
  listing: FileListing, image_files: list[int], sidecar_files: list[int]
) -> list[tuple[FilesByField, FilesByField]]:
  """Returns the images and the sidecar files of each sample."""
  paths, path_counts = listing.paths, collections.Counter[str]()
  occurrence = {}  # Concatenated shards repeat their keys.
  for i in sorted(image_files + sidecar_files):
    occurrence[i] = path_counts[paths[i]]
    path_counts[paths[i]] += 1
  keys, fields = zip(
    *(_split_key_and_field(paths[i]) for i in image_files), strict=True
  )
  key_count, distinct_fields = len(set(keys)), set(fields)
  has_fields = len(distinct_fields) <= key_count or (
    len(distinct_fields) <= 3 and not re.search(r'\d', ''.join(distinct_fields))
  )
  by_stem: dict[Key, FilesByField] = collections.defaultdict(dict)
  by_key: dict[Key, FilesByField] = collections.defaultdict(dict)
  for i in sidecar_files:
    key, field = _split_key_and_field(paths[i])
    stem, _, extension = paths[i].rpartition('.')
    by_stem[stem, occurrence[i]][extension.lower()] = i
    if has_fields or stem == key:
      by_key[key, occurrence[i]][field.lower()] = i
  # In a directory, a.jpg and a.png are two samples unless they share a .cls.
  grouped_keys = {
    key
    for (key, _), sidecars in by_key.items()
    if sum(field.endswith('cls') for field in sidecars) == 1
  }
  if listing.is_tar and has_fields:
    is_regular = len(keys) == key_count * len(distinct_fields)
    grouped_keys |= {
      key
      for key, field in zip(keys, fields, strict=True)
      if is_regular or _COMPANION_FIELD.search(field)
    }
  samples: dict[Any, tuple[FilesByField, FilesByField]] = {}
  for i, key, field in zip(image_files, keys, fields, strict=True):
    sample_id: Any = key, occurrence[i]
    sidecars = by_key.get(sample_id, {})
    if key not in grouped_keys:
      sample_id = i
      sidecars = (
        by_stem.get((paths[i].rpartition('.')[0], occurrence[i]))
        or by_stem.get((paths[i], occurrence[i]))
        or sidecars
      )
    samples.setdefault(sample_id, ({}, sidecars))[0][field] = i
  return list(samples.values())


class _SidecarReader:
  """Reads the label and the caption of each sample from its sidecar files.

  Attributes:
    fields: The fields that the first samples have, as an ordered set.
    has_class_numbers: Whether labels came from `.cls` files of indices.
    caption_origin: Where captions were found, or ''.
  """

  def __init__(
    self, listing: FileListing, options: SourceOptions, location: str
  ):
    self._read_file = listing.read_sequentially or listing.read
    self._paths, self._options, self._location = (
      listing.paths,
      options,
      location,
    )
    self._label_key: str | None = None
    self._caption_key: str | None = None
    self._sample_count = 0
    self.fields: dict[str, None] = {}
    self.has_class_numbers = False
    self.caption_origin = ''

  def read_sample(self, sidecars: FilesByField) -> tuple[str, str]:
    """Returns the label and the caption, each '' if missing or not needed."""
    if not sidecars:
      return '', ''
    self._sample_count += 1
    is_probing = self._sample_count <= _PROBE_SAMPLE_COUNT
    needs_caption = self._options.needs_captions
    label = self._read_label_file(sidecars)
    caption = None
    if needs_caption or (is_probing and not self.caption_origin):
      caption = self._read_caption_file(sidecars)
    if is_probing:
      self.fields |= dict.fromkeys(sidecars.keys() - {'json'})
    if 'json' in sidecars and (
      is_probing
      or (self._label_key and label is None)
      or (self._caption_key and needs_caption and caption is None)
    ):
      values = self._read_json(sidecars['json'])
      if is_probing:
        self._select_json_keys(values, needs_label=label is None)
      if label is None:
        value = values.get(self._label_key)
        label = label_values.parse_label(value, self._location)
      if caption is None and needs_caption:
        value = values.get(self._caption_key)
        caption = captions.parse_caption(value, self._location)
    return label or '', caption or ''

  def _read_label_file(self, sidecars: FilesByField) -> str | None:
    options = self._options
    names = {options.label} if options.label else _LABEL_FIELDS
    for field, i in sidecars.items():
      words = {field, *field.split('.')}  # `cls`, `output.cls` or `label.txt`.
      if options.reads_labels and words & names and 'json' not in words:
        self.has_class_numbers |= 'cls' in words
        with contextlib.suppress(source.CorruptExampleError):
          data = self._read_file(i)[:_MAX_LABEL_BYTES]
          return label_values.parse_label(data, self._location)
    return None

  def _read_caption_file(self, sidecars: FilesByField) -> str | None:
    option = self._options.caption
    for field in (option, f'{option}.txt') if option else _CAPTION_FIELDS:
      if field not in sidecars or field == self._options.label:
        continue
      location = f'{self._location}/{self._paths[sidecars[field]]}'
      try:
        data = self._read_file(sidecars[field])
      except source.CorruptExampleError as error:
        if self._options.needs_captions:
          raise BarError(f'Cannot read {location}: {error}.') from None
        continue
      if option or not captions.is_numeric_annotation(data):
        self.caption_origin = f'.{field} files beside the images'
        if self._options.needs_captions:
          return captions.parse_caption(data, location)
    return None

  def _read_json(self, i: int) -> dict[Any, Any]:
    with contextlib.suppress(source.CorruptExampleError, json.JSONDecodeError):
      values = json.loads(self._read_file(i).decode('utf-8-sig', 'replace'))
      if isinstance(values, dict):
        return values
    return {}

  def _select_json_keys(
    self, values: dict[str, Any], needs_label: bool
  ) -> None:
    options, location = self._options, self._location
    self.fields |= dict.fromkeys(values)
    if needs_label and not self._label_key:
      self._label_key = options.select_label_field(location, values)
    if not self._caption_key and not self.caption_origin:
      self._caption_key = options.select_caption_field(location, values)
      if self._caption_key:
        self.caption_origin = f'the field {self._caption_key} of .json files'


def _get_field_name(field: str, all_fields: Collection[str]) -> str:
  """Returns `image` for image.jpg, unless there is an image.png too."""
  name = field.rpartition('.')[0]
  is_shared = sum(x.rpartition('.')[0] == name for x in all_fields) > 1
  return field.lower() if is_shared or not name else name


def _select_image(
  image_files: FilesByField, options: SourceOptions, location: str
) -> int:
  """Returns which of a sample's several `image_files` to read."""
  by_name = {
    _get_field_name(field, image_files): i for field, i in image_files.items()
  }
  names = list(by_name)
  if not options.image_field:
    names = [x for x in names if not _COMPANION_FIELD.search(x)] or names
    names = [x for x in names if x in images.EXTENSIONS] or names
  return by_name[options.select_image_field(location, names)]


def _build_index(
  listing: FileListing,
  image_files: list[int],
  sidecar_files: list[int],
  options: SourceOptions,
  location: str,
) -> disk_cache.Index:
  samples = _group_samples(listing, image_files, sidecar_files)
  # `::image` may instead name a column of a table.
  has_image_field = any(
    _get_field_name(field, sample_images) == options.image
    for sample_images, _ in samples[: _PROBE_SAMPLE_COUNT * bool(options.image)]
    for field in sample_images
  )
  reader = _SidecarReader(listing, options, location)
  rows, labels, texts, used_sidecars = [], [], [], set[int]()
  for sample_images, sidecars in samples:
    used_sidecars.update(sidecars.values())
    if len(sample_images) > 1 or has_image_field:
      rows.append(_select_image(sample_images, options, location))
    else:
      rows.extend(sample_images.values())
    label, caption = reader.read_sample(sidecars)
    labels.append(label)
    texts.append(caption)
  unused_sidecars = [i for i in sidecar_files if i not in used_sidecars]
  return {
    'rows': np.array(rows, np.int64),
    'labels': disk_cache.pack_strings(labels),
    'captions': disk_cache.pack_strings(texts),
    'caption_origin': np.array(reader.caption_origin),
    'fields': disk_cache.pack_strings(reader.fields),
    'has_class_numbers': np.array(reader.has_class_numbers),
    'has_image_field': np.array(has_image_field),
    'unused_sidecars': np.array(unused_sidecars, np.int64),
  }


def read_samples(
  index: DatasetIndex,
  prefix: str,
  listing: FileListing,
  image_files: list[int],
  sidecar_files: list[int],
) -> Samples:
  """Groups files into samples, and records their metadata in `index`.

  Args:
    index: The source's index.
    prefix: The path of `listing` in the index.
    listing: A directory or an archive.
    image_files: The indices of its images.
    sidecar_files: The indices of its files with one of `EXTENSIONS`.
  """
  options, location = index.options, index.get_location(prefix)
  may_have_fields = sidecar_files or listing.is_tar or options.image_field
  if not image_files or not may_have_fields:
    return Samples(np.array(image_files, np.int64), [], [], sidecar_files)

  def build_index() -> disk_cache.Index:
    return _build_index(listing, image_files, sidecar_files, options, location)

  if listing.archive:
    files_digest = source.compute_digest(np.array(image_files + sidecar_files))
    key = 'samples', listing.archive.get_cache_key(), options, files_digest
    arrays = disk_cache.load_or_build_index(key, build_index)
  else:
    arrays = build_index()
  labels = disk_cache.unpack_strings(arrays['labels'])
  index.has_sidecar_labels |= any(labels)
  index.has_image_field |= bool(arrays['has_image_field'])
  if arrays['has_class_numbers']:
    index.add_class_numbers(location)
  if caption_origin := arrays['caption_origin'].item():
    index.report.caption_origin = caption_origin
  index.fields |= dict.fromkeys(disk_cache.unpack_strings(arrays['fields']))
  other_images = np.setdiff1d(image_files, arrays['rows']).tolist()
  index.report.record_skipped(
    companions.DESCRIPTION, [prefix + listing.paths[i] for i in other_images]
  )
  return Samples(
    arrays['rows'],
    labels,
    disk_cache.unpack_strings(arrays['captions']),
    arrays['unused_sidecars'].tolist(),
  )
