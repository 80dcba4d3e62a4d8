"""A classifier of the demo's images, and pixel statistics of samples."""

import numpy as np
from sklearn import metrics as sklearn_metrics
from sklearn import neural_network

from official_bar import data
from official_bar.evaluation import metrics


def read_demo_split(split: str) -> tuple[np.ndarray, np.ndarray]:
  """Returns the demo's uint8 images [N, 28, 28, 3] and their labels."""
  source = data.open_source('demo', split)
  return np.stack([source.store.read(r) for r in source.rows]), source.labels


def _flatten_luma(images: np.ndarray) -> np.ndarray:
  return images.mean(-1, np.float32).reshape(len(images), -1) / 255


class DemoClassifier:
  """An MLP with one hidden layer of 128, fitted on the real training images."""

  def __init__(self) -> None:
    self.images, labels = read_demo_split('train')
    self._network = neural_network.MLPClassifier(
      (128,), early_stopping=True, random_state=0
    ).fit(_flatten_luma(self.images), labels)
    self._real_gaussian = self._fit_gaussian(self.images)

  def compute_accuracy(self, images: np.ndarray, labels: np.ndarray) -> float:
    """Returns the percentage of `images` that it assigns to their `labels`."""
    return 100 * float(self._network.score(_flatten_luma(images), labels))

  def compute_frechet_distance(self, images: np.ndarray) -> float:
    """Returns the Fréchet distance from real images, in the hidden layer."""
    return metrics.compute_frechet_distance(
      self._fit_gaussian(images), self._real_gaussian
    )

  def _fit_gaussian(self, images: np.ndarray) -> metrics.Gaussian:
    kernel, bias = self._network.coefs_[0], self._network.intercepts_[0]
    moments = metrics.Moments()
    moments.add(np.maximum(_flatten_luma(images) @ kernel + bias, 0))
    return moments.fit_gaussian()


def compute_nearest_distance(images: np.ndarray, others: np.ndarray) -> float:
  """Returns the median distance from an image to the nearest of `others`."""
  _, distances = sklearn_metrics.pairwise_distances_argmin_min(
    _flatten_luma(images), _flatten_luma(others)
  )
  return float(np.median(distances))


def compute_class_diversity(images: np.ndarray, labels: np.ndarray) -> float:
  """Returns the mean distance between two images of one class."""
  distances = [
    sklearn_metrics.pairwise_distances(_flatten_luma(images[labels == label]))
    for label in np.unique(labels)
  ]
  return float(np.mean([matrix.mean() for matrix in distances]))
