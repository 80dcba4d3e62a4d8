"""Runs the jobs of one browser page in order, and stops them on request."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

import anyio

T = TypeVar('T')


class JobStoppedError(Exception):
  """The user pressed Stop."""


class Job:
  """One action on the page.

  Attributes:
    click_number: The page's count of actions, up to this one.
    stop_message: What to report if it is stopped now.
  """

  def __init__(self, click_number: int, is_stopped: bool):
    self.click_number = click_number
    self.stop_message = 'Stopped.'
    self._is_stopped = is_stopped
    self._cancel_scope: anyio.CancelScope | None = None

  def stop(self) -> None:
    self._is_stopped = True
    if self._cancel_scope:
      self._cancel_scope.cancel()

  async def run_step(self, step: Callable[[], Awaitable[T]]) -> T:
    """Returns `await step()`, or raises `JobStoppedError`."""
    if not self._is_stopped:
      with anyio.CancelScope() as self._cancel_scope:
        return await step()
    raise JobStoppedError


class JobQueue:
  """The jobs of one page.

  Stop applies to every job with a lower click number, even one whose request
  arrives later, and never to a job that was started after it.

  Attributes:
    stop_message: The message of the last job, if it was stopped.
  """

  def __init__(self) -> None:
    self.stop_message = ''
    self._jobs: list[Job] = []
    self._stop_click_number = 0
    # Unlike a lock, it can be released by another task, as Gradio resumes a
    # generator in any task.
    self._turn = anyio.Semaphore(1)

  @property
  def is_busy(self) -> bool:
    return bool(self._jobs)

  def stop_jobs(self, click_number: int) -> None:
    self._stop_click_number = max(self._stop_click_number, click_number)
    for job in self._jobs:
      if job.click_number < click_number:
        job.stop()

  @contextlib.asynccontextmanager
  async def start_job(self, click_number: int) -> AsyncIterator[Job]:
    """Yields a new job, once the earlier ones have ended."""
    job = Job(click_number, click_number < self._stop_click_number)
    self._jobs.append(job)
    try:
      async with self._turn:
        yield job
    finally:
      self._jobs.remove(job)
