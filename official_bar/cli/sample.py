"""Samples images into a directory, a .png grid, a .gif or an ADM .npz file."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from official_bar.cli import options
from official_bar.utils.errors import BarError, format_count

if TYPE_CHECKING:
  from official_bar.inference import model as model_lib

_DEFAULT_CLASS_COUNT = 10
_DEFAULT_NPZ_IMAGE_COUNT = 50_000
_DEFAULT_FRAME_COUNT = 16
# The options that each kind of output cannot use, by their `args` attribute.
_UNUSED_OPTIONS = {
  'an .npz file': 'images blend no_class prompts negative_prompt num_frames',
  'an interpolation (.gif)': 'num_images strength',
  'a sheet of several settings': 'num_images images num_frames',
  'an output that is not a .gif': 'num_frames',
}
_FLAGS = {'images': 'image', 'prompts': 'prompt'}

Conditions = Sequence[tuple[Any, str | None]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
  options.add_model(parser)
  options.add_adapters(parser)
  options.add_classes(parser, 'to cycle through (default: all)')
  parser.add_argument(
    '--num_images',
    type=options.parse_positive_integer,
    help='in total (default: one for each class or prompt, up to 10 if none is '
    'named; 50,000 for .npz)',
  )
  options.add_conditioning(parser)
  parser.add_argument(
    '--image',
    dest='images',
    action='append',
    type=options.parse_path,
    metavar='FILE',
    help='sample variations of this image; give two for a .gif between them',
  )
  parser.add_argument(
    '--strength',
    type=float,
    help="the fraction of --image's tokens that is resampled (default: 0.5)",
  )
  parser.add_argument(
    '--num_frames',
    type=options.parse_positive_integer,
    help='of a .gif that interpolates between two classes, prompts or images '
    f'(default: {_DEFAULT_FRAME_COUNT})',
  )
  options.add_sampling(parser, 'a list makes a sheet of one class')
  options.add_output(parser, 'DIRECTORY, GRID.png, FILE.gif or FILE.npz')


def run(args: argparse.Namespace) -> None:
  suffix = args.output.suffix.lower()
  is_sheet = (
    max(map(len, (args.guidance_scale or (), args.temperature or ()))) > 1
  )
  _check_arguments(args, suffix, is_sheet)

  from official_bar.inference import image_writer

  image_writer.check_output(
    args.output, args.overwrite, args.images or (), ('.png', '.gif', '.npz')
  )
  model = options.load_model(args)
  conditions = options.parse_conditions(model, args)
  if is_sheet:
    return _write_sheet(model, conditions, args)
  [args.guidance_scale] = args.guidance_scale or [None]
  [args.temperature] = args.temperature or [None]
  write = {'.gif': _write_interpolation, '.npz': _write_npz}.get(suffix)
  (write or _write_images)(model, conditions, args)


def _check_arguments(
  args: argparse.Namespace, suffix: str, is_sheet: bool
) -> None:
  if is_sheet and suffix != '.png':
    raise BarError(
      'A list of guidance scales or temperatures makes a sheet, so --output '
      f'must be a .png file, not {args.output}.'
    )
  if args.strength is not None and not args.images:
    raise BarError('--strength needs --image.')
  if len(args.images or ()) > 1 and suffix != '.gif':
    raise BarError('--image may be repeated only for an --output of FILE.gif.')
  is_selected = suffix == '.npz', suffix == '.gif', is_sheet, suffix != '.gif'
  for kind, applies in zip(_UNUSED_OPTIONS, is_selected, strict=True):
    for name in _UNUSED_OPTIONS[kind].split() if applies else ():
      if vars(args)[name] is not None and vars(args)[name] is not False:
        raise BarError(f'--{_FLAGS.get(name, name)} has no effect on {kind}.')


def _write_images(
  model: 'model_lib.Model', conditions: Conditions, args: argparse.Namespace
) -> None:
  from official_bar.inference import image_writer

  count = len(conditions)
  if not (args.classes or args.prompts):
    count = min(count, _DEFAULT_CLASS_COUNT)
  count = args.num_images or count
  arguments = options.build_job_arguments(conditions, count, args)
  model = model.for_job(count)
  if args.images:
    if args.strength is not None:
      arguments['strength'] = args.strength
    image_writer.write_variations(model, args.output, *args.images, **arguments)
  else:
    image_writer.write_samples(model, args.output, **arguments)
  print(f'Wrote {format_count(count, "image")} to {args.output}.')


def _write_npz(
  model: 'model_lib.Model', conditions: Conditions, args: argparse.Namespace
) -> None:
  from official_bar.evaluation import adm_npz
  from official_bar.inference import image_writer, sampling_job

  inputs = image_writer.list_inputs(model)
  image_writer.check_output(args.output, args.overwrite, inputs, ['.npz'])
  count = args.num_images or _DEFAULT_NPZ_IMAGE_COUNT
  adm_npz.write_samples(
    model,
    args.output,
    sampling_job.cycle_labels(model, count, [label for label, _ in conditions]),
    overwrite=args.overwrite,
    **options.get_sampling_options(args),
  )
  print(f'Wrote {format_count(count, "image")} to {args.output}.')


def _write_sheet(
  model: 'model_lib.Model', conditions: Conditions, args: argparse.Namespace
) -> None:
  from official_bar.inference import image_writer

  if len(conditions) > 1:
    raise BarError(
      f'A sheet shows one class and one prompt; got {len(conditions)}. Pass '
      'one in --classes or --prompt.'
    )
  [(label, prompt)], sampling = conditions, options.get_sampling_options(args)
  scales = sampling.pop('guidance_scale') or [model.sampling.guidance_scale]
  temperatures = sampling.pop('temperature') or [model.sampling.temperature]
  image_writer.write_sheet(
    model.for_job(len(scales) * len(temperatures)),
    args.output,
    label,
    scales,
    temperatures,
    overwrite=args.overwrite,
    prompts=prompt,
    negative_prompts=args.negative_prompt,
    **sampling,
  )
  print(f'Wrote {args.output}.')


def _write_interpolation(
  model: 'model_lib.Model', conditions: Conditions, args: argparse.Namespace
) -> None:
  from official_bar.inference import image_writer

  images, prompts = args.images or [], args.prompts or [None]
  labels = [label for label, _ in conditions[:: len(prompts)]]
  labels = labels if args.classes else [None]
  arguments: dict[str, Any] = {'label': labels[0], 'prompts': prompts[0]}
  match len(images), len(labels), len(prompts):
    case 2, 1, 1:
      ends, arguments['kind'] = images, 'image'
    case 0, 2, 1:
      ends, arguments = labels, arguments | {'kind': 'class', 'label': None}
    case 0, 1, 2:
      ends, arguments = prompts, arguments | {'kind': 'prompt', 'prompts': None}
    case _:
      raise BarError(
        'A .gif interpolates between two of --classes, two of --prompt or two '
        'of --image, with at most one class and one prompt otherwise.'
      )
  num_frames = args.num_frames or _DEFAULT_FRAME_COUNT
  image_writer.write_interpolation(
    model.for_job(num_frames),
    args.output,
    *ends,
    num_frames=num_frames,
    overwrite=args.overwrite,
    negative_prompts=args.negative_prompt,
    **arguments | options.get_sampling_options(args),
  )
  print(f'Wrote {num_frames} frames to {args.output}.')
