"""Applies Pillow's process-wide settings only while images are decoded."""

import contextlib
import functools
import logging
import threading
import warnings

from PIL import PngImagePlugin


@functools.cache
def _register_heif_opener() -> None:
  import pillow_heif

  pillow_heif.register_heif_opener()


class _PillowScope:
  """A context manager that several threads may be inside at once.

  `warnings.catch_warnings` cannot be used: it is not thread-safe.
  """

  def __init__(self) -> None:
    self._lock = threading.Lock()
    self._entry_count = 0

  def __enter__(self) -> None:
    with self._lock:
      if not self._entry_count:
        self._apply_settings()
      self._entry_count += 1

  def __exit__(self, *exception: object) -> None:
    with self._lock:
      self._entry_count -= 1
      if not self._entry_count:
        self._restore_settings()

  def _apply_settings(self) -> None:
    _register_heif_opener()
    # Let one ICC profile or text chunk use the limit for all chunks, 64 MB.
    self._max_text_chunk = PngImagePlugin.MAX_TEXT_CHUNK
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    # Warnings about unusual metadata and large images do not name the file.
    warnings.filterwarnings('ignore', module=r'PIL\.')
    self._filter = warnings.filters[0]
    logging.getLogger('tifffile').addFilter(_drop_record)

  def _restore_settings(self) -> None:
    PngImagePlugin.MAX_TEXT_CHUNK = self._max_text_chunk
    with contextlib.suppress(ValueError):  # The program reset its filters.
      warnings.filters.remove(self._filter)  # type: ignore[attr-defined]
    logging.getLogger('tifffile').removeFilter(_drop_record)


def _drop_record(record: logging.LogRecord) -> bool:
  return False


PILLOW_SCOPE = _PillowScope()
