"""Classifies images by their likelihood, and scores how anomalous they are."""

import argparse

import official_bar
from official_bar.cli import options
from official_bar.utils import outputs
from official_bar.utils.errors import BarError


def add_arguments(parser: argparse.ArgumentParser) -> None:
  options.add_model(parser)
  options.add_adapters(parser)
  parser.add_argument(
    '--data', required=True, metavar='SOURCE', help='images, labeled or not'
  )
  parser.add_argument(
    '--split',
    choices=['all', 'train', 'validation'],
    default='all',
    help='the part of --data to classify (default: all)',
  )
  options.add_classes(parser, 'to choose from (default: all)')
  options.add_output(parser, 'FILE.csv')


def run(args: argparse.Namespace) -> None:
  if args.output.suffix.lower() != '.csv':
    raise BarError(f'--output must be a .csv file, not {args.output}.')
  outputs.check_output(
    args.output, is_directory=False, overwrite=args.overwrite
  )
  model = official_bar.load(args.model, adapters=args.adapters)
  classes = args.classes and model.parse_labels(
    options.split_class_arguments(model, args.classes)
  )

  from official_bar import data
  from official_bar.inference import classification

  source = data.open_source(args.data, args.split, needs_labels=False)
  summary = classification.write_predictions(
    model, source, args.output, classes, args.overwrite
  )
  print(f'Wrote {summary.image_count:,} predictions to {args.output}.')
  if not summary.labeled_count:
    return print("No image is labeled with one of the model's classes.")
  print(
    f'Accuracy: {summary.correct_count / summary.labeled_count:.1%} of the '
    f"{summary.labeled_count:,} images labeled with one of the model's classes."
  )
  if summary.suspects:
    print('The likeliest wrong labels:')
  for suspect in summary.suspects:
    print(
      f'  {suspect.image}: labeled {suspect.label}, but {suspect.class_name} '
      f'is likelier by {suspect.label_margin:.1f} nats'
    )
