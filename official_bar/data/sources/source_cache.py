"""Lets the stages of one job share their sources and log each fact once."""

import contextlib
import contextvars
import logging
from collections.abc import Iterator

import psutil

from official_bar.data.sources import scanner
from official_bar.data.sources.source import ExampleStore

_IMAGE_CACHE_MEMORY_FRACTION = 0.25

_log = logging.getLogger(__name__)


class SourceCache:
  """The stores that a job has opened, and the messages that it has logged."""

  def __init__(self, caches_images: bool = False):
    self._caches_images = caches_images
    self._stores: dict[tuple[str, bool, bool], ExampleStore] = {}
    self._logged_keys: set[str] = set()

  def open_store(
    self, spec: str, needs_labels: bool, needs_captions: bool
  ) -> ExampleStore:
    """Returns the result of `scanner.open_store`, which it calls once."""
    key = spec, needs_labels, needs_captions
    if key in self._stores:
      return self._stores[key]
    store = scanner.open_store(*key)
    if store.is_cache:  # The job may rewrite its token cache.
      if self._stores:
        self._logged_keys.add(spec)  # The images were described already.
      return store
    for (other_spec, *_), other in self._stores.items():
      # Rows differ with and without unlabeled images; the digest shows that.
      if other_spec == spec and other.digest == store.digest:
        store.share_row_state(other)
        break
    else:
      if self._caches_images:
        free_bytes = psutil.virtual_memory().available
        store.image_cache.max_bytes = free_bytes * _IMAGE_CACHE_MEMORY_FRACTION
    self._stores[key] = store
    return store

  def log_once(self, level: int, message: str, key: str = '') -> None:
    """Logs `message`, at DEBUG if it or its `key` was logged before."""
    is_repeated = (key or message) in self._logged_keys
    self._logged_keys.add(key or message)
    _log.log(logging.DEBUG if is_repeated else level, message)

  def release_images(self) -> None:
    for store in self._stores.values():
      store.image_cache.clear()


_active_cache = contextvars.ContextVar[SourceCache]('source_cache')


def get_source_cache() -> SourceCache:
  """Returns the cache of the enclosing `reuse_sources`, or an empty one."""
  return _active_cache.get(SourceCache())


@contextlib.contextmanager
def reuse_sources() -> Iterator[None]:
  """Scans and describes each source once, and keeps its decoded images.

  Each store's images take at most a quarter of the free memory, and are
  released on exit.
  """
  cache = SourceCache(caches_images=True)
  token = _active_cache.set(cache)
  try:
    yield
  finally:
    _active_cache.reset(token)
    cache.release_images()
