import numpy as np
import pytest
import tensorflow as tf

from official_bar.modeling import conditioning, generator, layers, lora, random
from tests import fixtures

WIDTHS = {'text_width': 5, 'style_width': 2, 'augmentation_width': 1}
VECTORS = np.random.default_rng(0).normal(size=[3, 8]).astype(np.float32)


@pytest.fixture(scope='module')
def model():
  return fixtures.make_tiny_generator(**WIDTHS)


def test_zero_vector_equals_no_vector_and_each_part_acts(model):
  inputs = fixtures.make_generator_inputs(model.config)
  unconditional = conditioning.to_unconditional(VECTORS, model.config)
  without_text = VECTORS * (np.arange(8) >= 5)

  none, zeros, augmented, styled, captioned = (
    model.compute_logits(*inputs, vectors).numpy()
    for vectors in (None, 0 * VECTORS, unconditional, without_text, VECTORS)
  )

  np.testing.assert_array_equal(zeros, none)
  assert np.abs(augmented - none).max((1, 2, 3)).min() > 1e-3
  assert np.abs(styled - augmented).max((1, 2, 3)).min() > 1e-3
  assert np.abs(captioned - styled).max((1, 2, 3)).min() > 1e-3


@pytest.mark.parametrize('rank', [None, 2])
def test_new_conditioning_starts_from_exactly_the_old_logits(rank):
  base = fixtures.make_tiny_generator()
  config = fixtures.make_generator_config(**WIDTHS)
  model = generator.Generator(config)
  if rank:
    model = lora.build_lora_model(
      lambda: generator.Generator(config), rank, 'float32'
    )
  for path, variable in layers.get_named_weights(base).items():
    layers.get_named_weights(model)[path].assign(variable)
  model.backbone.conditioning.adapt(VECTORS[:, :5])
  inputs = fixtures.make_generator_inputs(config)

  with tf.GradientTape() as tape:
    logits = model.compute_logits(*inputs, VECTORS)

  np.testing.assert_array_equal(logits, base.compute_logits(*inputs))
  trainable = model.backbone.conditioning.trainable_variables
  assert len(trainable) == 4
  assert all(np.any(gradient) for gradient in tape.gradient(logits, trainable))


def test_adapt_gives_zero_mean_and_unit_norm():
  config = fixtures.make_generator_config(text_width=16)
  layer = conditioning.ConditioningEmbedding('input', config)
  layer.text.assign(np.eye(16, dtype=np.float32))
  embeddings = np.random.default_rng(0).normal(3, 2, [50, 16]).astype('f')

  layer.adapt(embeddings)

  standardized = layer(embeddings).numpy()
  np.testing.assert_allclose(standardized.mean(0), 0, atol=1e-6)
  assert np.square(standardized).sum(1).mean() == pytest.approx(1, abs=1e-5)
  layer.adapt(embeddings[:1])
  assert np.isfinite(layer(embeddings)).all()


def test_text_dropout_has_the_requested_rates(model):
  count, null_label = 12_000, model.config.num_classes
  kinds = np.arange(count) % 3  # Captioned, uncaptioned, and unconditional.
  vectors = np.ones([count, 8], np.float32)
  vectors[kinds == 1, :5] = 0
  labels = np.where(kinds == 2, null_label, 0).astype(np.int32)

  new_labels, new_vectors = map(
    np.asarray,
    conditioning.apply_text_dropout(
      random.make_keys(0, tf.range(count)),
      labels,
      vectors,
      model,
      text_rate=0.2,
      class_rate=0.3,
      noise=0.5,
    ),
  )

  has_text = new_vectors[:, :5].any(1)
  assert (new_vectors[:, 5:] == 1).all()
  assert not has_text[kinds != 0].any()
  assert (new_labels == labels)[~has_text].all()
  assert has_text[kinds == 0].mean() == pytest.approx(0.8, abs=0.02)
  dropped = new_labels[has_text] == null_label
  assert dropped.mean() == pytest.approx(0.3, abs=0.03)
  noise = (
    new_vectors[has_text, :5] - 1
  ) / model.backbone.conditioning.text_scale
  assert np.square(noise).sum(1).mean() == pytest.approx(0.25, rel=0.05)


def test_only_an_example_with_a_class_and_no_text_keeps_its_style(model):
  count, null_label = 6000, model.config.num_classes
  kinds = np.arange(count) % 3  # Captioned, uncaptioned, and unconditional.
  vectors = np.ones([count, 8], np.float32)
  vectors[kinds != 0, :5] = 0
  labels = np.where(kinds == 2, null_label, 0).astype(np.int32)

  new_vectors = conditioning.apply_style_dropout(
    random.make_keys(0, tf.range(count)), labels, vectors, model.config, 0.2
  ).numpy()

  has_style = new_vectors[:, 5:7].any(1)
  assert not has_style[kinds != 1].any()
  assert has_style[kinds == 1].mean() == pytest.approx(0.8, abs=0.03)
  assert (new_vectors == vectors)[:, [0, 1, 2, 3, 4, 7]].all()
