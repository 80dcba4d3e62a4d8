"""Trains or evaluates an experiment.

Config values apply in this order: the experiment's defaults, each
--config_file, --params_override, then KEY=VALUE.
"""

import argparse
import functools
from pathlib import Path

from official_bar.cli import options
from official_bar.configs.parsing import overrides
from official_bar.utils.errors import BarError


def add_arguments(parser: argparse.ArgumentParser) -> None:
  add = parser.add_argument
  add('--experiment', help='a name from --list_experiments')
  add(
    '--mode',
    choices=['train', 'eval', 'train_and_eval', 'continuous_eval'],
    default='train_and_eval',
    help='(default: %(default)s)',
  )
  add(
    '--model_dir',
    type=options.parse_path,
    help='the run directory (default: runs/EXPERIMENT)',
  )
  add(
    '--config_file',
    action='append',
    default=[],
    help="a YAML config in this project's or the authors' format; repeatable",
  )
  add(
    '--params_override', action='append', default=[], help='a.b=1,c=2 or YAML'
  )
  add(
    '--captions',
    action='store_true',
    help="train on the data's captions, so that the model takes text prompts; "
    'end the source in ::caption=filenames to use file names',
  )
  add('--gin_file', action='append', default=[], help='a file of gin bindings')
  add('--gin_params', action='append', default=[], help='a gin binding')
  add(
    '--dry_run',
    action='store_true',
    help='print the resolved config and the memory plan, and exit',
  )
  add(
    '--list_experiments',
    action='store_true',
    help='print the registered experiments and exit',
  )
  options.add_settings(parser)


def run(args: argparse.Namespace) -> None:
  if len(args.params_override) > 1:
    raise BarError(
      f'--params_override was passed {len(args.params_override)} times; '
      'expected once, with commas between the values.'
    )
  for path in args.config_file:  # Reports errors before TensorFlow is imported.
    overrides.read_file(path)

  from official_bar.configs import settings
  from official_bar.training import launch

  if args.list_experiments:
    for name, summary in settings.list_experiments().items():
      print(f'{name:<24} {summary}')
    return
  name = settings.get_experiment_name(args.experiment, args.config_file)
  model_dir = args.model_dir or Path('runs', name)
  options_config = {'task.train_data.captions': True} if args.captions else {}
  config = settings.resolve(
    name,
    args.config_file,
    ''.join(args.params_override),
    [*args.overrides, options_config],
    derive_defaults=functools.partial(
      launch.derive_model_defaults, model_dir=model_dir
    ),
  )
  launch.bind_gin(args.gin_file, args.gin_params)
  if args.dry_run:
    print(launch.dry_run(name, config), end='')
  else:
    launch.run(name, config, model_dir, args.mode)
