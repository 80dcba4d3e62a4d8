"""Which images get a style vector, and how it acts on them."""

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st
from scipy import stats

import official_bar
from official_bar.modeling import random
from official_bar.sampling.standalone import sampler
from tests import fixtures
from tests.export import exports

GREEDY = {'temperature': 0, 'guidance_scale': 3, 'tokens_allocation': [6]}


@pytest.fixture(scope='module')
def model(tmp_path_factory):
  path = tmp_path_factory.mktemp('model')
  fixtures.write_model(path, text_encoder='test', text_width=4, style_width=3)
  return official_bar.load(path, xla=False)


@hypothesis.given(st.integers(0, 2**63 - 1), st.integers(0, 2**31))
def test_host_and_graph_draw_the_same_style(seed, index):
  keys = random.fold(
    random.make_keys(seed, tf.constant([index], 'int64')), 'style'
  )

  actual = sampler.sample_styles([seed], [index], 4)

  np.testing.assert_allclose(actual, random.normal(keys, [4]), atol=1e-5)


def test_styles_are_standard_normal():
  styles = sampler.sample_styles(7, np.arange(4000), 3)

  assert stats.kstest(styles.ravel(), 'norm').pvalue > 0.01
  np.testing.assert_allclose(np.cov(styles.T), np.eye(3), atol=0.07)


def test_sample_follows_its_style_with_constant_guidance(model):
  labels, indices = np.int32([1] * 8), np.arange(8) + 5
  vectors = np.pad(sampler.sample_styles(9, indices, 3), [(0, 0), (4, 0)])

  bits = model.sample_bits(labels, 9, indices=indices, **GREEDY)

  network = model.directory.load_generator()
  styled = network({'tokens': bits, 'labels': labels, 'conditioning': vectors})
  null = network({'tokens': bits, 'labels': 0 * labels + 3})
  np.testing.assert_array_equal(bits, np.argmax(null + 3 * (styled - null), -1))
  assert len(np.unique(bits, axis=0)) > 4


def test_only_an_image_with_just_a_class_has_a_style(model):
  labels = [0, {0: 1, 1: 1}, None, 0, 0]
  prompts, known_bits = np.zeros([5, 4], 'f'), np.full([5, 16, 6], 2)
  prompts[3], known_bits[4, -1, -1] = 1, 0

  first, *others = (
    model.sample_bits(labels, seed, prompts=prompts, given=known_bits, **GREEDY)
    for seed in range(4)
  )

  depends_on_seed = np.any(np.not_equal(others, first), (0, 2, 3))
  assert depends_on_seed.tolist() == [True, True, False, False, False]


@pytest.mark.parametrize('text_width', [0, 4])
def test_saved_model_follows_the_same_rule(tmp_path, text_width):
  text = {'text_encoder': 'test', 'text_width': 4} if text_width else {}
  source = fixtures.write_model(tmp_path / 'source', style_width=3, **text)
  assert not exports.run_export(source, tmp_path / 'export', '--no_xla')
  loaded = tf.saved_model.load(str(tmp_path / 'export/1'))
  labels, seeds = [1, 1, 1, None if text else 0], [3, 4, 5, 6]
  rows = {
    'label': np.int32([3 if x is None else x for x in labels]),
    'seed': np.int64(seeds),
    'guidance_scale': np.full(4, 3, 'f'),
    'temperature': np.zeros(4, 'f'),
  }
  prompts = None
  if text:
    prompts = np.float32([[0] * 4, [0] * 4, [1] * 4, [0] * 4])
    rows |= {'text_embedding': prompts, 'negative_text_embedding': 0 * prompts}

  actual = loaded.signatures['serving_default'](**rows)['image']

  expected = official_bar.load(source, xla=False).sample(
    labels, seeds, indices=[0] * 4, prompts=prompts, temperature=0
  )
  np.testing.assert_allclose(np.int32(actual), expected, rtol=0, atol=1)
  assert not np.array_equal(expected[0], expected[1])
