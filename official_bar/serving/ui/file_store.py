"""The temporary files of the web UI: results, uploads and masks."""

import collections
import dataclasses
import secrets
from collections.abc import Sequence
from pathlib import Path

from official_bar.serving.loaded_model import GeneratedImage
from official_bar.serving.service import InputImage
from official_bar.utils.errors import BarError

MAX_FILE_COUNT = 1000
MAX_TOTAL_BYTES = 2**30
URL_PREFIX = 'ui/files'


@dataclasses.dataclass(frozen=True)
class StoredFile:
  """A `GeneratedImage` on disk, under a random ID."""

  path: Path
  byte_count: int
  filename: str
  caption: str
  command: str
  classes: Sequence[int | str]
  prompt: str | None
  seed: int | None

  @property
  def file_id(self) -> str:
    return self.path.name

  @property
  def url(self) -> str:
    return f'{URL_PREFIX}/{self.file_id}'

  def open_image(self) -> InputImage:
    return InputImage.from_bytes(self.path.read_bytes(), self.filename)


class FileStore:
  """Keeps the most recently used files, within a count and a total size."""

  def __init__(self, directory: Path):
    self._directory = directory
    self._files = collections.OrderedDict[str, StoredFile]()
    self._total_bytes = 0

  def add_file(self, image: GeneratedImage) -> StoredFile:
    path = self._directory / secrets.token_hex(16)
    path.write_bytes(image.data)
    stored = self._files[path.name] = StoredFile(
      path,
      len(image.data),
      image.filename,
      image.caption,
      image.command,
      image.classes,
      image.prompt,
      image.seed,
    )
    self._total_bytes += stored.byte_count
    while len(self._files) > 1 and (
      len(self._files) > MAX_FILE_COUNT or self._total_bytes > MAX_TOTAL_BYTES
    ):
      _, oldest = self._files.popitem(last=False)
      oldest.path.unlink(missing_ok=True)
      self._total_bytes -= oldest.byte_count
    return stored

  def get_file(self, file_id: str) -> StoredFile:
    if file_id not in self._files:
      raise BarError(
        'The server no longer has this image, because it restarted or deleted '
        'old files. Generate or upload the image again.'
      )
    self._files.move_to_end(file_id)
    return self._files[file_id]
