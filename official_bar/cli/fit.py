"""Trains a tokenizer and a generator on your images.

Repeat the command to resume it, or with a larger --minutes to train for
longer. Overrides of the trainer, the runtime and the data apply to both
stages, and others to the generator. The prefix `tokenizer.` or `generator.`
selects a stage.
"""

import argparse
import os
import sys

import official_bar
from official_bar.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
  parser.add_argument(
    '--data',
    required=True,
    help='a directory with a subdirectory for each class, or another source; '
    'append ::square=pad to pad the images and not crop them',
  )
  add_output(parser)
  parser.add_argument(
    '--image_size',
    type=options.parse_positive_integer,
    help="in pixels (default: the images' size, as far as the time allows)",
  )
  parser.add_argument(
    '--minutes',
    type=float,
    help='the time budget (default: from 10 to 480, by the number of images)',
  )
  group = parser.add_mutually_exclusive_group()
  group.add_argument(
    '--init',
    metavar='MODEL',
    help='an earlier fit to start from (default: the included base model, '
    'where it suits the images and the time)',
  )
  group.add_argument(
    '--no-pretrained',
    dest='pretrained',
    action='store_false',
    help='start from random weights',
  )
  add_background(parser, 'keep transparency, in an RGBA model')
  add_captions(parser)
  options.add_settings(parser)


def add_output(parser: argparse.ArgumentParser) -> None:
  """Adds the `--output` option of a recipe."""
  parser.add_argument(
    '--output',
    required=True,
    type=options.parse_path,
    help='a new directory, or a run to resume',
  )


def add_background(parser: argparse.ArgumentParser, default: str) -> None:
  """Adds `--background`. `default` describes what happens without it."""
  parser.add_argument(
    '--background',
    metavar='COLOR',
    help='composite transparent images over this color, such as white or '
    f"'#202020' (default: {default})",
  )


def add_captions(parser: argparse.ArgumentParser) -> None:
  """Adds the two options that set the `captions` argument of a recipe."""
  group = parser.add_mutually_exclusive_group()
  group.add_argument(
    '--captions',
    action='store_true',
    help="train on the data's captions, so that the model takes text prompts",
  )
  group.add_argument(
    '--filename_captions',
    dest='captions',
    action='store_const',
    const='filenames',
    help='like --captions, with the file name of each image as its caption',
  )


def enable_onednn() -> None:
  """Selects oneDNN's CPU kernels, which train small models faster.

  TensorFlow enables them by default only on some processors, and reads the
  variable when it is imported.
  """
  if 'tensorflow' not in sys.modules:
    os.environ.setdefault('TF_ENABLE_ONEDNN_OPTS', '1')


def run(args: argparse.Namespace) -> None:
  enable_onednn()
  official_bar.fit(**options.get_keyword_arguments(args))
  print((args.output / 'report.txt').read_text('utf-8'), end='')
