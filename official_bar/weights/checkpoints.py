"""Reads and writes the checkpoints of a run, and skips corrupt ones.

A checkpoint is a `tf.train.Checkpoint` of one flat dictionary, `state`, with a
JSON `record` of its format version, the run's config and its inputs.
"""

import contextlib
import json
import logging
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import tensorflow as tf

from official_bar.utils import files, format_version
from official_bar.utils.errors import BarError
from official_bar.weights import variable_io

FORMAT_VERSION = 2
T = TypeVar('T')

_log = logging.getLogger(__name__)
_VALUE_SUFFIX = '/.ATTRIBUTES/VARIABLE_VALUE'
_EVALUATIONS_FILE = 'validation/metrics.jsonl'
_CORRUPT_SUBDIR = 'damaged'
_READ_CHUNK_BYTES = 2**24
# The reader reports a truncated file as an IndexError.
_READ_ERRORS = tf.errors.OpError, IndexError, RuntimeError
# These describe the machine or the file system, never the file's content.
_ENVIRONMENT_ERRORS = (
  tf.errors.AbortedError,
  tf.errors.DeadlineExceededError,
  tf.errors.PermissionDeniedError,
  tf.errors.ResourceExhaustedError,
  tf.errors.UnavailableError,
)


class CorruptCheckpointError(BarError):
  """The files of a checkpoint are incomplete or fail their checksums."""


class CheckpointReader:
  """An open checkpoint. Every read is verified against its checksum.

  Attributes:
    prefix: Its path, without an extension.
    record: The config and the input fingerprints of the run.
    shapes: The shape of each variable, by name.
  """

  def __init__(self, prefix: Path):
    self.prefix = prefix
    self._reader: Any = None
    shapes = self._call_reader('get_variable_to_shape_map')
    if f'global_step{_VALUE_SUFFIX}' in shapes:
      raise BarError(
        f"{prefix} was written by Model Garden's driver, and only that driver "
        'can resume it. Choose another --model_dir.'
      )
    self.record = json.loads(
      self._call_reader('get_tensor', 'record/.ATTRIBUTES/py_state')
    )
    format_version.check_version(
      self.record.get('format_version'), FORMAT_VERSION, prefix
    )
    self._keys, self.shapes = {}, {}
    for key, shape in shapes.items():
      if key.startswith('state/'):
        escaped = key.removeprefix('state/').removesuffix(_VALUE_SUFFIX)
        name = re.sub(r'\.(.)', lambda m: '/' if m[1] == 'S' else '.', escaped)
        self._keys[name], self.shapes[name] = key, shape

  @property
  def step(self) -> int:
    return int(self._read_array('step'))

  @property
  def has_ema(self) -> bool:
    return any(name.startswith('ema/') for name in self.shapes)

  def verify(self) -> None:
    """Reads every array, so that a corrupt one raises."""
    for name in self.shapes:
      self._read_array(name)

  def restore(self, state: Mapping[str, tf.Variable]) -> None:
    """Fills `state`, whose names and shapes must equal the stored ones."""
    expected = {name: variable.shape for name, variable in state.items()}
    variable_io.check_shapes(expected, self.shapes, self.prefix)
    # One at a time: `Checkpoint.restore` would hold everything twice.
    for name, variable in state.items():
      variable.assign(self._read_array(name))

  def restore_final(self, state: Mapping[str, tf.Variable]) -> None:
    """Fills only the step and the model, with the EMA weights if there are."""
    expected = {name: variable.shape for name, variable in state.items()}
    actual = {
      name: shape
      for name, shape in self.shapes.items()
      if name.startswith(('model/', 'step'))
    }
    variable_io.check_shapes(expected, actual, self.prefix)
    for name, variable in state.items():
      variable.assign(self._read_final_array(name))

  def read_weights(self) -> dict[str, Any]:
    """Returns the model's arrays by path, with the EMA weights if there are."""
    return {
      name.removeprefix('model/'): self._read_final_array(name)
      for name in self.shapes
      if name.startswith('model/')
    }

  def _read_final_array(self, name: str) -> Any:
    ema_name = re.sub('^model/', 'ema/average/', name)
    return self._read_array(ema_name if ema_name in self._keys else name)

  def _read_array(self, name: str) -> Any:
    array = self._call_reader('get_tensor', self._keys[name])
    if name.startswith(('model/', 'ema/')):
      return variable_io.check_finite(array, name, self.prefix)
    return array

  def _call_reader(self, method_name: str, *args: Any) -> Any:
    """Calls TensorFlow's reader, and tells corruption from I/O errors.

    TensorFlow reports an unreadable file as data loss too. So a checkpoint is
    corrupt only if its bytes can be read and a second attempt also fails.
    """

    def call() -> Any:
      self._reader = self._reader or tf.train.load_checkpoint(str(self.prefix))
      return getattr(self._reader, method_name)(*args)

    with contextlib.suppress(*_READ_ERRORS):
      return call()
    self._reader = None
    self._check_files_readable()
    try:
      return call()
    except _ENVIRONMENT_ERRORS as error:
      raise BarError(f'Cannot read {self.prefix}: {error.message}') from error
    except _READ_ERRORS as error:
      reason = str(error).splitlines()[0][:120]
      raise CorruptCheckpointError(
        f'{self.prefix} is corrupt ({reason}).'
      ) from error

  def _check_files_readable(self) -> None:
    for path in self.prefix.parent.glob(f'{self.prefix.name}.*'):
      with contextlib.suppress(FileNotFoundError), path.open('rb') as file:
        while file.read(_READ_CHUNK_BYTES):
          pass


class CheckpointStore:
  """The files `ckpt-STEP.*` in a directory."""

  def __init__(self, directory: Path, max_to_keep: int):
    self.directory, self._max_to_keep = directory.absolute(), max_to_keep
    self._corrupt_steps: set[int] = set()

  def list_steps(self) -> list[int]:
    """Returns the steps that are not known to be corrupt, oldest first."""
    names = (path.name for path in self.directory.glob('ckpt-*.index'))
    matches = (re.fullmatch(r'ckpt-(\d+)\.index', name) for name in names)
    steps = {int(match[1]) for match in matches if match}
    return sorted(steps - self._corrupt_steps)

  def read_newest(self, read: Callable[[CheckpointReader], T]) -> T | None:
    """Returns `read` of the newest valid checkpoint, or None without any."""
    while steps := self.list_steps():
      prefix = self.directory / f'ckpt-{steps[-1]}'
      try:
        return read(CheckpointReader(prefix))
      except CorruptCheckpointError as error:
        # Otherwise a training job has just replaced it by a newer one.
        if steps[-1] in self.list_steps():
          _log.warning('%s Skipping it.', error)
          self._corrupt_steps.add(steps[-1])
    if self._corrupt_steps:
      raise BarError(
        f'No checkpoint in {self.directory} can be read. Restore one from a '
        'backup, or start a new model_dir with task.init_checkpoint set to '
        'this one.'
      )
    return None

  def save(
    self, step: int, state: Mapping[str, tf.Variable], record: Mapping[str, Any]
  ) -> None:
    """Writes a checkpoint, and only then removes the oldest ones."""
    self._remove_stale_files()
    text = json.dumps({'format_version': FORMAT_VERSION, **record})
    checkpoint = tf.train.Checkpoint(state=dict(state), record=_Text(text))
    try:
      checkpoint.write(str(self.directory / f'ckpt-{step}'))
    except tf.errors.OpError as error:
      self._remove_stale_files()
      last_step = max(self.list_steps(), default=0)
      raise BarError(
        f'Cannot write the checkpoint of step {step} in {self.directory}; is '
        f'the disk full? Free some space and run the same command to resume '
        f'from step {last_step}.'
      ) from error
    # For `tf.train.latest_checkpoint`; nothing here relies on it.
    with files.write_atomically(self.directory / 'checkpoint') as path:
      path.write_text(f'model_checkpoint_path: "ckpt-{step}"\n')
    for old_step in self.list_steps()[: -self._max_to_keep]:
      (self.directory / f'ckpt-{old_step}.index').unlink()
    self._remove_stale_files()

  def _remove_stale_files(self) -> None:
    """Moves corrupt checkpoints aside, and deletes files without an index."""
    for step in self._corrupt_steps:
      (self.directory / _CORRUPT_SUBDIR).mkdir(exist_ok=True)
      for path in self.directory.glob(f'ckpt-{step}.*'):
        path.replace(self.directory / _CORRUPT_SUBDIR / path.name)
    self._corrupt_steps.clear()
    retained_steps = self.list_steps()
    for path in self.directory.glob('ckpt-*'):
      match = re.fullmatch(r'ckpt-(\d+)\.(data-|index\.temp).*', path.name)
      if re.fullmatch(r'ckpt-\d+_temp', path.name):
        shutil.rmtree(path)
      elif match and int(match[1]) not in retained_steps:
        path.unlink()


class _Text(tf.train.experimental.PythonState):
  """A string in a checkpoint."""

  def __init__(self, text: str):
    self._text = text

  def serialize(self) -> str:
    return self._text

  def deserialize(self, string_value: str) -> None:
    self._text = string_value


def append_evaluation(model_dir: Path, evaluation: Mapping[str, Any]) -> None:
  """Adds the `step`, `ema` and metrics of an evaluation to the run's list."""
  append_json_line(model_dir / _EVALUATIONS_FILE, evaluation)


def append_json_line(path: Path, value: Any) -> None:
  """Appends `value` on a line of its own, also after a truncated line."""
  path.parent.mkdir(exist_ok=True)
  is_truncated = path.exists() and path.read_bytes()[-1:] not in (b'', b'\n')
  with path.open('a', encoding='utf-8') as file:
    file.write('\n' * is_truncated + json.dumps(value) + '\n')


def read_evaluations(model_dir: Path) -> list[dict[str, Any]]:
  """Returns the latest evaluation of each step, in the order of the steps."""
  path = model_dir / _EVALUATIONS_FILE
  by_step = {}
  for line in path.read_bytes().splitlines() if path.exists() else ():
    # A kill or a full disk can truncate a line.
    with contextlib.suppress(ValueError):
      evaluation = json.loads(line)
      by_step[evaluation['step']] = evaluation
  return [by_step[step] for step in sorted(by_step)]
