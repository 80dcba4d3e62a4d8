"""Computes the features of image sets, and scores one set against another."""

import collections
import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from official_bar import data
from official_bar.data import image_arrays, loader
from official_bar.data.sources import validation_split
from official_bar.evaluation import adm_npz, extractors, features, metrics
from official_bar.evaluation.features import Features
from official_bar.inference import model as model_lib
from official_bar.inference import sampling_job, validation
from official_bar.utils import files
from official_bar.utils import progress as progress_lib
from official_bar.utils.errors import BarError, format_list

PUBLISHED_SAMPLE_COUNT = 50_000
PUBLISHED_REFERENCE_COUNT = 10_000  # In each of ADM's reference files.
_BATCH_SIZE = 64
# Mid gray, since white or black would erase the commonest icons.
_BACKGROUND = 128, 128, 128

ImageSet = adm_npz.Reader | data.Source

_log = logging.getLogger(__name__)


def measure(
  extractor: extractors.Extractor,
  batches: Iterable[np.ndarray],
  *,
  total: int | None = None,
  max_vectors: int | None = None,
  classes: Sequence[str] = (),
) -> Features:
  """Returns the features of a stream of images.

  Args:
    extractor: The network that computes them.
    batches: uint8 [B, H, W] or [B, H, W, C]. Transparent images are composited
      over gray.
    total: The number of images, for the progress bar.
    max_vectors: With more images than this, the statistics still cover all of
      them, but the vectors are a seeded, uniform sample.
    classes: The class name of each image, complete once `batches` has ended.
  """
  moments: dict[str, metrics.Moments] = collections.defaultdict(metrics.Moments)
  reservoir: list[tuple[int, np.ndarray]] = []
  count, image_size, channels = 0, None, 3
  rng = np.random.default_rng(0)
  with progress_lib.ProgressBar('Measuring', total, leave=False) as progress:
    for batch in map(_parse_batch, batches):
      image_size = batch.shape[1]
      if (batch[..., 3:] < 255).any():
        channels = 4
      for start in range(0, len(batch), _BATCH_SIZE):
        images = batch[start : start + _BATCH_SIZE]
        outputs = extractor(image_arrays.composite_pixels(images, _BACKGROUND))
        for key, vectors in outputs.items():
          moments[key].add(vectors)
        for vector in next(iter(outputs.values())):
          count += 1
          if max_vectors is None or count <= max_vectors:
            reservoir.append((count - 1, vector.copy()))
          elif (index := rng.integers(count)) < max_vectors:
            reservoir[index] = count - 1, vector.copy()
      progress.update(len(batch))
  if count < 2:
    raise BarError(f'A score needs at least 2 images; got {count}.')
  indices, rows = zip(*reservoir, strict=True)
  return Features(
    extractor,
    {key: value.fit_gaussian() for key, value in moments.items()},
    np.stack(rows),
    count,
    image_size,
    classes=np.array([classes[i] for i in indices], object)
    if classes
    else None,
    channels=channels,
  )


def _parse_batch(batch: Any) -> np.ndarray:
  """Returns uint8 [B, H, W, 3 or 4]."""
  batch = np.asarray(batch)
  images = batch[..., None] if batch.ndim == 3 else batch
  if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] > 4:
    raise BarError(
      'A batch must be uint8 [B, H, W] or [B, H, W, C] with up to 4 channels; '
      f'got {batch.dtype} {list(batch.shape)}.'
    )
  return image_arrays.expand_channels(images)


def select_conditions(
  model: model_lib.Model,
  reference: ImageSet | None,
  classes: Sequence[int | str] | None = None,
  prompts: str | Sequence[str] | None = None,
) -> dict[str, Any]:
  """Returns the `classes` and `prompts` of `measure_model` for a reference.

  Args:
    model: The model to sample from.
    reference: The images to match. For a text model, the samples get the
      captions and classes of its examples.
    classes: Overrides the reference's classes.
    prompts: Overrides the reference's captions.
  """
  if prompts:
    prompts = [prompts] if isinstance(prompts, str) else prompts
    return {'classes': classes, 'prompts': prompts}
  if (
    model.has_text and isinstance(reference, data.Source) and reference.captions
  ):
    _log.info('Sampling with the captions of %s.', reference.spec)
    rows = validation_split.get_stratified_order(reference.labels)
    rows = rows[:PUBLISHED_SAMPLE_COUNT]
    names = [reference.class_names[label] for label in reference.labels[rows]]
    # A model with one class was trained on data that had none.
    if len(model.class_names) > 1 and set(names) <= set(model.class_names):
      classes = classes or names
    return {
      'classes': classes,
      'prompts': [reference.captions[i] for i in rows],
    }
  if model.has_text:
    _log.info('The reference has no captions, so the samples get no prompts.')
  if not classes and (
    classes := find_shared_classes(model.class_names, reference)
  ):
    _log.info('Sampling the %d classes of the reference.', len(classes))
  return {'classes': classes}


def find_shared_classes(names: Sequence[str], source: Any) -> list[int] | None:
  """Returns the labels of `source`'s classes, if `names` has them and more."""
  source_names = {
    validation.normalize_class_name(name)
    for name in getattr(source, 'class_names', ())
  }
  model_names = [validation.normalize_class_name(name) for name in names]
  # Data without class names has numbers, which may mean anything.
  if source_names < set(model_names) and not all(
    map(str.isdecimal, source_names)
  ):
    return [i for i, name in enumerate(model_names) if name in source_names]
  return None


def build_sampling_job(
  model: model_lib.Model,
  num_images: int,
  classes: Sequence[int | str] | None = None,
  prompts: Sequence[str] | None = None,
  **sampling: Any,
) -> sampling_job.SamplingJob:
  """Returns the job of `measure_model`, which validates those arguments."""
  labels: Any = sampling_job.cycle_labels(model, num_images, classes)
  if prompts:
    sampling['prompts'] = [prompts[i % len(prompts)] for i in range(num_images)]
    labels = labels if classes else [None] * num_images
  return sampling_job.SamplingJob(model, labels, **sampling)


def measure_model(
  extractor: extractors.Extractor,
  model: model_lib.Model,
  num_images: int,
  seed: int = 0,
  replicas: Sequence[model_lib.Model] = (),
  classes: Sequence[int | str] | None = None,
  prompts: Sequence[str] | None = None,
  **sampling: Any,
) -> Features:
  """Returns the features of the images that `bar sample` would write.

  Args:
    extractor: The network that computes them.
    model: The model to sample from.
    num_images: The number of samples.
    seed: Image i has the noise of (seed, i).
    replicas: From `model.get_replicas`, to use devices other than the GPUs.
    classes: The classes to cycle through. By default they are all, or none if
      there are `prompts`.
    prompts: The prompts to cycle through.
    **sampling: Further options of `SamplingJob`.
  """
  job = build_sampling_job(
    model, num_images, classes, prompts, seed=seed, **sampling
  )
  batches = job.iterate_batches(replicas or model.get_replicas())
  names = []
  if classes or not prompts:
    names = np.array(model.class_names, object)[job.labels[job.order]].tolist()
  measured = measure(extractor, batches, total=num_images, classes=names)
  # Sorted by class, each split of the Inception Score would see few classes.
  measured.reorder_vectors(np.argsort(job.order))
  measured.origin = {'sampling': job.recorded_settings}
  if classes:
    measured.origin['classes'] = sorted(set(names))
  if prompts:
    used_prompts = list(prompts[:num_images])
    digest = hashlib.sha256(json.dumps(used_prompts).encode()).hexdigest()
    measured.origin['prompts'] = {'count': len(used_prompts), 'sha256': digest}
  if sampling.get('negative_prompts'):
    measured.origin['negative_prompts'] = sampling['negative_prompts']
  return measured


def open_image_set(
  spec: files.PathLike, read_captions: bool = False
) -> ImageSet:
  """Opens an `.npz` or a data source, without reading its images yet.

  Args:
    spec: Its path, with any source options.
    read_captions: Whether to read a source's captions, if it has any.
  """
  if adm_npz.is_npz(spec):
    return adm_npz.Reader(spec)
  source = data.open_source(str(spec), needs_labels=False)
  source.require_images()
  if read_captions and source.store.report.caption_origin:
    return data.open_source(str(spec), needs_labels=False, needs_captions=True)
  return source


def load_reference(
  extractor: extractors.Extractor,
  spec: files.PathLike | ImageSet,
  image_size: int | None = None,
  limit: int | None = None,
  channels: int | None = None,
) -> Features:
  """Returns the features of stored images, for either side of a score.

  Args:
    extractor: The network that computes them.
    spec: A data source, an ADM file, or a file of saved features.
    image_size: The size to which a data source's images are cropped and
      resized; None is the first image's. An `.npz` keeps its own size.
    limit: The maximum number of images. It does not affect stored statistics.
    channels: Those of the model to be scored. With 3, transparent images are
      flattened as they are in training. By default they keep their alpha.
  """
  image_set = spec if isinstance(spec, ImageSet) else open_image_set(spec)
  if isinstance(image_set, adm_npz.Reader):
    return _load_npz(extractor, image_set, limit, channels)
  measured = _measure_source(
    extractor, image_set, image_size, limit, channels, PUBLISHED_SAMPLE_COUNT
  )
  # Sources tend to be sorted by class, which collapses the Inception Score.
  rng = np.random.default_rng(0)
  measured.reorder_vectors(rng.permutation(len(measured.vectors)))
  measured.origin = {'source': image_set.spec, 'identity': image_set.identity}
  return measured


def _measure_source(
  extractor: extractors.Extractor,
  source: data.Source,
  image_size: int | None,
  limit: int | None,
  channels: int | None,
  max_vectors: int | None,
) -> Features:
  names: list[str] = []
  channels = channels or (4 if data.has_transparency(source) else 3)

  def iterate_batches() -> Iterator[np.ndarray]:
    for images, labels in loader.iterate_labeled_images(
      source, image_size, _BATCH_SIZE, limit, channels
    ):
      names.extend(source.class_names[label] for label in labels)
      yield images

  total = min(len(source), limit or len(source))
  return measure(
    extractor,
    iterate_batches(),
    total=total,
    max_vectors=max_vectors,
    classes=names,
  )


def _load_npz(
  extractor: extractors.Extractor,
  file: adm_npz.Reader,
  limit: int | None,
  channels: int | None,
) -> Features:
  if features.has_saved_features(file):
    return features.restore_features(file, extractor)
  gaussians = features.read_gaussians(file, extractor)
  if file.source:
    source = file.select_images(limit)
    measured = _measure_source(extractor, source, None, None, channels, None)
  elif gaussians:
    measured = Features(extractor, {}, np.zeros((0, 0), np.float32), 0, None)
  else:
    raise BarError(
      f'{file.path} holds neither images nor statistics for '
      f'{extractor.name}. It has: {format_list(sorted(file.names))}.'
    )
  # ADM's statistics cover the whole data set, and its images only a part.
  measured.gaussians |= gaussians
  measured.origin = {'source': str(file.path.absolute()), **file.notes}
  if gaussians:
    measured.origin['stored_statistics'] = list(gaussians)
  return measured


def compare(samples: Features, reference: Features) -> dict[str, float]:
  """Returns every score that the two sets allow.

  Args:
    samples: The features of the generated images.
    reference: Those of the real images, from the same extractor.

  Returns:
    `fid`, `sfid`, `inception_score` and `kid`, or `fd_dinov2` and `kid_dinov2`;
    and `precision` and `recall`.
  """
  if samples.extractor.fingerprint != reference.extractor.fingerprint:
    raise BarError('samples and reference must come from the same extractor.')
  result = {
    key: metrics.compute_frechet_distance(gaussian, reference.gaussians[key])
    for key, gaussian in samples.gaussians.items()
    if key in reference.gaussians
  }
  weights = samples.extractor.class_weights
  if weights is not None and samples.count:
    result['inception_score'] = metrics.compute_inception_score(
      samples.vectors, weights
    )
  return result | _compute_pairwise_scores(
    samples.extractor, samples.vectors, reference.vectors
  )


def _compute_pairwise_scores(
  extractor: extractors.Extractor, samples: np.ndarray, reference: np.ndarray
) -> dict[str, float]:
  """Returns the scores that need no covariance, and so suit small sets."""
  result, min_count = {}, min(len(samples), len(reference))
  if min_count > 1:
    name = 'kid' if extractor.name == 'inception' else f'kid_{extractor.name}'
    result[name] = metrics.compute_kernel_distance(samples, reference)
  if min_count > metrics.NEIGHBOR_COUNT:
    from official_bar.evaluation import precision_recall  # Imports TensorFlow.

    fractions = precision_recall.compute_precision_recall(samples, reference)
    result['precision'], result['recall'] = fractions
  return result


def compare_by_class(samples: Features, reference: Features) -> dict[str, dict]:
  """Returns the scores of each class that `samples` and `reference` share."""

  def group_rows(side: Features) -> dict[str, list[int]]:
    rows = collections.defaultdict(list)
    for row, name in enumerate(() if side.classes is None else side.classes):
      rows[validation.normalize_class_name(name)].append(row)
    return rows

  reference_groups, results = group_rows(reference), {}
  for name, rows in sorted(group_rows(samples).items()):
    if reference_rows := reference_groups[name]:
      assert samples.classes is not None
      counts = {'samples': len(rows), 'reference': len(reference_rows)}
      results[samples.classes[rows[0]]] = counts | _compute_pairwise_scores(
        samples.extractor,
        samples.vectors[rows],
        reference.vectors[reference_rows],
      )
  return results


def collect_warnings(samples: Features, reference: Features) -> list[str]:
  """Returns the reasons to distrust `compare(samples, reference)`."""
  warnings = []
  for name, side, min_count in (
    ('samples', samples, PUBLISHED_SAMPLE_COUNT),
    ('reference images', reference, PUBLISHED_REFERENCE_COUNT),
  ):
    if 0 < side.count < min_count:
      warnings.append(
        f'{side.count:,} {name} are too few to trust: published scores use '
        f'{min_count:,} or more, and fewer raise a Fréchet distance. Compare '
        'only scores with equal counts.'
      )
  sizes = samples.image_size, reference.image_size
  if all(sizes) and sizes[0] != sizes[1]:
    warnings.append(
      f'The samples are {sizes[0]} px and the reference {sizes[1]} px, which '
      'alone changes the scores. Use a reference of the same size.'
    )
  if samples.channels != reference.channels:
    warnings.append(
      'Only one of the two sets has transparency, which is composited over '
      'gray. That alone changes the scores.'
    )
  if (
    min(len(samples.vectors), len(reference.vectors)) <= metrics.NEIGHBOR_COUNT
  ):
    warnings.append(
      'Precision and recall are left out: they need '
      f'{metrics.NEIGHBOR_COUNT + 1} images on each side.'
    )
  return warnings
