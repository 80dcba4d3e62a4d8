"""Dispatches to a subcommand, and reports user errors in one line.

A subcommand is a module with a docstring, `add_arguments(parser)` and
`run(args)`. It imports TensorFlow inside `run`, after it has validated its
arguments, so that `--help` and mistakes are answered at once.
"""

import argparse
import importlib
import io
import re
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from official_bar.cli import logging_setup
from official_bar.utils import user_modules
from official_bar.utils.errors import BarError, format_suggestion

COMMANDS = (
  'demo',
  'inspect',
  'fit',
  'train',
  'finetune',
  'distill',
  'tokenize',
  'reconstruct',
  'sample',
  'inpaint',
  'classify',
  'evaluate',
  'convert',
  'export',
  'serve',
  'doctor',
)


class _Parser(argparse.ArgumentParser):
  """Prints one line for an error, and suggests the closest option."""

  def error(self, message: str) -> NoReturn:
    hint = ''
    if unknown := re.match(r'unrecognized arguments: ([^\s=]+)', message):
      options = re.findall(r'--[\w-]+', self.format_usage())
      hint = format_suggestion(unknown[1], options)
    self.exit(2, f'error: {message}.{hint or f" See `{self.prog} --help`."}\n')


def _import_command(name: str) -> ModuleType:
  if name not in COMMANDS:
    hint = format_suggestion(name, COMMANDS) or ' See `bar --help`.'
    raise BarError(f'There is no command {name!r}.{hint}')
  return importlib.import_module(f'official_bar.cli.{name}')


def build_parser(name: str) -> argparse.ArgumentParser:
  """Returns the argument parser of the subcommand `name`."""
  command = _import_command(name)
  parser = _Parser(
    f'bar {name}', description=command.__doc__, allow_abbrev=False
  )
  command.add_arguments(parser)
  parser.add_argument(
    '--import',
    dest='user_modules',
    action='append',
    default=[],
    metavar='FILE.py',
    help='a file or module that registers your own experiments or model '
    'classes; may be repeated',
  )
  return parser


def _print_usage() -> None:
  print('usage: bar COMMAND [--help] ...\n')
  for name in COMMANDS:
    summary = (_import_command(name).__doc__ or '').partition('\n')[0]
    print(f'  {name:<12} {summary}')


def _run_command(name: str, arguments: Sequence[str]) -> None:
  args = build_parser(name).parse_intermixed_args(arguments)
  if getattr(args, 'overrides', None):
    from official_bar.configs.parsing import overrides

    overrides.parse_overrides(args.overrides)  # Checks the syntax early.
  if isinstance(sys.stdout, io.TextIOWrapper):  # File names may be any bytes.
    sys.stdout.reconfigure(errors='backslashreplace')
  logging_setup.configure_logging()
  for module in vars(args).pop('user_modules'):
    user_modules.import_user_module(module)
  _import_command(name).run(args)


def _get_user_error_types() -> tuple[type[Exception], ...]:
  """Returns the errors that the input or the machine causes, and not a bug."""
  errors = BarError, OSError, MemoryError
  if not (tf := sys.modules.get('tensorflow')):
    return errors
  # TensorFlow raises these instead of OSError and MemoryError.
  names = 'NotFound', 'PermissionDenied', 'ResourceExhausted'
  return *errors, *(getattr(tf.errors, f'{name}Error') for name in names)


def main(argv: Sequence[str] | None = None) -> int:
  """Runs `bar` with the arguments `argv`, and returns its exit status."""
  name, *arguments = (sys.argv[1:] if argv is None else argv) or ['--help']
  if name in ('-h', '--help', 'help'):
    _print_usage()
    return 0
  if name == '--version':
    from importlib import metadata

    print(metadata.version('official_bar'))
    return 0
  try:
    _run_command(name, arguments)
  except _get_user_error_types() as error:
    # gin appends a line for each configurable that an error passes through.
    message = str(error).partition('\n  In call to configurable')[0]
    if isinstance(error, MemoryError):
      message = f'Out of memory. Request fewer or smaller images. {message}'
    print(f'error: {message.strip()}', file=sys.stderr)
    return 1
  except KeyboardInterrupt as error:
    # Training reports a signal itself, after it has saved a checkpoint.
    if exit_status := getattr(error, 'exit_status', None):
      return exit_status
    print('Interrupted.', file=sys.stderr)
    return 130
  return 0
