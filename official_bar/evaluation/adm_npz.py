"""Reads and writes the `.npz` files of ADM's evaluator, in bounded memory.

`arr_0` holds the images, `arr_1` their labels, and `mu`, `sigma` and the like
their statistics. Files written here add `official_bar`, a JSON string that
records how they were generated.
"""

import contextlib
import hashlib
import json
import logging
import math
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from official_bar import data
from official_bar.data import loader
from official_bar.data.sources import validation_split
from official_bar.inference import model as model_lib
from official_bar.inference import sampling_job
from official_bar.utils import files, format_version, outputs
from official_bar.utils import progress as progress_lib
from official_bar.utils.errors import BarError, format_list

FORMAT_VERSION = 1
NOTES_ARRAY = 'official_bar'
_PIXELS_FILENAME, _SETTINGS_FILENAME = 'pixels', 'settings.json'
_NON_IMAGE_ARRAY = re.compile(rf'(mu|sigma)(_\w+)?|vectors|{NOTES_ARRAY}')

_log = logging.getLogger(__name__)


def is_npz(spec: files.PathLike) -> bool:
  path = files.expand_path(spec)
  return path.suffix.lower() == '.npz' and not path.is_dir()


def pack_notes(notes: dict[str, Any]) -> np.ndarray:
  """Returns `notes` as an array of one string, which needs no pickle."""
  return np.array(json.dumps({'format_version': FORMAT_VERSION, **notes}))


class Reader:
  """An `.npz` of images, of statistics, or of both.

  Attributes:
    path: The file.
    names: The names of its arrays.
    notes: What this package recorded in it; empty in other files.
    source: Its images, or None if it has only statistics.
    image_size: Their size, or None if the file does not record it.
  """

  def __init__(self, path: files.PathLike):
    self.path = files.expand_path(path)
    with self._open_archive() as archive:
      self.names = {name.removesuffix('.npy') for name in archive.namelist()}
      has_notes = NOTES_ARRAY in self
      self.notes = (
        json.loads(str(self.read_array(NOTES_ARRAY))) if has_notes else {}
      )
    version = self.notes.pop('format_version', FORMAT_VERSION)
    format_version.check_version(version, FORMAT_VERSION, self.path)
    self.source, self.image_size = None, self.notes.get('image_size')
    if not all(map(_NON_IMAGE_ARRAY.fullmatch, self.names)):
      self.source = data.open_source(str(self.path), needs_labels=False)
      self.image_size = loader.get_native_size(self.source)

  def __contains__(self, name: str) -> bool:
    return name in self.names

  def read_array(self, name: str) -> np.ndarray:
    if name not in self:
      raise BarError(
        f'{self.path} lacks the array {name}. It has: '
        f'{format_list(sorted(self.names))}.'
      )
    with self._open_archive() as archive, archive.open(f'{name}.npy') as file:
      return np.lib.format.read_array(file, allow_pickle=False)

  def select_images(self, limit: int | None) -> data.Source:
    """Returns up to `limit` images that cover the classes, in file order."""
    assert self.source is not None
    if limit is None:  # The source reads in place, without the ZIP checksums.
      with self._open_archive() as archive:
        if corrupt_name := archive.testzip():
          raise zipfile.BadZipFile(f'wrong checksum in {corrupt_name}')
    labels = self.source.labels
    # Where the labels cycle, as `write_samples` gets them, these are the first.
    order = validation_split.get_stratified_order(
      labels, shuffle=not labels.any()
    )
    return self.source.take(np.sort(order[:limit]))

  @contextlib.contextmanager
  def _open_archive(self) -> Iterator[zipfile.ZipFile]:
    try:
      with zipfile.ZipFile(self.path) as archive:
        yield archive
    except BarError:
      raise
    except FileNotFoundError:
      raise BarError(f'There is no file {self.path}.') from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
      raise BarError(
        f'{self.path} is truncated, corrupt, or not an .npz of plain arrays '
        f'({error}). Copy or create it again.'
      ) from error


def write_samples(
  model: model_lib.Model,
  output: Path,
  labels: np.ndarray,
  *,
  overwrite: bool = False,
  seed: int = 0,
  batch_size: int | None = None,
  **sampling: Any,
) -> None:
  """Samples an image for each label into `output`, or resumes doing so.

  The pixels are appended to one file in the directory `<output>.unfinished`.
  That file's length is the only record of progress, so a crash cannot leave an
  inconsistent state.

  Args:
    model: The model to sample from.
    output: The `.npz` to write.
    labels: [N], in the order of the file.
    overwrite: Whether a finished `output` may be replaced.
    seed: Image i has the noise of (seed, i).
    batch_size: The number of images that each device samples at once.
    **sampling: `guidance_scale`, `temperature` or `tokens_allocation`.
  """
  work_directory = output.with_name(f'{output.name}.unfinished')
  pixels_path = work_directory / _PIXELS_FILENAME
  with (
    outputs.lock_output(output, is_directory=False, overwrite=overwrite),
    outputs.lock_resumable_directory(
      work_directory, 'unfinished samples', [_PIXELS_FILENAME]
    ),
    pixels_path.open('a+b') as pixels_file,
  ):
    try:
      saved_settings = _read_saved_settings(work_directory)
      # The default depends on the free memory, which may have changed.
      batch_size = batch_size or saved_settings.get('batch_size')
      job = sampling_job.SamplingJob(
        model, labels, seed, batch_size, **sampling
      )
      shape = model.image_size, model.image_size, model.channels
      notes = {
        'model_fingerprint': model.fingerprint(),
        'sampling': job.recorded_settings,
      }
      _check_or_save_settings(job, notes, saved_settings, work_directory)
      start = _truncate_to_complete_batches(pixels_file, job, math.prod(shape))
      with progress_lib.ProgressBar('Sampling', len(labels), start) as progress:
        for images in job.iterate_batches(model.get_replicas(), start):
          pixels_file.write(images.tobytes())
          pixels_file.flush()
          os.fsync(pixels_file.fileno())
          progress.update(len(images))
      _write_archive(job, notes, pixels_file, shape, output)
      pixels_file.truncate(0)
    finally:
      if not pixels_path.stat().st_size:  # There is nothing to resume.
        shutil.rmtree(work_directory, ignore_errors=True)


def _read_saved_settings(work_directory: Path) -> dict[str, Any]:
  """Returns the settings of the unfinished images; empty if there are none."""
  if not (work_directory / _PIXELS_FILENAME).stat().st_size:
    return {}
  path = work_directory / _SETTINGS_FILENAME
  try:
    settings = dict(json.loads(path.read_bytes()))
  except (FileNotFoundError, ValueError, TypeError) as error:
    raise BarError(
      f'{path} is missing or corrupt. Delete {work_directory} to start again.'
    ) from error
  format_version.check_version(
    settings.get('format_version'), FORMAT_VERSION, path
  )
  return settings


def _check_or_save_settings(
  job: sampling_job.SamplingJob,
  notes: dict[str, Any],
  saved_settings: dict[str, Any],
  work_directory: Path,
) -> None:
  path = work_directory / _SETTINGS_FILENAME
  settings = {
    'format_version': FORMAT_VERSION,
    'num_images': len(job.labels),
    'labels': hashlib.sha256(job.labels.tobytes()).hexdigest(),
    'weights': notes['model_fingerprint'],
    **job.recorded_settings,
  }
  if not saved_settings:
    path.write_text(json.dumps(settings, indent=2))
  elif changed := [
    key
    for key in settings | saved_settings
    if settings.get(key) != saved_settings.get(key)
  ]:
    raise BarError(
      f'An unfinished job had other {format_list(changed)}; see {path}. Repeat '
      f'its values to resume, or delete {work_directory} to start again.'
    )


def _truncate_to_complete_batches(
  pixels_file: IO[bytes], job: sampling_job.SamplingJob, image_bytes: int
) -> int:
  """Returns the number of images that remain in `pixels_file`."""
  count = pixels_file.seek(0, os.SEEK_END) // image_bytes
  if count < len(job.labels):  # Rounding may depend on a batch's other images.
    count -= count % job.batch_size
  if count:
    _log.info('Resuming after %d of %d images.', count, len(job.labels))
  pixels_file.truncate(count * image_bytes)
  return count


def _write_archive(
  job: sampling_job.SamplingJob,
  notes: dict[str, Any],
  pixels_file: IO[bytes],
  shape: tuple[int, ...],
  output: Path,
) -> None:
  """Copies the images into `output`, back in the order of the labels."""
  image_bytes, count = math.prod(shape), len(job.labels)
  header = {'descr': '|u1', 'fortran_order': False, 'shape': (count, *shape)}
  with (
    files.write_atomically(output) as staged,
    zipfile.ZipFile(staged, 'w') as archive,
  ):
    with (
      archive.open('arr_0.npy', 'w', force_zip64=True) as file,
      progress_lib.ProgressBar('Writing', count) as progress,
    ):
      np.lib.format.write_array_header_1_0(file, header)
      for index in np.argsort(job.order).tolist():
        pixels_file.seek(index * image_bytes)
        file.write(pixels_file.read(image_bytes))
        progress.update()
    for name, array in ('arr_1', job.labels), (NOTES_ARRAY, pack_notes(notes)):
      with archive.open(f'{name}.npy', 'w') as file:
        np.lib.format.write_array(file, array)
