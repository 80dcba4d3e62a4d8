"""An evaluation job: `official_bar.evaluate`, which `bar evaluate` calls."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from official_bar import data
from official_bar.data import in_memory
from official_bar.evaluation import adm_npz, extractors, report, scores
from official_bar.inference import image_writer, validation
from official_bar.inference import model as model_lib
from official_bar.utils import files, outputs
from official_bar.utils import progress as progress_lib
from official_bar.utils.errors import BarError
from official_bar.weights import model_resolver

_log = logging.getLogger(__name__)
_SAMPLING_OPTIONS = (
  *('seed', 'batch_size', 'tokens_allocation', 'negative_prompts'),
  *report.SWEEP_PARAMETERS,
)


def evaluate(
  samples: Any,
  reference: Any,
  *,
  extractor: files.PathLike = 'inception',
  num_images: int | None = None,
  num_reference: int | None = None,
  image_size: int | None = None,
  classes: Sequence[int | str] | None = None,
  prompts: str | Sequence[str] | None = None,
  dtype: str | None = None,
  adapters: Any = None,
  int8_kv_cache: bool = False,
  by_class: bool = False,
  save_reference: files.PathLike | None = None,
  output: files.PathLike | None = None,
  overwrite: bool = False,
  progress: progress_lib.ProgressCallback | None = None,
  **sampling: Any,
) -> dict[str, Any]:
  """Scores a model or a set of images, and returns the JSON report's content.

  Args:
    samples: A model or its name, or images as for `reference`. With None, the
      call only saves the reference.
    reference: A data source, an `.npz`, or images as for `official_bar.fit`.
    extractor: `inception`, `dinov2`, or the path of either.
    num_images: The number of samples: by default 50,000 from a model, and
      otherwise all.
    num_reference: The number of reference images; by default, all.
    image_size: The size to crop data sources to; by default, the samples'.
    classes: The classes that a model cycles through. By default they are the
      reference's if the model has them all by name, and otherwise all its own.
    prompts: The prompts that a text model cycles through. By default they are
      the reference's captions.
    dtype: As for `official_bar.load`.
    adapters: As for `official_bar.load`.
    int8_kv_cache: As for `official_bar.load`.
    by_class: Whether to score each class too.
    save_reference: An `.npz` to write the reference's features to.
    output: A directory or a `.json` file for the report.
    overwrite: Whether `save_reference` and `output` may exist.
    progress: Called as the work advances. An exception in it ends the call.
    **sampling: As for `Model.sample`. A list of guidance scales or temperatures
      makes a sweep.
  """
  sweep = _expand_sweep(sampling)
  validation.check_positive_integers(
    num_images=num_images, num_reference=num_reference, image_size=image_size
  )
  reference_path = files.expand_path(save_reference) if save_reference else None
  if reference_path and reference_path.suffix.lower() != '.npz':
    raise BarError(f'save_reference must end in .npz; got {save_reference}.')
  if samples is None and not reference_path:
    raise BarError('Pass samples, save_reference, or both.')
  if samples is None:
    _reject_options(
      'samples', output=output, num_images=num_images, by_class=by_class
    )

  with progress_lib.report_to(progress), contextlib.ExitStack() as stack:
    # Every argument is checked before the long work starts.
    load_options = {
      'dtype': dtype,
      'adapters': adapters,
      'int8_kv_cache': int8_kv_cache,
    }
    model = _load_model(samples, load_options)
    inputs = _list_inputs(model, reference, None if model else samples)
    if reference_path:
      outputs.check_output(
        reference_path, is_directory=False, overwrite=overwrite, inputs=inputs
      )
    json_path = None
    if output:
      json_path = stack.enter_context(
        report.lock_report(
          files.expand_path(output), len(sweep) > 1, overwrite, inputs
        )
      )
    read_captions = bool(model and model.has_text and not prompts)
    reference_set = _open_image_set(
      reference, 'num_reference', num_reference, read_captions
    )
    sample_set = None
    if model:
      conditions = scores.select_conditions(
        model, reference_set, _split_class_lists(model, classes), prompts
      )
      for point in sweep:
        scores.build_sampling_job(model, 1, **conditions, **point)
    else:
      options = {'classes': classes, 'prompts': prompts, **load_options}
      _reject_options('a model as samples', **options, **sweep[0])
      if samples is not None:
        sample_set = _open_image_set(samples, 'num_images', num_images)
    if by_class:
      _check_common_class(model or sample_set, reference_set)
    size = _select_image_size(image_size, model or sample_set, reference_set)
    network = extractors.load(extractor)

    sample_features: Iterable[scores.Features] = []
    channels = None
    if model:
      name = str(samples if _is_path(samples) else model.directory.path)
      count = num_images or scores.PUBLISHED_SAMPLE_COUNT
      channels = model.channels
      sample_features = _measure_sweep(
        network, model, name, count, conditions, sweep
      )
    elif sample_set is not None:
      features = scores.load_reference(network, sample_set, size, num_images)
      size, channels = size or features.image_size, features.channels
      sample_features = [features]
    reference_features = scores.load_reference(
      network, reference_set, size, num_reference, channels
    )
    if reference_path:
      reference_features.save(reference_path, overwrite)
      _log.info('Wrote %s.', reference_path)

    result = report.Report(reference_features)
    for features in sample_features:
      result.add_samples(features, by_class)
      if json_path:  # After each point, so that a crash loses at most one.
        result.write_files(json_path, len(sweep) > 1)
    if json_path:
      _log.info('Wrote %s.', json_path)
    return result.to_dict()


def _expand_sweep(sampling: dict[str, Any]) -> list[dict[str, Any]]:
  """Returns the provided sampling options for each point of the sweep."""
  if unknown := sampling.keys() - set(_SAMPLING_OPTIONS):
    raise TypeError(f'evaluate() has no argument {min(unknown)!r}')
  grid = {}
  for name, value in sampling.items():
    if value is None:
      continue
    is_swept = name in report.SWEEP_PARAMETERS
    grid[name] = (
      [*dict.fromkeys(np.ravel(value).tolist())] if is_swept else [value]
    )
    if not grid[name]:
      raise BarError(f'{name} must have at least one value; got {value}.')
  points = itertools.product(*grid.values())
  return [dict(zip(grid, point, strict=True)) for point in points]


def _reject_options(requirement: str, **options: Any) -> None:
  for name, value in options.items():
    if value is not None and value is not False:
      raise BarError(f'{name} needs {requirement}.')


def _is_path(value: Any) -> bool:
  return isinstance(value, str | os.PathLike)


def _load_model(
  samples: Any, options: dict[str, Any]
) -> model_lib.Model | None:
  """Returns the model that `samples` is or names, or None for images."""
  if isinstance(samples, model_lib.Model):
    changes = {name: value for name, value in options.items() if value}
    return samples.with_options(**changes) if changes else samples
  if _is_path(samples) and model_resolver.is_model(samples):
    return model_lib.load(samples, **options)
  return None


def _list_inputs(
  model: model_lib.Model | None, *image_sets: Any
) -> list[files.PathLike]:
  paths = image_writer.list_inputs(model) if model else []
  for spec in filter(_is_path, image_sets):
    paths += data.list_input_paths(os.fspath(spec))
  return paths


def _open_image_set(
  images: Any, limit_name: str, limit: int | None, read_captions: bool = False
) -> scores.ImageSet:
  if not _is_path(images):
    return in_memory.open_images(images)
  image_set = scores.open_image_set(images, read_captions)
  if limit and isinstance(image_set, adm_npz.Reader) and not image_set.source:
    raise BarError(
      f'{images} holds statistics and no images, so {limit_name}={limit} '
      'cannot apply.'
    )
  return image_set


def _split_class_lists(
  model: model_lib.Model, classes: Any
) -> list[Any] | None:
  """Expands each item such as `cat,dog`, which a command line may contain."""
  if classes is None:
    return None
  items: list[Any] = []
  for item in [classes] if isinstance(classes, str) else classes:
    is_text = isinstance(item, str)
    items += (
      validation.split_classes(item, model.class_names) if is_text else [item]
    )
  return items


def _check_common_class(*sides: object) -> None:
  sample_names, reference_names = (
    set(map(validation.normalize_class_name, getattr(x, 'class_names', ())))
    for x in sides
  )
  if not sample_names & reference_names:
    raise BarError(
      'by_class needs a class with the same name in samples and reference. '
      'Pass a model or data sources, since an .npz has no class names.'
    )


def _select_image_size(requested: int | None, *sides: object) -> int | None:
  """Returns the size to crop data sources to; None is the samples' own."""
  has_source = any(isinstance(side, data.Source) for side in sides)
  if requested and not has_source:
    raise BarError(
      f'image_size={requested} crops data sources, but neither samples nor '
      'reference is one.'
    )
  sizes = requested, *(getattr(side, 'image_size', None) for side in sides)
  size = next(filter(None, sizes), None)
  if has_source and not size and not isinstance(sides[0], data.Source):
    raise BarError('Pass image_size: the size of the samples to be scored.')
  return size


def _measure_sweep(
  extractor: extractors.Extractor,
  model: model_lib.Model,
  name: str,
  count: int,
  conditions: dict[str, Any],
  sweep: list[dict[str, Any]],
) -> Iterator[scores.Features]:
  origin = {'source': name, 'model_fingerprint': model.fingerprint()}
  for number, point in enumerate(sweep, 1):
    if len(sweep) > 1:
      _log.info('Point %d of %d: %s', number, len(sweep), point)
    features = scores.measure_model(
      extractor, model, count, **conditions, **point
    )
    features.origin = origin | features.origin
    yield features
