"""Estimates the remaining time of a run."""

import collections
import contextlib
import time
from collections.abc import Iterator, Mapping


class EtaEstimator:
  """Measures training steps separately from the pauses between them.

  The first step of each objective and the first pause of each kind include
  compilation, so they are not extrapolated.
  """

  def __init__(self) -> None:
    self._durations: collections.deque[float] = collections.deque()
    self._total_seconds = 0.0
    self._step_count = 0
    self._objective_names: set[str] = set()
    self._pause_seconds: dict[str, float] = {}
    self._step_start_time = time.monotonic()

  def record_step(self, objective_name: str) -> None:
    """Records the end of a step that trained `objective_name`."""
    now = time.monotonic()
    duration, self._step_start_time = now - self._step_start_time, now
    if objective_name not in self._objective_names:
      self._objective_names.add(objective_name)
      return
    self._durations.append(duration)
    self._total_seconds += duration
    self._step_count += 1
    # Dropping the oldest quarter forgets the warm-up of caches and threads.
    if self._step_count % 4 == 0:
      self._total_seconds -= self._durations.popleft()

  @contextlib.contextmanager
  def measure_pause(self, kind: str) -> Iterator[None]:
    """Excludes a block from the step time and records it under `kind`."""
    start_time = time.monotonic()
    yield
    duration = time.monotonic() - start_time
    self._step_start_time += duration
    self._pause_seconds[kind] = duration if self.has_measured(kind) else 0.0

  def has_measured(self, kind: str) -> bool:
    return kind in self._pause_seconds

  def get_seconds_per_step(self) -> float:
    return self._total_seconds / max(len(self._durations), 1)

  def estimate_seconds(
    self, step_count: int, pause_counts: Mapping[str, int]
  ) -> float:
    """Returns the time of `step_count` steps and of pauses counted by kind."""
    return step_count * self.get_seconds_per_step() + sum(
      count * self._pause_seconds.get(kind, 0.0)
      for kind, count in pause_counts.items()
    )
