"""A run's lock, its log files, and the record of how it was started."""

import contextlib
import datetime
import hashlib
import importlib.metadata
import logging
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from official_bar.utils import files, outputs, user_modules
from official_bar.weights import checkpoints

PARAMS_FILE = 'params.yaml'
STARTS_FILE = 'starts.jsonl'
# Exists from the start of a training job until its last output is written.
UNFINISHED_MARKER = '.unfinished'

_IMPORTS_SUBDIR = 'imports'
# The files and directories that a run writes. Others may be stored beside them.
_OUTPUT_NAMES = (
  *('operative_config.gin', 'parameter_groups.json', 'checkpoint'),
  *('model', 'previews', 'train', 'validation', _IMPORTS_SUBDIR),
)
_LIBRARIES = (
  'official_bar',
  'tensorflow',
  'tf-keras',
  'tf-models-official',
  'numpy',
)


@contextlib.contextmanager
def lock_run(
  model_dir: Path, job_name: str, inputs: outputs.InputPaths = ()
) -> Iterator[None]:
  """Locks a run directory for one job, and copies the log to the job's file.

  Args:
    model_dir: The run directory.
    job_name: Such as `train-0`. Jobs with different names can share a run.
    inputs: The paths that the job reads, in which `model_dir` must not be.
  """
  outputs.check_checkpoint_path(model_dir)
  # The runner validates a directory that has checkpoints or is to be evaluated.
  is_checked_later = job_name.startswith('eval') or outputs.has_marker(
    model_dir, ['ckpt-*.index']
  )
  names = [PARAMS_FILE, *outputs.TOKEN_CACHE_MARKERS]
  log_path = model_dir / 'logs' / f'{job_name}.log'
  with (
    outputs.lock_resumable_directory(
      model_dir,
      'a run of BAR',
      outputs.RUN_MARKERS,
      lock=f'logs/{job_name}.lock',
      names=names if is_checked_later else [*names, *_OUTPUT_NAMES],
      inputs=inputs,
    ),
    _copy_log_to(log_path),
  ):
    is_new_log = not log_path.exists()
    try:
      yield
    finally:
      was_rejected = not (model_dir / STARTS_FILE).exists()
      if is_new_log and was_rejected:
        log_path.unlink(missing_ok=True)


class _ParentHandler(logging.Handler):
  """Passes records on to the root logger, as propagation would."""

  def emit(self, record: logging.LogRecord) -> None:
    logging.root.callHandlers(record)


@contextlib.contextmanager
def _copy_log_to(path: Path) -> Iterator[None]:
  """Writes all levels to `path`; the host's handlers get what they did."""
  file_handler = logging.FileHandler(path, encoding='utf-8', delay=True)
  file_handler.setFormatter(logging.Formatter('%(asctime)s %(message)s'))
  logger = logging.getLogger('official_bar')
  level, propagate = logger.level, logger.propagate
  handlers: list[logging.Handler] = [file_handler]
  if propagate:
    handlers.append(_ParentHandler(logger.getEffectiveLevel()))
  for handler in handlers:
    logger.addHandler(handler)
  logger.propagate = False
  logger.setLevel(logging.DEBUG)
  try:
    yield
  finally:
    logger.setLevel(level)
    logger.propagate = propagate
    for handler in handlers:
      logger.removeHandler(handler)
      handler.close()


def record_start(
  model_dir: Path, mode: str, config_yaml: str, gin_config: str
) -> None:
  """Appends to `starts.jsonl`. A training job also saves its config."""
  start = {
    'time': datetime.datetime.now(datetime.UTC).isoformat(timespec='seconds'),
    'mode': mode,
    'command': sys.argv,
    'versions': {'python': platform.python_version()} | _get_versions(),
    'git': _get_git_state(),
    'imports': [
      _copy_imported_file(path, model_dir)
      for path in user_modules.list_imported()
    ],
    'params': config_yaml,
  }
  checkpoints.append_json_line(model_dir / STARTS_FILE, start)
  if 'train' in mode:
    (model_dir / UNFINISHED_MARKER).touch()
    write_params(model_dir, config_yaml)
    _write_text(model_dir / 'operative_config.gin', gin_config)


def write_params(model_dir: Path, config_yaml: str) -> None:
  _write_text(model_dir / PARAMS_FILE, config_yaml)


def _write_text(path: Path, text: str) -> None:
  with files.write_atomically(path) as staged_path:
    staged_path.write_text(text, encoding='utf-8')


def _copy_imported_file(path: Path, model_dir: Path) -> dict[str, str]:
  """Keeps this version of an `--import` file in the run, and describes it."""
  sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
  copy = Path(_IMPORTS_SUBDIR, sha256[:12], path.name)
  if not (model_dir / copy).exists():
    with files.write_atomically(model_dir / copy) as staged_path:
      shutil.copyfile(path, staged_path)
  return {'path': str(path), 'sha256': sha256, 'copy': copy.as_posix()}


def _get_versions() -> dict[str, str]:
  # The package itself has no metadata when it runs from a bare checkout.
  return {
    name: distribution.version
    for name in _LIBRARIES
    for distribution in importlib.metadata.distributions(name=name)
  }


def _get_git_state() -> dict[str, Any] | None:
  """Returns the state of the checkout that this code runs from, if any."""
  root = Path(__file__).parents[2]
  if not (root / '.git').exists() or not shutil.which('git'):
    return None

  def run_git(*arguments: str) -> str:
    command = ['git', '-C', str(root), *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    return result.stdout.strip()

  return {
    'commit': run_git('rev-parse', 'HEAD'),
    'dirty': bool(run_git('--no-optional-locks', 'status', '--porcelain')),
  }
