import tracemalloc
from unittest import mock

import hypothesis
import numpy as np
import pytest
import scipy.linalg
from hypothesis import strategies as st
from scipy.spatial import distance
from sklearn.metrics import pairwise

from official_bar.evaluation import metrics, precision_recall

seeds = st.integers(0, 1000)


def make_vectors(seed, count, width=6, shift=0.0):
  rng = np.random.default_rng(seed)
  mixing = np.eye(width) + rng.normal(0, 0.3, (width, width))
  return (rng.normal(size=(count, width)) @ mixing + shift).astype(np.float32)


def fit_gaussian(vectors, chunk_count=1):
  moments = metrics.Moments()
  for chunk in np.array_split(vectors, chunk_count):
    moments.add(chunk)
  return moments.fit_gaussian()


@hypothesis.given(seeds, st.integers(2, 90), st.integers(1, 9))
def test_streamed_moments_equal_numpy_moments(seed, count, chunk_count):
  vectors = make_vectors(seed, count, shift=50)
  with mock.patch.object(metrics, 'BLOCK_SIZE', 16):
    gaussian = fit_gaussian(vectors, chunk_count)
  np.testing.assert_allclose(gaussian.mean, vectors.mean(0, dtype=np.float64))
  np.testing.assert_allclose(gaussian.covariance, np.cov(vectors.T), atol=1e-9)


@hypothesis.given(seeds)
def test_frechet_distance_equals_the_matrix_root_form(seed):
  a, b = (
    fit_gaussian(make_vectors(seed, 40)),
    fit_gaussian(make_vectors(seed + 1, 50, shift=0.5)),
  )
  root = scipy.linalg.sqrtm(a.covariance @ b.covariance).real
  expected = np.sum((a.mean - b.mean) ** 2)
  expected += np.trace(a.covariance + b.covariance - 2 * root)
  assert metrics.compute_frechet_distance(a, b) == pytest.approx(expected)
  assert metrics.compute_frechet_distance(b, a) == pytest.approx(expected)


@pytest.mark.parametrize(
  'vectors',
  [
    make_vectors(0, 300, 64),
    make_vectors(0, 5, 64),
    np.repeat(make_vectors(0, 1, 64), 20, axis=0),
    np.repeat(make_vectors(0, 7, 300, shift=3), 9, axis=0),
  ],
  ids=['full rank', 'fewer rows than columns', 'one image', 'copies'],
)
def test_set_has_perfect_scores_against_itself(vectors):
  assert (
    0
    <= metrics.compute_frechet_distance(
      fit_gaussian(vectors), fit_gaussian(vectors)
    )
    < 1e-3
  )
  with mock.patch.object(metrics, 'BLOCK_SIZE', 13):
    assert precision_recall.compute_precision_recall(
      vectors[::-1], vectors
    ) == (1, 1)


def test_frechet_distance_of_rank_deficient_sets_is_exact():
  a, b = make_vectors(0, 5, 64), make_vectors(1, 9, 64)
  x, y = ((v - v.mean(0)) / np.sqrt(len(v) - 1) for v in (a, b))
  expected = np.sum((a.mean(0) - b.mean(0)) ** 2) + np.sum(x**2) + np.sum(y**2)
  expected -= 2 * np.linalg.norm(x @ y.T, 'nuc')
  assert metrics.compute_frechet_distance(
    fit_gaussian(a), fit_gaussian(b)
  ) == pytest.approx(expected, rel=1e-5)


def test_inception_score_counts_the_classes_within_each_split():
  confident_weights = 1000 * np.eye(
    4, dtype=np.float32
  )  # Probabilities underflow to 0.
  cycling = np.eye(4, dtype=np.float32)[np.arange(10_000) % 4]
  by_class = cycling[np.argsort(cycling.argmax(1))]
  assert metrics.compute_inception_score(
    cycling, confident_weights
  ) == pytest.approx(4)
  assert metrics.compute_inception_score(
    by_class, confident_weights
  ) == pytest.approx(4, 1e-3)
  # Splits that only lean toward some classes stay as they are.
  leaning = np.tile(np.eye(4)[[0, 1, 2, 3, 0, 1, 2, 3, 0, 1]], (500, 1))
  both = np.concatenate([leaning, leaning[:, ::-1]])
  entropy = -2 * (0.3 * np.log(0.3) + 0.2 * np.log(0.2))
  assert metrics.compute_inception_score(
    both, confident_weights
  ) == pytest.approx(np.exp(entropy))
  assert metrics.compute_inception_score(
    cycling, 0 * confident_weights
  ) == pytest.approx(1)


@hypothesis.given(
  seeds, st.integers(4, 70), st.integers(4, 70), st.integers(1, 80)
)
def test_precision_and_recall_equal_brute_force(seed, n, m, block):
  # Far from the origin, where uncentered float32 distances would be noise.
  samples, reference = (
    make_vectors(seed, n, 6, 1000.5),
    make_vectors(seed + 1, m, 6, 1000),
  )

  def compute_coverage(points, centers):
    radii = np.sort(distance.cdist(centers, centers))[:, 3]
    return (distance.cdist(points, centers) <= radii).any(1).mean()

  with mock.patch.object(metrics, 'BLOCK_SIZE', block):
    actual = precision_recall.compute_precision_recall(samples, reference)
  assert actual == (
    compute_coverage(samples, reference),
    compute_coverage(reference, samples),
  )


def test_boundary_of_a_ball_counts_as_inside():
  reference = np.float32([[-2], [-1], [1], [2]])  # The last radius is 4.
  samples = np.float32([[6], [7], [8], [9]])
  assert precision_recall.compute_precision_recall(samples, reference) == (
    0.25,
    0,
  )


def test_memory_does_not_grow_with_the_pairs():
  samples, reference = make_vectors(0, 10_000), make_vectors(1, 10_000)
  tracemalloc.start()
  precision_recall.compute_precision_recall(samples, reference)
  peak = tracemalloc.get_traced_memory()[1]
  tracemalloc.stop()
  assert peak < 10_000**2  # A quarter of all distances in float32.


@pytest.mark.parametrize('counts', [(5, 9), (40, 2500)])
def test_kid_is_the_unbiased_mmd_of_a_cubic_kernel(counts):
  rng = np.random.default_rng(0)
  a, b = rng.normal(1, 1, (counts[0], 8)), rng.normal(0, 1, (counts[1], 8))
  within = [
    pairwise.polynomial_kernel(x)[~np.eye(len(x), dtype=bool)].mean()
    for x in (a, b)
  ]
  expected = sum(within) - 2 * pairwise.polynomial_kernel(a, b).mean()

  actual = metrics.compute_kernel_distance(a, b)

  assert actual == pytest.approx(expected, 1e-9 if len(b) < 1000 else 1e-3)
