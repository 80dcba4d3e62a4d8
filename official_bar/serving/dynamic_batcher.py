"""Combines the images of concurrent requests into batches."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from typing import Any, NamedTuple

from official_bar.utils.errors import BarError

# Maps a list of inputs to one result for each.
BatchFunction = Callable[[list[Any]], Iterable[Any]]
# How long a batch waits for the callers of the last one, as a fraction of the
# last one's duration.
_BATCH_TIMEOUT_FRACTION = 0.1


class QueueFullError(BarError):
  """The request would exceed the limit on queued images."""


class _QueueItem(NamedTuple):
  function: BatchFunction
  value: Any
  future: futures.Future


class DynamicBatcher:
  """Runs queued inputs with equal functions together, oldest first."""

  def __init__(
    self,
    max_batch_size: int,
    max_queue_size: int,
    batch_callback: Callable[[int], None],
  ):
    """Creates an empty queue, which one worker thread serves.

    Args:
      max_batch_size: The maximum number of inputs in one call of a function.
      max_queue_size: The maximum number of inputs that wait for a batch.
      batch_callback: Called with the size of each completed batch.
    """
    self._max_batch_size = max_batch_size
    self._max_queue_size = max_queue_size
    self._batch_callback = batch_callback
    self._queue: list[_QueueItem] = []
    self._queue_changed = threading.Condition()
    self._worker = futures.ThreadPoolExecutor(1)
    self._expected_batch_size = 0
    self._deadline = 0.0

  def get_queue_size(self) -> int:
    return len(self._queue)

  async def run(self, function: BatchFunction, values: Sequence[Any]) -> list:
    """Returns `function(values)`. Cancellation drops the queued values.

    Raises:
      QueueFullError: If the queue has no capacity for all of `values`.
    """
    items = [_QueueItem(function, value, futures.Future()) for value in values]
    with self._queue_changed:
      if len(self._queue) + len(items) > self._max_queue_size:
        raise QueueFullError(
          f'{len(self._queue)} images are queued, and the limit is '
          f'{self._max_queue_size}. Try again later.'
        )
      self._queue += items
      self._queue_changed.notify()
    self._worker.submit(self._process_queue)
    try:
      return [await asyncio.wrap_future(item.future) for item in items]
    finally:
      self._remove_items(items)

  def _process_queue(self) -> None:
    while items := self._take_batch():
      start_time = time.monotonic()
      try:
        results = list(items[0].function([item.value for item in items]))
      except Exception as error:
        for item in items:
          item.future.set_exception(error)
        continue
      # Without a short wait, callers that send their next request at once
      # would be split into two half batches.
      end_time = time.monotonic()
      timeout = _BATCH_TIMEOUT_FRACTION * (end_time - start_time)
      self._deadline = end_time + timeout
      self._expected_batch_size = min(
        len(items) + len(self._queue), self._max_batch_size
      )
      self._batch_callback(len(items))
      for item, result in zip(items, results, strict=True):
        item.future.set_result(result)

  def _take_batch(self) -> list[_QueueItem]:
    """Removes the next batch from the queue; empty if the queue is."""
    with self._queue_changed:
      self._queue_changed.wait_for(
        lambda: len(self._queue) >= self._expected_batch_size,
        self._deadline - time.monotonic(),
      )
      batch: list[_QueueItem] = []
      while self._queue and not batch:
        function = self._queue[0].function
        items = [item for item in self._queue if item.function == function]
        items = items[: self._max_batch_size]
        self._remove_items(items)
        batch = [x for x in items if x.future.set_running_or_notify_cancel()]
      return batch

  def _remove_items(self, items: list[_QueueItem]) -> None:
    removed = {item.future for item in items}
    with self._queue_changed:
      self._queue = [x for x in self._queue if x.future not in removed]
