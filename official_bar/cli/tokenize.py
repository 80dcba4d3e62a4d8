"""Encodes a source of images into a token cache to train from.

Repeat the command to finish a cache that was interrupted.
"""

import argparse
import functools

from official_bar.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
  options.add_model(parser)
  parser.add_argument(
    '--data',
    required=True,
    metavar='SOURCE',
    help='a directory, an archive or another data source; see `bar inspect`',
  )
  parser.add_argument(
    '--output',
    required=True,
    type=options.parse_path,
    metavar='DIR',
    help='the directory of the cache',
  )
  parser.add_argument(
    '--batch_size',
    type=options.parse_positive_integer,
    default=16,
    help='the number of images encoded at once (default: %(default)s)',
  )
  parser.add_argument(
    '--flip',
    action=argparse.BooleanOptionalAction,
    default=True,
    help='also tokenize mirror images, which random_flip needs (default: yes)',
  )
  parser.add_argument(
    '--shift',
    type=options.parse_positive_integer,
    default=0,
    metavar='PIXELS',
    help='also tokenize every shift up to this size, which random_shift needs; '
    'it multiplies the work by (2 * PIXELS + 1) ** 2',
  )
  parser.add_argument(
    '--captions',
    action='store_true',
    help='also store the captions; this can be added to a finished cache',
  )


def run(args: argparse.Namespace) -> None:
  from official_bar import data
  from official_bar.data.sources import scanner
  from official_bar.inference import model as model_lib
  from official_bar.utils import outputs

  outputs.check_not_input([args.output], data.list_input_paths(args.data))
  source = data.open_source(args.data, 'train', needs_captions=args.captions)
  model = model_lib.load(args.model)
  outputs.check_not_input([args.output], [model.directory.path])
  data.write_token_cache(
    source,
    args.output,
    encode=functools.partial(model.encode, batch_size=args.batch_size),
    image_size=model.image_size,
    fingerprint=model.directory.get_tokenizer_fingerprint(),
    batch_size=args.batch_size,
    flip=args.flip,
    shift=args.shift,
    channels=model.channels,
  )
  cache = scanner.open_store(str(args.output.absolute()))
  print(
    f'{args.output} holds the tokens of {len(cache.labels):,} images. To train '
    'from it, pass it as task.train_data.input_path.'
  )
