"""Precision and recall by nearest neighbors, as ADM's evaluator defines them.

The distances are computed in blocks, so no array holds all pairs of vectors.
"""

import itertools
import math

import numpy as np
import tensorflow as tf
import tqdm

from official_bar.evaluation import metrics
from official_bar.evaluation.metrics import NEIGHBOR_COUNT

_NEAREST_COUNT = NEIGHBOR_COUNT + 1  # The nearest of all is the vector itself.


def compute_precision_recall(
  samples: np.ndarray, reference: np.ndarray
) -> tuple[float, float]:
  """Returns the fraction of each set that is inside a ball of the other.

  Args:
    samples: [N, D], with N above `NEIGHBOR_COUNT`. This gives the precision.
    reference: [M, D], likewise. This gives the recall.
  """
  # Distances are differences of squared norms, which centering keeps small.
  center = reference.mean(0, dtype=np.float64).astype(np.float32)
  with tf.device('CPU'):  # A GPU would round the matmuls to TF32.
    return _compute_coverage(
      _BlockedVectors(samples, center), _BlockedVectors(reference, center)
    )


def _compute_coverage(
  samples: '_BlockedVectors', reference: '_BlockedVectors'
) -> tuple[float, float]:
  n, m = len(samples.blocks), len(reference.blocks)
  with tqdm.tqdm(
    desc='Precision and recall',
    total=(n + m) * (n + m + 1) // 2,  # Each pair of blocks, once.
    unit='block',
    leave=False,
    disable=None,
  ) as progress:
    sample_radii = samples.compute_radii(progress)
    reference_radii = reference.compute_radii(progress)
    is_precise = np.zeros(len(sample_radii), bool)
    is_recalled = np.zeros(len(reference_radii), bool)

    def update_coverage(rows: np.ndarray, columns: np.ndarray) -> None:
      distances = _multiply(
        samples.get_left_operand(rows), reference.get_right_operand(columns)
      )
      is_precise[rows] |= (distances <= reference_radii[columns]).any(1)
      is_recalled[columns] |= (distances <= sample_radii[rows, None]).any(0)

    # A pair of which both are covered can change nothing, and is skipped. The
    # largest balls go first, as they cover the most.
    for rows, columns in itertools.product(
      np.array_split(np.argsort(-sample_radii), n),
      np.array_split(np.argsort(-reference_radii), m),
    ):
      is_covered = is_precise[rows]
      update_coverage(rows[~is_covered], columns)
      update_coverage(rows[is_covered], columns[~is_recalled[columns]])
      progress.update()
  return float(is_precise.mean()), float(is_recalled.mean())


class _BlockedVectors:
  """Vectors [N, D] in blocks. All distances and radii are squared.

  A distance is one dot product, [-2a, 1, |a|²] · [b, |b|², 1], and so costs no
  further pass over the pairs.
  """

  def __init__(self, vectors: np.ndarray, center: np.ndarray):
    extended = np.ones((len(vectors), len(center) + 2), np.float32)
    centered = np.subtract(vectors, center, out=extended[:, :-2])
    self.norms = extended[:, -2] = np.einsum('nd,nd->n', centered, centered)
    self._extended = tf.constant(extended)
    # Each block can hold a vector and its neighbors.
    count = min(
      math.ceil(len(vectors) / metrics.BLOCK_SIZE),
      len(vectors) // _NEAREST_COUNT,
    )
    self.blocks = np.array_split(np.arange(len(vectors)), count)

  def get_right_operand(self, rows: np.ndarray) -> tf.Tensor:
    return tf.gather(self._extended, rows)

  def get_left_operand(self, rows: np.ndarray) -> tf.Tensor:
    vectors, norms, ones = tf.split(self.get_right_operand(rows), [-1, 1, 1], 1)
    return tf.concat([-2 * vectors, ones, norms], 1)

  def compute_radii(self, progress: tqdm.tqdm) -> np.ndarray:
    """Returns the radius of each vector's ball, [N]."""
    nearest = np.empty((len(self.norms), _NEAREST_COUNT), np.float32)
    for rows in self.blocks:
      distances = _multiply(
        self.get_left_operand(rows), self.get_right_operand(rows)
      )
      partitioned = np.partition(distances, NEIGHBOR_COUNT)
      nearest[rows] = partitioned[:, :_NEAREST_COUNT]
      progress.update()
    for index, rows in enumerate(self.blocks):
      left = self.get_left_operand(rows)
      for columns in self.blocks[:index]:
        # By symmetry, one matmul serves both blocks.
        distances = _multiply(left, self.get_right_operand(columns))
        nearest[rows] = _merge_nearest(nearest[rows], distances, axis=0)
        nearest[columns] = _merge_nearest(nearest[columns], distances, axis=1)
        progress.update()
    # The distance between copies is a rounding error, and not exactly 0.
    return np.maximum(nearest[:, -1], 1e-5 * self.norms)


def _multiply(left: tf.Tensor, right: tf.Tensor) -> np.ndarray:
  """Returns [n, m] without a copy. TensorFlow multiplies faster than NumPy."""
  return np.asarray(memoryview(tf.matmul(left, right, transpose_b=True)))


def _merge_nearest(
  nearest: np.ndarray, distances: np.ndarray, axis: int
) -> np.ndarray:
  """Returns the nearest, sorted, for the N vectors along `distances`' axis.

  Args:
    nearest: [N, `_NEAREST_COUNT`] so far, with the largest last.
    distances: [N, M] or [M, N].
    axis: 0 or 1.
  """
  # Only a few distances in each row are nearer than its current neighbors.
  closer = np.flatnonzero(distances < np.expand_dims(nearest[:, -1], 1 - axis))
  count = len(nearest)
  vector_indices = np.unravel_index(closer, distances.shape)[axis]
  vector_indices = np.concatenate(
    [np.arange(count).repeat(_NEAREST_COUNT), vector_indices]
  )
  values = np.concatenate([nearest.ravel(), distances.ravel()[closer]])
  order = np.lexsort([values, vector_indices])
  starts = np.searchsorted(vector_indices[order], np.arange(count))
  return values[order[starts[:, None] + np.arange(_NEAREST_COUNT)]]
