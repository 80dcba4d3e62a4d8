"""An indexed list of examples, independent of the data set's format."""

import dataclasses
import functools
import hashlib
import logging
import math
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np

from official_bar.data.sources import disk_cache
from official_bar.data.sources.scan_report import ScanReport
from official_bar.utils.errors import BarError

MAX_CLASSES = 1_000_000
# The names of splits, by preference.
TRAIN_NAMES = ('train', 'training')
VALIDATION_NAMES = ('val', 'validation', 'valid', 'eval', 'test', 'testing')

_log = logging.getLogger(__name__)


class CorruptExampleError(Exception):
  """One example cannot be read. The message is a clause with the reason."""


def get_max_corrupt_count(count: int) -> int:
  """Returns how many of `count` examples, or shards, may be corrupt."""
  return max(count // 100, min(5, math.ceil(count / 10)))


def compute_digest(*parts: bytes | np.ndarray) -> str:
  hasher = hashlib.sha256()
  for part in parts:
    hasher.update(part if isinstance(part, bytes) else part.tobytes())
  return hasher.hexdigest()[:16]


class PackedStrings:
  """Strings with a common prefix, in a fifth of the memory of a list."""

  def __init__(self, strings: Iterable[str], prefix: str = ''):
    self.prefix, self.packed = prefix, disk_cache.pack_strings(strings)
    self._offsets = np.append(0, np.flatnonzero(self.packed == 0) + 1)

  def __call__(self, index: int) -> str:
    start, end = self._offsets[index : index + 2].tolist()
    return self.prefix + disk_cache.unpack_strings(self.packed[start:end])[0]

  def __iter__(self) -> Iterator[str]:
    return map(self, range(len(self._offsets) - 1))

  def count_nonempty(self) -> int:
    return int((np.diff(self._offsets) > 1).sum())


class ImageCache(dict[Hashable, np.ndarray]):
  """Decoded crops of one store. It stops growing at `max_bytes`, 0 at first."""

  max_bytes: float = 0
  _total_bytes = 0

  def add(self, key: Hashable, pixels: np.ndarray) -> None:
    if self._total_bytes + pixels.nbytes <= self.max_bytes:
      self._total_bytes += pixels.nbytes
      self[key] = pixels

  def clear(self) -> None:
    """Releases the crops, and accepts no more."""
    self.max_bytes = self._total_bytes = 0
    super().clear()


@dataclasses.dataclass(frozen=True)
class TokenFormat:
  """What a source of tokens holds for each image.

  Attributes:
    cells: The number of tokens of an image.
    bits: The number of bits of a token.
    has_flips: Whether mirror images were tokenized too.
    fingerprint: The tokenizer's fingerprint, if it was recorded.
    max_shift: The largest shift that was tokenized, in pixels.
  """

  cells: int
  bits: int
  has_flips: bool = True
  fingerprint: str | None = None
  max_shift: int = 0


@dataclasses.dataclass(eq=False)
class ExampleStore:
  """Every row of a data set.

  Attributes:
    labels: Integers [N].
    class_names: None if the data has only numbers.
    read: Returns a row's image file; or its pixels, uint8 [H, W, 3 or 4]; or
      its tokens [views, cells, bits], in the order of `list_augmentations`. It
      may raise `CorruptExampleError`.
    name: Returns a row's path or another description.
    digest: Changes when the list of rows does, but not when the data moves.
    report: What to tell the user.
    files: The files that hold the rows. None if `digest` covers the content.
    hashes: The result of `validation_split.get_image_hashes`, once computed.
    held_out: Booleans [N], if the data set has its own validation split.
    captions: The caption of each row, or ''. None unless they were requested.
    tokens: None for images.
    pads: Whether images are padded to a square instead of cropped.
    background: The RGB color behind transparent images, if the user chose one.
    unlabeled_class: The label of the images without a class, if there are any.
    is_demo: Whether the rows are the built-in data set, or tokens of it.
    threaded: Whether loading a row is slow enough to gain from threads.
    image_cache: Decoded crops by row.
    corrupt_rows: The rows that have failed to load so far.
    logged_backgrounds: The default backgrounds that the user was told about.
  """

  labels: np.ndarray
  class_names: list[str] | None
  read: Callable[[int], bytes | np.ndarray]
  name: Callable[[int], str]
  digest: str
  report: ScanReport
  files: PackedStrings | None = None
  hashes: np.ndarray | None = None
  held_out: np.ndarray | None = None
  captions: PackedStrings | None = None
  tokens: TokenFormat | None = None
  pads: bool = False
  background: tuple[int, int, int] | None = None
  unlabeled_class: int | None = None
  is_demo: bool = False
  threaded: bool = True

  def __post_init__(self) -> None:
    # These are not fields: `dataclasses.replace` may renumber the rows.
    self.image_cache = ImageCache()
    self.corrupt_rows: set[int] = set()
    self.logged_backgrounds: set[tuple[int, int, int]] = set()
    self._lock = threading.Lock()

  @property
  def names(self) -> list[str]:
    """The class names, or else the labels as strings."""
    return self.class_names or [str(n) for n in range(self.labels.max() + 1)]

  @property
  def is_cache(self) -> bool:
    return bool(self.tokens and self.tokens.fingerprint)

  def share_row_state(self, other: 'ExampleStore') -> None:
    """Shares what `other`, a store with the same rows, has loaded."""
    self.hashes, self.image_cache = other.hashes, other.image_cache
    self.corrupt_rows, self._lock = other.corrupt_rows, other._lock
    self.logged_backgrounds = other.logged_backgrounds

  def skip_corrupt_row(self, row: int, reason: object) -> None:
    """Logs and counts a corrupt row, and raises `BarError` after too many."""
    with self._lock:
      is_new = row not in self.corrupt_rows
      self.corrupt_rows.add(row)
      count, total = len(self.corrupt_rows), len(self.labels)
    if count > get_max_corrupt_count(total):
      raise BarError(
        f'Too many examples are unusable: {count} of {total} so far, such as '
        f'{self.name(row)} ({reason}). Fix or remove them.'
      )
    if is_new:
      _log.warning(
        'Skipping %s: %s (%d skipped so far).', self.name(row), reason, count
      )


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
  """One split of a data set.

  Attributes:
    spec: The source, as the user wrote it.
    store: The whole data set.
    rows: The store's row of each example, [N].
    labels: Indices into `class_names`, int32 [N].
    class_names: The names, or numbers as strings if the data has no names.
  """

  spec: str
  store: ExampleStore = dataclasses.field(repr=False)
  rows: np.ndarray
  labels: np.ndarray
  class_names: list[str]

  @classmethod
  def from_store(cls, spec: str, store: ExampleStore) -> 'Source':
    """Returns a source with every row of `store`."""
    labels = store.labels.astype(np.int32)
    return cls(spec, store, np.arange(len(labels)), labels, store.names)

  def __len__(self) -> int:
    return len(self.rows)

  def take(self, selection: np.ndarray) -> 'Source':
    """Returns the examples that `selection`, a mask or indices, selects."""
    rows, labels = self.rows[selection], self.labels[selection]
    return dataclasses.replace(self, rows=rows, labels=labels)

  def get_name(self, index: int) -> str:
    """Returns the path, or another description, of the example at `index`."""
    return self.store.name(self.rows.item(index))

  @functools.cached_property
  def captions(self) -> list[str] | None:
    """The caption of each example, or ''. None unless they were requested."""
    if self.store.captions is None:
      return None
    return list(map(self.store.captions, self.rows.tolist()))

  @functools.cached_property
  def identity(self) -> str:
    """Changes when the list of examples does, but not when the data moves."""
    return compute_digest(self.store.digest.encode(), self.rows, self.labels)

  @property
  def is_demo(self) -> bool:
    return self.store.is_demo

  @property
  def has_tokens(self) -> bool:
    return self.store.tokens is not None

  @property
  def cells(self) -> int | None:
    return self.store.tokens.cells if self.store.tokens else None

  @property
  def bits(self) -> int | None:
    return self.store.tokens.bits if self.store.tokens else None

  @property
  def tokenizer_fingerprint(self) -> str | None:
    return self.store.tokens.fingerprint if self.store.tokens else None

  def check_tokenizer(self, fingerprint: str, cells: int, bits: int) -> None:
    """Raises `BarError` if the source has tokens of another tokenizer.

    Args:
      fingerprint: The fingerprint of the tokenizer in use.
      cells: Its number of tokens for an image.
      bits: Its number of bits for a token.
    """
    remedy = 'Use that tokenizer, or run `bar tokenize` with this one.'
    if self.has_tokens and (self.cells, self.bits) != (cells, bits):
      raise BarError(
        f'{self.spec} was made by another tokenizer, with {self.cells} cells '
        f'of {self.bits} bits instead of {cells} of {bits}. {remedy}'
      )
    if self.has_tokens and self.tokenizer_fingerprint is None:
      _log.info(
        '%s does not record its tokenizer, so only its sizes are checked.',
        self.spec,
      )
    if self.tokenizer_fingerprint not in (None, fingerprint):
      raise BarError(f'{self.spec} was made by another tokenizer. {remedy}')

  def require_images(self) -> None:
    if self.has_tokens:
      raise BarError(f'{self.spec} holds tokens; expected images.')
