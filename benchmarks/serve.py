"""Times `bar serve` against calls in Python, and tracks its memory.

python -m benchmarks.serve MODEL [--requests=2000]
"""

import argparse
import math
import re
import subprocess
import sys
import time
import timeit
from concurrent import futures

import psutil
import requests

import official_bar
from benchmarks import harness

_CLIENT_COUNT = 16


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('model')
  parser.add_argument(
    '--turns', type=int, default=3, help='timed requests of each client'
  )
  parser.add_argument(
    '--requests', type=int, default=0, help='further requests, to track memory'
  )
  args = parser.parse_args()
  command = [sys.executable, '-m', 'official_bar', 'serve', '--api_only']
  with subprocess.Popen(
    [*command, '--port=0', f'--model={args.model}'],
    stdout=subprocess.PIPE,
    stderr=subprocess.DEVNULL,
    text=True,
  ) as server:
    try:
      assert server.stdout is not None
      [url] = re.findall(r'http://\S+', server.stdout.readline())
      print_measurements(args, url, psutil.Process(server.pid))
    finally:
      server.terminate()


def time_clients(url: str, labels: list[int], turn_count: int) -> float:
  """Returns the seconds per turn, with one concurrent client for each label."""

  def run_client(label: int) -> None:
    for seed in range(turn_count):
      body = {'classes': [label], 'seed': seed}
      requests.post(f'{url}/api/draw', json=body).raise_for_status()

  start_time = time.perf_counter()
  with futures.ThreadPoolExecutor(len(labels)) as pool:
    list(pool.map(run_client, labels))
  return (time.perf_counter() - start_time) / turn_count


def print_measurements(
  args: argparse.Namespace, url: str, server: psutil.Process
) -> None:
  model = official_bar.load(args.model).for_job(0)  # As the server does.
  labels = [i % len(model.class_names) for i in range(_CLIENT_COUNT)]

  def time_library(labels: list[int]) -> float:
    return min(timeit.repeat(lambda: model.sample(labels), number=1, repeat=3))

  harness.print_header('clients', 'in Python, s', 'served, s', 'throughput')
  for count in 1, _CLIENT_COUNT:
    direct = time_library(labels[:count])
    served = time_clients(url, labels[:count], args.turns)
    harness.print_row(count, direct, served, f'{direct / served:.0%}')
  if args.requests:
    harness.print_header('requests', 'resident MB')
    for quarter in range(1, 5):
      time_clients(url, labels, math.ceil(args.requests / (4 * _CLIENT_COUNT)))
      megabytes = server.memory_info().rss // 10**6
      harness.print_row(quarter * args.requests // 4, megabytes)


if __name__ == '__main__':
  main()
