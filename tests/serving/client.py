"""An API client for the tests."""

import base64
import io

import numpy as np
import requests
from PIL import Image

from tests.serving.conftest import TIMEOUT_SECONDS

IMAGE = np.random.default_rng(0).integers(256, size=(20, 24, 3), dtype='u1')
MASK = np.pad(np.full((8, 8), 255, np.uint8), [(6, 6), (8, 8)])


def encode_image(pixels):
  Image.fromarray(pixels).save(file := io.BytesIO(), 'PNG')
  return base64.b64encode(file.getvalue()).decode()


def send_get(server, path, **options):
  return requests.get(server.url + path, timeout=TIMEOUT_SECONDS, **options)


def send_post(server, path, **options):
  return requests.post(server.url + path, timeout=TIMEOUT_SECONDS, **options)


def request_images(server, route, auth=None, **body):
  response = send_post(server, f'/api/{route}', json=body, auth=auth)
  assert response.ok, response.text
  files = map(base64.b64decode, response.json()['images'])
  return np.stack([Image.open(io.BytesIO(file)) for file in files])
