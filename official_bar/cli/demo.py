"""Runs `bar fit` on a part of Fashion-MNIST, and exports the model."""

import argparse
from pathlib import Path

import official_bar
from official_bar.cli import fit, options

_MINUTES = 4.7


def add_arguments(parser: argparse.ArgumentParser) -> None:
  parser.add_argument(
    '--output',
    type=options.parse_path,
    default='demo',
    help='a new directory, or a run to resume (default: demo)',
  )
  parser.add_argument(
    '--steps',
    type=options.parse_positive_integer,
    help='stop each stage after this many steps, for a quick trial',
  )


def run(args: argparse.Namespace) -> None:
  # Every shoe in this data points the same way.
  overrides = {'task.train_data.random_flip': False}
  if args.steps:
    overrides['trainer.early_stop_steps'] = args.steps
  fit.enable_onednn()
  official_bar.fit('demo', args.output, minutes=_MINUTES, settings=overrides)
  export_path = _ensure_export(args.output)
  print(
    f'{(args.output / "report.txt").read_text("utf-8")}'
    '  bar fit --data=YOUR_DIRECTORY --output=mine\n'
    f'The SavedModel is {export_path}.'
  )


def _ensure_export(run_directory: Path) -> Path:
  """Returns a SavedModel of the run's weights, in a new version if needed."""
  from official_bar.export import saved_model
  from official_bar.weights import model_directory

  model = model_directory.ModelDirectory(run_directory)
  weights_path = model_directory.get_weights_path(model.path, 'generator')
  root = run_directory / 'saved_model'
  version = max(
    (int(path.name) for path in root.glob('*') if path.name.isdecimal()),
    default=0,
  )
  if not version or (
    (root / str(version)).stat().st_mtime < weights_path.stat().st_mtime
  ):
    version += 1
    saved_model.export_saved_model(model, root, version, xla=False)
  return root / str(version)
