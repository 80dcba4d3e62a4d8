"""The server as a service: access, limits, monitoring and shutdown."""

import contextlib
import http.client
import json
import logging
import os
import re
import socket
import subprocess
import sys
from concurrent import futures

import numpy as np
import pytest
import requests
from prometheus_client import parser

from official_bar.cli.main import main
from official_bar.serving import app, guard, service
from official_bar.serving.loaded_model import GeneratedImage
from official_bar.serving.ui import file_store
from official_bar.utils.errors import BarError
from tests.serving.client import (
  MASK,
  encode_image,
  request_images,
  send_get,
  send_post,
)
from tests.serving.conftest import (
  TIMEOUT_SECONDS,
  SamplingGate,
  run_server,
  wait_until,
)


@pytest.fixture
def pool():
  with futures.ThreadPoolExecutor(8) as executor:
    yield executor


def open_connection(server):
  return socket.create_connection(
    server.listener.getsockname(), TIMEOUT_SECONDS
  )


def start_request(server, body, content_length=None):
  """Sends a request to /api/draw, and returns its open connection."""
  connection = open_connection(server)
  connection.sendall(
    'POST /api/draw HTTP/1.1\r\nHost: localhost\r\n'
    'Content-Type: application/json\r\n'
    f'Content-Length: {content_length or len(body)}\r\n\r\n{body}'.encode()
  )
  return connection


def read_metric(server, name, **labels):
  text = send_get(server, '/metrics').text
  return sum(
    sample.value
    for family in parser.text_string_to_metric_families(text)
    for sample in family.samples
    if sample.name == name and labels.items() <= sample.labels.items()
  )


def test_server_answers_only_its_own_machine_with_its_own_files(
  server, served_path
):
  def get_status(path, **headers):
    return send_get(server, path, headers=headers).status_code

  config_path = str(served_path / 'config.yaml')
  file = {'path': config_path, 'meta': {'_type': 'gradio.FileData'}}
  event = {'data': [file], 'fn_index': 0}

  assert get_status('/') == get_status('/gradio_api/app_id') == 200
  assert get_status(f'/gradio_api/file={config_path}') == 404
  assert get_status('/ui/files/config.yaml') == 400
  assert get_status('/', Host='other.test') == 403
  assert get_status('/api/model', Origin='http://other.test') == 403
  for endpoint in 'queue/join', 'run/predict':
    response = send_post(server, f'/gradio_api/{endpoint}', json=event)
    assert 'File references' in response.json()['error']


def test_password_guards_everything_but_the_health_check(served_path):
  auth = 'anyone', 'sésame'.encode()
  with run_server(served_path, password='sésame') as server:
    for path in '/', '/config', '/metrics', '/api/model', '/api/openapi.json':
      assert send_get(server, path).status_code == 401
      assert send_get(server, path, auth=('a', 'b')).status_code == 401
      assert send_get(server, path, auth=auth).status_code == 200

    assert send_post(server, '/ui/upload', data=b'x').status_code == 401
    assert send_get(server, '/healthz').json() == {'status': 'ok'}


def test_command_rejects_public_host_and_missing_packages(
  served_path, capsys, monkeypatch
):
  monkeypatch.setattr('signal.signal', lambda *_: None)
  command = ['serve', f'--model={served_path}', '--port=0']
  assert main([*command, '--host=0.0.0.0']) == 1
  assert '--password' in capsys.readouterr().err

  monkeypatch.setitem(sys.modules, 'gradio', None)
  assert main(command) == 1
  assert "'.[serve]'" in capsys.readouterr().err


def test_requests_are_counted_and_logged(server, caplog):
  def read_counts():
    return np.array(
      [
        read_metric(server, 'bar_batch_size_sum'),
        *(
          read_metric(server, 'bar_http_requests_total', route=route, status=x)
          for route, x in [('/api/draw', '200'), ('other', '404')]
        ),
      ]
    )

  before = read_counts()
  with caplog.at_level(logging.INFO, 'official_bar'):
    request_images(server, 'draw', count=3)
    send_get(server, '/api/line%0Abreak')
    wait_until(lambda: 'break' in caplog.text)

  assert (read_counts() - before).tolist() == [3, 1, 1]
  assert re.search(r'127\.0\.0\.1 POST /api/draw 200 \d+ ms', caplog.text)
  assert 'GET /api/line%0Abreak 404' in caplog.text


def test_full_queue_gives_429_and_aborted_clients_free_it(server, gate):
  with contextlib.ExitStack() as connections:
    connections.enter_context(start_request(server, '{}'))
    gate.wait_for_batches(1)
    for _ in range(service.MAX_QUEUED_IMAGES // 64):
      connections.enter_context(start_request(server, '{"count": 64}'))
    wait_until(lambda: read_metric(server, 'bar_queued_images') == 512)

    response = send_post(server, '/api/draw', json={})

    assert response.status_code == 429 and 'Retry-After' in response.headers
    assert 'limit is 512' in response.json()['error']
  wait_until(lambda: read_metric(server, 'bar_queued_images') == 0)
  gate.release()
  request_images(server, 'draw', count=2)
  assert gate.batch_sizes == [1, 2]
  assert read_metric(server, 'bar_http_requests_total', status='499') >= 9


def test_request_bodies_are_limited_before_they_are_read(server):
  def get_status():
    return send_post(server, '/api/draw', json={'count': 0}).status_code

  with start_request(server, '', guard.MAX_BODY_BYTES + 1) as connection:
    assert connection.recv(100).startswith(b'HTTP/1.1 413')
  with contextlib.ExitStack() as connections:
    for _ in range(guard.MAX_TOTAL_BODY_BYTES // guard.MAX_BODY_BYTES):
      connections.enter_context(start_request(server, '', guard.MAX_BODY_BYTES))
    wait_until(lambda: get_status() == 429)
  wait_until(lambda: get_status() == 400)


def test_large_images_are_decoded_one_at_a_time(
  server, pool, gate, monkeypatch
):
  decoded_names, decode = [], service.InputImage.decode
  monkeypatch.setattr(
    service.InputImage,
    'decode',
    lambda self: decoded_names.append(self.filename) or decode(self),
  )
  monkeypatch.setattr(service, '_PIXELS_PER_PERMIT', 1)  # So MASK is large.
  body = {'image': encode_image(MASK), 'mask': encode_image(MASK)}

  pending = [
    pool.submit(request_images, server, 'inpaint', **body) for _ in range(3)
  ]
  gate.wait_for_batches(1)
  wait_until(lambda: len(server.http_server.server_state.tasks) >= 3)
  assert read_metric(server, 'bar_queued_images') == 0
  assert decoded_names == ['the image', 'the mask']
  gate.release()

  assert all(future.result().shape == (1, 20, 24, 3) for future in pending)
  assert gate.batch_sizes == [1, 1, 1]


def test_too_many_connections_give_503_until_they_close(server):
  with contextlib.ExitStack() as connections:
    for _ in range(app.MAX_CONNECTIONS):
      connections.enter_context(open_connection(server))
    wait_until(lambda: send_get(server, '/api/model').status_code == 503)
  wait_until(lambda: send_get(server, '/api/model').ok)


def test_stalled_clients_are_closed_but_waiting_ones_are_not(
  server, gate, monkeypatch
):
  monkeypatch.setattr(app, 'IDLE_TIMEOUT_SECONDS', 0.5)
  with start_request(server, '{}') as waiting:
    gate.wait_for_batches(1)
    silent, in_headers = open_connection(server), open_connection(server)
    in_headers.sendall(b'GET / HT')
    for connection in silent, in_headers, start_request(server, '{', 100):
      with connection:
        assert connection.recv(100) == b''
    gate.release()

    assert waiting.recv(100).startswith(b'HTTP/1.1 200')


def test_shutdown_finishes_the_request_in_progress(
  served_path, pool, monkeypatch
):
  with run_server(served_path, api_only=True) as server:
    gate = SamplingGate(server.service.loaded.model, monkeypatch)
    pending = pool.submit(request_images, server, 'draw', count=2)
    gate.wait_for_batches(1)

    server.http_server.should_exit = True
    wait_until(lambda: server.listener.fileno() < 0)
    gate.release()

    assert len(pending.result()) == 2


def test_file_store_deletes_the_least_recently_used(tmp_path, monkeypatch):
  monkeypatch.setattr(file_store, 'MAX_FILE_COUNT', 3)
  monkeypatch.setattr(file_store, 'MAX_TOTAL_BYTES', 100)
  store = file_store.FileStore(tmp_path)

  def add_file(byte_count):
    return store.add_file(GeneratedImage(bytes(byte_count), 'a.png')).file_id

  first, second, third = add_file(10), add_file(10), add_file(10)
  store.get_file(first)
  fourth = add_file(10)
  assert set(os.listdir(tmp_path)) == {first, third, fourth}
  fifth = add_file(85)
  assert set(os.listdir(tmp_path)) == {fourth, fifth}
  with pytest.raises(BarError, match='no longer has'):
    store.get_file(second)


def test_litert_api_runs_without_tensorflow_or_gradio_until_sigterm(
  served_path, tmp_path
):
  export, temporary_directory = tmp_path / 'export', tmp_path / 'tmp'
  temporary_directory.mkdir()
  options = f'--model={served_path}', f'--output={export}'
  assert main(['export', '--format=litert', *options]) == 0
  script = (
    'import sys; sys.modules.update(tensorflow=None, gradio=None); '
    'from official_bar.cli.main import main; sys.exit(main())'
  )
  arguments = 'serve', f'--model={export}', '--port=0', '--api_only'
  with subprocess.Popen(
    [sys.executable, '-c', script, *arguments],
    stdout=subprocess.PIPE,
    stderr=subprocess.PIPE,
    text=True,
    env=os.environ | {'TMPDIR': str(temporary_directory)},
  ) as process:
    try:
      urls = re.findall(r'http://\S+', process.stdout.readline())
      assert urls, process.stderr.read()
      assert requests.get(urls[0], timeout=TIMEOUT_SECONDS).status_code == 404
      body = json.dumps({'image': encode_image(MASK), 'count': 2}).encode()
      port = int(urls[0].rpartition(':')[2])
      connection = http.client.HTTPConnection('127.0.0.1', port, timeout=60)
      connection.putrequest('POST', '/api/vary')
      connection.putheader('Content-Type', 'application/json')
      connection.putheader('Content-Length', len(body))
      connection.endheaders(body[:10])
      requests.get(f'{urls[0]}/healthz', timeout=TIMEOUT_SECONDS)

      process.terminate()
      connection.send(body[10:])

      assert len(json.load(connection.getresponse())['images']) == 2
      _, log = process.communicate(timeout=TIMEOUT_SECONDS)
    finally:
      process.kill()

  assert process.returncode == 0 and 'Traceback' not in log
  assert 'POST /api/vary 200' in log
  assert not list(temporary_directory.glob('bar-serve-*'))


@pytest.mark.slow
def test_too_many_page_events_give_503(served_path, monkeypatch):
  with run_server(served_path) as server:
    gate = SamplingGate(server.service.loaded.model, monkeypatch)
    config = send_get(server, '/config').json()
    [button] = [
      component['id']
      for component in config['components']
      if component['props'].get('value') == 'Generate'
    ]
    [event] = [
      x for x in config['dependencies'] if [button, 'click'] in x['targets']
    ]
    values = [{'click_number': 1}, [], '', '', 0, 1, 1, 1]

    responses = [
      send_post(
        server,
        '/gradio_api/queue/join',
        json={'data': values, 'fn_index': event['id'], 'session_hash': str(n)},
      )
      for n in range(120)
    ]

    gate.wait_for_batches(1)
    assert all(response.ok for response in responses[:64])
    assert responses[-1].status_code == 503
    assert send_get(server, '/healthz').ok
    gate.release()
