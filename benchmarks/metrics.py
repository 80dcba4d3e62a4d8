"""Compares our metrics with ADM's evaluator on the same feature vectors.

    python -m benchmarks.metrics --peer_repo=PATH/TO/guided-diffusion

Both sides score `--count` vectors against as many. Each has a fresh process,
with TensorFlow imported and all the cores. The status is 1 if their scores
disagree.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import (
  get_peak_gigabytes,
  print_header,
  print_row,
  run_in_subprocess,
)
from official_bar.evaluation import metrics, precision_recall

STAGES = ('Fréchet distance', 'Inception Score', 'precision and recall')
# ADM's float16 distances move a few vectors across the edge of a ball.
TOLERANCES = {
  'Fréchet distance': 1e-4,
  'Inception Score': 1e-4,
  'precision': 1e-2,
  'recall': 1e-2,
}


def write_features(directory: Path, count: int, width: int) -> None:
  """Writes two overlapping sets that, like `pool_3`, are small and positive."""
  rng = np.random.default_rng(0)
  mixing = rng.standard_normal((32, width), np.float32) / 10
  for name, shift, spread in ('samples', 0.15, 0.95), ('reference', 0.0, 1.0):
    latents = shift + spread * rng.standard_normal((count, 32), np.float32)
    noise = rng.standard_normal((count, width), np.float32) / 20
    np.save(directory / f'{name}.npy', np.maximum(latents @ mixing + noise, 0))
  weights = rng.standard_normal((width, 1008), np.float32) / 5
  np.save(directory / 'class_weights.npy', weights)


def run_our_metrics(directory: Path) -> dict[str, Any]:
  samples, reference = (
    np.load(directory / f'{name}.npy') for name in ('samples', 'reference')
  )
  weights = np.load(directory / 'class_weights.npy')

  def fit_gaussian(vectors: np.ndarray) -> metrics.Gaussian:
    moments = metrics.Moments()
    moments.add(vectors)
    return moments.fit_gaussian()

  values: list[float] = []
  seconds = []
  for stage in (
    lambda: [
      metrics.compute_frechet_distance(
        fit_gaussian(samples), fit_gaussian(reference)
      )
    ],
    lambda: [metrics.compute_inception_score(samples, weights)],
    lambda: precision_recall.compute_precision_recall(samples, reference),
  ):
    start = time.perf_counter()
    values += stage()
    seconds.append(time.perf_counter() - start)
  return {'values': values, 'seconds': seconds, 'peak': get_peak_gigabytes()}


def run_peer(args: argparse.Namespace, directory: Path) -> dict[str, Any]:
  script = '-m', 'benchmarks.peer.adm_metrics'
  command = [args.peer_python, *script, args.peer_repo, directory]
  return json.loads(subprocess.check_output(command).splitlines()[-1])


def get_costs(run: dict[str, Any]) -> dict[str, float]:
  return {
    **{f'{k}, s': v for k, v in zip(STAGES, run['seconds'], strict=True)},
    'total, s': sum(run['seconds']),
    'peak memory, GB': run['peak'],
  }


def main() -> int:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('--peer_repo', required=True)
  parser.add_argument('--peer_python', default=sys.executable)
  parser.add_argument('--count', type=int, default=50_000)
  parser.add_argument('--width', type=int, default=2048)
  args = parser.parse_args()

  with tempfile.TemporaryDirectory() as name:
    directory = Path(name)
    run_in_subprocess(write_features, directory, args.count, args.width)
    peer, our_run = (
      run_peer(args, directory),
      run_in_subprocess(run_our_metrics, directory),
    )

  print_header('score', 'ADM', 'ours', 'relative difference')
  agree = True
  for (score, tolerance), peer_value, our_value in zip(
    TOLERANCES.items(), peer['values'], our_run['values'], strict=True
  ):
    difference = abs(our_value - peer_value) / max(abs(peer_value), 1e-12)
    agree &= difference <= tolerance
    print_row(score, f'{peer_value:.6f}', f'{our_value:.6f}', difference)
  print_header('cost', 'ADM', 'ours', 'ratio')
  for cost, peer_value in get_costs(peer).items():
    print_row(
      cost,
      peer_value,
      get_costs(our_run)[cost],
      peer_value / get_costs(our_run)[cost],
    )
  return 0 if agree else 1


if __name__ == '__main__':
  sys.exit(main())
