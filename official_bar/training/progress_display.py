"""Shows the progress of training on a terminal or in a redirected log."""

import datetime
import logging
import math
import time
from collections.abc import Mapping

from official_bar.utils import progress

_log = logging.getLogger(__name__)
_BAR_FORMAT = '{l_bar}{bar}| step {n_fmt}/{total_fmt}{postfix}'
_BAR_REFRESH_SECONDS = 1
_LOG_LINE_SECONDS = 15


class TrainingProgressBar(progress.ProgressBar):
  """A bar with loss, speed and ETA. Without a terminal it logs short lines."""

  def __init__(self, description: str, step: int, last_step: int):
    super().__init__(description, last_step, step, bar_format=_BAR_FORMAT)
    self._status_time = -math.inf

  def is_status_due(self) -> bool:
    interval = _LOG_LINE_SECONDS if self.disable else _BAR_REFRESH_SECONDS
    return time.monotonic() - self._status_time >= interval

  def show_status(
    self, metrics: Mapping[str, float], seconds_left: float
  ) -> None:
    """Displays the `loss` and `images_per_second` of `metrics`."""
    self._status_time = time.monotonic()
    parts = [f'loss {metrics["loss"]:.4f}'] if 'loss' in metrics else []
    speed = metrics['images_per_second']
    parts.append(f'{speed:,.{0 if speed >= 10 else 2}f} images/s')
    parts.append(f'{_format_duration(seconds_left)} left')
    status = ', '.join(parts)
    if self.disable:
      _log.info(
        '%s %d/%d: %s', self.description, self.completed, self.total, status
      )
    else:
      self.set_postfix_str(status)


def _format_duration(seconds: float) -> str:
  return str(datetime.timedelta(seconds=round(max(seconds, 0))))
