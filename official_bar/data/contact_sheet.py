"""Builds a grid of a source's examples, with one row for each class."""

import numpy as np

from official_bar.data import images, loader
from official_bar.data.sources import validation_split
from official_bar.data.sources.source import Source
from official_bar.utils import image_io

_MAX_DEFAULT_SIZE = 256


def build_contact_sheet(
  source: Source, size: int | None, max_classes: int, column_count: int
) -> np.ndarray:
  """Returns a grid of central crops, uint8 [H, W, 3].

  Args:
    source: A source of images.
    size: The size of each crop. None uses the first image's, up to 256.
    max_classes: The maximum number of rows.
    column_count: The number of examples of each class.
  """
  source.require_images()
  size = size or min(loader.get_native_size(source), _MAX_DEFAULT_SIZE)
  load_batch = loader.Loader(source, images.Crop(size))
  order = validation_split.get_stratified_order(source.labels)
  labels = source.labels[order]
  rows, titles = [], []
  for label in np.unique(labels[:max_classes]).tolist():
    crops, is_valid = load_batch(order[labels == label][:column_count])
    rows.append(np.full((column_count, size, size, 3), 255, np.uint8))
    rows[-1][: is_valid.sum()] = crops[is_valid]
    titles.append(f'{label}: {source.class_names[label]}')
    titles += [''] * (column_count - 1)
  return image_io.make_grid(np.concatenate(rows), column_count, titles)
