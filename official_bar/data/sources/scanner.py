"""Lists the files that a source spec names, and builds their `ExampleStore`."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

import braceexpand

from official_bar.data import images, token_cache
from official_bar.data.sources import (
  discovery,
  file_types,
  filesystem,
  source_options,
)
from official_bar.data.sources.dataset_index import DatasetIndex
from official_bar.data.sources.formats import (
  arrays,
  demo,
  directory,
  npz_tree,
  path_lists,
  tfds,
)
from official_bar.data.sources.labels import resolver
from official_bar.data.sources.source import ExampleStore
from official_bar.data.sources.source_options import SourceOptions
from official_bar.utils.errors import BarError

_DEMO = 'demo'
_MAX_BRACE_EXPANSIONS = 100_000


def _expand_pattern(pattern: str) -> Iterator[str]:
  """Yields the matches of a brace pattern or glob. Each part must match."""
  try:
    for count, part in enumerate(braceexpand.braceexpand(pattern, False)):
      if count == _MAX_BRACE_EXPANSIONS:
        raise BarError(
          f'{pattern} names more than {_MAX_BRACE_EXPANSIONS:,} shards.'
        )
      if filesystem.exists(part):
        yield part
      elif matches := filesystem.expand_glob(part):
        yield from matches
      else:
        raise BarError(
          f'There is no data at {part}. Pass a directory, an archive, an array '
          'file, a pattern of shards, a list of paths or `demo`.'
        )
  except braceexpand.UnbalancedBracesError:  # type: ignore[attr-defined]
    raise BarError(f'The braces in {pattern} are unbalanced.') from None


def list_input_paths(spec: str) -> list[Path]:
  """Returns the local files and directories that the source `spec` names."""
  path = source_options.parse_spec(os.fspath(spec))[0] if spec else _DEMO
  if path == _DEMO or filesystem.is_remote(path):
    return []
  matches = [path] if filesystem.exists(path) else _expand_pattern(path)
  return [Path(match) for match in matches]


def _list_pattern_files(pattern: str) -> list[str]:
  paths: list[str] = []
  for match in _expand_pattern(pattern):
    path = match.rstrip('/')
    is_directory = filesystem.is_directory(match)
    paths += directory.walk_files(path, f'{path}/') if is_directory else [path]
  return list(dict.fromkeys(paths))


def _build_index(path: str, options: SourceOptions) -> DatasetIndex:
  if filesystem.is_directory(path):
    root = path.rstrip('/')
    if tfds_directory := tfds.find_dataset(root):
      return tfds.build_index(tfds_directory, options)
    paths = list(directory.walk_files(root))
  elif not filesystem.exists(path):
    root, paths = directory.split_common_root(_list_pattern_files(path))
  elif file_types.get_array_format(path):
    root, paths = directory.split_common_root([path])
    paths += arrays.list_label_files(root, paths[0])
  elif images.get_extension(path) in path_lists.EXTENSIONS:
    return path_lists.build_index(path, options)
  elif file_types.get_archive_type(path):
    root, paths = directory.split_common_root([path])
  else:
    advice = file_types.describe_conversion(path)
    raise BarError(
      f'{path} is not named as an archive, an array file or a list of paths. '
      + (advice or 'For images, pass the directory that holds them.')
    )
  index = DatasetIndex(root, options)
  paths = directory.remove_outputs(index, paths)
  discovery.collect_images(index, directory.list_files(root, paths))
  return index


def _scan_path(
  path: str, options: SourceOptions, needs_labels: bool
) -> ExampleStore:
  is_demo, path = path == _DEMO, path.rstrip('/') or path
  if is_demo or filesystem.exists(f'{path}/{token_cache.MANIFEST}'):
    if options != SourceOptions(
      square=options.square,
      background=options.background,
      needs_captions=options.needs_captions,
    ):
      raise BarError(f'{path} has no fields to choose from. Pass it alone.')
    if is_demo:
      return demo.open_demo()
    cache = token_cache.open_cache(path, options.needs_captions)
    cache.is_demo = demo.is_tokenized_demo(cache)
    return cache
  index = _build_index(path, options)
  store = resolver.build_store(index, needs_labels)
  if index.has_tokens:
    return npz_tree.to_token_store(index.root, store)
  return store


def open_store(
  spec: str, needs_labels: bool = True, needs_captions: bool = False
) -> ExampleStore:
  """Returns every example of a source, and decodes no image.

  Args:
    spec: A path or a pattern, with any options.
    needs_labels: If false, unlabeled images are included, and ambiguous labels
      are ignored.
    needs_captions: Whether to read the captions. There must be some.
  """
  path, options = source_options.parse_spec(spec)
  options = dataclasses.replace(options, needs_captions=needs_captions)
  try:
    try:
      store = _scan_path(path, options, needs_labels)
    except source_options.AmbiguousLabelsError:
      if needs_labels or options.label:
        raise
      options = dataclasses.replace(options, label=source_options.NONE)
      store = _scan_path(path, options, needs_labels)
  except OSError as error:
    cause = error.strerror or str(error).partition('\n')[0]
    raise BarError(f'Cannot read {error.filename or spec}: {cause}.') from None
  store.pads = options.square == 'pad'
  store.background = options.parse_background()
  if store.tokens and (store.pads or store.background):
    raise BarError(
      f'{path} holds tokens, so it takes neither ::square nor a background. '
      'Set them when you tokenize the images.'
    )
  if needs_captions and store.captions is None:
    raise BarError(
      f'{path} has no captions; expected NAME.txt beside each image, or a '
      'column called caption or text. Add ::caption=FIELD to the source for '
      'another column, or ::caption=filenames to use the file names.'
    )
  if needs_labels and not needs_captions and store.report.caption_origin:
    store.report.add_warning(
      f'Found captions in {store.report.caption_origin}, which are not used. '
      'Pass --captions to train on them.'
    )
  return store
