"""The Fréchet distance, KID and the Inception Score, in bounded memory."""

import dataclasses
import logging
import math
from collections.abc import Iterator

import numpy as np
import scipy.linalg
import scipy.special

NEIGHBOR_COUNT = 3  # The neighbor that sets a radius in precision and recall.
SPLIT_SIZE = 5000  # Images in each split of the Inception Score.
_MIN_SHUFFLE_GAIN = 1.05  # A larger gain than chance explains.
_KID_BLOCK_SIZE = 1000
BLOCK_SIZE = 2048  # Rows in each matrix multiplication.


@dataclasses.dataclass(frozen=True)
class Gaussian:
  """The mean [D] and unbiased covariance [D, D] of a set of vectors."""

  mean: np.ndarray
  covariance: np.ndarray


class Moments:
  """Fits a Gaussian to a stream of vectors, in float64 and bounded memory."""

  def __init__(self) -> None:
    self._count = 0
    self._sum = self._products = np.zeros(())
    # Small batches wait for a full block, as each matmul rewrites [D, D].
    self._pending: list[np.ndarray] = []

  def add(self, vectors: np.ndarray) -> None:
    """Accumulates `vectors` [N, D]."""
    for rows in _iterate_slices(len(vectors), BLOCK_SIZE):
      if sum(map(len, self._pending)) >= BLOCK_SIZE:
        self._accumulate_pending()
      self._pending.append(vectors[rows].astype(np.float64))

  def fit_gaussian(self) -> Gaussian:
    """Returns the fit to the two or more vectors added so far."""
    if self._pending:
      self._accumulate_pending()
    mean = self._sum / self._count
    scatter = self._products - self._count * np.outer(mean, mean)
    return Gaussian(mean, scatter / (self._count - 1))

  def _accumulate_pending(self) -> None:
    block, self._pending = np.concatenate(self._pending), []
    self._count += len(block)
    self._sum = self._sum + block.sum(0)
    self._products = self._products + block.T @ block


def compute_frechet_distance(a: Gaussian, b: Gaussian) -> float:
  """Returns the squared Fréchet distance, which is finite at any rank."""
  # With A = R R', the product A B has the eigenvalues of the symmetric R' B R,
  # so the trace of its root needs no Schur form and no complex numbers.
  # Cholesky with pivots gives R at any rank.
  factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(a.covariance, lower=True)
  root = np.tril(factor)[np.argsort(pivots), :rank]
  eigenvalues = np.linalg.eigvalsh(root.T @ b.covariance @ root)
  trace_term = np.trace(a.covariance) + np.trace(b.covariance)
  trace_term -= 2 * np.sqrt(eigenvalues.clip(0)).sum()
  return max(0.0, float(np.square(a.mean - b.mean).sum() + trace_term))


def compute_kernel_distance(a: np.ndarray, b: np.ndarray) -> float:
  """Returns KID of vectors [N, D] and [M, D], each two or more.

  It is the squared MMD under the kernel (x·y / D + 1)³. Having no bias, it
  compares across counts, and may fall below 0.
  """

  def compute_mean_kernel(x: np.ndarray, y: np.ndarray) -> float:
    kernel = (x @ y.T / x.shape[1] + 1) ** 3
    if x is y:
      return (kernel.sum() - kernel.trace()) / (len(x) * (len(x) - 1))
    return kernel.mean()

  # Blocks keep the work linear. A small set is paired with every block.
  rng = np.random.default_rng(0)
  blocks = [
    np.array_split(rng.permutation(len(x)), math.ceil(len(x) / _KID_BLOCK_SIZE))
    for x in (a, b)
  ]
  estimates = []
  for i in range(max(map(len, blocks))):
    x, y = (
      vectors[rows[i % len(rows)]].astype(np.float64)
      for vectors, rows in zip((a, b), blocks, strict=True)
    )
    estimates.append(
      compute_mean_kernel(x, x)
      + compute_mean_kernel(y, y)
      - 2 * compute_mean_kernel(x, y)
    )
  return float(np.mean(estimates))


def compute_inception_score(
  vectors: np.ndarray, class_weights: np.ndarray
) -> float:
  """Returns the mean score of consecutive splits of `vectors` [N, D].

  Images that are sorted by class would leave few classes in each split, so
  they are shuffled. Others keep their order, as they do in ADM's evaluator.

  Args:
    vectors: Pooled features.
    class_weights: The classifier's last matrix, [D, classes].
  """
  logits = vectors @ class_weights

  def compute_score(order: np.ndarray) -> float:
    scores = []
    for rows in _iterate_slices(len(order), SPLIT_SIZE):
      probabilities = scipy.special.softmax(
        logits[order[rows]].astype(float), axis=1
      )
      divergence = scipy.special.rel_entr(
        probabilities, probabilities.mean(0)
      ).sum(1)
      scores.append(np.exp(divergence.mean()))
    return float(np.mean(scores))

  ordered_score = compute_score(np.arange(len(logits)))
  shuffled_score = compute_score(
    np.random.default_rng(0).permutation(len(logits))
  )
  if shuffled_score < _MIN_SHUFFLE_GAIN * ordered_score:
    return ordered_score
  logging.getLogger(__name__).info(
    'The images are sorted by class, so the Inception Score shuffles them. In '
    'their own order it is %.4g.',
    ordered_score,
  )
  return shuffled_score


def _iterate_slices(count: int, size: int) -> Iterator[slice]:
  return (slice(start, start + size) for start in range(0, count, size))
