"""Fine-tunes a model on your images, with any number of classes.

Repeat the command to resume it, or with more --steps to train for longer.
"""

import argparse
import shlex

import official_bar
from official_bar.cli import fit, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
  options.add_model(parser)
  parser.add_argument(
    '--data',
    required=True,
    help='a directory with a subdirectory for each class, or another source',
  )
  fit.add_output(parser)
  parser.add_argument(
    '--steps',
    type=options.parse_positive_integer,
    help='the number of updates (default: 50 epochs, within 300 to 20,000 '
    "steps, and twice as many to replay the model's classes)",
  )
  options.add_rank(parser)
  parser.add_argument(
    '--drop_classes',
    action='store_true',
    help="keep only the data's classes, and not the model's too",
  )
  parser.add_argument(
    '--train_blocks',
    type=options.parse_positive_integer,
    help='train only the class embeddings and this many of the last blocks, '
    'which takes far less memory (default: train every weight)',
  )
  parser.add_argument(
    '--check_tokenizer',
    action=argparse.BooleanOptionalAction,
    default=True,
    help='exit if the tokenizer reconstructs the images poorly',
  )
  fit.add_background(parser, 'white, unless the model is RGBA')
  fit.add_captions(parser)
  options.add_settings(parser)


def run(args: argparse.Namespace) -> None:
  model = official_bar.finetune(**options.get_keyword_arguments(args))
  subject = f'--classes={shlex.quote(model.class_names[-1])}'
  print(
    f'The model is {args.output}. Try: bar sample '
    f'--model={shlex.quote(str(args.output))} '
    f'{"--prompt=TEXT" if args.captions else subject} --num_images=10 '
    '--output=grid.png'
  )
