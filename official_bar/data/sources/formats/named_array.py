"""One array of a file, and what its name and shape say about its role."""

import dataclasses
import functools
import math
import os
import re

import numpy as np

from official_bar.data import image_arrays
from official_bar.data.image_arrays import ArrayLayout
from official_bar.data.sources import file_types, source
from official_bar.data.sources.formats import array_files
from official_bar.data.sources.labels import (
  split_detection,
)
from official_bar.utils.errors import BarError

_BATCH_WORDS = {'x', 'images', 'imgs', 'data'}
IMAGE_WORDS = _BATCH_WORDS | {'image', 'img', 'features'}
LABEL_WORDS = {'y', 'label', 'labels', 'target', 'targets', 'class', 'classes'}
_FLAT_MNIST_WIDTH = 28 * 28
_MAX_ASPECT_RATIO = 16  # A narrower matrix is not an image.


def split_words(name: str) -> list[str]:
  # ADM's .npz, which `bar sample` writes, has positional names.
  name = name.replace('arr_0', 'images').replace('arr_1', 'labels')
  return re.findall(r'[^\W\d_]+|\d+', name.lower().replace('t10k', 'test'))


@dataclasses.dataclass(eq=False)
class NamedArray:
  """One array of a file.

  Attributes:
    file_index: The index of the file in its listing.
    path: The path of the file in that listing.
    key: The name of the array in the file, or '' if it is the only one.
    values: The array.
  """

  file_index: int
  path: str
  key: str
  values: array_files.Array

  @functools.cached_property
  def file_format(self) -> str | None:
    return file_types.get_array_format(self.path)

  @functools.cached_property
  def name(self) -> str:
    """The last part of the key, or else the file's stem."""
    stem = file_types.remove_container_suffix(os.path.basename(self.path))
    return self.key.rpartition('/')[2] or stem

  @functools.cached_property
  def words(self) -> set[str]:
    return set(split_words(self.name))

  @property
  def group(self) -> tuple[str, str]:
    """What the arrays that may belong together share: a file or directory."""
    if self.key:
      return self.path, self.key.rpartition('/')[0]
    return os.path.dirname(self.path), ''

  @functools.cached_property
  def split(self) -> str:
    if self.file_format == 'CIFAR':
      return 'test' if 'test' in os.path.basename(self.path) else 'train'
    return split_detection.find_split_name(' '.join(self.words))

  @property
  def field_name(self) -> str:
    """The name that source options use: `y` for `y_train`."""
    name = re.sub(f'(?i){self.split}', '', self.name)
    return name.strip('_-. ') or self.name

  @property
  def is_class_list(self) -> bool:
    return self.values.dtype.kind in 'SU' and (
      self.name == 'classes'
      or ('names' in self.words and bool(self.words & LABEL_WORDS))
    )

  @functools.cached_property
  def layout(self) -> ArrayLayout | None:
    """How the array holds images, or None if it does not."""
    shape = self.values.shape
    if self.values.dtype.kind not in 'buif' or not all(shape):
      return None
    if math.prod(shape[1:]) == 1:  # A vector, even as [N, 1, 1, 1].
      return None
    if self.file_format == 'IDX' and len(shape) == 3:
      return ArrayLayout.CHANNELS_LAST
    if len(shape) != 2:
      return image_arrays.infer_layout(shape)
    if self.words & LABEL_WORDS:
      return None
    is_batch = self.words & _BATCH_WORDS or shape[1] == _FLAT_MNIST_WIDTH
    if is_batch and math.isqrt(shape[1]) ** 2 == shape[1] != shape[0]:
      return ArrayLayout.FLAT_GRAY
    if self.key == 'data' and 3 * math.isqrt(shape[1] // 3) ** 2 == shape[1]:
      return ArrayLayout.FLAT_PLANAR
    is_named_image = not self.key or self.words & IMAGE_WORDS
    if is_named_image and max(shape) <= _MAX_ASPECT_RATIO * min(shape):
      return ArrayLayout.IMAGE
    return None

  @property
  def is_field(self) -> bool:
    """Whether each row is a scalar or a vector that may describe an image."""
    rank = sum(length > 1 for length in self.values.shape[1:])
    return rank <= 1 and not self.is_class_list

  @property
  def image_count(self) -> int:
    return 1 if self.layout is ArrayLayout.IMAGE else self.values.shape[0]

  def read_values(self, row: int) -> np.ndarray:
    """Returns the image at `row` with its stored dtype, [H, W, C]."""
    assert self.layout is not None
    try:
      values = self.values[... if self.layout is ArrayLayout.IMAGE else row]
    except BarError:
      raise
    except Exception as error:  # zipfile, zlib and h5py have their own types.
      if getattr(error, 'errno', None):  # An I/O error, not corrupt data.
        raise
      raise source.CorruptExampleError(error) from None
    return image_arrays.to_channels_last(np.asarray(values), self.layout)

  def describe(self) -> str:
    name = f'{self.key} in {self.path}' if self.key else self.path
    return f'{name} ({self.values.dtype} {list(self.values.shape)})'
