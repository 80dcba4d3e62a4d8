import numpy as np
import pytest
from PIL import Image

import official_bar
from official_bar import BarError
from tests import fixtures

LABELS = [2, 0, 2, 1, 0]
GRAY = np.random.default_rng(0).integers(256, size=(2, 16, 16), dtype=np.uint8)


@pytest.fixture
def model(uncompiled_model):
  return uncompiled_model


def test_image_depends_only_on_its_seed_and_index(model):
  bits = model.sample_bits(LABELS, seed=3)

  np.testing.assert_array_equal(
    model.sample_bits(LABELS, 3, batch_size=2), bits
  )
  np.testing.assert_array_equal(
    model.sample_bits(['dog', 'cat'], 3, indices=[3, 4]), bits[3:]
  )
  other = model.sample_bits(LABELS, seed=4)
  assert len(np.unique(np.concatenate([bits, other]), axis=0)) == 10


def test_xla_samples_the_same_bits(model):
  compiled = official_bar.load(model.directory.path, xla=True)

  np.testing.assert_array_equal(
    compiled.sample_bits(LABELS), model.sample_bits(LABELS)
  )


def test_empty_batch_gives_empty_results(model):
  assert model.sample([]).shape == (0, 16, 16, 3)
  assert model.encode([]).shape == (0, 16, 6)


@pytest.mark.parametrize(
  ('labels', 'options', 'message'),
  [
    ([-1], {}, 'from 0 to 2'),
    ([3], {}, 'from 0 to 2'),
    ([0.5], {}, 'integers'),
    ([True], {}, 'integers'),
    (['dgo'], {}, "Did you mean 'dog'"),
    (['9' * 5000], {}, 'no class'),
    ('cat', {}, 'as a list'),
    (None, {}, 'Pass labels'),
    ([0], {'seed': -1}, 'seed'),
    ([0], {'seed': [1, 2]}, 'one for each'),
    ([0, 0], {'temperature': [1, -1]}, 'temperature'),
    ([0], {'guidance_scale': float('nan')}, 'guidance_scale'),
    ([0], {'tokens_allocation': [1, 1]}, 'sums to 2'),
    ([0], {'batch_size': 0}, 'batch_size'),
    ([0], {'order': 'spiral'}, 'order'),
    ([{'cat': -1, 'dog': 2}], {}, 'weights from 0'),
    ([{}], {}, 'weights from 0'),
    ([{'cow': 1}], {}, 'no class'),
    (None, {'prompts': 'a cat'}, 'no text conditioning'),
    ([0], {'negative_prompts': 'blur'}, 'no text conditioning'),
  ],
)
def test_invalid_argument_is_rejected(model, labels, options, message):
  with pytest.raises(BarError, match=message):
    model.sample(labels, **options)


def test_class_names_ignore_case_and_underscores(model):
  assert list(model.parse_labels(['Sea_Lion', '1', 0])) == [2, 1, 0]


def test_each_part_works_alone(model, tmp_path):
  generator, tokenizer = (
    official_bar.load(fixtures.write_model(tmp_path / part, [part]), xla=False)
    for part in ('generator', 'tokenizer')
  )

  images = tokenizer.decode(generator.sample_bits(LABELS))

  np.testing.assert_array_equal(images, model.sample(LABELS))
  with pytest.raises(BarError, match='no tokenizer'):
    generator.sample([0])
  with pytest.raises(BarError, match='only a tokenizer'):
    tokenizer.sample([0])


@pytest.mark.parametrize(
  'images',
  [
    GRAY,
    GRAY[..., None],
    np.stack([GRAY, np.full_like(GRAY, 255)], -1),
    [GRAY[0], Image.fromarray(GRAY[1])],
  ],
  ids=['no channel axis', 'one channel', 'gray and alpha', 'list'],
)
@pytest.mark.parametrize(
  'call',
  [
    lambda model, images: model.encode(images),
    lambda model, images: model.encode(images[0]),
    lambda model, images: model.log_prob(images),
    lambda model, images: model.inpaint(images, np.tri(16), [0, 1])[1][..., :3],
    lambda model, images: model.extend(images[0], [0], top=4)[..., :3],
    lambda model, images: model.vary(images[0], [0]),
    lambda model, images: model.interpolate(*images, 3),
  ],
)
def test_grayscale_input_equals_its_rgb_copy(model, images, call):
  expected = call(model, GRAY[..., None].repeat(3, -1))

  np.testing.assert_array_equal(call(model, images), expected)


@pytest.mark.parametrize(
  ('images', 'message'),
  [
    (['missing.png'], 'Cannot read missing.png'),
    (GRAY / 255, r'not float64 \[16, 16\]'),
    (GRAY[:, :8], r'not uint8 \[8, 16\]'),
  ],
)
def test_invalid_image_is_rejected(model, images, message):
  with pytest.raises(BarError, match=message):
    model.encode(images)


def test_hooks_reach_the_sampler(model):
  def force_ones(logits, state):
    return logits + np.array([0, 1e4], np.float32)

  unguided = model.sample_bits(
    LABELS, guidance_schedule=lambda scales, progress: 1 + 0 * progress
  )

  np.testing.assert_array_equal(
    unguided, model.sample_bits(LABELS, guidance_scale=1)
  )
  assert (unguided != model.sample_bits(LABELS)).any()
  assert model.sample_bits(LABELS, logits_processor=force_ones).all()
