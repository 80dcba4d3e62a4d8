import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from official_bar.modeling import generator, layers, masking, random, tokenizer
from tests import fixtures

BATCH_SIZE = 3


def test_backbone_is_causal():
  model = fixtures.make_tiny_generator()
  tokens, labels, orders, *_ = fixtures.make_generator_inputs(model.config)
  changed = tf.concat([tokens[:, :5], 1 - tokens[:, 5:]], 1)

  old, new = (model.backbone(t, labels, orders) for t in (tokens, changed))

  np.testing.assert_array_equal(old[:, :6], new[:, :6])
  assert np.abs(old - new)[:, 6:].max((0, 2)).min() > 1e-3


def test_head_ignores_values_of_masked_bits():
  model = fixtures.make_tiny_generator()
  tokens, labels, orders, masked, ratios = fixtures.make_generator_inputs(
    model.config
  )
  is_last = tf.range(model.config.num_tokens)[:, None] == 15
  flipped = tf.where(masked & is_last, 1 - tokens, tokens)

  old, new = (
    model.compute_logits(t, labels, orders, masked, ratios)
    for t in (tokens, flipped)
  )

  np.testing.assert_array_equal(old, new)


@pytest.mark.parametrize('name', ['dropout', 'attention_dropout'])
def test_dropout_applies_only_with_rng_keys(name):
  plain, model = (
    fixtures.make_tiny_generator(),
    fixtures.make_tiny_generator(**{name: 0.3}),
  )
  inputs, keys = (
    fixtures.make_generator_inputs(model.config),
    random.make_keys(1, tf.range(BATCH_SIZE)),
  )

  np.testing.assert_array_equal(
    model.compute_logits(*inputs), plain.compute_logits(*inputs, keys=keys)
  )
  np.testing.assert_array_equal(
    model.compute_logits(*inputs, keys=keys),
    model.compute_logits(*inputs, keys=keys),
  )
  assert (
    np.abs(
      model.compute_logits(*inputs, keys=keys) - model.compute_logits(*inputs)
    ).max()
    > 1e-3
  )


def test_remat_gives_equal_gradients():
  config = fixtures.make_generator_config(dropout=0.2, attention_dropout=0.2)
  inputs, keys = (
    fixtures.make_generator_inputs(config),
    random.make_keys(1, tf.range(BATCH_SIZE)),
  )
  results = []
  for remat in False, True:
    model = fixtures.randomize_weights(generator.Generator(config, remat))
    with tf.GradientTape() as tape:
      loss = tf.reduce_mean(model.compute_logits(*inputs, keys=keys) ** 2)
    results.append(tape.gradient(loss, model.trainable_variables))

  for expected, actual in zip(*results, strict=True):
    np.testing.assert_allclose(
      *map(tf.convert_to_tensor, (expected, actual)), atol=1e-6
    )


def test_batch_gradient_is_sum_over_examples_with_repeated_classes():
  model = fixtures.make_tiny_generator(num_layers=1, augmentation_width=1)
  # Equal embeddings must not merge the examples that have different vectors.
  projection = model.backbone.conditioning.augmentation
  projection.assign(0 * projection)
  tokens, _, orders, masked, ratios = fixtures.make_generator_inputs(
    model.config, batch_size=4
  )
  labels, vectors = np.int32([1, 0, 1, 1]), np.float32([[1], [1], [-2], [1]])
  inputs = tokens, labels, orders, masked, tf.round(6 * ratios) / 6, vectors

  def compute_gradients(rows):
    with tf.GradientTape() as tape:
      loss = tf.reduce_sum(
        model.compute_logits(*(x[rows] for x in inputs)) ** 2
      )
    gradients = tape.gradient(loss, model.trainable_variables)
    return tf.concat([tf.reshape(x, [-1]) for x in gradients], 0)

  expected = sum(compute_gradients(slice(i, i + 1)) for i in range(4))
  np.testing.assert_allclose(compute_gradients(slice(4)), expected, atol=1e-3)


def test_bfloat16_is_close_and_keeps_float32_weights():
  exact = fixtures.make_tiny_generator()
  with layers.compute_dtype_scope('bfloat16'):
    model = fixtures.make_tiny_generator()
  inputs = fixtures.make_generator_inputs(model.config)

  logits = model.compute_logits(*inputs)

  assert {logits.dtype, *(v.dtype for v in model.weights)} == {tf.float32}
  assert 0 < np.abs(logits - exact.compute_logits(*inputs)).max() < 0.1


@pytest.mark.parametrize('xla', [False, True])
def test_float16_survives_a_residual_stream_beyond_its_range(xla):
  results = []
  for dtype in 'float32', 'float16':
    with layers.compute_dtype_scope(dtype):
      model = fixtures.make_tiny_generator(num_layers=1)
    positions = model.backbone.own_positions
    positions.assign(1e6 * positions)
    compute = tf.function(
      model.compute_logits, jit_compile=xla, autograph=False
    )
    results.append(compute(*fixtures.make_generator_inputs(model.config)))

  np.testing.assert_allclose(*results, atol=0.01)


def test_probabilities_of_all_images_sum_to_one():
  model = fixtures.make_tiny_generator(grid_size=2, bits=3, text_width=2)
  tokens = np.int32([*itertools.product([0, 1], repeat=12)]).reshape(-1, 4, 3)
  labels = np.ones(len(tokens), np.int32)
  vectors = np.ones([len(tokens), 2], np.float32)

  log_probs = model.compute_log_prob(tokens, labels, vectors).numpy().sum(1)

  assert np.exp(log_probs).sum() == pytest.approx(1, abs=1e-5)
  assert log_probs.std() > 0.3


def test_log_prob_is_the_chain_rule_over_unmasked_bits():
  model = fixtures.make_tiny_generator(bits=3)
  tokens, labels, *_ = fixtures.make_generator_inputs(model.config)
  expected = 0
  for index in range(3):
    logits = model(
      {
        'tokens': tokens,
        'labels': labels,
        'masked': tf.broadcast_to(tf.range(3) >= index, tokens.shape),
        'ratios': tf.fill(tokens.shape[:2], 1 - index / 3),
      }
    )
    expected -= tf.nn.sparse_softmax_cross_entropy_with_logits(tokens, logits)[
      ..., index
    ]

  specs = [
    tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in (tokens, labels)
  ]
  compute = tf.function(model.compute_log_prob, specs, autograph=False)
  np.testing.assert_allclose(compute(tokens, labels), expected, atol=1e-5)


@pytest.mark.parametrize('num_bits', [1, 3, 12, 20, 256])
def test_even_masks_are_uniform_and_have_the_ratios_of_sampling(num_bits):
  keys = random.make_keys(0, tf.range(4))

  masked, ratios = masking.sample_masks(keys, 5120 // num_bits, num_bits, True)

  counts = masked.numpy().sum(-1)
  np.testing.assert_allclose(ratios, counts / num_bits, rtol=1e-6)
  assert counts.min() >= 1
  if num_bits <= 20:
    frequencies = np.bincount(counts.ravel())[1:] / counts.size
    np.testing.assert_allclose(
      frequencies, [1 / num_bits] * num_bits, atol=0.03
    )


@given(st.sampled_from([1, 2, 4]), st.integers(1, 9))
def test_patching_round_trips(patch_size, bits):
  config = fixtures.make_generator_config(patch_size=patch_size, bits=bits)
  cells = np.random.default_rng(bits).integers(2, size=(2, 16, bits))

  tokens = generator.to_tokens(cells, config)

  np.testing.assert_array_equal(generator.to_bits(tokens, config), cells)


@given(st.integers(1, 64), st.integers(0, 2**62))
def test_masked_bit_count_is_rounded_ratio(num_bits, seed):
  keys = random.make_keys(seed, tf.range(4))

  masked, ratios = masking.sample_masks(keys, 8, num_bits)

  expected = np.maximum(1, np.round(num_bits * ratios.numpy()))
  np.testing.assert_array_equal(masked.numpy().sum(-1), expected)


@pytest.mark.parametrize(
  ('step', 'start', 'end', 'fraction'),
  [
    (0, 10, 30, 1),
    (10, 10, 30, 1),
    (25, 10, 30, 0.25),
    (30, 10, 30, 0),
    (0, -1, -1, 0),
  ],
)
def test_random_order_fraction_anneals(step, start, end, fraction):
  keys = random.make_keys(0, tf.range(4000))

  orders = masking.sample_orders(
    keys, 16, masking.compute_order_ratio(step, start, end)
  )

  assert (np.sort(orders) == np.arange(16)).all()
  assert np.mean(np.any(orders != np.arange(16), 1)) == pytest.approx(
    fraction, abs=0.02
  )


def test_labels_drop_to_the_null_class():
  keys = random.make_keys(0, tf.range(10_000))

  labels = masking.drop_labels(keys, tf.zeros(10_000, tf.int32), 0.1, 7)

  assert set(labels.numpy()) == {0, 7}
  assert np.mean(labels == 7) == pytest.approx(0.1, abs=0.01)


def test_noise_is_equal_under_xla_and_has_expected_moments():
  keys = random.make_keys(5, tf.range(100))

  compiled = tf.function(lambda k: random.uniform(k, [500]), jit_compile=True)

  np.testing.assert_array_equal(compiled(keys), random.uniform(keys, [500]))
  normal, gumbel = random.normal(keys, [500]), random.gumbel(keys, [500])
  assert [np.mean(normal), np.std(normal)] == pytest.approx([0, 1], abs=0.02)
  assert np.mean(gumbel) == pytest.approx(np.euler_gamma, abs=0.02)


def test_new_tokenizer_has_balanced_bits():
  tf.random.set_seed(0)
  model = tokenizer.Tokenizer(fixtures.make_tokenizer_config(bits=64))
  images = np.random.default_rng(0).integers(256, size=(32, 16, 16, 3))

  assert 0.35 < np.mean(model.encoder.encode(images)) < 0.65
