"""Inpainting, outpainting and variations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from official_bar import BarError
from official_bar.inference import inpainting

RGBA = np.random.default_rng(0).integers(256, size=(16, 16, 4), dtype=np.uint8)
IMAGE = RGBA[..., :3]
LABELS = [0, 0, 0, 1, 2]


@pytest.fixture
def model(uncompiled_model):
  return uncompiled_model


@pytest.mark.parametrize('order', ['kept_first', 'raster'])
def test_only_the_masked_tokens_are_resampled(model, order, monkeypatch):
  mask = np.zeros((16, 16), bool)
  mask[3:8, 4:8] = True  # It overlaps cells 1 and 5.
  decoded, decode = [], model.decode
  monkeypatch.setattr(model, 'decode', lambda b: decode(decoded.append(b) or b))

  images = model.inpaint(IMAGE, mask, LABELS, order=order)

  assert (images[:, ~mask] == IMAGE[~mask]).all()
  assert len(np.unique(images[:3], axis=0)) == 3
  is_changed = (decoded[0] != model.encode(IMAGE)).any((0, 2))
  assert list(np.flatnonzero(is_changed)) == [1, 5]


def test_later_tokens_condition_the_hole_only_if_they_come_first(model):
  known = np.random.default_rng(0).integers(2, size=(2, 1, 8, 6))
  known_bits = np.concatenate([np.full_like(known, 2), known], 2).repeat(5, 1)
  known_first = np.tile(np.roll(np.arange(16), 8), (5, 1))

  for order, is_conditioned in ('raster', False), (known_first, True):
    first, second = (
      model.sample_bits(LABELS, order=order, given=x)[:, :8] for x in known_bits
    )
    assert (first != second).any() == is_conditioned


def test_one_image_is_encoded_once_for_all_labels(model, monkeypatch):
  mask = np.tri(16)
  expected = model.inpaint(np.stack([IMAGE] * len(LABELS)), mask, LABELS)
  counts, encode = [], model.encode
  monkeypatch.setattr(
    model, 'encode', lambda x: counts.append(len(x)) or encode(x)
  )

  np.testing.assert_array_equal(model.inpaint(IMAGE, mask, LABELS), expected)
  assert counts == [1]


def test_full_mask_equals_sampling(model):
  np.testing.assert_array_equal(
    model.inpaint(IMAGE, np.ones((16, 16)), LABELS, seed=2),
    model.sample(LABELS, seed=2),
  )


@given(st.integers(1, 90), st.integers(1, 90), st.integers(3, 4), st.data())
def test_paste_replaces_exactly_the_masked_pixels(
  height, width, channels, data
):
  rng = np.random.default_rng(0)
  image = rng.integers(100, size=(height, width, channels), dtype=np.uint8)
  mask = np.zeros((height, width), bool)
  for _ in range(2):
    mask[tuple(data.draw(st.integers(0, n - 1)) for n in mask.shape)] = True

  crop = inpainting.InpaintingInput(image, mask, 16, channels)
  result = crop.paste(np.full((16, 16, channels), 255, np.uint8))

  assert (result[~mask] == image[~mask]).all()
  assert result[mask].min() > 100


def test_images_of_different_kinds_keep_their_shapes(model, tmp_path):
  erased = np.dstack([IMAGE, np.full((16, 16), 255, np.uint8)])
  erased[:4, :, 3] = 0
  wide = np.tile(IMAGE, (2, 5, 1))
  Image.fromarray(wide).save(tmp_path / 'wide.png')
  corner = np.zeros((16, 40))
  corner[-3:, -3:] = 1
  images = [erased, tmp_path / 'wide.png', IMAGE[..., 0], IMAGE, IMAGE]
  masks = [None, corner, np.tri(16), Image.new('1', (4, 4), 1), np.tri(16)]

  filled, edited, gray, *_ = model.inpaint(images, masks, LABELS)

  assert (filled[4:] == erased[4:]).all() and (filled[..., 3] == 255).all()
  is_changed = (edited != wide).any(-1)
  assert is_changed[-6:, -6:].all() and is_changed.sum() == 36
  assert (gray[0, 1:] == IMAGE[0, 1:, :1]).all()


def test_rgba_model_generates_alpha_and_follows_prompts(text_model):
  full_mask, mask = np.ones((16, 16)), np.tri(16, dtype=bool)
  options = {'prompts': 'a red triangle', 'temperature': 0.1}
  expected = text_model.sample(**options)

  [edited] = text_model.inpaint(RGBA, mask, **options)
  [extended] = text_model.extend(IMAGE, top=4, **options)

  assert (edited[~mask] == RGBA[~mask]).all()
  assert len(np.unique(edited[mask, 3])) > 2
  assert (extended[4:, :, 3] == 255).all() and extended[:4, :, 3].min() < 255
  np.testing.assert_array_equal(
    text_model.inpaint(RGBA, full_mask, **options), expected
  )
  np.testing.assert_array_equal(
    text_model.vary(RGBA, strength=1, **options), expected
  )
  np.testing.assert_array_equal(
    text_model.vary(RGBA, strength=0, **options),
    text_model.decode(text_model.encode(RGBA)),
  )
  assert (text_model.encode(RGBA) != text_model.encode(IMAGE)).any()


def test_strength_is_the_fraction_of_resampled_tokens(model, monkeypatch):
  original = model.encode(IMAGE)
  monkeypatch.setattr(model, 'decode', lambda bits: bits)

  is_changed = [
    (model.vary(IMAGE, [0] * 8, strength=strength) != original).any(-1)
    for strength in (0, 0.25, 1)
  ]

  assert [x.sum(1).max() for x in is_changed] == [0, 4, 16]
  assert len(np.unique(is_changed[1], axis=0)) > 4


def test_extend_keeps_the_image_and_samples_the_margins(model):
  result = model.extend(IMAGE, ['cat', None], right=8, top=4)

  assert result.shape == (2, 20, 24, 3) and (result[:, 4:, :16] == IMAGE).all()
  assert (result[0, :, 16:] != result[1, :, 16:]).any()


@pytest.mark.parametrize(
  ('image', 'mask', 'message'),
  [
    (IMAGE, np.zeros((16, 16)), 'selects nothing'),
    (IMAGE, None, 'No mask was given'),
    (IMAGE / 255, np.tri(16), 'must be uint8'),
    (IMAGE, [np.tri(16)] * 2, 'one of each for every label'),
    (IMAGE, 'nowhere.png', 'Cannot read nowhere.png'),
    ('nowhere.png', np.tri(16), 'Cannot read nowhere.png'),
    (IMAGE.T, np.tri(16), 'got 3 images'),
    (IMAGE, np.tri(16) * np.nan, 'finite'),
    (IMAGE, [[1, 0], [1]], 'one shape'),
    (IMAGE, 1, 'must be .H, W.'),
    (IMAGE[:8], np.ones((16, 8)), 'Rotate the mask'),
  ],
)
def test_invalid_image_or_mask_is_rejected(model, image, mask, message):
  with pytest.raises(BarError, match=message):
    model.inpaint(image, mask, LABELS)


@pytest.mark.parametrize(
  ('method', 'options', 'message'),
  [
    ('vary', {'strength': 2}, 'strength'),
    ('extend', {'left': 9}, 'up to 8'),
    ('extend', {}, 'in pixels'),
  ],
)
def test_invalid_option_is_rejected(model, method, options, message):
  with pytest.raises(BarError, match=message):
    getattr(model, method)(IMAGE, [0], **options)
