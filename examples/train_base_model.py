"""Trains the pretrained base of `bar fit` on public domain clip art.

    apt-get install openclipart-png
    python examples/train_base_model.py /usr/share/openclipart/png run

It takes about 45 minutes on two cores, and writes `run/base_model`, which the
package includes as `official_bar/weights/base_model`.
"""

import argparse
import collections
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import official_bar
from official_bar.weights import model_card, model_directory, provenance

_SIZE = 32
_WORKING_SIZE = 4 * _SIZE
_MAX_SOURCE_PIXELS = 2 * 10**6
# One directory has 1,378 nearly equal stars.
_MAX_IMAGES_PER_DIRECTORY = 250
_MIN_CATEGORY_SIZE = 100
_TERMS = 'The base model learned from Open Clip Art, which is public domain.'
# How often each drawing is rendered in each style.
_STYLES = {'transparent': 3, 'gray': 2, 'opaque': 1}
_OVERRIDES = (
  'task.train_data.random_flip=true',
  'tokenizer.task.model.encoder.width=64',
  'tokenizer.task.model.encoder.mlp_width=192',
  'tokenizer.task.model.decoder.width=64',
  'tokenizer.task.model.decoder.mlp_width=192',
  'tokenizer.task.model.encoder.num_layers=1',
  'tokenizer.task.model.decoder.num_layers=2',
  'tokenizer.task.train_data.global_batch_size=32',
  'tokenizer.trainer.optimizer_config.learning_rate.base_rate=0.008',
  'tokenizer.trainer.optimizer_config.learning_rate.end_rate=0.008',
  'tokenizer.trainer.train_steps=7000',
  'generator.task.model.width=80',
  'generator.task.model.num_layers=3',
  'generator.task.model.head.width=80',
  'generator.task.train_data.global_batch_size=32',
  'generator.trainer.optimizer_config.learning_rate.base_rate=0.006',
  'generator.trainer.optimizer_config.learning_rate.end_rate=0.006',
  'generator.trainer.train_steps=18000',
)
# A second, shorter fit makes the tokenizer robust, and adapts the generator.
_BIT_NOISE_OVERRIDES = (
  'task.train_data.random_flip=true',
  'task.train_data.global_batch_size=32',
  'trainer.optimizer_config.learning_rate.base_rate=0.004',
  'trainer.optimizer_config.learning_rate.end_rate=0.004',
  'tokenizer.task.bit_noise=0.14',
  'tokenizer.trainer.train_steps=4500',
  'generator.trainer.train_steps=2000',
)


def iterate_drawings(root: Path) -> Iterator[tuple[str, Image.Image]]:
  """Yields each drawing's category, and its visible part as an RGBA image."""
  counts: collections.Counter[Path] = collections.Counter()
  for path in sorted(root.rglob('*.png')):
    counts[path.parent] += 1
    if path.is_symlink() or counts[path.parent] > _MAX_IMAGES_PER_DIRECTORY:
      continue
    try:
      source = Image.open(path)
    except Image.DecompressionBombError:
      continue
    with source:
      if source.width * source.height > _MAX_SOURCE_PIXELS:
        continue
      image = source.convert('RGBA')
    if box := image.getbbox():
      image = image.crop(box)
      image.thumbnail((_WORKING_SIZE, _WORKING_SIZE))
      yield path.relative_to(root).parts[0], image


def render_drawing(
  drawing: Image.Image, style: str, rng: np.random.Generator
) -> np.ndarray:
  """Returns uint8 [32, 32, 4]: `drawing` in random colors, at a random scale.

  The styles stand for icons, for grayscale scans and for cropped pictures.
  """
  channels = drawing.split()
  order = rng.permutation(3) if rng.random() < 0.5 else range(3)
  image = Image.merge('RGBA', [*(channels[i] for i in order), channels[3]])
  zoom = rng.uniform(1, 2.5) if style == 'opaque' else rng.uniform(0.8, 1)
  side = max(image.size) / zoom
  left, top = ((size - side) / 2 for size in image.size)
  image = image.crop(tuple(map(round, (left, top, left + side, top + side))))
  image = image.resize((_SIZE, _SIZE), Image.Resampling.LANCZOS)
  if style == 'transparent':
    return np.asarray(image)
  color, alpha = np.split(np.asarray(image) / 255, [3], -1)
  background = rng.random(3)
  if style == 'gray':
    color, background = color.mean(-1, keepdims=True), 0
    if (color * alpha).sum() < 0.4 * alpha.sum():  # Too dark on black.
      color = 1 - color
  grain = rng.normal(0, rng.uniform(0, 0.04), alpha.shape)
  color = alpha * (color + grain) + (1 - alpha) * background
  pixels = np.ones([_SIZE, _SIZE, 4])
  pixels[..., :3] = color.clip(0, 1)
  return (255 * pixels).round().astype(np.uint8)


def build_dataset(root: Path) -> dict[str, list[np.ndarray]]:
  """Returns the images of each class, which is a category in one style."""
  rng = np.random.default_rng(0)
  drawings = list(iterate_drawings(root))
  category_sizes = collections.Counter(category for category, _ in drawings)
  dataset = collections.defaultdict(list)
  for category, drawing in drawings:
    if category_sizes[category] < _MIN_CATEGORY_SIZE:
      category = 'unsorted'
    for style, count in _STYLES.items():
      dataset[f'{category}, {style}'] += [
        render_drawing(drawing, style, rng) for _ in range(count)
      ]
  return dataset


def write_base(model: model_directory.ModelDirectory, path: Path) -> None:
  """Copies `model` to `path`, with the terms of its training images."""
  path.mkdir(exist_ok=True)
  for part in model_directory.PARTS:
    model.copy_weights(part, path)
  model_directory.write_config(path, model.config)
  model_card.write_model_card(
    path,
    provenance.Provenance(records=model.provenance.records, terms=[_TERMS]),
  )


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('clip_art', type=Path, help="Open Clip Art's PNG files")
  parser.add_argument('output', type=Path, help='the run directory')
  parser.add_argument('overrides', nargs='*', metavar='KEY=VALUE')
  args = parser.parse_args()
  warnings.simplefilter('ignore', Image.DecompressionBombWarning)
  dataset = build_dataset(args.clip_art)
  official_bar.fit(
    dataset,
    args.output / 'first',
    image_size=_SIZE,
    minutes=45,
    pretrained=False,
    settings=[*_OVERRIDES, *args.overrides],
  )
  model = official_bar.fit(
    dataset,
    args.output / 'second',
    init=args.output / 'first',
    settings=[*_BIT_NOISE_OVERRIDES, *args.overrides],
  )
  write_base(model.directory, args.output / 'base_model')


if __name__ == '__main__':
  main()
