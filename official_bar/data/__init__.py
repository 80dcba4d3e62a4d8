"""Data sources, image decoding, input pipelines and the token cache."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
  from official_bar.data.augmentation import AUGMENTATION_WIDTH
  from official_bar.data.images import Crop, read_image
  from official_bar.data.input_pipeline import (
    build_evaluation_dataset,
    build_training_dataset,
    reraise_input_errors,
  )
  from official_bar.data.loader import has_transparency, iterate_images
  from official_bar.data.sources.factory import (
    compute_content_hash,
    open_source,
    open_splits,
  )
  from official_bar.data.sources.scanner import list_input_paths
  from official_bar.data.sources.source import Source
  from official_bar.data.sources.source_cache import reuse_sources
  from official_bar.data.sources.source_options import add_source_options
  from official_bar.data.token_cache_writer import write_token_cache

__all__ = [
  'AUGMENTATION_WIDTH',
  'Crop',
  'Source',
  'add_source_options',
  'build_evaluation_dataset',
  'build_training_dataset',
  'compute_content_hash',
  'has_transparency',
  'iterate_images',
  'list_input_paths',
  'open_source',
  'open_splits',
  'read_image',
  'reraise_input_errors',
  'reuse_sources',
  'write_token_cache',
]

# Imported on first use: `bar inspect` must not load TensorFlow, and sampling
# must not load the data set readers.
_MODULES = {
  'AUGMENTATION_WIDTH': 'augmentation',
  'Crop': 'images',
  'Source': 'sources.source',
  'add_source_options': 'sources.source_options',
  'build_evaluation_dataset': 'input_pipeline',
  'build_training_dataset': 'input_pipeline',
  'compute_content_hash': 'sources.factory',
  'has_transparency': 'loader',
  'iterate_images': 'loader',
  'list_input_paths': 'sources.scanner',
  'open_source': 'sources.factory',
  'open_splits': 'sources.factory',
  'read_image': 'images',
  'reraise_input_errors': 'input_pipeline',
  'reuse_sources': 'sources.source_cache',
  'write_token_cache': 'token_cache_writer',
}


def __getattr__(name: str) -> Any:
  if name not in _MODULES:
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
  return getattr(importlib.import_module(f'{__name__}.{_MODULES[name]}'), name)
