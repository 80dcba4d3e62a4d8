"""Times the authors' NPZ or tar loader. Runs in their environment.

Prints images per second, after the batches that the workers prefetch.
"""

import itertools
import sys
import time

import torch


def main() -> None:
  repo, kind, path = sys.argv[1:4]
  workers, batch_size, batches, warm_up = map(int, sys.argv[4:])
  sys.path.insert(0, repo)
  import data

  torch.set_num_threads(workers)
  total = (warm_up + batches) * batch_size
  if kind == 'tar':
    loader = data.SimpleImageDataset(
      path, path, 2 * total, batch_size, batch_size, workers, random_crop=False
    ).train_dataloader
  else:
    tree = data.CachedTokensFolder(f'{path}/train')
    sampler = torch.utils.data.RandomSampler(tree, num_samples=2 * total)
    loader = torch.utils.data.DataLoader(
      tree, batch_size, sampler=sampler, num_workers=workers
    )
  stream = iter(loader)
  for _ in itertools.islice(stream, warm_up):
    pass
  start = time.perf_counter()
  count = sum(1 for _ in itertools.islice(stream, batches))
  print(count * batch_size / (time.perf_counter() - start))


if __name__ == '__main__':
  main()
