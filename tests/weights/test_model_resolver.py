"""Released names and `hf://`, against a mock Hub on the loopback interface."""

import functools
import hashlib
import http.server
import itertools
import json
import threading

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

import official_bar
from official_bar import BarError
from official_bar.configs import models, presets
from official_bar.configs.parsing import schema
from official_bar.weights import (
  convert,
  model_card,
  model_directory,
  model_resolver,
  provenance,
  state_dict_reader,
)
from tests import fixtures

COMMIT = 'a' * 40
FORBIDDEN = object()  # The content of a file that the mock refuses to serve.


def make_upstream_generator_file(config_changes):
  """Returns a safetensors file with the authors' keys and random values."""
  network = fixtures.make_tiny_generator(**config_changes)
  mappings = convert.build_generator_mappings(network.config)
  shapes = {v.name.removesuffix(':0'): tuple(v.shape) for v in network.weights}
  rng = np.random.default_rng(0)
  tensors = {}
  for path, mapping in mappings.items():
    shape = mapping.get_torch_shape(shapes[path])
    tensors[mapping.keys[0]] = rng.normal(0, 0.2, shape).astype(np.float32)
  return safetensors.numpy.save(tensors)


@pytest.fixture
def hub_files(monkeypatch, tmp_path):
  """Yields the mock Hub's mutable mapping from URL paths to file contents."""
  files = {}

  class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
      content = files.get(self.path, b'')
      if content is FORBIDDEN:
        return self.send_error(403)
      self.send_response(200 if content else 404)
      if not content:
        self.send_header('X-Error-Code', 'EntryNotFound')
      self.send_header('Content-Length', str(len(content)))
      self.send_header('ETag', hashlib.sha1(content).hexdigest())
      self.send_header('X-Repo-Commit', COMMIT)
      self.end_headers()

    def do_GET(self):
      self.do_HEAD()
      self.wfile.write(files.get(self.path, b''))

    def log_message(self, *_):
      pass

  with http.server.ThreadingHTTPServer(('127.0.0.1', 0), Handler) as server:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f'http://127.0.0.1:{server.server_port}'
    template = address + '/{repo_id}/resolve/{revision}/{filename}'
    monkeypatch.setattr(constants, 'ENDPOINT', address)
    monkeypatch.setattr(constants, 'HUGGINGFACE_CO_URL_TEMPLATE', template)
    monkeypatch.setattr(constants, 'HF_HUB_CACHE', str(tmp_path / 'hub'))
    monkeypatch.setenv('XDG_CACHE_HOME', str(tmp_path))
    yield files
    server.shutdown()


def upload_model(hub_files, directory):
  for file, revision in itertools.product(directory.iterdir(), ['v2', COMMIT]):
    hub_files[f'/me/mine/resolve/{revision}/{file.name}'] = file.read_bytes()


def test_released_model_is_fetched_once(hub_files, monkeypatch, tmp_path):
  path = fixtures.REFERENCE / 'tokenizer_plain' / 'weights.bin'
  # The released files have 16 heads, which do not divide this small width.
  infer_config = functools.partial(
    convert.infer_tokenizer_config, encoder_heads=2, decoder_heads=2
  )
  monkeypatch.setattr(convert, 'infer_tokenizer_config', infer_config)
  tokenizer = infer_config(state_dict_reader.open_state_dict(path))
  changes = {'grid_size': tokenizer.grid_size, 'bits': tokenizer.bits}
  small_preset = presets.GENERATORS['bar_l']._replace(
    generator=fixtures.make_generator_config(**changes),
    sampling=models.Sampling(guidance_scale=5.3, temperature=3.0),
  )
  monkeypatch.setitem(presets.GENERATORS, 'bar_l', small_preset)
  names = {'id2label': {'0': 'tench, Tinca tinca', '1': 'goldfish', '2': 'hen'}}
  root = '/FAR-Amazon/BAR-collections/resolve/main'
  hub_files[f'{root}/tokenizer/bar_fsq_16bits_ft.bin'] = path.read_bytes()
  hub_files[
    f'/{model_resolver.CLASS_NAMES_REPOSITORY}/resolve/main/config.json'
  ] = json.dumps(names).encode()

  with pytest.raises(BarError, match=r'Cannot fetch generator/bar_l\.bin'):
    official_bar.load('bar_l')
  generator_file = make_upstream_generator_file(changes)
  hub_files[f'{root}/generator/bar_l.bin'] = generator_file
  official_bar.load('bar_l')
  hub_files.clear()
  model = official_bar.load('bar_l', xla=False)

  assert model.class_names == ['tench', 'goldfish', 'hen']
  assert model.sampling.guidance_scale == 5.3
  assert model.sample(['goldfish']).shape[1] == tokenizer.image_size

  monkeypatch.chdir(tmp_path)
  fixtures.write_model(tmp_path / 'bar_l')
  with pytest.raises(BarError, match='both a local directory and a released'):
    official_bar.load('bar_l')
  assert official_bar.load('./bar_l').class_names == fixtures.CLASS_NAMES
  assert official_bar.load('hf:bar_l').class_names == model.class_names


def test_released_tokenizer_provenance_omits_the_generator():
  history = model_resolver.get_provenance('hf:bar_l', 'tokenizer')

  [sentence] = history.sentences
  assert 'bar_fsq_16bits_ft' in sentence and 'ImageNet' in str(history.terms)


def test_imagenet_class_names_have_the_usual_order():
  names = model_resolver.fetch_imagenet_class_names()

  assert len(names) == 1000
  assert (names[0], names[207]) == ('tench', 'golden retriever')


def test_mistyped_name_suggests_the_nearest():
  with pytest.raises(BarError, match="Did you mean 'bar_l'"):
    official_bar.load('bar-l')


def test_hub_model_opens_at_its_revision(hub_files, tmp_path):
  path = fixtures.write_model(tmp_path / 'mine')
  names = {'class_names': ['<script>x</script>', '![a](http://b/c)', '# d']}
  config = schema.replace(model_directory.read_config(path), names)
  model_directory.write_config(path, config)
  model_card.write_model_card(path, provenance.UNKNOWN)
  upload_model(hub_files, path)

  model = official_bar.load('hf://me/mine@v2')

  assert model.fingerprint() == official_bar.load(path).fingerprint()
  records = model_resolver.get_provenance('hf://me/mine@v2').records
  assert [(x.action, x.detail) for x in records] == [
    ('unknown', ''),
    ('download', 'me/mine'),
  ]
  card = (path / 'README.md').read_text()
  assert '<script>' not in card and '![a]' not in card
  for spec, message in ('hf://me/mine', 'Cannot fetch'), ('hf://me', 'OWNER'):
    with pytest.raises(BarError, match=message):
      official_bar.load(spec)


def test_only_an_absent_provenance_file_is_skipped(
  hub_files, model_path, monkeypatch
):
  upload_model(hub_files, model_path)
  url = f'/me/mine/resolve/{COMMIT}/origin.json'
  hub_files[url] = FORBIDDEN
  with pytest.raises(BarError, match=r'Cannot fetch origin\.json'):
    model_resolver.get_provenance('hf://me/mine@v2')

  del hub_files[url]
  online = official_bar.load('hf://me/mine@v2')
  monkeypatch.setattr(constants, 'HF_HUB_OFFLINE', True)
  offline = official_bar.load('hf://me/mine@v2')

  assert online.directory.provenance == provenance.UNKNOWN
  assert offline.fingerprint() == online.fingerprint()
