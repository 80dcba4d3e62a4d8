"""Shows how a data source is read: its layout, classes, captions and splits.

It lists the skipped files, and counts duplicate and transparent images.
"""

import argparse

from official_bar.cli import options
from official_bar.utils.errors import BarError

_MAX_CLASSES = 40
_EXAMPLES_PER_CLASS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
  parser.add_argument(
    'source', metavar='SOURCE', help='a data source, as --data takes it'
  )
  parser.add_argument(
    '--read_images',
    action=argparse.BooleanOptionalAction,
    default=True,
    help='read every file, to count duplicate, transparent and unreadable '
    'images; turn it off for a quick look at a large source (default: yes)',
  )
  parser.add_argument(
    '--captions',
    action='store_true',
    help='read the captions, and show the first one',
  )
  parser.add_argument(
    '--sheet',
    type=options.parse_path,
    metavar='FILE.png',
    help=f'save a row of examples for each of up to {_MAX_CLASSES} classes, '
    'cropped as the model would see them',
  )
  parser.add_argument(
    '--image_size',
    type=options.parse_positive_integer,
    help="the crop size for --sheet (default: the first image's, up to 256)",
  )
  parser.add_argument(
    '--overwrite', action='store_true', help='replace an existing sheet'
  )


def run(args: argparse.Namespace) -> None:
  from official_bar import data
  from official_bar.data import contact_sheet, source_audit
  from official_bar.data.sources import factory, scanner
  from official_bar.utils import image_io, outputs

  if not args.sheet and (args.image_size or args.overwrite):
    raise BarError('--image_size and --overwrite need --sheet.')
  if args.sheet and args.sheet.suffix.lower() != '.png':
    raise BarError(f'--sheet is {args.sheet}; expected a path ending in .png.')
  output_options = {
    'is_directory': False,
    'overwrite': args.overwrite,
    'inputs': data.list_input_paths(args.source),
  }
  if args.sheet:
    outputs.check_output(args.sheet, **output_options)
  store = scanner.open_store(args.source, needs_captions=args.captions)
  source = data.Source.from_store(args.source, store)
  summary = factory.describe_store(args.source, store, _MAX_CLASSES)
  print(*summary, sep='\n', flush=True)
  if args.read_images and not source.has_tokens:
    train, validation = factory.split_train_validation(source)
    lines = [factory.describe_splits(store, len(train), len(validation))]
    lines += source_audit.describe_content(store)
  else:
    held_out = factory.get_validation_mask(store)
    lines = [factory.describe_splits(store, (~held_out).sum(), held_out.sum())]
  if source.captions:
    lines.append(f'  First caption: {next(filter(None, source.captions))}')
  print(*lines, *store.report.format_warnings(), sep='\n')
  if args.sheet:
    with outputs.lock_output(args.sheet, **output_options):
      sheet = contact_sheet.build_contact_sheet(
        source, args.image_size, _MAX_CLASSES, _EXAMPLES_PER_CLASS
      )
      image_io.save_png(args.sheet, sheet)
    print(f'Wrote {args.sheet}.')
