import numpy as np
import pytest
from PIL import Image, ImageFilter

from official_bar import data
from official_bar.data import in_memory
from official_bar.recipes import fit_report
from official_bar.recipes.fit_report import Verdict


def blur_images(images, radius):
  blur = ImageFilter.GaussianBlur(radius)
  return np.stack([Image.fromarray(image).filter(blur) for image in images])


class ReplayModel:
  """Returns real images of a source as samples, with a known amount of blur."""

  image_size, channels, has_text = 28, 3, False

  def __init__(self, source, tokenizer_blur, generator_blur):
    self._images = np.stack([source.store.read(row) for row in source.rows])
    self._labels = source.labels
    self._tokenizer_blur = tokenizer_blur
    self._generator_blur = generator_blur

  def encode(self, images):
    return images

  def decode(self, images):
    return blur_images(images, self._tokenizer_blur)

  def sample(self, labels, **_):
    rng = np.random.default_rng(0)
    rows = [rng.choice(np.flatnonzero(self._labels == x)) for x in labels]
    return self.decode(blur_images(self._images[rows], self._generator_blur))


@pytest.fixture(scope='module')
def splits():
  source = data.open_source('demo', 'train')
  rows = np.random.default_rng(0).permutation(len(source))
  names = 'train', 'validation', 'unseen'
  parts = np.split(rows[:700], [200, 300])
  return {
    name: source.take(np.sort(part))
    for name, part in zip(names, parts, strict=True)
  }


@pytest.mark.parametrize(
  ('split', 'tokenizer_blur', 'generator_blur', 'expected'),
  [
    ('unseen', 0, 0, Verdict.GOOD),
    ('unseen', 0, 2, Verdict.UNDERTRAINED),
    ('unseen', 2, 0, Verdict.TOKENIZER_LIMITED),
    ('train', 2, 0, Verdict.MEMORIZING),
  ],
)
def test_verdict_names_the_defect_of_the_model(
  splits, split, tokenizer_blur, generator_blur, expected
):
  model = ReplayModel(splits[split], tokenizer_blur, generator_blur)

  assessment = fit_report.assess_model(
    model, splits['train'], splits['validation']
  )

  assert assessment.verdict == expected
  assert abs(assessment.real.distribution_distance) < 2


def test_copies_are_found_without_held_out_images(splits):
  train = splits['train'].take(np.arange(12))

  assessment = fit_report.assess_model(
    ReplayModel(train, 0.5, 0), train, train.take(np.arange(0))
  )

  assert not assessment.is_held_out
  assert assessment.verdict == Verdict.MEMORIZING


def test_varied_images_without_close_neighbors_are_inconclusive():
  colors = np.random.default_rng(0).integers(
    256, size=(500, 7, 7, 3), dtype='u1'
  )
  source = in_memory.open_images(colors.repeat(4, 1).repeat(4, 2))
  train, validation, unseen = map(
    source.take, np.split(np.arange(500), [200, 240])
  )

  assessment = fit_report.assess_model(
    ReplayModel(unseen, 0, 0), train, validation
  )

  assert assessment.verdict == Verdict.INCONCLUSIVE
