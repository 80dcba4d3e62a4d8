"""Checks the installation and the GPUs.

It prints the versions and devices, trains and samples a small model in each
dtype, and compares the results with the CPU's. The exit status is 0 only if all
agree. Paste the output into a bug report.
"""

import argparse

from official_bar.cli import options
from official_bar.utils.errors import BarError


def add_arguments(parser: argparse.ArgumentParser) -> None:
  parser.add_argument(
    '--timeout',
    type=options.parse_positive_integer,
    default=600,
    help='seconds after which a check fails (default: 600)',
  )
  parser.add_argument(
    '--cudnn_attention',
    action='store_true',
    help='also check runtime.attention_kernel=cudnn',
  )


def run(args: argparse.Namespace) -> None:
  from official_bar.diagnostics import doctor

  if failure_count := doctor.run_checks(args.timeout, args.cudnn_attention):
    raise BarError(f'{failure_count} of the checks failed.')
