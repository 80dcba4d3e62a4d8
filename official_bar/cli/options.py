"""The command-line options that several commands share."""

import argparse
import itertools
import logging
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import official_bar
from official_bar.utils import files
from official_bar.utils.errors import BarError

if TYPE_CHECKING:
  from official_bar.inference import model as model_lib
  from official_bar.inference.validation import Label

_log = logging.getLogger(__name__)
T = TypeVar('T')


def parse_positive_integer(text: str) -> int:
  """An argparse type for an integer of 1 or more."""
  if int(text) < 1:
    raise argparse.ArgumentTypeError(f'must be 1 or more, not {text}')
  if int(text) >= 2**53:  # NumPy would not even try to allocate that many.
    raise argparse.ArgumentTypeError(f'{text} is too large')
  return int(text)


def parse_path(text: str) -> Path:
  """An argparse type for a path, in which `~` is the home directory."""
  if not text:  # Most likely an unset shell variable.
    raise argparse.ArgumentTypeError('must not be empty')
  return files.expand_path(text)


def parse_adapter(text: str) -> tuple[Path, float]:
  """An argparse type for `FILE[:SCALE]`."""
  path, separator, scale = text.rpartition(':')
  if not separator or os.path.exists(parse_path(text)):
    return parse_path(text), 1.0
  try:
    if math.isfinite(float(scale)):
      return parse_path(path), float(scale)
  except ValueError:
    pass
  raise argparse.ArgumentTypeError(
    f'{text} is not a file, and its scale {scale!r} is not a finite number'
  )


def make_list_parser(
  parse_item: Callable[[str], T],
) -> Callable[[str], list[T]]:
  """Returns an argparse type for `a,b,c`, with or without brackets."""

  def parse_list(text: str) -> list[T]:
    return [parse_item(item.strip()) for item in text.strip('[]').split(',')]

  parse_list.__name__ = 'comma-separated'  # argparse shows it in an error.
  return parse_list


def add_model(parser: argparse.ArgumentParser) -> None:
  parser.add_argument(
    '--model',
    required=True,
    help='a model directory, an export, a run, RUN/best, RUN/ckpt-STEP, '
    'hf://OWNER/NAME, or a released name such as bar_l',
  )


def add_adapters(parser: argparse.ArgumentParser) -> None:
  parser.add_argument(
    '--adapter',
    dest='adapters',
    action='append',
    type=parse_adapter,
    metavar='FILE[:SCALE]',
    help='a LoRA file to apply to --model (default scale: 1); may be repeated',
  )


def add_classes(parser: Any, purpose: str) -> None:
  parser.add_argument(
    '--classes',
    action='append',
    metavar='NAME_OR_NUMBER,...',
    help=f'the classes {purpose}; may be repeated',
  )


def add_conditioning(parser: argparse.ArgumentParser) -> None:
  """Adds the options that `parse_conditions` reads, besides --classes."""
  parser.add_argument(
    '--blend',
    type=make_list_parser(float),
    metavar='WEIGHT,...',
    help='blend all of --classes in each image, with these weights',
  )
  parser.add_argument(
    '--no_class', action='store_true', help='sample without a class'
  )
  parser.add_argument(
    '--prompt',
    dest='prompts',
    action='append',
    metavar='TEXT',
    help='a description, for a model trained on captions; may be repeated',
  )
  parser.add_argument(
    '--negative_prompt',
    metavar='TEXT',
    help='a description that classifier-free guidance steers away from',
  )


def split_class_arguments(
  model: 'model_lib.Model', texts: Sequence[str]
) -> list[str]:
  """Returns the classes of `model` that the --classes values `texts` name."""
  from official_bar.inference import validation

  names = model.class_names
  return [x for text in texts for x in validation.split_classes(text, names)]


def parse_conditions(
  model: 'model_lib.Model', args: argparse.Namespace
) -> list[tuple['Label', str | None]]:
  """Returns each pair of a label and a prompt that `args` requests."""
  if args.no_class and (args.classes or args.blend):
    raise BarError('--no_class goes with neither --classes nor --blend.')
  if not all(map(str.strip, args.prompts or ())):
    raise BarError('--prompt must not be empty.')
  classes = split_class_arguments(model, args.classes or ())
  labels: list[Any] = model.parse_labels(classes).tolist()
  if args.blend:
    if not len(set(labels)) == len(labels) == len(args.blend):
      raise BarError(
        '--blend needs one weight for each of distinct --classes; got '
        f'{len(args.blend)} weights for the classes {classes}.'
      )
    labels = [dict(zip(labels, args.blend, strict=True))]
  elif not labels:
    has_no_class = args.no_class or args.prompts
    labels = [None] if has_no_class else list(range(len(model.class_names)))
  return list(itertools.product(labels, args.prompts or [None]))


def build_job_arguments(
  conditions: Sequence[tuple['Label', str | None]],
  count: int,
  args: argparse.Namespace,
) -> dict[str, Any]:
  """Returns `image_writer`'s keywords for `count` images of `conditions`."""
  if (args.classes or args.prompts) and count < len(conditions):
    _log.warning(
      '--num_images counts all images, so only the first %d of the %d classes '
      'or prompts are sampled.',
      count,
      len(conditions),
    )
  # Repeating a list fails at once if `count` is beyond the memory.
  cycled = (list(conditions) * math.ceil(count / len(conditions)))[:count]
  return get_sampling_options(args) | {
    'labels': [label for label, _ in cycled],
    'prompts': [prompt for _, prompt in cycled],
    'negative_prompts': args.negative_prompt,
    'overwrite': args.overwrite,
  }


def add_output(parser: argparse.ArgumentParser, description: str) -> None:
  parser.add_argument(
    '--output', required=True, type=parse_path, help=description
  )
  parser.add_argument(
    '--overwrite', action='store_true', help='replace an earlier output'
  )


def add_rank(parser: argparse.ArgumentParser) -> None:
  parser.add_argument(
    '--rank',
    type=parse_positive_integer,
    help='train LoRA adapters of this rank on frozen weights, which takes far '
    'less memory (default: 16 if training all weights would not fit)',
  )


def add_settings(parser: argparse.ArgumentParser) -> None:
  parser.add_argument(
    'overrides',
    nargs='*',
    metavar='KEY=VALUE',
    help='config overrides, such as trainer.train_steps=100',
  )


def add_sampling(parser: Any, list_help: str = '') -> None:
  """Adds the options that `get_sampling_options` reads.

  Args:
    parser: A parser or an argument group.
    list_help: If set, --guidance_scale and --temperature take lists, and this
      says what a list means.
  """
  default = " (default: the model's own)"
  parser.add_argument(
    '--seed', type=int, default=0, help='the random seed (default: 0)'
  )
  parser.add_argument(
    '--batch_size',
    type=parse_positive_integer,
    help='images sampled at once (default: what fits the device)',
  )
  parser.add_argument(
    '--dtype',
    choices=['float32', 'bfloat16', 'float16'],
    help='of the matrix multiplications (default: chosen for the device)',
  )
  parser.add_argument(
    '--int8_kv_cache',
    action='store_true',
    help='quantize the KV cache, for large batches on a GPU; this changes the '
    'samples',
  )
  parse = make_list_parser(float) if list_help else float
  suffix = f'; {list_help}{default}' if list_help else default
  parser.add_argument(
    '--guidance_scale',
    type=parse,
    help=f'the classifier-free guidance scale, where 1 disables it{suffix}',
  )
  parser.add_argument(
    '--temperature',
    type=parse,
    help=f'the sampling temperature, where 0 is greedy{suffix}',
  )
  parser.add_argument(
    '--tokens_allocation',
    type=make_list_parser(parse_positive_integer),
    help=f'bits unmasked in each round, such as 2,2,5,7{default}',
  )


def load_model(args: argparse.Namespace) -> 'model_lib.Model':
  """Opens --model with the options of `add_adapters` and `add_sampling`."""
  return official_bar.load(
    args.model,
    dtype=args.dtype,
    adapters=args.adapters,
    int8_kv_cache=args.int8_kv_cache,
  )


def get_sampling_options(args: argparse.Namespace) -> dict[str, Any]:
  """Returns the keywords of `Model.sample` that `add_sampling` declares."""
  names = 'seed batch_size guidance_scale temperature tokens_allocation'
  return {name: getattr(args, name) for name in names.split()}


def get_keyword_arguments(args: argparse.Namespace) -> dict[str, Any]:
  """Returns all of a command's options, as keywords of its Python function."""
  renamed = {'overrides': 'settings'}
  return {renamed.get(name, name): value for name, value in vars(args).items()}
