"""Prometheus metrics and the request log."""

import logging
import time
import urllib.parse
from collections.abc import Collection

import prometheus_client as prometheus
from starlette import types

# The status that nginx logs for a client that closed the connection first.
_CLIENT_CLOSED_REQUEST = 499
_DURATION_BUCKETS = 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300
_BATCH_SIZE_BUCKETS = 1, 2, 4, 8, 16, 32, 64

_log = logging.getLogger(__name__)


class Metrics:
  """The collectors of one server, in a registry of its own."""

  def __init__(self) -> None:
    self.registry = prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=self.registry)
    self.request_count = prometheus.Counter(
      'bar_http_requests',
      'Completed HTTP requests.',
      ['route', 'status'],
      registry=self.registry,
    )
    self.request_duration = prometheus.Histogram(
      'bar_http_request_duration_seconds',
      'Time from the request headers to the end of the response.',
      ['route'],
      buckets=_DURATION_BUCKETS,
      registry=self.registry,
    )
    self.batch_size = prometheus.Histogram(
      'bar_batch_size',
      'Images in each batch that the model completed.',
      buckets=_BATCH_SIZE_BUCKETS,
      registry=self.registry,
    )
    self.queued_images = prometheus.Gauge(
      'bar_queued_images',
      'Images that wait for a batch.',
      registry=self.registry,
    )


class MonitoringMiddleware:
  """Logs and counts each request.

  Paths outside `routes` share the label `other`, so that a client cannot grow
  the number of time series.
  """

  def __init__(
    self, app: types.ASGIApp, metrics: Metrics, routes: Collection[str]
  ):
    self._app = app
    self._metrics = metrics
    self._routes = routes

  async def __call__(
    self, scope: types.Scope, receive: types.Receive, send: types.Send
  ) -> None:
    if scope['type'] != 'http':
      return await self._app(scope, receive, send)
    start_time = time.monotonic()
    status = _CLIENT_CLOSED_REQUEST

    async def send_and_record_status(message: types.Message) -> None:
      nonlocal status
      if message['type'] == 'http.response.start':
        status = message['status']
      await send(message)

    try:
      await self._app(scope, receive, send_and_record_status)
    except Exception:
      status = 500
      raise
    finally:
      self._record_request(scope, status, time.monotonic() - start_time)

  def _record_request(
    self, scope: types.Scope, status: int, seconds: float
  ) -> None:
    method, path = scope['method'], scope['path']
    route = path if path in self._routes else 'other'
    self._metrics.request_count.labels(route, status).inc()
    self._metrics.request_duration.labels(route).observe(seconds)
    # One page load fetches about a hundred assets, and probes repeat forever.
    is_routine = (
      method == 'GET' and status < 400 and not path.startswith('/api/')
    )
    _log.log(
      logging.DEBUG if is_routine and path != '/' else logging.INFO,
      '%s %s %s %s %d %.0f ms',
      time.strftime('%Y-%m-%dT%H:%M:%S%z'),
      scope['client'][0] if scope['client'] else '-',
      method,
      urllib.parse.quote(path),
      status,
      1000 * seconds,
    )
