"""Reads StyleGAN's `dataset.json`: {"labels": [[path, label], ...] or null}."""

import json
import os
from typing import Any

from official_bar.data.sources import source
from official_bar.data.sources.dataset_index import DatasetIndex
from official_bar.data.sources.labels import label_values, tables
from official_bar.data.sources.labels.path_matcher import PathMatcher
from official_bar.data.sources.labels.table import Table
from official_bar.data.sources.source_options import AmbiguousLabelsError


def _parse_label(value: Any, location: str) -> str:
  """Returns the class of a number or of a one-hot vector."""
  if isinstance(value, list) and len(value) > 1:
    nonzero = [i for i, item in enumerate(value) if item != 0]
    if len(nonzero) == 1 and value[nonzero[0]] == 1:
      value = nonzero[0]
  return label_values.parse_label(value, location)


def apply_labels(index: DatasetIndex) -> None:
  """Labels the images that any `dataset.json` in `index` lists."""
  for path, read_document in index.documents.items():
    if os.path.basename(path) != 'dataset.json':
      continue
    location = index.get_location(path)
    try:
      document = json.loads(read_document())
      if not isinstance(document, dict) or 'labels' not in document:
        continue  # Another program's file.
      pairs = document['labels'] or []
      pairs = pairs.items() if isinstance(pairs, dict) else pairs
      names = [name.replace('\\', '/') for name, _ in pairs]
    except (
      ValueError,
      TypeError,
      AttributeError,
      source.CorruptExampleError,
    ) as error:
      raise AmbiguousLabelsError(
        f'{location} is not {{"labels": [[path, label], ...]}} ({error}). Fix '
        'it, or add ::label=none to the source.'
      ) from None
    index.has_chunks = True
    if names:
      labels = [_parse_label(value, location) for _, value in pairs]
      rows = PathMatcher(index.paths).find_rows(path, names)
      tables.apply_labels(index, path, rows, Table(location, names), labels)
      index.add_class_numbers(location)
