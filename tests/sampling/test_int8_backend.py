"""The int8 KV cache, through the interfaces that select it."""

import numpy as np
import pytest
import tensorflow as tf

import official_bar
from official_bar import BarError
from official_bar.cli.main import main
from official_bar.evaluation import adm_npz
from official_bar.inference import image_metadata
from official_bar.sampling import backend, int8_backend
from tests import fixtures
from tests.evaluation import graphs
from tests.export import exports


def compute_conditions(backend_class, model, tokens):
  """Returns the conditions [N, B, W] of teacher-forced decoding steps."""
  batch_size, token_count, _ = tokens.shape
  first_position = model.config.num_class_tokens

  @tf.function(autograph=False, jit_compile=True)
  def prefill():
    functions = backend_class(model)
    embeddings = functions.embed_classes(tf.range(batch_size))
    prefixes = functions.prefill(embeddings, tf.zeros(batch_size, tf.int32))
    return functions.init_kv_cache(prefixes, tf.range(batch_size))

  @tf.function(autograph=False, jit_compile=True)
  def step(index, kv_cache):
    functions, position = backend_class(model), first_position + index
    embeddings = functions.embed_classes(tf.range(batch_size))
    conditions, new_kv = functions.step(
      position[None],
      functions.embed_class_token(embeddings),
      tf.gather(tokens, tf.maximum(index - 1, 0), axis=1),
      tf.tile([[index - 1, index]], [batch_size, 1]),
      functions.compute_modulations(embeddings, position[None])[:, 0],
      kv_cache,
    )
    return conditions, functions.update_kv_cache(kv_cache, new_kv, position)

  kv_cache, results = prefill(), []
  for index in tf.range(token_count):
    conditions, kv_cache = step(index, kv_cache)
    results.append(conditions)
  return np.stack(results)


def test_conditions_differ_by_the_quantization_error():
  model = fixtures.make_tiny_generator()
  tokens = np.random.default_rng(0).integers(2, size=(3, 16, 6), dtype=np.int32)

  expected, actual = (
    compute_conditions(backend_class, model, tokens)
    for backend_class in (backend.GraphBackend, int8_backend.Int8Backend)
  )

  errors = np.linalg.norm(actual - expected, axis=-1)
  assert np.all(errors > 0)
  # Rounding moves a value by at most 1/254 of its vector's largest one.
  assert np.all(errors < np.linalg.norm(expected, axis=-1) / 254)


def test_every_option_gives_nearly_the_exact_bits(tmp_path):
  path = exports.write_source_model(tmp_path)

  actual, expected = (
    exports.sample_with_every_option(official_bar.load(path, **options))
    for options in ({'int8_kv_cache': True}, {'xla': False})
  )

  assert np.mean(actual == expected) > 0.99


def test_files_record_the_option(model_path, tmp_path):
  command = ['sample', f'--model={model_path}', '--int8_kv_cache']

  for name in 'grid.png', 'samples.npz':
    assert not main([*command, '--num_images=2', f'--output={tmp_path / name}'])

  assert image_metadata.read_metadata(tmp_path / 'grid.png').int8_kv_cache
  notes = adm_npz.Reader(tmp_path / 'samples.npz').notes
  assert notes['sampling']['int8_kv_cache']


def test_logits_processor_is_rejected(model_path):
  model = official_bar.load(model_path, int8_kv_cache=True)

  with pytest.raises(BarError, match='does not support int8_kv_cache'):
    model.sample([0], logits_processor=lambda logits, _: logits)


def test_quantized_generator_is_rejected(tmp_path):
  path = fixtures.write_model(tmp_path, quantization={'prec': 8})

  with pytest.raises(BarError, match='without custom classes or quantization'):
    official_bar.load(path, int8_kv_cache=True)


def test_scoring_images_with_the_option_is_rejected():
  with pytest.raises(BarError, match='int8_kv_cache needs a model'):
    official_bar.evaluate('demo', 'demo', int8_kv_cache=True)


def test_evaluate_keeps_the_option_of_an_open_model(model_path, tmp_path):
  model = official_bar.load(model_path, int8_kv_cache=True)
  images = np.zeros([4, model.image_size, model.image_size, 3], np.uint8)
  graph = graphs.write_inception(tmp_path / 'graph.pb')

  report = official_bar.evaluate(
    model, images, extractor=graph, num_images=4, dtype='float32'
  )

  assert report['results'][0]['samples']['sampling']['int8_kv_cache']
