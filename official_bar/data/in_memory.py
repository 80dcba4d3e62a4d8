"""Makes data sources of images that a Python program holds."""

import hashlib
import io
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from official_bar.data import image_arrays, images
from official_bar.data.image_arrays import ArrayLayout
from official_bar.data.sources import source, source_options
from official_bar.data.sources.labels import label_values
from official_bar.data.sources.scan_report import ScanReport
from official_bar.utils import files, outputs
from official_bar.utils.errors import BarError

_TABLE_NAME = 'metadata.jsonl'
_MAX_CACHE_BYTES = 2**32


class _Example(NamedTuple):
  class_name: str
  image: str | Image.Image | np.ndarray  # A path, an image or its pixels.
  caption: str


def open_images(data: Any) -> source.Source:
  """Returns a source of `data`, and writes no file.

  Args:
    data: A list of images or an array [N, ...], which is one class, or a
      mapping from class names to those. An image is a PIL image, a path, or a
      uint8 array [H, W] or [H, W, C].
  """
  examples = _list_examples(data)
  class_names, labels = np.unique(
    [example.class_name for example in examples], return_inverse=True
  )

  def read_row(row: int) -> bytes | np.ndarray:
    image = examples[row].image
    if isinstance(image, str):
      return images.read_file(image)
    if isinstance(image, Image.Image):
      return np.asarray(images.read_full_image(image))
    return np.ascontiguousarray(image_arrays.expand_channels(image))

  hasher = hashlib.sha256()
  for row in range(len(examples)):
    hasher.update(read_row(row))  # type: ignore[arg-type]
  store = source.ExampleStore(
    labels=labels,
    class_names=class_names.tolist(),
    read=read_row,
    name='image {}'.format,
    digest=source.compute_digest(hasher.digest()),
    report=ScanReport(),
  )
  return source.Source.from_store('the images in memory', store)


def materialize_source(data: Any) -> str:
  """Returns a source spec for `data`, which a run can open again.

  Images are written to a directory in the user's cache. The same images give
  the same directory, so a repeated call resumes its run.

  Args:
    data: A source spec or a path, which is returned as a string, or whatever
      `open_images` takes. An image may also be a tuple (image, caption).
  """
  if isinstance(data, str | os.PathLike):
    return os.fspath(data)
  examples, hasher = _list_examples(data), hashlib.sha256()
  for class_name, image, caption in examples:
    hasher.update(f'{class_name!a}{caption and ascii(caption)}'.encode())
    hasher.update(_encode_image(image))

  def write_directory(directory: Path) -> None:
    directory.mkdir()
    with (directory / _TABLE_NAME).open('w') as table:
      for index, (class_name, image, caption) in enumerate(examples):
        # The format is detected from the content, so one extension is enough.
        (directory / f'{index}.png').write_bytes(_encode_image(image))
        row = {'file_name': f'{index}.png', 'label': class_name}
        row |= {'text': caption} if caption else {}
        print(json.dumps(row), file=table)

  directory = files.get_cache_directory() / 'pictures' / hasher.hexdigest()[:16]
  outputs.get_or_create_cached(
    directory, write_directory, lambda path: (path / _TABLE_NAME).exists()
  )
  files.evict_oldest(
    directory.parent, max_bytes=_MAX_CACHE_BYTES, in_use=directory
  )
  if label_values.are_literal({example.class_name for example in examples}):
    return str(directory)
  return source_options.add_source_options(
    str(directory), missing='', multilabel='combine'
  )


def _list_examples(data: Any) -> list[_Example]:
  classes = data if isinstance(data, Mapping) else {'images': data}
  if not classes:
    raise BarError('The data is an empty mapping; expected at least one class.')
  examples = []
  for key, items in classes.items():
    name = f'The data of class {key!r}' if classes is data else 'The data'
    if hasattr(items, 'shape') and np.asarray(items).dtype != object:
      items = _split_batch(np.asarray(items), name)
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
      raise BarError(
        f'{name} is a {type(items).__name__}; expected a list of images.'
      )
    if not (items := list(items)):
      raise BarError(f'{name} is empty; expected at least one image.')
    for item in items:
      is_pair = isinstance(item, tuple) and len(item) == 2
      image, caption = item if is_pair else (item, '')
      if not isinstance(caption, str):
        raise BarError(
          f'{name} has a pair whose second item is {caption!r}; expected a '
          'caption string. For classes, pass a mapping from names to images.'
        )
      examples.append(_Example(str(key), _check_image(image, name), caption))
  return examples


def _split_batch(array: np.ndarray, name: str) -> list[Any]:
  """Returns the items of `array`: a batch, one image, or a vector of paths."""
  if array.ndim == 1 or not array.size:
    return array.tolist()
  layout = image_arrays.infer_layout(array.shape)
  if layout is None:
    raise BarError(
      f'{name} has shape {list(array.shape)}; expected [N, H, W] or '
      '[N, H, W, C] with 1 to 4 channels.'
    )
  if layout is ArrayLayout.IMAGE:
    return [array]
  return [image_arrays.to_channels_last(row, layout) for row in array]


def _check_image(image: Any, name: str) -> str | Image.Image | np.ndarray:
  """Returns an existing path, a PIL image, or uint8 pixels [H, W, C]."""
  if isinstance(image, Image.Image):
    return image
  if isinstance(image, str | os.PathLike):
    if not (path := files.expand_path(image)).is_file():
      raise BarError(f'{name} lists {image}, which is not an existing file.')
    return str(path)
  if not hasattr(image, 'shape'):
    actual = f'a {type(image).__name__}'
  else:
    pixels = np.asarray(image)
    is_image = image_arrays.infer_layout(pixels.shape) is ArrayLayout.IMAGE
    if is_image and pixels.dtype == np.uint8:
      return np.atleast_3d(pixels)
    actual = f'a {pixels.dtype} array {list(pixels.shape)}'
  raise BarError(
    f'{name} has {actual}; expected a PIL image, a path, or a uint8 array '
    '[H, W] or [H, W, C].'
  )


def _encode_image(image: str | Image.Image | np.ndarray) -> bytes:
  if isinstance(image, str):
    return Path(image).read_bytes()
  if isinstance(image, np.ndarray):
    image = Image.fromarray(image_arrays.expand_channels(image))
  buffer = io.BytesIO()
  images.read_full_image(image).save(buffer, 'PNG', compress_level=1)
  return buffer.getvalue()
