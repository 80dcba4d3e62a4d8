"""Generated data set layouts, whose images identify themselves by color."""

import dataclasses
import io
import json
import pathlib
import zipfile

import numpy as np
from hypothesis import strategies as st
from PIL import Image

CLASS_NAMES = 'cat', 'dog', 'sea lion'

_LEVELS = 4  # Of each channel, which gives 64 image IDs.
_STEP = 255 // (_LEVELS - 1)
_STORAGE_KINDS = 'directories', 'zip', 'table', 'sidecars', 'npz'


def make_image(image_id):
  """Returns uint8 [16, 16, 3] of one color, which encodes `image_id` < 64."""
  color = np.array(np.unravel_index(image_id, [_LEVELS] * 3)) * _STEP
  return np.full((16, 16, 3), color, np.uint8)


def identify_image(pixels):
  """Returns the ID of an image from `make_image`, at any size."""
  digits = np.rint(pixels[..., :3].mean((0, 1)) / _STEP).astype(int)
  return int(np.ravel_multi_index(digits, [_LEVELS] * 3))


def _encode_png(image_id):
  buffer = io.BytesIO()
  Image.fromarray(make_image(image_id)).save(buffer, 'PNG')
  return buffer.getvalue()


@dataclasses.dataclass(frozen=True)
class Layout:
  """A data set, and how it is stored.

  Attributes:
    storage: One of `_STORAGE_KINDS`.
    labels: The class name of each image that must be read with labels, by ID.
    validation_ids: Those in the data set's own validation split.
    unlabeled_ids: Further images without a class.
    has_captions: Whether the images have captions.
    has_masks: Whether a mask is stored beside each image file.
  """

  storage: str
  labels: dict[int, str]
  validation_ids: frozenset[int]
  unlabeled_ids: tuple[int, ...]
  has_captions: bool
  has_masks: bool

  @property
  def captions(self):
    return {i: f'image number {i}' for i in self.labels if self.has_captions}

  def write(self, directory):
    """Writes the data set into `directory`, and returns its source spec."""
    directory = pathlib.Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    if self.storage == 'npz':
      np.savez(directory / 'data.npz', **self._build_arrays())
    elif self.storage == 'zip':
      with zipfile.ZipFile(directory / 'data.zip', 'w') as archive:
        for name, content in self._build_files().items():
          archive.writestr(name, content)
    else:
      for name, content in self._build_files().items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return str(directory)

  def _get_split(self, image_id):
    return 'val' if image_id in self.validation_ids else 'train'

  def _build_arrays(self):
    arrays = {}
    for split in {self._get_split(i) for i in self.labels}:
      ids = [i for i in self.labels if self._get_split(i) == split]
      arrays[f'x_{split}'] = np.stack([make_image(i) for i in ids])
      arrays[f'y_{split}'] = [self.labels[i] for i in ids]
      if self.has_captions:
        arrays[f'caption_{split}'] = [self.captions[i] for i in ids]
    if self.unlabeled_ids:
      arrays['x_test'] = np.stack([make_image(i) for i in self.unlabeled_ids])
    return arrays

  def _build_files(self):
    is_table = self.storage == 'table'
    files, rows = {}, ['file_name,label,split' + ',text' * self.has_captions]
    for i, label in self.labels.items():
      split, caption = self._get_split(i), self.captions.get(i)
      stem = f'{split}/{label}/{i}'
      if is_table:
        stem = f'images/{i}'
        cells = [f'{stem}.png', label, split, caption]
        rows.append(','.join(filter(None, cells)))
      elif self.storage == 'sidecars':
        stem = f'{split}/{i}'
        files[f'{stem}.json'] = json.dumps({'label': label}).encode()
      files[f'{stem}.png'] = _encode_png(i)
      if caption and not is_table:
        files[f'{stem}.txt'] = caption.encode()
      if self.has_masks:
        files[f'{stem}_mask.png'] = _encode_png(0)
    for i in self.unlabeled_ids:
      files[f'{"images" if is_table else "test"}/{i}.png'] = _encode_png(i)
    if is_table:
      files['metadata.csv'] = '\n'.join(rows).encode()
    return files


@st.composite
def dataset_layouts(draw):
  """Returns a strategy of `Layout`s with 8 to 20 labeled images."""
  ids = draw(st.permutations(range(1, _LEVELS**3)))
  count, class_count = draw(st.integers(8, 20)), draw(st.integers(2, 3))
  validation_count = draw(st.sampled_from([0, class_count]))
  return Layout(
    storage=draw(st.sampled_from(_STORAGE_KINDS)),
    labels={ids[i]: CLASS_NAMES[i % class_count] for i in range(count)},
    validation_ids=frozenset(ids[:validation_count]),
    unlabeled_ids=tuple(ids[count : count + draw(st.integers(0, 6))]),
    has_captions=draw(st.booleans()),
    has_masks=draw(st.booleans()),
  )
