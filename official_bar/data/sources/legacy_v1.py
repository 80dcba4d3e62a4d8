"""Reproduces the rows and digests that release 0.1.0 gave a source.

Its checkpoints and token caches resume only with the same rows in the same
order. It sorted class directories as strings, so that 10 came before 2, and its
validation slice ignored duplicates.
"""

import contextlib
import dataclasses
import itertools
import os
import re

import numpy as np

from official_bar.data import images
from official_bar.data.sources import (
  disk_cache,
  filesystem,
  source,
  source_options,
  validation_split,
)
from official_bar.data.sources.dataset_index import normalize_unicode
from official_bar.data.sources.formats import tar_archive, tfrecord

_SHARD_MEMBER = re.compile(
  r'(.*?(?:\.tar|\.tfrec(?:ords?)?[-\d]*|-of-\d+))/(.*)'
)
_ENTRY = np.dtype([('offset', '<i8'), ('size', '<i4'), ('label', '<i4')])
_UNSUPPORTED_EXTENSIONS = {'pbm', 'pgm', 'ppm', 'pnm', 'jp2', 'j2k'}
_MAX_KEY_BYTES = 100
_MAX_HASHED_IMAGES = 1024

# A digest, labels [N] and class names.
LegacyIndex = tuple[str, np.ndarray, list[str] | None]


def _index_directories(root: str, paths: list[str]) -> LegacyIndex:
  split_paths = [path.split('/') for path in paths]
  top_names = {parts[0].lower() for parts in split_paths}
  depth = int(top_names <= {*source.TRAIN_NAMES, *source.VALIDATION_NAMES})
  root_name = os.path.basename(os.path.abspath(root))
  classes = [
    parts[depth] if parts[depth + 1 :] else root_name for parts in split_paths
  ]
  names = [normalize_unicode(name) for name in sorted(set(classes))]
  label_by_name = {name: label for label, name in enumerate(names)}
  labels = np.array([label_by_name[normalize_unicode(x)] for x in classes])
  digest = source.compute_digest(os.fsencode('\0'.join(['', *paths, ''])))
  return digest, labels, names


def _index_shards(
  root: str,
  members: list[tuple[str, ...]],
  store: source.ExampleStore,
  rows: np.ndarray,
) -> LegacyIndex:
  """Indexes the `rows` of `store`, whose `members` are (shard, name) pairs."""
  extents, keys, is_tar = [], [], members[0][0].endswith('.tar')
  for shard, group in itertools.groupby(members, lambda member: member[0]):
    names = [name for _, name in group]
    content = filesystem.ByteRange(root + shard)
    limit = disk_cache.DecompressionLimit(content.path, content.size)
    if is_tar:
      listing = tar_archive.list_members(content, limit)
      ranges = {p: listing.get_range(i) for i, p in enumerate(listing.paths)}
      extents += [(ranges[name].offset, ranges[name].size) for name in names]
    else:
      options = source_options.SourceOptions(label=source_options.NONE)
      records = tfrecord.open_shard(content, limit, options, content.path)
      extents += [records.extents[int(x.split()[1])].tolist() for x in names]
    stems = (os.fsencode(os.path.splitext(name)[0]) for name in names)
    keys.append(np.array([stem[-_MAX_KEY_BYTES:] for stem in stems], bytes))
  entries, labels = np.zeros(len(rows), _ENTRY), store.labels[rows]
  entries['offset'], entries['size'] = np.transpose(extents)
  class_names = store.class_names
  if class_names and (is_tar or len(class_names) == 1):  # No `.cls` files.
    entries['label'], labels, class_names = -1, np.zeros_like(labels), None
  else:
    entries['label'] = labels
  return source.compute_digest(entries, *keys), labels, class_names


def reindex_source(full_source: source.Source) -> source.Source:
  """Returns `full_source` with the rows, labels and digest of release 0.1.0."""
  store = full_source.store
  # The demo and token caches are unchanged, and that release read no captions.
  if store.files is None or store.captions is not None:
    return full_source
  held_out, root = store.held_out, store.files.prefix
  rows = full_source.rows
  if held_out is not None:
    rows = np.argsort(held_out, kind='stable')
  paths = [store.name(row).removeprefix(root) for row in rows.tolist()]
  members = [m.groups() for m in map(_SHARD_MEMBER.match, paths) if m]
  if not store.report.file_counts:
    is_supported = [
      images.get_extension(path) not in _UNSUPPORTED_EXTENSIONS
      for path in paths
    ]
    rows = rows[is_supported]
    paths = list(itertools.compress(paths, is_supported))
    digest, labels, class_names = _index_directories(root, paths)
  elif len(members) == len(paths) and _are_flat_shards(root, members):
    digest, labels, class_names = _index_shards(root, members, store, rows)
  else:
    return full_source
  legacy_store = dataclasses.replace(
    store,
    labels=labels,
    class_names=class_names,
    read=lambda row: store.read(rows.item(row)),
    name=lambda row: store.name(rows.item(row)),
    digest=digest,
    held_out=validation_split.select_validation_rows(labels)
    if held_out is None
    else held_out[rows],
    hashes=validation_split.get_image_hashes(store)[rows],
  )
  return source.Source.from_store(full_source.spec, legacy_store)


def _are_flat_shards(root: str, members: list[tuple[str, ...]]) -> bool:
  """Returns whether each shard is a file on disk, with no nested archive."""
  if any(re.search(r'\.(tar|zip|tgz|gz)/', name) for _, name in members):
    return False
  shards = {shard for shard, _ in members}
  return all(filesystem.exists(root + shard) for shard in shards)


def compute_content_hash(legacy_source: source.Source) -> str:
  """Returns a token cache's `data`, for a result of `reindex_source`."""
  hashes, total = [legacy_source.identity], len(legacy_source)
  count = min(total, _MAX_HASHED_IMAGES)
  for row in (np.arange(count) * total // count).tolist():
    with contextlib.suppress(source.CorruptExampleError):
      hashes.append(source.compute_digest(legacy_source.store.read(row)))
  return source.compute_digest(''.join(hashes).encode())
