"""Measures how well a model from `bar fit --captions` follows prompts.

    python -m benchmarks.text shapes --work_dir=runs/shapes --minutes=5
    python -m benchmarks.text names --work_dir=runs/emoji --minutes=10 \
      --data=EMOJI [KEY=VALUE ...]

`shapes` trains on synthetic images with captions such as "a red triangle", and
classifies the samples by their pixels. Four combinations are never trained on.

`names` trains on a directory of PNG images, whose file names are the captions,
and holds out a tenth. Its score is the fraction of pairs in which a held-out
image is nearer to a sample of its own prompt than to a sample of another
held-out prompt. A model that ignores prompts scores 50%.

Neither uses classes. Each writes a grid of samples to `prompts.png`.
"""

import argparse
import itertools
import shutil
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy.spatial import distance

import official_bar
from benchmarks.harness import print_header, print_row
from official_bar.data import image_arrays
from official_bar.utils import image_io

IMAGE_SIZE = 32
COLORS = {
  'red': (220, 30, 30),
  'green': (30, 170, 50),
  'blue': (40, 70, 220),
  'yellow': (240, 210, 20),
  'purple': (150, 40, 180),
  'black': (20, 20, 20),
}
SHAPES = 'circle', 'square', 'triangle', 'cross'
UNSEEN = list(zip(COLORS, SHAPES, strict=False))
_IMAGES_PER_COMBINATION = 100
_SAMPLES_PER_PROMPT = 16
_SUPERSAMPLING = 4
_MIN_IOU = 0.75  # A sample that matches no shape this well is wrong.


def render_mask(shape: str, box: tuple[float, ...]) -> np.ndarray:
  """Returns the coverage [S, S] of `shape` in `box`: x, y, width and height."""
  x, y, width, height = (_SUPERSAMPLING * value for value in box)
  right, bottom = x + width - 1, y + height - 1
  image = Image.new('L', [_SUPERSAMPLING * IMAGE_SIZE] * 2)
  canvas = ImageDraw.Draw(image)
  if shape == 'circle':
    canvas.ellipse([x, y, right, bottom], 255)
  elif shape == 'square':
    canvas.rectangle([x, y, right, bottom], 255)
  elif shape == 'triangle':
    canvas.polygon([(x, bottom), (right, bottom), ((x + right) / 2, y)], 255)
  else:
    canvas.rectangle([x + width / 3, y, right - width / 3, bottom], 255)
    canvas.rectangle([x, y + height / 3, right, bottom - height / 3], 255)
  return np.asarray(image.reduce(_SUPERSAMPLING)) / 255


def render_shape(
  color: str, shape: str, rng: np.random.Generator
) -> np.ndarray:
  """Returns a uint8 image of a shape on white, of random size and position."""
  size = rng.uniform(16, 26)
  x, y = rng.uniform(1, IMAGE_SIZE - 1 - size, 2)
  mask = render_mask(shape, (x, y, size, size))[..., None]
  return np.round(mask * COLORS[color] + (1 - mask) * 255).astype(np.uint8)


def classify_shape(image: np.ndarray) -> tuple[str | None, str | None]:
  """Returns the color and the shape of `image`; None is unrecognizable."""
  contrast = (255 - image.astype(float)).max(-1)
  mask = contrast > max(contrast.max() / 2, 64)
  if mask.sum() < 32:
    return None, None
  median = np.median(image[mask], 0)
  color = min(COLORS, key=lambda name: np.linalg.norm(median - COLORS[name]))
  rows, columns = np.nonzero(mask)
  box = columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1
  ious = {}
  for shape in SHAPES:
    template = render_mask(shape, box) > 0.5
    ious[shape] = (template & mask).sum() / (template | mask).sum()
  shape = max(ious, key=ious.__getitem__)
  return color, shape if ious[shape] >= _MIN_IOU else None


def fit_captions(args: argparse.Namespace) -> official_bar.Model:
  """Fits the captioned images in `work_dir/data`, or opens the finished fit."""
  start_time = time.process_time()
  model = official_bar.fit(
    args.work_dir / 'data',
    args.work_dir / 'run',
    image_size=IMAGE_SIZE,
    minutes=args.minutes,
    pretrained=False,
    captions=True,
    settings=args.overrides,
  )
  print(f'The fit took {(time.process_time() - start_time) / 60:.1f} CPU min.')
  return model


def measure_shapes(args: argparse.Namespace) -> None:
  """Prints the accuracy of samples for seen and for unseen combinations."""
  rng, directory = np.random.default_rng(0), args.work_dir / 'data'
  combinations = list(itertools.product(COLORS, SHAPES))
  seen = [pair for pair in combinations if pair not in UNSEEN]
  if not directory.exists():
    directory.mkdir(parents=True)
    for index, pair in enumerate(seen * _IMAGES_PER_COMBINATION):
      Image.fromarray(render_shape(*pair, rng)).save(directory / f'{index}.png')
      (directory / f'{index}.txt').write_text('a {} {}'.format(*pair))
  model = fit_captions(args)

  def sample(pairs: list[tuple[str, str]]) -> np.ndarray:
    return model.sample(prompts=['a {} {}'.format(*pair) for pair in pairs])

  def render(pairs: list[tuple[str, str]]) -> list[np.ndarray]:
    return [render_shape(*pair, rng) for pair in pairs]

  print_header('images', 'count', 'color', 'shape', 'both')
  for name, pairs, generate in (
    ('real', combinations * _SAMPLES_PER_PROMPT, render),
    ('seen', seen * _SAMPLES_PER_PROMPT, sample),
    ('unseen', UNSEEN * 4 * _SAMPLES_PER_PROMPT, sample),
  ):
    is_correct = np.array([*map(classify_shape, generate(pairs))]) == pairs
    print_row(name, len(pairs), *is_correct.mean(0), is_correct.all(1).mean())
  shown = seen[2::5] + UNSEEN
  captions = [' '.join(pair) + '*' * (pair in UNSEEN) for pair in shown]
  grid = image_io.make_grid(sample(shown * 3), len(shown), captions)
  Image.fromarray(grid).save(args.work_dir / 'prompts.png')


def measure_names(args: argparse.Namespace) -> None:
  """Prints how well samples of held-out prompts match their images."""
  paths = sorted(args.data.rglob('*.png'))
  paths = [paths[i] for i in np.random.default_rng(0).permutation(len(paths))]
  captions = [path.stem.replace('_', ' ') for path in paths]
  count, directory = len(paths) // 10, args.work_dir / 'data'
  if not directory.exists():
    directory.mkdir(parents=True)
    for index in range(count, len(paths)):
      shutil.copy(paths[index], directory / f'{index}.png')
      (directory / f'{index}.txt').write_text(captions[index])
  model = fit_captions(args)
  size, prompts = [IMAGE_SIZE] * 2, captions[:count]
  real = np.stack(
    [Image.open(path).convert('RGBA').resize(size) for path in paths[:count]]
  )

  def to_vectors(images: np.ndarray) -> np.ndarray:
    return image_arrays.composite_pixels(images).reshape(count, -1) / 255

  samples = [model.sample(prompts=prompts, seed=seed) for seed in range(3)]
  print_header(
    'seed', 'prompts', 'RMS, matched', 'RMS, shuffled', 'matched is nearer'
  )
  is_other = ~np.eye(count, dtype=bool)
  for seed, images in enumerate(samples):
    distances = distance.cdist(to_vectors(real), to_vectors(images))
    distances /= np.sqrt(3) * IMAGE_SIZE
    matched = np.diag(distances)[:, None]
    is_nearer = matched < distances
    means = (
      matched.mean(),
      distances[is_other].mean(),
      is_nearer[is_other].mean(),
    )
    print_row(seed, count, *means)
  rows = [image_arrays.composite_pixels(x[:8]) for x in (real, *samples)]
  grid = image_io.make_grid(np.concatenate(rows), 8, prompts[:8])
  Image.fromarray(grid).save(args.work_dir / 'prompts.png')


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('task', choices=['shapes', 'names'])
  parser.add_argument('--work_dir', required=True, type=Path)
  parser.add_argument('--data', type=Path, help='the images of `names`')
  parser.add_argument('--minutes', type=float, default=5)
  parser.add_argument('overrides', nargs='*', metavar='KEY=VALUE')
  args = parser.parse_intermixed_args()
  if (args.task == 'names') != bool(args.data):
    parser.error('--data is required for `names`, and only for it.')
  (measure_names if args.data else measure_shapes)(args)


if __name__ == '__main__':
  main()
