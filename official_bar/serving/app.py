"""Assembles the application, and runs it on a socket."""

import asyncio
import contextlib
import dataclasses
import socket
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import fastapi
import h11
import prometheus_client
import uvicorn
from starlette import exceptions
from uvicorn.protocols.http import h11_impl

from official_bar.serving import (
  dynamic_batcher,
  guard,
  loaded_model,
  monitoring,
  routes,
)
from official_bar.serving.service import InferenceService
from official_bar.utils.errors import BarError

MAX_CONNECTIONS = 256
IDLE_TIMEOUT_SECONDS = 20.0


@dataclasses.dataclass(frozen=True)
class Server:
  """A loaded model and a listening socket.

  Attributes:
    url: Where it listens.
    service: What its routes call.
    http_server: Setting its `should_exit` ends `run`, as SIGTERM does.
    listener: The socket.
  """

  url: str
  service: InferenceService
  http_server: uvicorn.Server
  listener: socket.socket

  def run(self) -> None:
    """Serves until a signal, and then finishes the requests in progress."""
    self.http_server.run([self.listener])


@contextlib.contextmanager
def open_server(
  model: str,
  host: str = '127.0.0.1',
  port: int = 0,
  *,
  adapters: loaded_model.Adapters = (),
  password: str | None = None,
  no_password: bool = False,
  api_only: bool = False,
) -> Iterator[Server]:
  """Yields a server that is ready to run, and then deletes its files.

  Args:
    model: As for `official_bar.load`.
    host: The address to listen on.
    port: The port to listen on; 0 selects a free one.
    adapters: LoRA files, each with its scale.
    password: Required of every request but the health check.
    no_password: Whether other machines may connect without a password.
    api_only: Whether to leave out the web UI, which needs Gradio.
  """
  if not (password or no_password or guard.is_loopback(host)):
    raise BarError(
      f'Anyone who can reach {host} could use the model. Pass --password, or '
      '--no_password if that is intended.'
    )
  with (
    _bind_socket(host, port) as listener,
    tempfile.TemporaryDirectory(prefix='bar-serve-') as temporary_directory,
  ):
    service = InferenceService(model, adapters)
    app = _build_app(service, password, no_password)
    if not api_only:
      from official_bar.serving.ui import page

      page.mount_page(app, service, Path(temporary_directory))
    config = uvicorn.Config(
      app,
      http=_IdleTimeoutProtocol,
      ws='none',
      log_config=None,
      log_level='error',
      limit_concurrency=MAX_CONNECTIONS,
    )
    listener.listen()  # Until now, probes saw that the server was not ready.
    address, port = listener.getsockname()[:2]
    url = f'http://{f"[{address}]" if ":" in address else address}:{port}'
    yield Server(url, service, uvicorn.Server(config), listener)


def _bind_socket(host: str, port: int) -> socket.socket:
  listener = socket.socket(socket.AF_INET6 if ':' in host else socket.AF_INET)
  listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
  listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
  if hasattr(socket, 'TCP_USER_TIMEOUT'):  # Drops a client that stops reading.
    milliseconds = round(1000 * IDLE_TIMEOUT_SECONDS)
    listener.setsockopt(
      socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds
    )
  try:
    listener.bind((host, port))
  except (OSError, OverflowError) as error:
    listener.close()
    raise BarError(
      f'Cannot listen on {host}, port {port} ({error}). Choose another --port.'
    ) from error
  return listener


def _build_app(
  service: InferenceService, password: str | None, no_password: bool
) -> fastapi.FastAPI:
  app = fastapi.FastAPI(
    title='BAR',
    version=metadata.version('official_bar'),
    openapi_url='/api/openapi.json',
    docs_url=None,  # These two pages would load scripts from other hosts.
    redoc_url=None,
  )
  router = routes.build_router(service)
  app.include_router(router)

  @app.get(guard.HEALTH_PATH, include_in_schema=False)
  async def check_health() -> dict[str, str]:
    return {'status': 'ok'}

  @app.get('/metrics', include_in_schema=False)
  async def export_metrics() -> fastapi.Response:
    return fastapi.Response(
      prometheus_client.generate_latest(service.metrics.registry),
      media_type=prometheus_client.CONTENT_TYPE_LATEST,
    )

  for error_type in (
    BarError,
    exceptions.HTTPException,
    fastapi.exceptions.RequestValidationError,
  ):
    app.add_exception_handler(error_type, _convert_error)
  app.add_middleware(guard.GuardMiddleware, password, no_password)
  paths = {getattr(route, 'path', '') for route in router.routes}
  app.add_middleware(
    monitoring.MonitoringMiddleware,
    service.metrics,
    paths | {'/', '/metrics', guard.HEALTH_PATH},
  )
  return app


async def _convert_error(_: fastapi.Request, error: Any) -> fastapi.Response:
  if isinstance(error, exceptions.HTTPException):
    return guard.build_error_response(error.status_code, error.detail)
  if isinstance(error, dynamic_batcher.QueueFullError):
    return guard.build_error_response(429, error)
  if isinstance(error, BarError):
    return guard.build_error_response(400, error)
  return guard.build_error_response(400, routes.format_validation_error(error))


class _IdleTimeoutProtocol(h11_impl.H11Protocol):
  """Closes a connection that stalls before its request is complete.

  Uvicorn's keep-alive timeout starts only after a first response.
  """

  _idle_timer: asyncio.TimerHandle

  def connection_made(self, transport: Any) -> None:
    super().connection_made(transport)
    self._start_idle_timer()

  def data_received(self, data: bytes) -> None:
    self._idle_timer.cancel()
    self._start_idle_timer()
    super().data_received(data)

  def connection_lost(self, exc: Exception | None) -> None:
    self._idle_timer.cancel()
    super().connection_lost(exc)

  def _start_idle_timer(self) -> None:
    self._idle_timer = self.loop.call_later(
      IDLE_TIMEOUT_SECONDS, self._close_if_idle
    )

  def _close_if_idle(self) -> None:
    if self.conn.their_state in (h11.IDLE, h11.SEND_BODY):
      self.transport.close()
    else:  # The client is waiting for its response.
      self._start_idle_timer()
