"""Converts the authors' PyTorch weight files into a model directory."""

import argparse
from pathlib import Path

import official_bar
from official_bar.cli import options
from official_bar.utils import outputs
from official_bar.utils.errors import BarError

_PREVIEW_COUNT = 4
_TOKENIZER_OPTIONS = 'encoder_heads', 'decoder_heads', 'align_layer'


def add_arguments(parser: argparse.ArgumentParser) -> None:
  parser.add_argument('--generator', help='a .bin or .safetensors file')
  parser.add_argument('--config', help="the generator's YAML file")
  parser.add_argument(
    '--class_names',
    type=options.parse_path,
    help='a text file with one name on each line',
  )
  parser.add_argument('--tokenizer', help='a .bin or .safetensors file')
  for part in 'encoder', 'decoder':
    parser.add_argument(
      f'--{part}_heads',
      type=options.parse_positive_integer,
      help=f"attention heads of the tokenizer's {part}, unless it has the "
      'released width',
    )
  parser.add_argument(
    '--align_layer',
    type=int,
    help='the decoder block that was aligned with the teacher (default: 2)',
  )
  parser.add_argument(
    '--grid',
    action=argparse.BooleanOptionalAction,
    default=True,
    help='sample four images for the model card',
  )
  parser.add_argument(
    '--output', required=True, type=options.parse_path, help='a new directory'
  )


def _read_class_names(path: Path) -> list[str]:
  try:
    lines = path.read_text('utf-8-sig').splitlines()
  except UnicodeError as error:
    raise BarError(f'{path} is not UTF-8 text. Save it as UTF-8.') from error
  return [line.strip() for line in lines if line.strip()]


def run(args: argparse.Namespace) -> None:
  tokenizer_options = {
    name: getattr(args, name)
    for name in _TOKENIZER_OPTIONS
    if getattr(args, name) is not None
  }
  if not args.generator and not args.tokenizer:
    raise BarError('Pass --generator with --config, or --tokenizer, or all.')
  if bool(args.generator) != bool(args.config):
    raise BarError('--generator and --config must be passed together.')
  if args.class_names and not args.generator:
    raise BarError('--class_names needs --generator.')
  if tokenizer_options and not args.tokenizer:
    raise BarError(f'--{next(iter(tokenizer_options))} needs --tokenizer.')
  outputs.check_output(args.output, is_directory=True)
  class_names = args.class_names and _read_class_names(args.class_names)

  from official_bar.weights import state_dict_reader

  generator, tokenizer = (
    state_dict_reader.open_state_dict(path) if path else None
    for path in (args.generator, args.tokenizer)
  )

  from official_bar.weights import convert

  config = convert.build_model_config(
    args.config, class_names, tokenizer, **tokenizer_options
  )
  with outputs.create_output(args.output, is_directory=True) as staged:
    convert.write_model(staged, config, generator, tokenizer)
    convert.write_model_card(staged)
    if args.generator and args.tokenizer and args.grid:
      _add_preview(staged)
  print(f'Wrote {args.output}.')


def _add_preview(directory: Path) -> None:
  from official_bar.utils import image_io
  from official_bar.weights import model_card

  model = official_bar.load(directory, xla=False)
  names = model.class_names
  labels = [i * len(names) // _PREVIEW_COUNT for i in range(_PREVIEW_COUNT)]
  captions = [names[label] for label in labels]
  grid = image_io.make_grid(model.sample(labels), captions=captions)
  model_card.add_sample_grid(directory, grid)
