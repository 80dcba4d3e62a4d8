"""Scores stored features with ADM's evaluator, for `benchmarks.metrics`.

Usage: adm_metrics.py GUIDED_DIFFUSION_CHECKOUT FEATURE_DIRECTORY
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

from benchmarks import harness


def main(repo: str, directory: str) -> None:
  sys.path.insert(0, str(Path(repo) / 'evaluations'))
  import evaluator as adm

  samples, reference = (
    np.load(Path(directory) / f'{name}.npy')
    for name in ('samples', 'reference')
  )
  # The constructor downloads Inception, of which the metrics need one matrix.
  evaluator = adm.Evaluator.__new__(adm.Evaluator)
  evaluator.sess = tf.Session(graph=tf.Graph())
  evaluator.softmax_batch_size = 512
  evaluator.manifold_estimator = adm.ManifoldEstimator(evaluator.sess)
  with evaluator.sess.graph.as_default():
    weights = np.load(Path(directory) / 'class_weights.npy')
    evaluator.softmax_input = tf.placeholder(tf.float32, [None, len(weights)])
    evaluator.softmax = tf.nn.softmax(evaluator.softmax_input @ weights)
  evaluator.manifold_estimator.warmup()

  def compute_frechet_distance() -> list[float]:
    sample_statistics, reference_statistics = map(
      evaluator.compute_statistics, (samples, reference)
    )
    return [sample_statistics.frechet_distance(reference_statistics)]

  values, seconds = [], []
  for stage in (
    compute_frechet_distance,
    lambda: [evaluator.compute_inception_score(samples)],
    lambda: evaluator.compute_prec_recall(reference, samples),
  ):
    start = time.perf_counter()
    values += map(float, stage())
    seconds.append(time.perf_counter() - start)
  peak = harness.get_peak_gigabytes()
  print(json.dumps({'values': values, 'seconds': seconds, 'peak': peak}))


if __name__ == '__main__':
  main(*sys.argv[1:])
