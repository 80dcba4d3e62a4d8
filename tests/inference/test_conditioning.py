"""Blends, prompts and interpolation."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import official_bar
from official_bar import BarError
from official_bar.data import text_encoder
from official_bar.weights import model_directory, variable_io
from tests import fixtures

IMAGES = np.random.default_rng(0).integers(256, size=(2, 16, 16, 4), dtype='u1')
PROMPTS = ['a red triangle', 'a blue circle']


@pytest.fixture
def model(uncompiled_model):
  return uncompiled_model


def count_distinct(arrays):
  return len(np.unique(arrays, axis=0))


def test_no_class_equals_a_class_with_the_null_vector(model, tmp_path):
  weights = variable_io.get_variable_arrays(fixtures.make_tiny_generator())
  weights['backbone/input/classes'] = weights['backbone/input/classes'][[3] * 4]
  path = fixtures.write_model(tmp_path)
  model_directory.write_weights(path, 'generator', weights)

  bits = model.sample_bits([None, None])

  expected = official_bar.load(path, xla=False).sample_bits([0, 1])
  np.testing.assert_array_equal(bits, expected)
  assert (bits != model.sample_bits([0, 1])).any()


def test_blend_depends_only_on_its_normalized_weights(model):
  labels = ['cat', {'cat': 2, 1: 0}, {0: 0, 'dog': 1}, 'dog']
  labels += [{'cat': 1, 'dog': 2, 1: 1}, {'dog': 0.75, 'cat': 0.25}]

  bits = model.sample_bits(labels, indices=[0] * 6, temperature=0.1)

  np.testing.assert_array_equal(bits[::2], bits[1::2])
  assert count_distinct(bits) == 3


@hypothesis.settings(max_examples=4)
@hypothesis.given(
  st.lists(
    st.tuples(st.integers(0, 2**62), st.floats(0, 5), st.floats(0.1, 3)),
    min_size=2,
    max_size=2,
  )
)
def test_each_image_may_have_its_own_settings(uncompiled_model, rows):
  def sample_bits(labels, seed, scale, temperature):
    return uncompiled_model.sample_bits(
      labels,
      seed,
      indices=[0] * len(labels),
      guidance_scale=scale,
      temperature=temperature,
    )

  batched = sample_bits([1, 1], *zip(*rows, strict=True))

  expected = [sample_bits([1], *row)[0] for row in rows]
  np.testing.assert_array_equal(batched, expected)


def test_each_image_follows_its_own_prompts(text_model):
  options = {'indices': [0] * 4, 'temperature': 0.1}
  prompts = [*PROMPTS, None, PROMPTS[0]]

  bits = text_model.sample_bits(
    prompts=prompts, negative_prompts=['', '', '', 'blurry'], **options
  )

  assert count_distinct(bits) == 4
  for index, prompt in enumerate(prompts[:3]):
    [alone] = text_model.sample_bits([None], prompts=prompt, temperature=0.1)
    np.testing.assert_array_equal(bits[index], alone)
  embeddings = text_encoder.load_encoder().encode(PROMPTS * 2)
  np.testing.assert_array_equal(
    text_model.sample_bits(prompts=embeddings, **options)[:2], bits[:2]
  )


@pytest.mark.parametrize(
  ('options', 'message'),
  [
    ({'prompts': PROMPTS}, 'one for each of the 1 labels'),
    ({'prompts': [3]}, 'must be strings'),
    ({'prompts': np.ones([1, 5])}, r'shape \[1, 384\]'),
    ({'negative_prompts': 'x', 'guidance_scale': 1}, 'guidance_scale above 1'),
  ],
)
def test_invalid_prompt_is_rejected(text_model, options, message):
  with pytest.raises(BarError, match=message):
    text_model.sample([0], **options)


def test_class_interpolation_ends_at_the_samples_of_its_classes(model):
  frames = model.interpolate('cat', {'dog': 2}, 5, seed=1, temperature=0.1)

  expected = model.sample(['cat', 'dog'], 1, indices=[0, 0], temperature=0.1)
  np.testing.assert_allclose(np.int32(frames[[0, -1]]), expected, atol=1)
  assert len(frames) == 5 and count_distinct(frames) > 2


def test_prompt_interpolation_ends_at_the_samples_of_its_prompts(text_model):
  frames = text_model.interpolate(*PROMPTS, 5, label='cat', temperature=0.1)

  expected = text_model.sample(
    ['cat'] * 2, prompts=PROMPTS, indices=[0, 0], temperature=0.1
  )
  np.testing.assert_allclose(np.int32(frames[[0, -1]]), expected, atol=1)
  assert frames.shape == (5, 16, 16, 4) and count_distinct(frames) > 2


def test_image_interpolation_moves_between_their_bits(text_model, monkeypatch):
  first, second = text_model.encode(IMAGES)
  monkeypatch.setattr(text_model, 'decode', lambda bits: bits)

  frames = text_model.interpolate(*IMAGES, 4)

  distances = (frames != first).sum((1, 2))
  assert distances[0] == 0 and (np.diff(distances) > 0).all()
  np.testing.assert_array_equal(frames[-1], second)


@pytest.mark.parametrize(
  ('arguments', 'message'),
  [
    (('cat', IMAGES[0]), "got 'class' and 'image'"),
    (('cat', 'dgo'), "Did you mean 'dog'"),
    (('a.png', 'b.png'), 'Cannot read a.png'),
    (('cat', 'dog', 1), 'num_frames must be 2'),
  ],
)
def test_invalid_interpolation_is_rejected(model, arguments, message):
  with pytest.raises(BarError, match=message):
    model.interpolate(*arguments)
