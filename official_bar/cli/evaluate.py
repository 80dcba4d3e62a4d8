"""Scores a model or a set of images against a reference."""

import argparse
import json
import logging

import official_bar
from official_bar.cli import options
from official_bar.utils.errors import BarError


def add_arguments(parser: argparse.ArgumentParser) -> None:
  parser.add_argument('--samples', help='a model, a data source or an .npz')
  parser.add_argument(
    '--reference',
    required=True,
    help="a data source, one of ADM's .npz files, or a saved reference",
  )
  parser.add_argument(
    '--extractor',
    default='inception',
    help='inception, dinov2, or the path of either (default: inception)',
  )
  parser.add_argument(
    '--num_images',
    type=options.parse_positive_integer,
    help='the number of samples (default: 50,000 from a model, otherwise all)',
  )
  parser.add_argument(
    '--num_reference',
    type=options.parse_positive_integer,
    help='the number of reference images (default: all)',
  )
  parser.add_argument(
    '--image_size',
    type=options.parse_positive_integer,
    help='the size to crop data sources to (default: that of the samples)',
  )
  parser.add_argument(
    '--save_reference',
    type=options.parse_path,
    metavar='FILE.npz',
    help="store the reference's features; --samples is then optional",
  )
  parser.add_argument(
    '--output',
    type=options.parse_path,
    help='a directory or a .json file (default: print the JSON)',
  )
  parser.add_argument(
    '--overwrite', action='store_true', help='replace an earlier output'
  )
  parser.add_argument(
    '--by_class', action='store_true', help='score each class too'
  )
  options.add_adapters(parser)
  group = parser.add_argument_group('when --samples is a model')
  options.add_classes(
    group, "to sample (default: the reference's, or else all)"
  )
  group.add_argument(
    '--prompt',
    dest='prompts',
    action='append',
    metavar='TEXT',
    help="may be repeated (default: the reference's captions)",
  )
  group.add_argument(
    '--negative_prompt',
    dest='negative_prompts',
    metavar='TEXT',
    help='the text that guidance steers away from',
  )
  options.add_sampling(group, 'or a list to sweep, such as 2,3,4')
  group.set_defaults(seed=None)  # To detect whether it was passed.


def run(args: argparse.Namespace) -> None:
  sweep_lists = args.guidance_scale or (), args.temperature or ()
  if any(len(set(values)) > 1 for values in sweep_lists) and not args.output:
    raise BarError('A sweep needs --output, for its table and plot.')

  from official_bar.evaluation import report

  result = official_bar.evaluate(**options.get_keyword_arguments(args))
  if args.output:
    print(report.format_tables(result))
  elif args.samples:
    logging.getLogger(__name__).info(report.format_tables(result))
    print(json.dumps(result, indent=2))
