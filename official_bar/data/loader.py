"""Reads, decodes and crops batches of examples on a thread pool."""

import concurrent.futures
import contextlib
import logging
import os
from collections.abc import Iterator

import numpy as np
from PIL import Image

from official_bar.data import augmentation, image_arrays, image_decoder, images
from official_bar.data.augmentation import Augmentation
from official_bar.data.image_arrays import WHITE, Color
from official_bar.data.sources import validation_split
from official_bar.data.sources.source import (
  CorruptExampleError,
  Source,
  TokenFormat,
)
from official_bar.utils.errors import BarError

_TRANSPARENCY_PROBE_COUNT = 256
# A few transparent files among photographs do not call for an RGBA model.
_MIN_TRANSPARENT_FRACTION = 0.01

_log = logging.getLogger(__name__)


class Loader:
  """Loads the examples of a source into arrays.

  Attributes:
    key: The batch key of the arrays: `image` or `bits`.
    shape: The shape of one example.
  """

  def __init__(
    self, source: Source, crop: images.Crop, num_workers: int | None = None
  ):
    """Creates a loader.

    Args:
      source: The examples.
      crop: The crop, the augmentations and the channels.
      num_workers: The number of decoding threads. None is one for each core.
    """
    self._source, self._store, self._crop = source, source.store, crop
    self._max_shift = crop.random_shift or 0
    self._decode_image = image_decoder.ImageDecoder(source.store)
    self.key = 'image'
    self.shape: tuple[int, ...] = (crop.size, crop.size, crop.channels)
    if tokens := source.store.tokens:
      _check_tokens_support_crop(source.spec, tokens, crop)
      self.key, self.shape = 'bits', (tokens.cells, tokens.bits)
      views = augmentation.list_augmentations(
        tokens.has_flips, tokens.max_shift
      )
      self._view_indices: dict[tuple[int, ...], int] = {
        view: index for index, view in enumerate(views)
      }
    # Pillow releases the GIL while it decodes and resizes.
    pool = concurrent.futures.ThreadPoolExecutor(num_workers or os.cpu_count())
    self._map = pool.map if source.store.threaded else map

  def __call__(
    self, indices: np.ndarray, uniforms: np.ndarray | None = None
  ) -> tuple[np.ndarray, np.ndarray]:
    """Returns examples, uint8 [n, *shape], and which are valid, bool [n].

    Args:
      indices: Indices into the source, [n]. Corrupt examples load as zeros.
      uniforms: Random numbers in [0, 1), [n, 3]: the flip, and the x and y of
        the crop and the shift. None is the central crop without augmentation.
    """
    store = self._store
    values = np.zeros((len(indices), *self.shape), np.uint8)
    if uniforms is None:
      uniforms = np.full((len(indices), 3), 0.5)
    rows = self._source.rows[indices].tolist()
    views = [
      *zip(*self._sample_augmentations(uniforms).T.tolist(), strict=True)
    ]
    positions = [] if store.tokens else uniforms[:, 1:].tolist()

    def load_example(index: int) -> bool:
      row, view = rows[index], views[index]
      try:
        if store.tokens:
          values[index] = store.read(row)[self._view_indices[view]]
        else:
          crop = self._load_crop(row, *positions[index])
          values[index] = Augmentation(*view).apply(crop)
      except CorruptExampleError as error:
        store.skip_corrupt_row(row, error)
        return False
      return True

    # Copying a cached image is faster than passing it to a thread.
    is_cached = all(self._get_key(row) in store.image_cache for row in rows)
    is_valid = (map if is_cached else self._map)(load_example, range(len(rows)))
    return values, np.fromiter(is_valid, bool, len(rows))

  def get_augmentation_labels(self, uniforms: np.ndarray) -> np.ndarray:
    """Returns float32 [n, 3] for examples loaded with these `uniforms`."""
    augmentations = self._sample_augmentations(uniforms)
    return augmentation.encode_labels(augmentations, self._max_shift)

  def _sample_augmentations(self, uniforms: np.ndarray) -> np.ndarray:
    return augmentation.sample_augmentations(
      uniforms, self._crop.random_flip, self._max_shift
    )

  def _get_key(self, row: int) -> tuple[object, ...]:
    """Returns all that a central crop depends on, apart from its store."""
    crop = self._crop
    return row, crop.size, crop.is_adm, crop.shorter_edge, crop.channels

  def _load_crop(self, row: int, x: float, y: float) -> np.ndarray:
    if self._crop.random_crop:
      return self._decode_crop(row, x, y)
    cache, key = self._store.image_cache, self._get_key(row)
    if key in cache:
      return cache[key]
    cache.add(key, pixels := self._decode_crop(row, x, y))
    return pixels

  def _decode_crop(self, row: int, x: float, y: float) -> np.ndarray:
    store, crop = self._store, self._crop
    image: Image.Image | np.ndarray
    if isinstance(data := store.read(row), bytes):
      image = self._decode_image(row, data)
    elif store.pads or data.shape[-1] == 4:
      image = images.drop_opaque_alpha(Image.fromarray(data))
    else:
      image = data
    if isinstance(image, Image.Image):
      background = self._select_background(row, image)
      if background:
        image = images.composite_over_background(image, background)
      if store.pads:
        image = images.pad_to_square(image, crop.shorter_edge, background)
    pixels = images.crop_square(image, crop, x, y)
    return image_arrays.add_alpha(pixels) if crop.channels == 4 else pixels

  def _select_background(self, row: int, image: Image.Image) -> Color | None:
    """Returns the color behind `image`, or None to keep its transparency."""
    store = self._store
    if store.background is None and self._crop.channels == 4:
      return None
    if image.mode == 'RGB':
      return store.background or WHITE
    if not image.getchannel('A').getbbox():
      raise CorruptExampleError('it is fully transparent')
    if store.background is None:
      background = images.select_background(image)
      self._log_compositing(row, background)
      return background
    if images.is_blank(image, store.background):
      raise CorruptExampleError(
        'it is blank over the background '
        f'#{bytes(store.background).hex()}; choose another background color'
      )
    return store.background

  def _log_compositing(self, row: int, background: Color) -> None:
    """Logs the first use of each default background in this store."""
    if background in self._store.logged_backgrounds:
      return
    self._store.logged_backgrounds.add(background)
    _log.warning(
      'The model is RGB, so %s, such as %s. To choose the color, add '
      '::background=COLOR to the source.',
      'transparent images are composited over white'
      if background == WHITE
      else 'images that white would erase are composited over black',
      self._store.name(row),
    )


def _check_tokens_support_crop(
  spec: str, tokens: TokenFormat, crop: images.Crop
) -> None:
  if crop.random_crop or crop.shorter_edge != crop.size:
    raise BarError(
      f'{spec} holds tokens of central crops. Unset random_crop and '
      'resize_shorter_edge, or train from the images.'
    )
  if (crop.random_shift or 0) > tokens.max_shift:
    raise BarError(
      f'random_shift is {crop.random_shift}, but {spec} holds tokens of shifts '
      f'up to {tokens.max_shift}. Lower random_shift, tokenize with '
      f'--shift={crop.random_shift}, or train from the images.'
    )
  if crop.random_flip and not tokens.has_flips:
    raise BarError(
      f'{spec} was tokenized without mirror images. Set random_flip to false, '
      'or tokenize with --flip.'
    )


def has_transparency(source: Source) -> bool:
  """Returns whether `source` needs an RGBA model, from a sample of its images.

  A source of tokens, or one with `::background`, has no transparency.
  """
  if source.has_tokens or source.store.background:
    return False
  order = validation_split.get_stratified_order(source.labels)
  rows = source.rows[order[:_TRANSPARENCY_PROBE_COUNT]].tolist()
  transparent_count = 0
  for row in rows:
    with contextlib.suppress(CorruptExampleError):
      transparent_count += images.has_transparent_pixels(source.store.read(row))
    if transparent_count > _MIN_TRANSPARENT_FRACTION * len(rows):
      return True
  return False


def iterate_native_sizes(source: Source) -> Iterator[int]:
  """Yields the size of each valid image's square, before any resizing."""
  store = source.store
  select_edge = max if store.pads else min
  for row in source.rows.tolist():
    try:
      if isinstance(data := store.read(row), bytes):
        size = select_edge(images.decode_image(data).size)
      else:
        size = select_edge(data.shape[:2])
    except CorruptExampleError as error:
      store.skip_corrupt_row(row, error)
    else:
      yield size


def get_native_size(source: Source) -> int:
  """Returns the size of the first valid image's square, before any resizing."""
  if size := next(iterate_native_sizes(source), None):
    return size
  raise BarError(f'No image in {source.spec} can be read.')


def iterate_images(
  source: Source,
  size: int | None,
  batch_size: int,
  limit: int | None = None,
  channels: int = 3,
) -> Iterator[np.ndarray]:
  """Yields ADM's crops of the valid images, uint8 [n, S, S, `channels`].

  Args:
    source: A source of images.
    size: S. None is the shorter edge of the first image.
    batch_size: The maximum n.
    limit: The maximum number of images, which are stratified by class.
    channels: 3 for RGB, or 4 for RGBA.
  """
  batches = iterate_labeled_images(source, size, batch_size, limit, channels)
  return (pixels for pixels, _ in batches)


def iterate_labeled_images(
  source: Source,
  size: int | None,
  batch_size: int,
  limit: int | None = None,
  channels: int = 3,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
  """Yields the batches of `iterate_images`, each with its labels [n]."""
  source.require_images()
  crop = images.Crop(size or get_native_size(source), channels=channels)
  loader = Loader(source, crop)
  order = np.sort(validation_split.get_stratified_order(source.labels)[:limit])
  for start in range(0, len(order), batch_size):
    indices = order[start : start + batch_size]
    pixels, is_valid = loader(indices)
    if is_valid.any():
      yield pixels[is_valid], source.labels[indices][is_valid]
