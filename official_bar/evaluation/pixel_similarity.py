"""Image comparisons in pixel space, which need no pretrained network.

Images are uint8 [N, S, S, C], in RGB or RGBA. Color is premultiplied by alpha,
so the color of a transparent pixel has no effect.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import scipy.spatial
from PIL import Image

# From RGB to JPEG's luma and two chroma channels.
_RGB_TO_YCC = np.array(
  [[0.299, -0.169, 0.5], [0.587, -0.331, -0.419], [0.114, 0.5, -0.081]]
)
# A signal with a lower standard deviation, out of 255, counts as absent.
_MIN_SIGNAL_DEVIATION = 12
_THUMBNAIL_SIZE = 32
_MAX_SHIFT_FRACTION = 0.1
# A sample is a copy if its smallest distance to its nearest training images is
# below this fraction of the largest.
_COPY_DISTANCE_RATIO = 0.4
_NEIGHBOR_COUNT = 4
_DESCRIPTOR_GRID_SIZE = 4


def make_thumbnails(images: np.ndarray, size: int) -> np.ndarray:
  """Returns premultiplied float32 [N, size, size, C], from 0 to 255."""
  thumbnails = []
  for image in map(Image.fromarray, images):
    premultiplied = image.convert('RGBa') if image.mode == 'RGBA' else image
    thumbnails.append(premultiplied.resize((size, size), Image.Resampling.BOX))
  return np.array(thumbnails, np.float32)


def compute_psnr(originals: np.ndarray, reconstructions: np.ndarray) -> float:
  """Returns the PSNR of the mean error, which one flat image cannot raise."""
  size = originals.shape[1]
  errors = make_thumbnails(originals, size)
  errors -= make_thumbnails(reconstructions, size)
  return float(-10 * np.log10(np.mean(np.square(errors / 255)) + 1e-10))


def compute_explained_variance(
  originals: np.ndarray, reconstructions: np.ndarray
) -> dict[str, float]:
  """Returns the fractions of `luma` and `chroma` that are reconstructed.

  Both sets are downsampled to 4×4 first, since even a good tokenizer invents
  fine texture. A signal that `originals` lack is left out.

  Args:
    originals: The tokenizer's inputs.
    reconstructions: Its outputs, of the same shape.
  """
  expected, actual = (
    make_thumbnails(images, 4)[..., :3] @ _RGB_TO_YCC
    for images in (originals, reconstructions)
  )
  errors = np.square(actual - expected).mean((0, 1, 2))
  errors_and_energies = {
    'luma': (errors[0], expected[..., 0].var()),
    'chroma': (errors[1:].sum(), np.square(expected[..., 1:]).sum(-1).mean()),
  }
  return {
    name: float(max(1 - error / energy, 0))
    for name, (error, energy) in errors_and_energies.items()
    if energy > _MIN_SIGNAL_DEVIATION**2
  }


def compute_distribution_distance(
  images: np.ndarray, reference: np.ndarray
) -> float:
  """Returns how far two sets differ in coarse color and edge statistics.

  It is the energy distance between their descriptors, in percent of the mean
  distance within `reference`. It is unbiased, so two samples of one
  distribution give about 0, and may give slightly less.

  Args:
    images: The set to judge.
    reference: Images with the same number of channels.

  Returns:
    The distance, or NaN if a set has fewer than two images.
  """
  if min(len(images), len(reference)) < 2:
    return math.nan
  first, second = _compute_descriptors(images), _compute_descriptors(reference)
  # Color and edges get equal weight, whatever their scales in this data.
  scales = np.sqrt(second.var(0).sum(-1, keepdims=True)) + 1
  first, second = ((x / scales).reshape(len(x), -1) for x in (first, second))
  between = scipy.spatial.distance.cdist(first, second).mean()
  within_first = scipy.spatial.distance.pdist(first).mean()
  within_second = scipy.spatial.distance.pdist(second).mean()
  distance = 2 * between - within_first - within_second
  return float(100 * distance / max(within_second, 1e-6))


def _compute_descriptors(images: np.ndarray) -> np.ndarray:
  """Returns [N, 2, D]: each grid cell's color, and its four edge strengths."""
  cell_size = max(min(images.shape[1], 64) // _DESCRIPTOR_GRID_SIZE, 1)
  pixels = make_thumbnails(images, cell_size * _DESCRIPTOR_GRID_SIZE)
  padded = np.pad(pixels, [(0, 0), (0, 1), (0, 1), (0, 0)], 'edge')
  right, below = padded[:, :-1, 1:], padded[:, 1:, :-1]
  diagonal = padded[:, 1:, 1:]
  differences = pixels - right, pixels - below, pixels - diagonal, right - below
  edges = np.stack([np.square(x).mean(-1) for x in differences], -1)
  colors = np.pad(pixels, [(0, 0)] * 3 + [(0, 4 - pixels.shape[-1])])
  descriptors = (
    _average_pool(colors, cell_size),
    np.sqrt(_average_pool(edges, cell_size)),
  )
  return np.stack(descriptors, 1).reshape(len(images), 2, -1)


class NearestNeighbors(NamedTuple):
  """The nearest training images of each of N queries.

  Attributes:
    images: uint8 [N, K, S, S, C]: the K nearest in order, each mirrored and
      shifted to match its query.
    labels: The label of the nearest, [N].
    distances: Its root mean square difference, out of 255, [N].
  """

  images: np.ndarray
  labels: np.ndarray
  distances: np.ndarray


class _Alignment(NamedTuple):
  """Moves an image by some thumbnail pixels, and then mirrors it or not."""

  is_mirrored: bool
  down: int
  right: int


class _Match(NamedTuple):
  distance: float
  image: np.ndarray
  label: int


def find_nearest_neighbors(
  queries: np.ndarray, batches: Iterable[tuple[np.ndarray, np.ndarray]]
) -> NearestNeighbors:
  """Searches training images, allowing for mirroring and for small shifts.

  Args:
    queries: The images to look up.
    batches: Pairs of training images, shaped like `queries`, and their labels.
  """
  matches = _find_matches(queries, batches)
  # With too few distinct training images, the last match is repeated.
  padded = [(row + row[-1:] * _NEIGHBOR_COUNT) for row in matches]
  return NearestNeighbors(
    np.array([[x.image for x in row[:_NEIGHBOR_COUNT]] for row in padded]),
    np.array([row[0].label for row in matches]),
    np.array([row[0].distance for row in matches]),
  )


def compute_spread(images: np.ndarray) -> float:
  """Returns the typical distance between two of `images`, out of 255.

  It is comparable with the distances of `find_nearest_neighbors`.
  """
  size = min(images.shape[1], _THUMBNAIL_SIZE)
  margin = round(_MAX_SHIFT_FRACTION * size)
  thumbnails = make_thumbnails(images, size)
  windows = _crop_window(thumbnails, margin, _Alignment(False, 0, 0))
  return math.sqrt(2 * windows.var(0).mean())


def detect_copies(
  samples: np.ndarray,
  neighbor_images: np.ndarray,
  reconstruct: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
  """Returns bool [N]: whether each sample copies a training image.

  A copy is far closer to one neighbor than to the others, while a blurry
  sample is about equally far from all. The neighbors pass through the
  tokenizer first, so that its error is on both sides and cancels.

  Args:
    samples: Images that the tokenizer decoded.
    neighbor_images: Their `NearestNeighbors.images`.
    reconstruct: Encodes and decodes a batch of images.
  """
  size = min(samples.shape[1], _THUMBNAIL_SIZE)
  targets = make_thumbnails(samples, size)[:, None]
  neighbors = make_thumbnails(
    reconstruct(np.concatenate(neighbor_images)), size
  )
  differences = (
    neighbors.reshape(len(samples), -1, *targets.shape[2:]) - targets
  )
  distances = np.sqrt(np.square(differences).mean((2, 3, 4)))
  return distances.min(1) < _COPY_DISTANCE_RATIO * distances.max(1)


def _find_matches(
  queries: np.ndarray, batches: Iterable[tuple[np.ndarray, np.ndarray]]
) -> list[list[_Match]]:
  """Returns each query's nearest images in order, counting duplicates once."""
  size = min(queries.shape[1], _THUMBNAIL_SIZE)
  margin = round(_MAX_SHIFT_FRACTION * size)
  shifts = sorted(range(-margin, margin + 1), key=abs)
  alignments = [
    _Alignment(*values)
    for values in itertools.product((False, True), shifts, shifts)
  ]
  thumbnails = make_thumbnails(queries, size)
  views = np.stack([_crop_window(thumbnails, margin, x) for x in alignments], 1)
  matches: list[list[_Match]] = [[] for _ in queries]
  for images, labels in batches:
    targets = _crop_window(make_thumbnails(images, size), margin, alignments[0])
    # Squared distances [query, alignment, target], less the target's norm.
    squared = np.tensordot(views, -2 * targets, (2, 1))
    squared += np.square(views).sum(-1, keepdims=True)
    smallest = (squared.min(1) + np.square(targets).sum(-1)).clip(0)
    for index, row in enumerate(matches):
      distances = np.sqrt(smallest[index] / targets.shape[1])
      for column in np.argsort(distances):
        distance = float(distances[column])
        if len(row) == _NEIGHBOR_COUNT and distance >= row[-1].distance:
          break
        if any(abs(distance - match.distance) < 1e-3 for match in row):
          continue
        alignment = alignments[squared[index, :, column].argmin()]
        image = _align_image(images[column], alignment, len(images[0]) / size)
        match = _Match(distance, image, labels[column])
        bisect.insort(row, match, key=lambda match: match.distance)
        del row[_NEIGHBOR_COUNT:]
  return matches


def _crop_window(
  thumbnails: np.ndarray, margin: int, alignment: _Alignment
) -> np.ndarray:
  """Returns [N, D]: the part that `alignment` moves an image's center to."""
  if alignment.is_mirrored:
    thumbnails = thumbnails[:, :, ::-1]
  size = thumbnails.shape[1] - 2 * margin
  top, left = margin + alignment.down, margin + alignment.right
  window = thumbnails[:, top : top + size, left : left + size]
  # Centering keeps the squared norms small, and float32 accurate.
  return _average_pool(window, min(2, size)).reshape(len(window), -1) - 128


def _align_image(
  image: np.ndarray, alignment: _Alignment, scale: float
) -> np.ndarray:
  """Applies `alignment` to an image that is `scale` times its thumbnail."""
  indices = np.arange(len(image))
  for axis, shift in enumerate((alignment.down, alignment.right)):
    image = image.take(indices - round(shift * scale), axis, mode='clip')
  return image[:, ::-1] if alignment.is_mirrored else image


def _average_pool(images: np.ndarray, size: int) -> np.ndarray:
  """Averages `images` [N, S, S, C] over squares of `size` pixels."""
  end = images.shape[1] // size * size
  rows = np.mean([images[:, i:end:size] for i in range(size)], 0)
  return np.mean([rows[:, :, i:end:size] for i in range(size)], 0)
