"""Scores small models side by side, and times them from label to pixels.

    python -m benchmarks.scores --data=demo demo demo:bfloat16 student

FD-DINOv2, KID and recall are against as many held-out images, or training ones
where too few are held out. Spread is the mean distance between two images of a
class, over that of real ones. The demo's classes are judged by a classifier,
and others by the nearest training image.
"""

import argparse
import functools
import timeit

import numpy as np

import official_bar
from benchmarks import harness
from official_bar import data
from official_bar.data import loader
from official_bar.evaluation import extractors, pixel_similarity, scores
from tests import judge


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('models', nargs='+', metavar='MODEL[:DTYPE]')
  parser.add_argument('--data', required=True)
  parser.add_argument('--count', type=int, default=500)
  parser.add_argument('--seed', type=int, default=0)
  args = parser.parse_args()
  train, held_out = data.open_splits(args.data, '')
  source = held_out if len(held_out) >= args.count else train
  size = official_bar.load(args.models[0].partition(':')[0]).image_size
  real, classes = next(
    loader.iterate_labeled_images(source, size, args.count, args.count)
  )
  extractor = extractors.load('dinov2')
  reference = scores.measure(extractor, [real])

  def compute_neighbor_accuracy(
    images: np.ndarray, labels: np.ndarray
  ) -> float:
    neighbors = pixel_similarity.find_nearest_neighbors(
      images, loader.iterate_labeled_images(train, size, 512)
    )
    return 100 * float(np.mean(neighbors.labels == labels))

  accuracy = (
    judge.DemoClassifier().compute_accuracy
    if args.data == 'demo'
    else compute_neighbor_accuracy
  )
  harness.print_header(
    'model', 'FD', 'KID', 'recall', 'spread', 'class, %', 'images/s'
  )
  for spec in args.models:
    name, _, dtype = spec.partition(':')
    model = official_bar.load(name, dtype=dtype or None)
    sample = functools.partial(model.sample, classes, args.seed)
    images, seconds = sample(), min(timeit.repeat(sample, number=1, repeat=2))
    results = scores.compare(scores.measure(extractor, [images]), reference)
    harness.print_row(
      spec,
      *(results[key] for key in ('fd_dinov2', 'kid_dinov2', 'recall')),
      judge.compute_class_diversity(images, classes)
      / judge.compute_class_diversity(real, classes),
      accuracy(images, classes),
      round(len(images) / seconds),
    )


if __name__ == '__main__':
  main()
