"""Defers SIGTERM and SIGINT until the run has saved a checkpoint."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Interrupted(KeyboardInterrupt):
  """A signal stopped the run, which saved a checkpoint and can be resumed.

  Attributes:
    exit_status: The shell's exit status for that signal.
  """

  def __init__(self, signal_number: int):
    super().__init__(signal_number)
    self.exit_status = 128 + signal_number


class StopRequest:
  """Records a signal that arrives while there is unsaved progress.

  Attributes:
    signal_number: The last signal received, or 0 if there was none.
  """

  def __init__(self) -> None:
    self.signal_number = 0

  @contextlib.contextmanager
  def defer_signals(self) -> Iterator[None]:
    """Replaces the signal handlers within a block by one that only records."""
    if threading.current_thread() is not threading.main_thread():
      yield  # Only the main thread receives signals.
      return
    previous_handlers = {
      number: signal.signal(number, self._record_signal)
      for number in (signal.SIGTERM, signal.SIGINT)
    }
    try:
      yield
    finally:
      for number, handler in previous_handlers.items():
        signal.signal(number, handler)

  def _record_signal(self, signal_number: int, _: Any) -> None:
    self.signal_number = signal_number
