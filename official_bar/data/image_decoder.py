"""Decodes images with the settings that depend on their data set."""

import collections
import contextlib
import functools
import logging
import re
import statistics
import threading

import numpy as np
from PIL import Image

from official_bar.data import images
from official_bar.data.sources.source import CorruptExampleError, ExampleStore

_IMAGENET_NAME = re.compile(r'\b(n\d{8}_\d+|ILSVRC2012_(val|test)_\d{8})')
# Shards may rename the files. These are training, validation, and their sum.
_IMAGENET_COUNTS = (1_281_167, 50_000, 1_331_167)
_PROBE_IMAGE_COUNT = 32


class ImageDecoder:
  """Decodes the image files of one store. It is thread-safe."""

  def __init__(self, store: ExampleStore):
    self._store, self._lock = store, threading.Lock()
    labels = store.labels
    self._is_imagenet = len(labels) in _IMAGENET_COUNTS and labels.max() == 999

  def __call__(self, row: int, data: bytes) -> Image.Image:
    """Returns the RGB or RGBA image of `row`, whose file content is `data`."""
    # ImageNet's published tokens and scores come from the stored pixels.
    if self._is_imagenet or _IMAGENET_NAME.search(self._store.name(row)):
      _log_imagenet_decoding()
      return images.decode_as_published(data)
    return images.decode_image(data, self._get_median_white_level)

  def _get_median_white_level(self, dtype: np.dtype) -> int:
    """Returns the usual level for `dtype`, so that a dark image stays dark."""
    with self._lock:
      return statistics.median_high(self._white_levels.get(dtype, [0]))

  @functools.cached_property
  def _white_levels(self) -> dict[np.dtype, list[int]]:
    last_row = len(self._store.labels) - 1
    rows = np.linspace(0, last_row, _PROBE_IMAGE_COUNT, dtype=int)
    levels = collections.defaultdict(list)
    for row in set(rows.tolist()):
      with contextlib.suppress(CorruptExampleError):
        data = self._store.read(row)
        if isinstance(data, bytes) and (result := images.get_white_level(data)):
          dtype, white_level = result
          levels[dtype].append(white_level)
    return levels


@functools.cache  # Logs once.
def _log_imagenet_decoding() -> None:
  logging.getLogger(__name__).info(
    "ImageNet is decoded as in the authors' code, without color profiles and "
    'EXIF orientations.'
  )
