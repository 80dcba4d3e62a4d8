"""Inpaints the masked part of an image, or outpaints past its edges."""

import argparse

from official_bar.cli import options
from official_bar.utils.errors import BarError, format_count

_SIDES = 'top', 'bottom', 'left', 'right'


def add_arguments(parser: argparse.ArgumentParser) -> None:
  options.add_model(parser)
  options.add_adapters(parser)
  parser.add_argument(
    '--image', required=True, help='an image file of any size and shape'
  )
  parser.add_argument(
    '--mask',
    help='an image that is white, or painted, where --image is regenerated '
    '(default: where --image is transparent)',
  )
  for side in _SIDES:
    parser.add_argument(
      f'--{side}',
      type=options.parse_positive_integer,
      help='pixels to outpaint on this side, instead of --mask',
    )
  options.add_classes(parser, 'to cycle through')
  options.add_conditioning(parser)
  parser.add_argument(
    '--num_images',
    type=options.parse_positive_integer,
    help='in total (default: one for each class or prompt)',
  )
  parser.add_argument(
    '--order',
    choices=['kept_first', 'raster'],
    default='kept_first',
    help='condition on all unmasked tokens (default), or only on earlier ones',
  )
  options.add_sampling(parser)
  options.add_output(parser, 'DIRECTORY, or a .png file: a grid for several')


def run(args: argparse.Namespace) -> None:
  margins = {side: vars(args)[side] for side in _SIDES if vars(args)[side]}
  if not (args.classes or args.no_class or args.prompts):
    raise BarError('Pass --classes, --prompt or --no_class.')
  if margins and args.mask:
    raise BarError(f'Pass --mask or --{min(margins)}, not both.')

  from official_bar.inference import image_writer

  image_writer.check_output(
    args.output, args.overwrite, [args.image, args.mask]
  )
  model = options.load_model(args)
  conditions = options.parse_conditions(model, args)
  count = args.num_images or len(conditions)
  fraction = image_writer.write_inpaintings(
    model.for_job(count),
    args.output,
    args.image,
    args.mask,
    margins=margins,
    order=args.order,
    **options.build_job_arguments(conditions, count, args),
  )
  print(f'The mask selects {100 * fraction:.3g}% of the image.')
  print(f'Wrote {format_count(count, "image")} to {args.output}.')
