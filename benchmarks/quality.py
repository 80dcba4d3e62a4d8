"""Measures the demo model's samples, fine-tuning, inpainting and quantization.

    python -m benchmarks.quality --demo=demo --output=quality --parts samples

`samples` scores 500 samples against 500 of Fashion-MNIST's test images. Spread
is the mean distance between two images of a class, over that of real images.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np

import official_bar
from benchmarks import harness
from official_bar import data
from official_bar.cli import main as cli
from official_bar.configs.parsing import schema
from official_bar.data import loader
from official_bar.evaluation import extractors, scores
from official_bar.utils import image_io
from official_bar.weights import checkpoints, model_directory
from tests import judge

_LABELS = np.arange(1000) % 10
_SCORED_COUNT = 500
_BOOT_LABEL = 9
_FINETUNE_OVERRIDES = (
  'task.train_data.random_flip=false',
  'trainer.preview_interval=null',
)


def _run_command(*arguments: object) -> None:
  if cli.main([str(argument) for argument in arguments]):
    raise SystemExit(1)


def measure_samples(
  args: argparse.Namespace, classifier: judge.DemoClassifier
) -> None:
  """Prints the scores of each model's samples, for each of `--seeds`."""
  extractor = extractors.load('dinov2')
  source = data.open_source('demo', 'validation')
  real, labels = next(
    loader.iterate_labeled_images(source, None, _SCORED_COUNT, _SCORED_COUNT)
  )
  reference = scores.measure(extractor, [real])
  real_diversity = judge.compute_class_diversity(real, labels)
  columns = 'FD-DINOv2', 'recall', 'spread', 'class accuracy, %', 'copies'
  harness.print_header('model', 'seed', *columns)
  for path in args.demo, *args.compare:
    model = official_bar.load(path)
    training_bits = {row.tobytes() for row in model.encode(classifier.images)}
    for seed in range(args.seeds):
      bits = model.sample_bits(labels, seed)
      images = model.decode(bits)
      result = scores.compare(scores.measure(extractor, [images]), reference)
      harness.print_row(
        path.name,
        seed,
        result['fd_dinov2'],
        result['recall'],
        judge.compute_class_diversity(images, labels) / real_diversity,
        classifier.compute_accuracy(images, labels),
        sum(row.tobytes() in training_bits for row in bits),
      )
  accuracy = classifier.compute_accuracy(real, labels)
  print(f'\nClass accuracy on the real images: {accuracy:.1f}%')


def measure_finetuning(
  args: argparse.Namespace, classifier: judge.DemoClassifier
) -> None:
  """Adds a class of 40 rotated boots, which are rotated back to be scored."""
  images, labels = judge.read_demo_split('validation')
  rotated_boots = np.rot90(images[labels == _BOOT_LABEL][:40], axes=(1, 2))
  boot_labels = np.full(200, _BOOT_LABEL)

  def score(samples: np.ndarray, classes: np.ndarray) -> tuple[float, float]:
    rows = np.isin(labels, classes)
    return (
      classifier.compute_accuracy(samples, classes),
      judge.compute_class_diversity(samples, classes)
      / judge.compute_class_diversity(images[rows], labels[rows]),
    )

  harness.print_header(
    'fine-tuning', 'old classes, %', 'spread', 'new class, %', 'spread'
  )
  base_samples = official_bar.load(args.demo).sample(_LABELS)
  harness.print_row('none', *score(base_samples, _LABELS))
  for name, overrides in {
    'all weights': [],
    'rank 16': ['task.rank=16'],
    'all weights, no replay': ['task.replay=0'],
  }.items():
    model = official_bar.finetune(
      args.demo,
      {'rotated': rotated_boots.copy()},
      args.output / name,
      settings=[*_FINETUNE_OVERRIDES, *overrides],
    )
    old = model.sample(_LABELS, batch_size=100)
    new = model.sample(['rotated'] * len(boot_labels), batch_size=100)
    harness.print_row(
      name, *score(old, _LABELS), *score(np.rot90(new, -1, (1, 2)), boot_labels)
    )


def measure_inpainting(
  args: argparse.Namespace, classifier: judge.DemoClassifier
) -> None:
  """Prints scores for four masks in both token orders, and saves grids."""
  model = official_bar.load(args.demo)
  images, labels = judge.read_demo_split('validation')
  regions = {
    'top half': np.s_[:14],
    'left half': np.s_[:, :14],
    'center': np.s_[7:21, 7:21],
    'bottom half': np.s_[14:],
  }
  shown = np.unique(labels, return_index=True)[1]
  harness.print_header(
    'mask', 'order', 'masked PSNR', 'class accuracy, %', 'distance'
  )
  for name, region in regions.items():
    mask = np.zeros(images.shape[1:3], bool)
    mask[region] = True
    rows = [images[shown], np.where(mask[..., None], 128, images[shown])]
    for order in 'kept_first', 'raster':
      results = model.inpaint(images, mask, labels, order=order)
      squared_error = np.mean((results / 255 - images / 255)[:, mask] ** 2)
      harness.print_row(
        name,
        order,
        float(-10 * np.log10(squared_error)),
        classifier.compute_accuracy(results, labels),
        classifier.compute_frechet_distance(results),
      )
      rows.append(results[shown])
    grid = image_io.make_grid(np.concatenate(rows), 10, model.class_names)
    image_io.save_png(args.output / f'{name}.png', grid)


def _compute_validation_loss(run_directory: Path, *overrides: str) -> float:
  _run_command(
    'train',
    '--mode=eval',
    f'--model_dir={run_directory}',
    f'--config_file={run_directory / "params.yaml"}',
    'runtime.enable_xla=false',
    *overrides,
  )
  return checkpoints.read_evaluations(run_directory)[-1]['loss']


def measure_quantization(
  args: argparse.Namespace, classifier: judge.DemoClassifier
) -> None:
  """Scores the int8 export, and simulated 8 and 4 bits with fine-tuning."""
  export_path = args.output / 'int8'
  _run_command(
    'export',
    '--format=litert',
    f'--model={args.demo}',
    f'--output={export_path}',
  )
  rows = {'int8 export': (export_path, '')}
  for bit_count in None, 8, 4:
    name = f'{bit_count} bits' if bit_count else 'float32'
    override = f'task.model.quantization.prec={bit_count or "null"}'
    run = shutil.copytree(args.demo, args.output / name)
    model = model_directory.ModelDirectory(run)
    values = {'generator': {'quantization': {'prec': bit_count}}}
    model_directory.write_config(
      model.path, schema.replace(model.config, values)
    )
    rows[name] = run, f'{_compute_validation_loss(run, override):.4f}'
    if bit_count != 8:  # float32 shows the effect of the added steps alone.
      run = args.output / f'{name}, fine-tuned'
      settings = [*_FINETUNE_OVERRIDES, override]
      official_bar.finetune(
        args.demo, 'demo', run, steps=400, settings=settings
      )
      rows[run.name] = run, f'{_compute_validation_loss(run):.4f}'

  harness.print_header(
    'generator', 'validation loss', 'class accuracy, %', 'distance'
  )
  for name, (path, loss) in rows.items():
    sampler = official_bar.load(path)
    samples = [sampler.sample(_LABELS, seed) for seed in range(args.seeds)]
    columns = (
      [classifier.compute_accuracy(images, _LABELS) for images in samples],
      [classifier.compute_frechet_distance(images) for images in samples],
    )
    harness.print_row(
      name,
      loss,
      *(f'{np.mean(x):.1f} ({min(x):.1f} to {max(x):.1f})' for x in columns),
    )


def main() -> None:
  parts = {
    'samples': measure_samples,
    'tuning': measure_finetuning,
    'inpainting': measure_inpainting,
    'quantization': measure_quantization,
  }
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('--demo', required=True, type=Path, help='from bar demo')
  parser.add_argument(
    '--compare',
    nargs='+',
    type=Path,
    default=[],
    help='further fits of the demo data, for the part `samples`',
  )
  parser.add_argument('--output', type=Path, default=Path('quality'))
  parser.add_argument('--parts', nargs='+', choices=parts, default=parts)
  parser.add_argument('--seeds', type=int, default=3, help='of sampling')
  args = parser.parse_args()
  classifier = judge.DemoClassifier()
  for name in args.parts:
    parts[name](args, classifier)


if __name__ == '__main__':
  main()
