"""Access control and size limits, applied before a request reaches a route."""

import base64
import contextlib
import ipaddress
import json
import os
import secrets
from collections.abc import Iterator
from typing import Any

import anyio
from starlette import exceptions, requests, responses, types

HEALTH_PATH = '/healthz'
MAX_BODY_BYTES = 64 * 2**20
MAX_TOTAL_BODY_BYTES = 256 * 2**20
_MAX_GRADIO_BODY_BYTES = 2**20
_GRADIO_PREFIX = '/gradio_api/'
# The page needs no other endpoint of Gradio's.
_GRADIO_ENDPOINTS = frozenset(
  {'app_id', 'info', 'queue/data', 'queue/join', 'run/predict'}
)
_ERROR_HEADERS = {
  401: {'WWW-Authenticate': 'Basic realm="BAR"'},
  429: {'Retry-After': '1'},
}


class AsciiJsonResponse(responses.JSONResponse):
  """JSON with escapes, which can hold a class name that is not valid UTF-8."""

  def render(self, content: Any) -> bytes:
    return json.dumps(content, separators=(',', ':')).encode()


def build_error_response(status: int, message: object) -> responses.Response:
  """Returns `{"error": message}` with the HTTP status `status`."""
  return AsciiJsonResponse(
    {'error': str(message)}, status, _ERROR_HEADERS.get(status)
  )


def is_loopback(host: str) -> bool:
  with contextlib.suppress(ValueError):
    return ipaddress.ip_address(host).is_loopback
  return host == 'localhost'


class GuardMiddleware:
  """Rejects unauthorized and oversized requests, and cancels aborted ones."""

  def __init__(
    self, app: types.ASGIApp, password: str | None, allow_any_host: bool
  ):
    """Wraps an application.

    Args:
      app: The application to guard.
      password: Required by HTTP basic authentication, except for the health
        check.
      allow_any_host: Whether the Host header may be other than a loopback name
        when there is no `password`.
    """
    self._app = app
    self._password = password
    self._allow_any_host = allow_any_host
    self._total_body_bytes = 0

  async def __call__(
    self, scope: types.Scope, receive: types.Receive, send: types.Send
  ) -> None:
    if scope['type'] != 'http' or scope['path'] == HEALTH_PATH:
      return await self._app(scope, receive, send)
    request = requests.Request(scope, receive)
    try:
      self._check_authorization(request)
      with self._reserve_body_bytes(request):
        body = await request.body()
        if _is_gradio_request(request):
          _check_gradio_request(request, body)
        await self._run_until_disconnect(request, body, send)
    except requests.ClientDisconnect:
      pass
    except exceptions.HTTPException as error:
      response = build_error_response(error.status_code, error.detail)
      await response(scope, receive, send)

  def _check_authorization(self, request: requests.Request) -> None:
    origin = request.headers.get('origin')
    if origin and origin.partition('://')[2] != request.headers.get('host'):
      raise exceptions.HTTPException(
        403, 'Cross-origin requests are not allowed.'
      )
    if self._password:
      expected = os.fsencode(self._password)
      if not secrets.compare_digest(_parse_password(request), expected):
        raise exceptions.HTTPException(
          401, 'Send the password by basic authentication, with any user name.'
        )
    elif not (self._allow_any_host or is_loopback(request.url.hostname or '')):
      # DNS rebinding lets any site point its own name at this machine.
      raise exceptions.HTTPException(
        403,
        'The Host header must be a loopback name, unless the server is started '
        'with --password or --no_password.',
      )

  @contextlib.contextmanager
  def _reserve_body_bytes(self, request: requests.Request) -> Iterator[None]:
    """Counts a body against the limits before any of it is read."""
    if 'transfer-encoding' in request.headers:
      raise exceptions.HTTPException(411, 'Content-Length is required.')
    size = int(request.headers.get('content-length', 0))
    is_gradio = _is_gradio_request(request)
    max_size = _MAX_GRADIO_BODY_BYTES if is_gradio else MAX_BODY_BYTES
    if size > max_size:
      raise exceptions.HTTPException(
        413,
        f'The request has {size:,} bytes, and the limit is '
        f'{max_size >> 20} MB.',
      )
    if self._total_body_bytes + size > MAX_TOTAL_BODY_BYTES:
      raise exceptions.HTTPException(
        429,
        'The requests in progress would exceed the limit of '
        f'{MAX_TOTAL_BODY_BYTES >> 20} MB. Try again later.',
      )
    self._total_body_bytes += size
    try:
      yield
    finally:
      self._total_body_bytes -= size

  async def _run_until_disconnect(
    self, request: requests.Request, body: bytes, send: types.Send
  ) -> None:
    """Runs the application on a request whose `body` has been read."""
    messages = [{'type': 'http.request', 'body': body}]
    disconnected = anyio.Event()

    async def replay_message() -> types.Message:
      if messages:
        return messages.pop()
      await disconnected.wait()
      return {'type': 'http.disconnect'}

    async def watch_for_disconnect() -> None:
      await request.receive()
      disconnected.set()
      if not _is_gradio_request(request):  # Gradio cleans up by itself.
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
      tasks.start_soon(watch_for_disconnect)
      await self._app(request.scope, replay_message, send)
      tasks.cancel_scope.cancel()


def _parse_password(request: requests.Request) -> bytes:
  token = request.headers.get('authorization', '').partition(' ')[2]
  try:
    return base64.b64decode(token).partition(b':')[2]
  except ValueError:
    return b''


def _is_gradio_request(request: requests.Request) -> bool:
  return request.scope['path'].startswith(_GRADIO_PREFIX)


def _check_gradio_request(request: requests.Request, body: bytes) -> None:
  endpoint = request.scope['path'].removeprefix(_GRADIO_PREFIX).rstrip('/')
  if endpoint not in _GRADIO_ENDPOINTS:
    raise exceptions.HTTPException(404, 'There is no such endpoint.')

  def reject_file_reference(fields: dict[str, Any]) -> None:
    # Gradio would read or download it, whatever the component is.
    if 'path' in fields:
      raise exceptions.HTTPException(400, 'File references are not accepted.')

  try:
    json.loads(body or b'{}', object_hook=reject_file_reference)
  except (ValueError, RecursionError):
    raise exceptions.HTTPException(400, 'The body is not valid JSON.') from None
