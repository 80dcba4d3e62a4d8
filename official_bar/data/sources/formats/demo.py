"""Opens the subset of Fashion-MNIST that ships with the package."""

import pathlib

import numpy as np

from official_bar.data import image_arrays
from official_bar.data.sources import filesystem, source, validation_split
from official_bar.data.sources.dataset_index import DatasetIndex
from official_bar.data.sources.formats import directory
from official_bar.data.sources.scan_report import ScanReport
from official_bar.data.sources.source_options import SourceOptions
from official_bar.utils import outputs
from official_bar.utils.errors import BarError

_FILE = pathlib.Path(__file__).parents[2] / 'fashion_mnist' / 'images.npz'


def _is_shadowed() -> bool:
  """Returns whether ./demo holds data, and is not the output of `bar demo`."""
  if not filesystem.is_directory('demo'):
    return False
  if outputs.detect_output_kind('demo') == 'run':
    return False
  index = DatasetIndex('demo', SourceOptions())
  paths = directory.remove_outputs(index, list(directory.walk_files('demo')))
  return any(map(directory.is_data_file, paths))


def is_tokenized_demo(cache: source.ExampleStore) -> bool:
  """Returns whether the token `cache` starts with the demo's first image."""
  with np.load(_FILE) as file:
    if cache.class_names != file['class_names'].tolist():  # The fast case.
      return False
    pixels = image_arrays.expand_channels(file['images'][0, ..., np.newaxis])
  first_hash = validation_split.get_image_hashes(cache)[:1].tobytes()
  return first_hash == validation_split.hash_image(pixels)


def open_demo() -> source.ExampleStore:
  if _is_shadowed():
    raise BarError(
      '`demo` could be the directory ./demo or the built-in data set. Write '
      './demo for the first, or work in another directory for the second.'
    )
  with np.load(_FILE) as file:
    gray_pixels, labels = file['images'], file['labels']
    held_out, class_names = file['held_out'], file['class_names'].tolist()
  pixels = image_arrays.expand_channels(gray_pixels[..., np.newaxis])
  return source.ExampleStore(
    labels=labels,
    class_names=class_names,
    read=pixels.__getitem__,
    name='demo image {}'.format,
    digest=source.compute_digest(gray_pixels),
    report=ScanReport({'part of Fashion-MNIST': None}),
    held_out=held_out,
    is_demo=True,
    threaded=False,
  )
