"""Serves a web UI and an HTTP API for sampling and editing images."""

import argparse
import importlib.util
import os
import signal
import sys
import webbrowser

from official_bar.cli import options
from official_bar.utils.errors import BarError

_API_MODULES = 'fastapi', 'uvicorn', 'prometheus_client'


def add_arguments(parser: argparse.ArgumentParser) -> None:
  options.add_model(parser)
  options.add_adapters(parser)
  parser.add_argument(
    '--port',
    type=int,
    default=7860,
    help='the port to listen on; 0 selects a free one (default: 7860)',
  )
  parser.add_argument(
    '--host',
    default='127.0.0.1',
    help='the address to listen on (default: 127.0.0.1, this machine only)',
  )
  parser.add_argument(
    '--password',
    help='require this password; set BAR_PASSWORD instead to hide it from '
    'other users of this machine',
  )
  parser.add_argument(
    '--no_password',
    action='store_true',
    help='allow a --host that other machines can reach, without a password',
  )
  interface = parser.add_mutually_exclusive_group()
  interface.add_argument(
    '--api_only',
    action='store_true',
    help='serve the API without the web UI, and without importing Gradio',
  )
  interface.add_argument(
    '--open', action='store_true', help='open the web UI in a browser'
  )


def run(args: argparse.Namespace) -> None:
  _check_dependencies(args.api_only)
  password = args.password or os.environ.get('BAR_PASSWORD')
  if password and args.no_password:
    raise BarError('Pass either a password or --no_password, not both.')
  os.environ['GRADIO_ANALYTICS_ENABLED'] = 'False'
  # Uvicorn raises the signal again after its last request. Exiting through an
  # exception deletes the temporary files.
  signal.signal(signal.SIGTERM, lambda *_: sys.exit())

  from official_bar.serving import app

  with app.open_server(
    args.model,
    args.host,
    args.port,
    adapters=args.adapters or (),
    password=password,
    no_password=args.no_password,
    api_only=args.api_only,
  ) as server:
    print(f'Serving {args.model} at {server.url} until Ctrl-C.', flush=True)
    if args.open:
      webbrowser.open(server.url)
    server.run()


def _check_dependencies(api_only: bool) -> None:
  modules = _API_MODULES if api_only else (*_API_MODULES, 'gradio')
  extra = 'api' if api_only else 'serve'
  for module in modules:
    if not importlib.util.find_spec(module):
      raise BarError(
        f'bar serve needs the package {module}. In a clone, run '
        f"`pip install '.[{extra}]'`."
      )
