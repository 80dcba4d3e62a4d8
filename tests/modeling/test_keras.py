"""The generator and the tokenizer under the Keras API."""

import json

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from official_bar.modeling import layers, masking
from tests import fixtures

RNG = np.random.default_rng(0)
TOKENS = {
  'tokens': RNG.integers(2, size=(5, 16, 6), dtype=np.uint8),
  'labels': np.arange(5) % 3,
}
PIXELS = RNG.uniform(-1, 1, (5, 16, 16, 3)).astype(np.float32)
for_both_networks = pytest.mark.parametrize(
  ('build', 'inputs'),
  [
    (fixtures.make_tiny_generator, TOKENS),
    (fixtures.make_tiny_tokenizer, PIXELS),
  ],
  ids=['generator', 'tokenizer'],
)


@for_both_networks
def test_summary_counts_every_weight(build, inputs):
  model, lines = build(), []

  model.summary(print_fn=lambda line, **_: lines.append(line))

  count = sum(weight.shape.num_elements() for weight in model.weights)
  assert any(f'Total params: {count} ' in line for line in lines)


@for_both_networks
def test_from_config_rebuilds_equal_network(build, inputs):
  with layers.compute_dtype_scope('bfloat16'):
    model = build(quantization={'prec': 8})

  rebuilt = type(model).from_config(json.loads(json.dumps(model.get_config())))
  rebuilt.set_weights(model.get_weights())

  np.testing.assert_array_equal(rebuilt(inputs), model(inputs))


@for_both_networks
@pytest.mark.parametrize(
  'name', ['model.keras', pytest.param('saved_model', marks=pytest.mark.slow)]
)
def test_saved_model_gives_equal_predictions(build, inputs, name, tmp_path):
  model = build()
  expected = model(inputs)

  model.save(tmp_path / name)
  loaded = tf_keras.models.load_model(tmp_path / name)

  assert type(loaded) is type(model)
  predicted = loaded.predict(inputs, batch_size=3, verbose=0)
  np.testing.assert_allclose(predicted, expected, atol=1e-5)


@pytest.mark.parametrize(
  'uses_default_loss', [True, pytest.param(False, marks=pytest.mark.slow)]
)
def test_fit_reduces_generator_loss(uses_default_loss):
  tf.random.set_seed(0)
  model = fixtures.make_tiny_generator(dropout=0.1)
  loss = tf_keras.losses.SparseCategoricalCrossentropy(from_logits=True)
  model.compile(
    tf_keras.optimizers.Adam(0.02), None if uses_default_loss else loss
  )
  data = (TOKENS,) if uses_default_loss else (TOKENS, TOKENS['tokens'])
  total, weight = masking.compute_bit_loss(
    model(TOKENS), TOKENS['tokens'], np.ones([5, 16, 6], bool)
  )
  before = model.evaluate(*data, verbose=0)

  batches = tf.data.Dataset.from_tensors(data).repeat(150)
  model.fit(batches, verbose=0)

  assert before == pytest.approx(np.sum(total) / np.sum(weight), rel=1e-5)
  assert model.evaluate(*data, verbose=0) < 0.9 * np.log(2)


def test_fit_reduces_reconstruction_error():
  model = fixtures.make_tiny_tokenizer()
  model.compile(tf_keras.optimizers.Adam(0.01), 'mse')
  before = np.mean((model(PIXELS) - PIXELS) ** 2)

  batches = tf.data.Dataset.from_tensors((PIXELS, PIXELS)).repeat(30)
  model.fit(batches, verbose=0)

  assert np.mean((model(PIXELS) - PIXELS) ** 2) < 0.5 * before
