"""Full-size models with random weights, in the authors' format and in ours."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import harness


def build_parser(description: str | None) -> argparse.ArgumentParser:
  """Returns a parser with the options that the functions here read."""
  parser = argparse.ArgumentParser(description=description)
  harness.add_peer_arguments(parser)
  parser.add_argument(
    '--work_dir',
    required=True,
    type=lambda path: Path(path).absolute(),
    help='keeps the models between runs: up to 50 GB',
  )
  parser.add_argument(
    '--device',
    choices=['cpu', 'cuda'],
    default='cpu',
    help="the device of the authors' code; ours takes a GPU if it sees one",
  )
  return parser


def start_upstream_worker(
  args: argparse.Namespace, model: str, **options: Any
) -> harness.Worker:
  defaults = {
    'repo': args.peer_repo,
    'threads': args.threads,
    'device': args.device,
  }
  return harness.Worker(
    args.peer_python, 'authors', model=model, **defaults | options
  )


def start_package_worker(
  args: argparse.Namespace, path: Path | None, xla: bool | None = None
) -> harness.Worker:
  return harness.Worker(
    sys.executable, 'ours', path=path, threads=args.threads, xla=xla
  )


def run_cli(*arguments: object) -> harness.Timing:
  """Runs `bar` with `arguments`, and times its whole process."""
  command = [sys.executable, '-m', 'official_bar', *map(str, arguments)]
  start_time = time.perf_counter()
  process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
  _, status, usage = os.wait4(process.pid, 0)
  if status:
    sys.exit(f'bar {arguments[0]} failed.')
  return harness.Timing(
    time.perf_counter() - start_time, harness.get_max_rss_gigabytes(usage), None
  )


def sample_one_image(path: Path) -> harness.Timing:
  """Times a process that writes one image of the model at `path`."""
  with tempfile.TemporaryDirectory() as directory:
    return run_cli(
      'sample', '--classes=0', f'--model={path}', f'--output={directory}/a.png'
    )


def fill_caches(args: argparse.Namespace, model: str) -> None:
  """Runs the model and its int8 export, which caches their packed weights."""
  sample_one_image(ensure_converted_model(args, model))
  sample_one_image(ensure_int8_export(args, model))


def _run_and_report(*arguments: object) -> None:
  seconds, peak, _ = run_cli(*arguments)
  print(
    f'bar {arguments[0]} {arguments[-1]}: {seconds:.0f} s, {peak:.1f} GB',
    file=sys.stderr,
  )


def ensure_upstream_weights(
  args: argparse.Namespace, model: str
) -> dict[str, Path]:
  """Returns the authors' two files for a model, which their code writes."""
  paths = {
    'generator': args.work_dir / f'{model}.bin',
    'tokenizer': args.work_dir / 'tokenizer.bin',
  }
  args.work_dir.mkdir(parents=True, exist_ok=True)
  if missing := [part for part, path in paths.items() if not path.exists()]:
    with start_upstream_worker(args, model, device='cpu') as worker:
      worker('randomize')
      if 'tokenizer' in missing:
        worker('add_tokenizer', with_encoder=True)
      for part in missing:
        worker('save', part=part, path=paths[part])
  return paths


def ensure_converted_model(args: argparse.Namespace, model: str) -> Path:
  path = args.work_dir / model
  if not path.exists():
    _run_and_report(
      'convert',
      '--no-grid',
      *(
        f'--{part}={file}'
        for part, file in ensure_upstream_weights(args, model).items()
      ),
      f'--config={args.peer_repo}/configs/generator/{model}.yaml',
      f'--output={path}',
    )
  return path


def ensure_export(
  args: argparse.Namespace, model: str, export_format: str, name: str
) -> Path:
  path = args.work_dir / f'{model}_{name}'
  if not path.exists():
    source = f'--model={ensure_converted_model(args, model)}'
    _run_and_report(
      'export', f'--format={export_format}', source, f'--output={path}'
    )
  return path


def ensure_int8_export(args: argparse.Namespace, model: str) -> Path:
  return ensure_export(args, model, 'litert', 'int8')


def ensure_saved_model(args: argparse.Namespace, model: str) -> Path:
  return ensure_export(args, model, 'saved_model', 'saved')
