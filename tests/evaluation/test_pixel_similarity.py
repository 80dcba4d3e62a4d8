import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from official_bar import data
from official_bar.evaluation import pixel_similarity


@pytest.fixture(scope='module')
def clothes():
  source = data.open_source('demo')
  images = next(data.iterate_images(source, 28, 300, 300))
  return np.random.default_rng(0).permutation(images)


def blur_images(images, radius):
  blur = ImageFilter.GaussianBlur(radius)
  return np.stack([Image.fromarray(image).filter(blur) for image in images])


def find_copies(samples, training_images, reconstruct):
  neighbors = pixel_similarity.find_nearest_neighbors(
    samples, [(training_images, np.zeros(len(training_images), int))]
  )
  return pixel_similarity.detect_copies(samples, neighbors.images, reconstruct)


def test_grayscale_reconstruction_explains_luma_but_not_chroma(images):
  gray = (images @ [0.299, 0.587, 0.114]).astype(np.uint8)

  explained = pixel_similarity.compute_explained_variance(
    images, gray[..., None].repeat(3, -1)
  )

  assert explained['chroma'] < 0.01 and explained['luma'] > 0.99


def test_explained_variance_ignores_fine_texture(images):
  other = images.reshape(24, 4, 4, 4, 4, 3)[:, :, ::-1].reshape(images.shape)

  explained = pixel_similarity.compute_explained_variance(images, other)

  assert pixel_similarity.compute_psnr(images, other) < 25
  assert min(explained.values()) > 0.99


def test_psnr_ignores_the_color_of_transparent_pixels(images):
  transparent = np.pad(images, [(0, 0)] * 3 + [(0, 1)])
  opaque = transparent | np.uint8([0, 0, 0, 255])

  assert pixel_similarity.compute_psnr(transparent, transparent[::-1]) > 99
  assert pixel_similarity.compute_psnr(transparent, opaque) < 10


@given(
  st.integers(1, 20), st.booleans(), st.integers(-2, 2), st.integers(-2, 2)
)
def test_mirrored_and_shifted_image_is_found_in_any_batch(
  batch_count, is_mirrored, down, right
):
  rng = np.random.default_rng(batch_count)
  known = rng.integers(256, size=(20, 20, 20, 4), dtype='u1')
  batches = [(known[x], x) for x in np.array_split(range(20), batch_count)]
  queries = np.roll(known[[3, 17]], (down, right), (1, 2))
  queries = queries[:, :, ::-1] if is_mirrored else queries

  neighbors = pixel_similarity.find_nearest_neighbors(queries, batches)

  assert neighbors.labels.tolist() == [3, 17]
  assert neighbors.distances.max() < 0.5
  np.testing.assert_array_equal(
    neighbors.images[:, 0, 2:-2, 2:-2], queries[:, 2:-2, 2:-2]
  )


@pytest.mark.parametrize('radius', [0.3, 2])
def test_copy_detection_does_not_depend_on_tokenizer_error(clothes, radius):
  def reconstruct(images):
    return blur_images(images, radius)

  training_images = clothes[:100].repeat(5, 0)  # Duplicates count once.
  shifted = np.pad(clothes[:40], [(0, 0), (2, 0), (0, 0), (0, 0)], 'edge')
  copies, new = reconstruct(shifted[:, :-2]), reconstruct(clothes[100:140])

  assert find_copies(copies, training_images, reconstruct).mean() > 0.7
  assert find_copies(new, training_images, reconstruct).mean() <= 0.1


def test_collapsed_tokenizer_gives_no_copies(clothes):
  def reconstruct(images):
    return np.broadcast_to(clothes.mean(0).astype(np.uint8), images.shape)

  assert not find_copies(reconstruct(clothes[:8]), clothes, reconstruct).any()


def test_distribution_distance_is_near_zero_only_for_real_images(clothes):
  reference, held_out = clothes[:200], clothes[200:]

  real, blurred, collapsed = (
    pixel_similarity.compute_distribution_distance(images, reference)
    for images in (
      held_out,
      blur_images(held_out, 1),
      held_out[:3].repeat(9, 0),
    )
  )

  assert abs(real) < 1.5 and min(blurred, collapsed) > 10
