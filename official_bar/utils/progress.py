"""Reports progress to a terminal and to a caller in Python."""

import contextlib
import contextvars
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tqdm

# Takes the description of the work, the completed count and the total count.
ProgressCallback = Callable[[str, int, int | None], object]

_log = logging.getLogger(__name__)
_SLOW_SECONDS = 10
_callback: contextvars.ContextVar[ProgressCallback | None] = (
  contextvars.ContextVar('progress_callback', default=None)
)
_detail_log_level = contextvars.ContextVar(
  'detail_log_level', default=logging.INFO
)


class ProgressBar(tqdm.tqdm):
  """A bar that is visible on terminals and in notebooks.

  Visible or not, it reports each update to the callback of `report_to`.

  Attributes:
    description: What is being done.
    completed: The count so far. tqdm does not keep one for a hidden bar.
  """

  def __init__(
    self, description: str, total: int | None, initial: int = 0, **options: Any
  ):
    self.description, self.completed = description, initial
    self._callback = _callback.get()
    # None hides the bar unless stderr is a terminal.
    disable = False if 'ipykernel' in sys.modules else None
    options = {'unit': 'image', 'disable': disable} | options
    super().__init__(desc=description, total=total, initial=initial, **options)

  def update(self, n: Any = 1) -> None:
    super().update(n)
    self.completed += n
    if self._callback:
      self._callback(self.description, self.completed, self.total)


@contextlib.contextmanager
def report_to(callback: ProgressCallback | None) -> Iterator[None]:
  """Passes the updates of every `ProgressBar` in a block to `callback`."""
  token = _callback.set(callback)
  try:
    yield
  finally:
    _callback.reset(token)


def get_detail_log_level() -> int:
  """Returns the level for details: INFO, or DEBUG within `hide_details`."""
  return _detail_log_level.get()


@contextlib.contextmanager
def hide_details() -> Iterator[None]:
  """Keeps the details of a stage off the terminal. Its log file has them."""
  token = _detail_log_level.set(logging.DEBUG)
  try:
    yield
  finally:
    _detail_log_level.reset(token)


@contextlib.contextmanager
def log_if_slow(message: str) -> Iterator[None]:
  """Logs `message` once a block has run for ten seconds."""
  timer = threading.Timer(_SLOW_SECONDS, _log.info, [message])
  timer.daemon = True
  timer.start()
  try:
    yield
  finally:
    timer.cancel()


class _BarAwareHandler(logging.StreamHandler):
  """Writes log records above any progress bar that is open."""

  def emit(self, record: logging.LogRecord) -> None:
    with tqdm.tqdm.external_write_mode(self.stream):
      super().emit(record)


def show_log() -> None:
  """Prints the package's log from INFO up. Only the CLI should call it."""
  handler = _BarAwareHandler()
  handler.setLevel(logging.INFO)  # A run's log file also takes DEBUG.
  logger = logging.getLogger('official_bar')
  logger.handlers, logger.propagate = [handler], False
  logger.setLevel(logging.INFO)
