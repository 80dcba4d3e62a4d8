"""Trains a copy of a model to sample without guidance, in fewer rounds.

Repeat the command to resume it, or with a larger --minutes to train for longer.
"""

import argparse
import shlex

import official_bar
from official_bar.cli import fit, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
  options.add_model(parser)
  fit.add_output(parser)
  parser.add_argument(
    '--data', help="images of the model's classes (default: its own samples)"
  )
  parser.add_argument(
    '--minutes',
    type=float,
    help='the time budget (default: 5, or 120 from 50M parameters)',
  )
  options.add_rank(parser)
  fit.add_captions(parser)
  options.add_settings(parser)


def run(args: argparse.Namespace) -> None:
  official_bar.distill(**options.get_keyword_arguments(args))
  path = shlex.quote(str(args.output))
  print(
    f'The model is {path}. Try: bar sample --model={path} --output=grid.png'
  )
