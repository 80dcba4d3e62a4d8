"""Measures classification and anomaly detection on the demo's held-out images.

python -m benchmarks.likelihood --model=demo
"""

import argparse
import time

import numpy as np
import scipy.stats

import official_bar
from official_bar import data
from official_bar.data import loader


def compute_auroc(normal: np.ndarray, anomalous: np.ndarray) -> float:
  """Returns how often a score of `anomalous` exceeds one of `normal`."""
  wins = scipy.stats.mannwhitneyu(anomalous, normal).statistic
  return wins / (len(normal) * len(anomalous))


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('--model', required=True, help='a model of `bar demo`')
  parser.add_argument(
    '--num_anomalies', type=int, default=100, help='images of each kind'
  )
  args = parser.parse_args()
  model = official_bar.load(args.model)
  source = data.open_source('demo', 'validation')
  [(images, labels)] = loader.iterate_labeled_images(
    source, model.image_size, len(source)
  )

  start_time = time.process_time()
  result = model.likelihood.classify(images)
  seconds = (time.process_time() - start_time) / len(images)
  expected = model.parse_labels(source.class_names)[labels]
  accuracy = np.mean(result.labels == expected)
  print(f'Accuracy on {len(images)} images: {accuracy:.1%}')
  print(f'CPU time: {seconds:.3f} s per image')

  rng = np.random.default_rng(0)
  subset = rng.choice(images, args.num_anomalies, replace=False)
  anomalies = {
    'inverted': 255 - subset,
    'black': np.zeros_like(subset[:1]),
    'noise': rng.integers(256, size=subset.shape[:3], dtype=np.uint8),
    'upside-down': subset[:, ::-1],
  }
  for name, batch in anomalies.items():
    anomalous = model.likelihood.classify(batch)
    corrected = compute_auroc(result.anomaly_scores, anomalous.anomaly_scores)
    raw = compute_auroc(-result.log_probs.max(1), -anomalous.log_probs.max(1))
    print(f'AUROC, {name}: {corrected:.3f} (likelihood alone: {raw:.3f})')


if __name__ == '__main__':
  main()
