"""Writes a token cache, or finishes one that was interrupted."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from official_bar.data import augmentation, images, token_cache
from official_bar.data.loader import Loader
from official_bar.data.sources import factory, legacy_v1, validation_split
from official_bar.data.sources.source import Source, compute_digest
from official_bar.utils import files, outputs
from official_bar.utils import progress as progress_lib
from official_bar.utils.errors import BarError

# Small, because an interruption loses the shard that is being written.
_MIN_SHARD_SIZE = 32

_log = logging.getLogger(__name__)

Encode = Callable[[np.ndarray], np.ndarray]


def _select_examples(
  full_source: Source, stored_hash: str | None
) -> tuple[Source, np.ndarray, str]:
  """Returns a cache's examples, its validation mask and its `data` hash.

  Args:
    full_source: Every row of the source.
    stored_hash: The `data` hash of the existing cache, if there is one.
  """
  train, validation = factory.split_train_validation(full_source)
  source = full_source.take(np.union1d(train.rows, validation.rows))
  held_out = np.isin(source.rows, validation.rows)
  image_hash = factory.compute_image_hash(source)
  data_hash = compute_digest(image_hash.encode(), held_out)
  if stored_hash not in (None, data_hash):
    legacy_source = legacy_v1.reindex_source(full_source)
    if legacy_v1.compute_content_hash(legacy_source) == stored_hash:
      _log.warning(
        'This cache was written by release 0.1.0, which hashed at most 1,024 '
        'images. If you have edited any image, tokenize into a new directory.'
      )
      held_out = factory.get_validation_mask(legacy_source.store)
      return legacy_source, held_out, stored_hash
  return source, held_out, data_hash


def _encode_examples(
  loader: Loader,
  indices: range,
  encode: Encode,
  batch_size: int,
  views: Sequence[augmentation.Augmentation],
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
  """Yields bits [n, views, cells, bits], and which images are valid [n]."""
  boundaries = range(batch_size, len(indices), batch_size)
  batches = np.split(np.array(indices), boundaries)
  with ThreadPoolExecutor(1) as pool:  # Decodes while the encoder runs.
    future = pool.submit(loader, batches[0])
    for next_batch in [*batches[1:], None]:
      pixels, is_valid = future.result()
      if next_batch is not None:
        future = pool.submit(loader, next_batch)
      bits = [encode(view.apply(pixels)) for view in views]
      yield np.stack(bits, axis=1), is_valid


def _check_manifest(
  directory: Path, manifest: token_cache.Manifest, expected: Mapping[str, Any]
) -> None:
  """Raises `BarError` if the existing cache was written for another job."""
  causes = {
    'tokenizer': 'by another tokenizer',
    'data': 'from other data, or an image has changed',
    'class_names': 'with other class names',
    'views': f'{"with" if manifest.views == 2 else "without"} mirror images',
    'shift': f'with shift={manifest.shift}',
  }
  for key, value in expected.items():
    if getattr(manifest, key) != value:
      raise BarError(
        f'{directory} is a token cache made {causes[key]}. Choose another '
        'output, or delete it.'
      )


def _find_finished_shards(
  directory: Path, manifest: token_cache.Manifest, source: Source
) -> set[int]:
  """Returns the valid shards, and counts their corrupt images in `source`."""
  finished_shards = set()
  for shard in range(manifest.num_shards):
    entries = token_cache.read_entries(directory, manifest, shard)
    if entries is not None:
      finished_shards.add(shard)
      rows = source.rows[manifest.get_rows(shard)]
      source.store.corrupt_rows.update(rows[entries['label'] < 0].tolist())
  return finished_shards


def _write_if_changed(path: Path, content: bytes) -> None:
  if not path.exists() or path.read_bytes() != content:
    with files.write_atomically(path) as staged_path:
      staged_path.write_bytes(content)


def write_token_cache(
  source: Source,
  output: files.PathLike,
  *,
  encode: Encode,
  image_size: int,
  fingerprint: str,
  batch_size: int,
  flip: bool = True,
  shift: int = 0,
  channels: int = 3,
) -> None:
  """Tokenizes both splits of a source, skipping shards that exist.

  Args:
    source: Any split of a source of images. If it was opened with
      `needs_captions`, its captions are stored too.
    output: A new local directory, or a cache of this data and tokenizer.
    encode: Maps uint8 [n, S, S, `channels`] to uint8 [n, cells, bits].
    image_size: S.
    fingerprint: The tokenizer's fingerprint.
    batch_size: The maximum n.
    flip: Whether mirror images are tokenized too.
    shift: Every shift of up to this many pixels is tokenized too.
    channels: The tokenizer's channels: 3 or 4.
  """
  directory = files.expand_path(output)
  source.require_images()
  if not 0 <= shift <= token_cache.MAX_SHIFT:
    raise BarError(
      f'shift is {shift}; a token cache supports 0 to {token_cache.MAX_SHIFT}.'
    )
  with outputs.lock_resumable_directory(
    directory, 'a token cache', outputs.TOKEN_CACHE_MARKERS
  ):
    manifest_path = directory / token_cache.MANIFEST
    manifest = None
    if manifest_path.exists():
      manifest = token_cache.read_manifest(directory)
    source, held_out, data_hash = _select_examples(
      Source.from_store(source.spec, source.store),
      manifest.data if manifest else None,
    )
    fields: dict[str, Any] = {
      'tokenizer': fingerprint,
      'data': data_hash,
      'class_names': source.store.class_names,
      'views': 2 if flip else 1,
      'shift': shift,
    }
    count, batch_size = len(source), min(batch_size, len(source))
    min_shard_size = max(_MIN_SHARD_SIZE, count / token_cache.MAX_SHARDS)
    shard_size = math.ceil(min_shard_size / batch_size) * batch_size
    finished_shards = set()
    if manifest:
      _check_manifest(directory, manifest, fields)
      shard_size = manifest.shard_size
      finished_shards = _find_finished_shards(directory, manifest, source)
    pending_shards = {
      shard: range(start, min(start + shard_size, count))
      for shard, start in enumerate(range(0, count, shard_size))
      if shard not in finished_shards
    }
    loader = Loader(source, images.Crop(image_size, channels=channels))
    views = augmentation.list_augmentations(flip, shift)
    initial = count - sum(map(len, pending_shards.values()))
    with progress_lib.ProgressBar('Tokenizing', count, initial) as progress:
      for shard, indices in pending_shards.items():
        packed_bits, valid_masks = [], []
        for bits, is_valid in _encode_examples(
          loader, indices, encode, batch_size, views
        ):
          packed_bits.append(np.packbits(bits.reshape(len(bits), -1), axis=1))
          valid_masks.append(is_valid)
          progress.update(len(bits))
        if manifest is None:  # The token shape is known only now.
          manifest = token_cache.Manifest(
            version=2 if shift else 1,
            num_examples=count,
            shard_size=shard_size,
            cells=bits.shape[2],
            bits=bits.shape[3],
            **fields,
          )
          _write_if_changed(manifest_path, manifest.to_json(indent=2).encode())
        is_valid = np.concatenate(valid_masks)
        content = token_cache.pack_shard(
          manifest,
          shard,
          np.where(is_valid, source.labels[indices], -1),
          held_out[indices],
          np.concatenate(packed_bits),
        )
        path = Path(token_cache.get_shard_path(directory, shard))
        _write_if_changed(path, content)
    assert manifest is not None
    hashes = validation_split.get_image_hashes(source.store)[source.rows]
    content = token_cache.pack_hashes(manifest, hashes)
    _write_if_changed(directory / token_cache.HASHES, content)
    if source.captions is not None:
      content = token_cache.pack_captions(manifest, source.captions)
      _write_if_changed(directory / token_cache.CAPTIONS, content)
