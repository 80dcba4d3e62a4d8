"""Exports a model for TensorFlow Serving, LiteRT, JAX or PyTorch."""

import argparse
from pathlib import Path

from official_bar.cli import options
from official_bar.utils import outputs
from official_bar.utils.errors import BarError

# The first dtype of a format is its default.
_DTYPES = {
  'litert': ('int8', 'float32', 'float16'),
  'stablehlo': ('bfloat16', 'float32', 'float16'),
}
# The formats to which each optional argument applies.
_FORMATS_BY_ARGUMENT = {
  'adapters': ('saved_model', 'litert', 'stablehlo', 'pytorch'),
  'dtype': tuple(_DTYPES),
  'batch_size': ('stablehlo',),
  'version': ('saved_model',),
  'no_xla': ('saved_model',),
  'generator_only': ('pytorch',),
  'overrides': ('litert',),
}
_FLAG_NAMES = {'adapters': '--adapter', 'overrides': 'KEY=VALUE'}


def add_arguments(parser: argparse.ArgumentParser) -> None:
  options.add_model(parser)
  options.add_adapters(parser)
  parser.add_argument(
    '--format',
    choices=['saved_model', 'litert', 'stablehlo', 'pytorch', 'adapter'],
    default='saved_model',
    help='litert (CPUs) and stablehlo (JAX) run without TensorFlow; adapter is '
    "a fine-tune's LoRA file",
  )
  parser.add_argument(
    '--output',
    required=True,
    type=options.parse_path,
    help='a new directory or, for adapter, a new .safetensors file',
  )
  parser.add_argument(
    '--dtype',
    help='; '.join(f'{x}: {", ".join(_DTYPES[x])}' for x in _DTYPES)
    + '. The first is the default',
  )
  parser.add_argument(
    '--batch_size',
    action='extend',
    type=options.make_list_parser(options.parse_positive_integer),
    metavar='N,...',
    help='stablehlo: the batch sizes to write programs for (default: '
    '1,8,32,128)',
  )
  parser.add_argument(
    '--version',
    type=options.parse_positive_integer,
    help='saved_model: adds this version directory to an earlier output',
  )
  parser.add_argument(
    '--no_xla',
    action='store_true',
    help='saved_model: for servers built without XLA',
  )
  parser.add_argument(
    '--generator_only',
    action='store_true',
    help="pytorch: omits a tokenizer that the authors' code cannot run",
  )
  parser.add_argument(
    'overrides',
    nargs='*',
    metavar='KEY=VALUE',
    help='litert: quantization overrides, such as generator.logits.prec=null',
  )


def _check_arguments(args: argparse.Namespace) -> None:
  for name, formats in _FORMATS_BY_ARGUMENT.items():
    if getattr(args, name) and args.format not in formats:
      flag = _FLAG_NAMES.get(name, f'--{name}')
      raise BarError(
        f'{flag} is for --format={" or ".join(formats)}, got '
        f'--format={args.format}.'
      )
  if args.dtype and args.dtype not in _DTYPES[args.format]:
    raise BarError(
      f'--dtype of --format={args.format} must be one of '
      f'{", ".join(_DTYPES[args.format])}, got {args.dtype!r}.'
    )


def run(args: argparse.Namespace) -> None:
  from official_bar.weights import model_directory, model_resolver

  _check_arguments(args)
  output = args.output
  # RUN/best and RUN/ckpt-STEP are exported from a copy, but belong to RUN.
  inputs = [
    directory
    for path in (args.model, Path(args.model).parent)
    if (directory := model_directory.find_model_directory(path))
  ]
  outputs.check_output(
    output / str(args.version) if args.version else output,
    is_directory=args.format != 'adapter',
    inputs=inputs,
  )
  message = f'Wrote {output}.'
  if args.format == 'adapter':
    from official_bar.export import adapter

    adapter.export_adapter(args.model, output)
    print(f'{message} Apply it to its base model with --adapter.')
    return
  if args.format == 'saved_model':
    outputs.check_checkpoint_path(output)
  source = model_resolver.open_model(args.model)
  if args.adapters:
    from official_bar.weights import adapter_file

    source = adapter_file.apply_adapters(source, args.adapters)
  if args.format == 'saved_model':
    from official_bar.export import saved_model

    path = saved_model.export_saved_model(
      source, output, args.version or 1, xla=not args.no_xla
    )
    message = f'Wrote {path}, and checked it against {source.path}.'
  elif args.format == 'pytorch':
    from official_bar.export import pytorch

    pytorch.export_model(source, output, args.generator_only)
  else:
    dtype = args.dtype or _DTYPES[args.format][0]
    if args.format == 'litert':
      from official_bar.export import litert

      litert.export_litert(source, output, dtype, args.overrides)
    else:
      from official_bar.export import stablehlo

      sizes = args.batch_size or stablehlo.DEFAULT_BATCH_SIZES
      stablehlo.export_stablehlo(source, output, dtype, sizes)
    message += f' Pass it as --model, or run {output / "sample.py"}.'
  print(message)
