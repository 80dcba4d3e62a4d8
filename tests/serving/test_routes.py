"""The results and the errors of the HTTP API."""

import re
import shutil
import subprocess
from concurrent import futures
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import official_bar
from official_bar.serving.loaded_model import LoadedModel
from tests import fixtures
from tests.serving import conftest
from tests.serving.client import (
  IMAGE,
  MASK,
  encode_image,
  request_images,
  send_get,
  send_post,
)


@pytest.fixture(scope='module')
def model(served_path):
  return official_bar.load(served_path, xla=False)


def test_concurrent_clients_each_get_the_image_of_their_seed(server, model):
  def request_image(n):
    options = {'classes': [n % 3], 'seed': n, 'temperature': 1 + n / 4}
    return request_images(server, 'draw', **options)

  with futures.ThreadPoolExecutor(6) as pool:
    images = list(pool.map(request_image, range(6)))

  for n, image in enumerate(images):
    expected = model.sample([n % 3], n, temperature=1 + n / 4)
    np.testing.assert_allclose(np.int32(image), expected, 0, 1)


def test_edits_equal_those_of_the_library(server, model):
  data_url = f'data:image/png;base64,{encode_image(IMAGE)}'
  options = {'image': data_url, 'classes': ['cat'], 'seed': 3}

  edited = request_images(server, 'inpaint', mask=encode_image(MASK), **options)
  varied = request_images(server, 'vary', strength=0.25, **options)
  rebuilt = request_images(server, 'reconstruct', image=encode_image(IMAGE))

  np.testing.assert_array_equal(edited, model.inpaint(IMAGE, MASK, [0], 3))
  np.testing.assert_array_equal(varied, model.vary(IMAGE, [0], 3, 0.25))
  np.testing.assert_array_equal(
    rebuilt, model.decode(model.encode(Image.fromarray(IMAGE)))
  )


def test_interpolation_equals_that_of_the_library(server, model):
  frames = request_images(
    server, 'interpolate', first='cat', second=2, num_frames=3, seed=1
  )

  np.testing.assert_array_equal(frames, model.interpolate(0, 2, 3, seed=1))


@pytest.mark.parametrize(
  ('route', 'body', 'message'),
  [
    ('draw', {'classes': ['cta']}, "Did you mean 'cat'"),
    ('draw', {'classes': ['9' * 5000]}, 'at most 1000 characters'),
    ('draw', {'classes': [True]}, 'classes: '),
    ('draw', {'count': 65}, 'at most 64'),
    ('draw', {'count': True}, 'count: expected a number, and got true'),
    ('draw', {'seed': -1}, 'seed'),
    ('draw', {'sed': 1}, 'sed: Extra'),
    ('draw', {'prompt': 'a cat'}, 'no text conditioning'),
    ('draw', [], 'must be a JSON object'),
    ('reload', {'adapter_scales': [1]}, 'must have 0 values'),
    ('interpolate', {'first': 0, 'second': 1, 'num_frames': 65}, 'num_frames'),
    ('vary', {'image': 'AAAA'}, 'Cannot read the image'),
    ('vary', {'image': 'A'}, 'image must be in base64'),
    ('vary', {'image': encode_image(IMAGE)[:400]}, 'Cannot read the image'),
    ('vary', {'image': encode_image(IMAGE), 'strength': 2}, 'strength'),
    ('vary', {'image': encode_image(np.zeros((6145, 8192), bool))}, 'limit'),
    (
      'inpaint',
      {'image': encode_image(np.zeros((2048, 2048), bool)), 'count': 17},
      'Request fewer images',
    ),
    (
      'inpaint',
      {'image': encode_image(IMAGE), 'mask': encode_image(0 * MASK)},
      'mask',
    ),
  ],
  ids=lambda value: value if isinstance(value, str) else '',
)
def test_invalid_request_gets_status_400(server, route, body, message):
  response = send_post(server, f'/api/{route}', json=body)

  assert response.status_code == 400 and message in response.json()['error']


@pytest.mark.parametrize(
  'body', [b'count=1', b'\xff\xfe{', b'{"classes": [%s]}' % (b'9' * 5000)]
)
@pytest.mark.parametrize('content_type', ['application/json', 'text/plain'])
def test_unparsable_body_gets_status_400(server, body, content_type):
  response = send_post(
    server, '/api/draw', data=body, headers={'Content-Type': content_type}
  )

  assert response.status_code == 400 and 'body' in response.json()['error']


def test_openapi_describes_exactly_the_api(server):
  schema = send_get(server, '/api/openapi.json').json()
  unknown = send_get(server, '/api/sample')

  routes = [
    'draw',
    'inpaint',
    'interpolate',
    'model',
    'reconstruct',
    'reload',
    'vary',
  ]
  assert sorted(schema['paths']) == [f'/api/{route}' for route in routes]
  assert set(schema['paths']['/api/draw']['post']['responses']) == {
    '200',
    '4XX',
  }
  assert unknown.status_code == 404 and 'openapi' in unknown.json()['error']


def test_reload_replaces_the_weights_and_their_description(tmp_path):
  path = fixtures.write_model(tmp_path)
  names = [b'caf\xe9'.decode(errors='surrogateescape'), 'b', 'c']
  with conftest.run_server(path, api_only=True) as server:
    description = send_get(server, '/api/model').json()
    images = request_images(server, 'draw', classes=[0])
    conftest.write_named_model(path, names, seed=1)
    assert send_get(server, '/api/model').json() == description
    assert (request_images(server, 'draw', classes=[0]) == images).all()

    reloaded = send_post(server, '/api/reload').json()

    assert reloaded['class_names'] == names
    assert reloaded['fingerprint'] != description['fingerprint']
    assert (request_images(server, 'draw', classes=names[:1]) != images).any()


def test_example_in_the_docs_runs(server, tmp_path):
  text = (Path(__file__).parents[2] / 'docs' / 'web-ui.md').read_text()
  [program] = re.findall('```sh\n([^`]*localhost[^`]*)```', text)
  program = program.replace('http://localhost:7860', server.url)

  subprocess.run(
    ['sh', '-c', program],
    cwd=tmp_path,
    check=True,
    timeout=conftest.TIMEOUT_SECONDS,
  )

  assert Image.open(next(tmp_path.glob('*.png'))).size == (16, 16)


def test_command_names_the_checkpoint_of_the_loaded_weights(tmp_path):
  stored = Path(__file__).parents[1] / 'stored/v1_extended'
  run = shutil.copytree(stored / 'fit', tmp_path / 'run')

  loaded = LoadedModel(str(run), ())

  assert re.fullmatch(rf'{run}/ckpt-\d+', loaded.spec)
  pinned = official_bar.load(loaded.spec).directory
  expected = loaded.model.directory.get_weights_fingerprint()
  assert pinned.get_weights_fingerprint() == expected


def test_prompts_in_one_batch_each_give_their_own_image(
  text_model_path,
):
  with conftest.run_server(text_model_path, api_only=True) as server:
    loaded = server.service.loaded
    options = [
      {'prompt': 'a red fox'},
      {'classes': ['cat']},
      {'prompt': 'a red fox', 'negative_prompt': 'snow'},
    ]
    separate = [request_images(server, 'draw', **x)[0] for x in options]
    together = loaded.sample_batch(
      [loaded.build_requests(**x)[0] for x in options]
    )
    unguided = send_post(
      server, '/api/draw', json={'negative_prompt': 'a', 'guidance_scale': 1}
    )

  np.testing.assert_allclose(np.int32(together), separate, 0, 1)
  assert together.shape == (3, 16, 16, 4) and (together[0] != together[2]).any()
  assert unguided.status_code == 400
