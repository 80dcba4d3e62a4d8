"""The images of a source with their labels, as the format readers find them."""

import bisect
import copy
import dataclasses
import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from official_bar.data.sources import filesystem
from official_bar.data.sources.scan_report import ScanReport
from official_bar.data.sources.source import CorruptExampleError
from official_bar.data.sources.source_options import (
  AmbiguousLabelsError,
  SourceOptions,
)
from official_bar.utils.errors import BarError

OTHER_FILES = 'files that are not images of a known kind'

# Returns the file content, or the pixels, of the image at an index.
ImageReader = Callable[[int], bytes | np.ndarray]


def normalize_unicode(name: str) -> str:
  """Returns `name` in NFC, as it is typed. macOS stores file names in NFD."""
  if name.isascii():
    return name
  # Python keeps the undecodable bytes of a path as surrogates.
  name = re.sub('[\ud800-\udc7f\udd00-\udfff]', '?', name)
  name = name.encode(errors='surrogateescape').decode(errors='backslashreplace')
  return unicodedata.normalize('NFC', name)


def find_non_utf8(paths: Sequence[str]) -> list[str]:
  """Returns the `paths` with bytes that Python could not decode as UTF-8."""
  return [
    path
    for path in paths
    if not path.isascii() and re.search('[\udc80-\udcff]', path)
  ]


@dataclasses.dataclass
class FileListing:
  """The files in a directory or an archive.

  Attributes:
    paths: Relative paths. One that ends in / is a directory that was skipped.
    read: Returns the content of the file at an index. It may raise
      `CorruptExampleError`.
    get_range: Returns the location of that content, extracting it if needed.
    archive: The archive, or None for files on a disk.
    read_sequentially: A faster `read` for small files in order; only for tars.
    is_truncated: Whether the archive is truncated or corrupt after these files.
    non_utf8_paths: The paths whose stored bytes are not UTF-8.
  """

  paths: list[str]
  read: Callable[[int], bytes]
  get_range: Callable[[int], filesystem.ByteRange]
  archive: filesystem.ByteRange | None = None
  read_sequentially: Callable[[int], bytes] | None = None
  is_truncated: bool = False
  non_utf8_paths: Sequence[str] = ()

  @property
  def is_tar(self) -> bool:
    return self.read_sequentially is not None

  def open_container(self, index: int, location: str) -> filesystem.ByteRange:
    """Returns the file at `index`, which holds many images, or raises.

    Args:
      index: An index into `paths`.
      location: The file's full path, for error messages.
    """
    try:
      content = self.get_range(index)
    except CorruptExampleError as error:
      raise BarError(f'Cannot extract {location}: {error}.') from None
    filesystem.check_not_lfs_pointer(content, location)
    return content


class DatasetIndex:
  """Every image of a source, with the metadata that its format provides.

  Attributes:
    root: The directory or file that `paths` are relative to.
    options: The options of the source spec.
    paths: The path of each image. An archive appears as a directory.
    labels: The class of each image as a string, or ''.
    splits: The split of each image, or ''.
    captions: The caption of each image, or ''. They are read only with
      `options.needs_captions`.
    class_numbers: If labels are class indices, the known names by index. None
      if labels are names.
    allows_unlabeled: Whether the labels come from a table or a column, which
      may omit any number of images.
    documents: A reader for each file that may be a table, by its path.
    used_documents: The paths of those that were used.
    fields: The other fields of the examples, for error messages.
    has_sidecar_labels: Whether files beside the images gave labels.
    has_chunks: Whether numbered directories are known not to be classes.
    has_image_field: Whether a reader found the field of `::image`.
    has_explicit_paths: Whether the user listed each image.
    has_tokens: Whether the files are the authors' NPZ files of tokens.
    has_arrays: Whether the images are arrays, which need no decoding.
    shards: The example count of each archive, and whether it is truncated.
    disk_files: The files that hold the images, relative to `root`.
    report: What to tell the user.
  """

  def __init__(self, root: str, options: SourceOptions):
    self.root, self.options = root, options
    self.paths: list[str] = []
    self.labels: list[str] = []
    self.splits: list[str] = []
    self.captions: list[str] = []
    self.class_numbers: dict[int, str] | None = None
    self.allows_unlabeled = False
    self.documents: dict[str, Callable[[], bytes]] = {}
    self.used_documents: set[str] = set()
    self.fields: dict[str, None] = {}
    self.has_sidecar_labels = False
    self.has_chunks = False
    self.has_image_field = False
    self.has_explicit_paths = False
    self.has_tokens = False
    self.has_arrays = False
    self.shards: dict[str, tuple[int, bool]] = {}
    self.disk_files: list[str] = []
    self.report = ScanReport()
    self._first_rows: list[int] = []
    self._readers: list[ImageReader] = []

  def copy_for_labeling(self) -> 'DatasetIndex':
    """Returns a copy to which a label table can be applied on trial."""
    other = copy.copy(self)
    other.labels, other.splits = self.labels.copy(), self.splits.copy()
    other.used_documents = self.used_documents.copy()
    other.report = copy.deepcopy(self.report)
    return other

  def get_location(self, path: str) -> str:
    return f'{self.root}/{path}'.rstrip('/')

  def add_images(
    self,
    prefix: str,
    paths: Sequence[str],
    read: ImageReader,
    *,
    labels: Sequence[str] = (),
    captions: Sequence[str] = (),
    split: str = '',
  ) -> None:
    """Appends images.

    Args:
      prefix: The path of their directory or archive, with a trailing slash.
      paths: Their paths within it.
      read: Returns the image at an index of `paths`.
      labels: The class of each, if the format provides classes.
      captions: The caption of each, likewise.
      split: The split of all of them, if the format provides it.
    """
    self._first_rows.append(len(self.paths))
    self._readers.append(read)
    self.paths += [prefix + path for path in paths]
    self.labels += labels or [''] * len(paths)
    self.captions += captions or [''] * len(paths)
    self.splits += [split] * len(paths)

  def add_class_numbers(
    self, location: str, names: dict[int, str] | None = None
  ) -> None:
    """Records that the file `location` has class indices, and any `names`."""
    names, known_names = names or {}, self.class_numbers or {}
    if any(known_names.get(n, name) != name for n, name in names.items()):
      raise AmbiguousLabelsError(
        f'{location} has other class names than the shards before it. Pass the '
        'shards of one data set.'
      )
    self.class_numbers = known_names | names

  def build_reader(self) -> ImageReader:
    """Returns a reader by row, which holds no reference to this index."""
    first_rows, readers = self._first_rows, self._readers

    def read_row(row: int) -> bytes | np.ndarray:
      part = bisect.bisect(first_rows, row) - 1
      return readers[part](row - first_rows[part])

    return read_row
