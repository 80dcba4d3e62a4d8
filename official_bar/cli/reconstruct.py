"""Encodes and decodes images with the tokenizer, and prints their PSNR.

Each PNG has the cropped image on the left and its reconstruction on the right.
"""

import argparse
import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path

import official_bar
from official_bar.cli import options
from official_bar.utils import outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
  options.add_model(parser)
  parser.add_argument(
    'images',
    nargs='+',
    type=options.parse_path,
    metavar='IMAGE',
    help='image files',
  )
  options.add_output(parser, 'the directory for the side-by-side images')


def _make_unique_filenames(paths: Sequence[Path]) -> list[str]:
  """Returns a PNG name for each of `paths`, distinct even ignoring case."""
  filenames: dict[str, str] = {}
  for path in paths:
    numbered = (f'{path.stem}_{n}' for n in itertools.count(2))
    stems = itertools.chain([path.stem], numbered)
    stem = next(stem for stem in stems if stem.casefold() not in filenames)
    filenames[stem.casefold()] = f'{stem}.png'
  return list(filenames.values())


def run(args: argparse.Namespace) -> None:
  outputs.check_output(args.output, is_directory=True, overwrite=args.overwrite)

  from official_bar.evaluation import pixel_similarity
  from official_bar.inference import image_writer, validation
  from official_bar.utils import image_io

  model = official_bar.load(args.model)
  originals = validation.parse_images(
    args.images, model.image_size, model.channels
  )
  filenames, psnrs = _make_unique_filenames(args.images), []
  inputs = image_writer.list_inputs(model, *args.images)
  with image_io.create_image_directory(
    args.output, args.overwrite, inputs
  ) as save:
    for path, original, name in zip(
      args.images, originals, filenames, strict=True
    ):
      decoded = model.decode(model.encode(original))
      save(name, image_io.make_grid([original, *decoded]))
      psnrs.append(pixel_similarity.compute_psnr(original[None], decoded))
      print(f'{psnrs[-1]:6.2f} dB  {path}', flush=True)
  print(
    f'Mean PSNR: {statistics.fmean(psnrs):.2f} dB. The images are in '
    f'{args.output}.'
  )
