"""The report of a fit: three image grids, a table and a verdict."""

import dataclasses
import enum
import math
import shlex
import textwrap
from pathlib import Path

import numpy as np
import tabulate

from official_bar import data
from official_bar.data import loader
from official_bar.evaluation import pixel_similarity
from official_bar.inference import model as model_lib
from official_bar.utils import files, image_io
from official_bar.utils.errors import format_count
from official_bar.weights import model_card

REPORT_FILE = 'report.txt'
_COLUMN_COUNT, _ROW_COUNT, _PAIR_ROW_COUNT = 10, 8, 3
_BATCH_SIZE = 512
_MAX_HELD_OUT_COUNT, _MIN_HELD_OUT_COUNT = 256, 8
_SAMPLE_COUNT, _QUERY_COUNT = 96, 64
# The thresholds of the verdicts, which docs/evaluation.md explains.
_MAX_EXCESS_COPY_FRACTION = 0.1
_MAX_DISTANCE_GAP = 2.0
_MAX_SPARSITY = 0.35
_MIN_CLASS_AGREEMENT_RATIO = 0.75
_MAX_NEAREST_DISTANCE_RATIO = 1.25


class Verdict(enum.Enum):
  GOOD = 'good'
  UNDERTRAINED = 'undertrained'
  TOKENIZER_LIMITED = 'limited by the tokenizer'
  MEMORIZING = 'memorizing'
  INCONCLUSIVE = 'inconclusive'


_ADVICE = {
  Verdict.GOOD: (
    'By these measures the samples are about as close to the training images '
    'as real images are. The measures are coarse, so look at samples.png too.'
  ),
  Verdict.UNDERTRAINED: (
    'The samples are further from the training images than the tokenizer '
    'accounts for. Repeat the command with {minutes} to continue training.'
  ),
  Verdict.TOKENIZER_LIMITED: (
    'Most of the distance from real images is already in their '
    'reconstructions. Repeat the command with {minutes} to continue training, '
    'or start a new fit with a smaller --image_size.'
  ),
  Verdict.INCONCLUSIVE: (
    'The samples have the right colors and edges and are not copies, but the '
    'images are too few or too varied to show whether their shapes are right. '
    'If samples.png is not recognizable, repeat the command with {minutes}, or '
    'add images.'
  ),
  Verdict.MEMORIZING: (
    'Many samples are copies of training images, and more training will not '
    'help. Fit on more images, or fine-tune a pretrained model.'
  ),
}


@dataclasses.dataclass(frozen=True)
class SetStatistics:
  """How one set of images relates to the training images.

  Attributes:
    distribution_distance: See `pixel_similarity.compute_distribution_distance`.
    nearest_distance: The median distance to the nearest training image.
    class_agreement: The fraction whose nearest training image has their class.
    copy_fraction: The fraction that are copies, for decoded images only.
  """

  distribution_distance: float
  nearest_distance: float
  class_agreement: float
  copy_fraction: float | None


@dataclasses.dataclass(frozen=True)
class FitAssessment:
  """The statistics of a model's samples, beside those of real images.

  Attributes:
    samples: For samples with the classes and captions of training images.
    reconstructions: For the real images, after the tokenizer.
    real: For the real images.
    is_held_out: Whether the real images are held out. If not, they are training
      images, and only their distribution distances are a baseline.
    psnr: Of the reconstructions, in dB.
    spread: The typical distance between two training images.
    grids: `nearest.png` and `reconstructions.png`, by name.
  """

  samples: SetStatistics
  reconstructions: SetStatistics
  real: SetStatistics
  is_held_out: bool
  psnr: float
  spread: float
  grids: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

  @property
  def verdict(self) -> Verdict:
    samples, baseline = self.samples, self.reconstructions
    # Held-out images count as copies too, if the data has near duplicates.
    chance = (baseline.copy_fraction or 0) if self.is_held_out else 0
    if (samples.copy_fraction or 0) > chance + _MAX_EXCESS_COPY_FRACTION:
      return Verdict.MEMORIZING
    if self.is_held_out and (
      samples.class_agreement
      < _MIN_CLASS_AGREEMENT_RATIO * baseline.class_agreement
      or samples.nearest_distance
      > _MAX_NEAREST_DISTANCE_RATIO * baseline.nearest_distance
    ):
      return Verdict.UNDERTRAINED
    real, reconstructed, sampled = (
      statistics.distribution_distance
      for statistics in (self.real, baseline, samples)
    )
    # These two are the same images, so the noise of a small set cancels.
    tokenizer_gap = max(reconstructed - real, 0)
    generator_gap = sampled - tokenizer_gap
    if max(tokenizer_gap, generator_gap) <= _MAX_DISTANCE_GAP:
      # Where real images have no close neighbor either, a shapeless sample
      # with the right colors scores as well as they do.
      is_dense = self.real.nearest_distance <= _MAX_SPARSITY * self.spread
      is_conclusive = self.is_held_out and is_dense
      return Verdict.GOOD if is_conclusive else Verdict.INCONCLUSIVE
    if tokenizer_gap > generator_gap:
      return Verdict.TOKENIZER_LIMITED
    return Verdict.UNDERTRAINED


def assess_model(
  model: model_lib.Model, train: data.Source, validation: data.Source
) -> FitAssessment:
  """Compares samples and held-out images with the training images.

  Args:
    model: A model with an encoder, whose classes are those of `train`.
    train: The images that it was trained on.
    validation: The held-out images, of which there may be none.
  """

  def reconstruct(images: np.ndarray) -> np.ndarray:
    return model.decode(model.encode(images))

  is_held_out = len(validation) >= _MIN_HELD_OUT_COUNT
  source = validation if is_held_out else train
  real, real_labels = _read_images(model, source, _MAX_HELD_OUT_COUNT)
  reference, _ = _read_images(model, train, _BATCH_SIZE)
  reconstructions = reconstruct(real)
  sample_labels, prompts = _select_conditions(model, train, _SAMPLE_COUNT)
  samples = model.sample(sample_labels, prompts=prompts)

  image_sets = samples, reconstructions, real
  label_sets = sample_labels, real_labels, real_labels
  queries = [images[:_QUERY_COUNT] for images in image_sets]
  neighbors = pixel_similarity.find_nearest_neighbors(
    np.concatenate(queries),
    loader.iterate_labeled_images(
      train, model.image_size, _BATCH_SIZE, channels=model.channels
    ),
  )
  statistics, start = [], 0
  for images, labels, query in zip(
    image_sets, label_sets, queries, strict=True
  ):
    rows = slice(start, start + len(query))
    start = rows.stop
    copy_fraction = None
    if images is not real:
      is_copy = pixel_similarity.detect_copies(
        query, neighbors.images[rows], reconstruct
      )
      copy_fraction = float(is_copy.mean())
    statistics.append(
      SetStatistics(
        pixel_similarity.compute_distribution_distance(images, reference),
        float(np.median(neighbors.distances[rows])),
        float(np.mean(neighbors.labels[rows] == labels[: len(query)])),
        copy_fraction,
      )
    )
  grids = {
    'nearest.png': _make_pair_grid(samples, neighbors.images[:, 0]),
    'reconstructions.png': _make_pair_grid(real, reconstructions),
  }
  psnr = pixel_similarity.compute_psnr(real, reconstructions)
  spread = pixel_similarity.compute_spread(reference)
  return FitAssessment(
    statistics[0],
    statistics[1],
    statistics[2],
    is_held_out,
    psnr,
    spread,
    grids,
  )


def write_report(
  output_directory: Path,
  train: data.Source,
  validation: data.Source,
  minutes: float | None = None,
) -> FitAssessment:
  """Writes `report.txt` and its image grids.

  Args:
    output_directory: The directory of a finished fit.
    train: As for `assess_model`.
    validation: As for `assess_model`.
    minutes: The fit's time budget, from which the advice suggests the next.
  """
  model = model_lib.load(output_directory, xla=False)
  assessment = assess_model(model, train, validation)
  grids = assessment.grids | {
    'samples.png': _make_sample_grid(model, validation or train)
  }
  for name, grid in grids.items():
    image_io.save_png(output_directory / name, grid)
  model_card.add_sample_grid(model.directory.path, grids['samples.png'])

  more_minutes = (
    f'--minutes={4 * minutes:g}' if minutes else 'a larger --minutes'
  )
  advice = _ADVICE[assessment.verdict].format(minutes=more_minutes)
  path = shlex.quote(str(output_directory))
  origin = 'Held-out' if assessment.is_held_out else 'Training'
  classes = format_count(len(model.class_names), 'class')
  lines = [
    f'The model in {output_directory} has {classes} at {model.image_size} px.',
    '  samples.png          Samples, by class or prompt.',
    '  nearest.png          Samples, above their nearest training images.',
    f'  reconstructions.png  {origin} images, above their reconstructions '
    f'({assessment.psnr:.1f} dB).',
    '',
    _format_table(assessment, len(model.class_names)),
    '',
    textwrap.fill(f'Verdict: {assessment.verdict.value}. {advice}', 80),
    '',
    'Next, try:',
    f'  bar sample --model={path} --num_images=100 --output=grid.png',
    f'  bar evaluate --samples={path} --reference={shlex.quote(train.spec)} '
    '--extractor=dinov2 --num_images=500',
    f'  tensorboard --logdir={path}',
  ]
  with files.write_atomically(output_directory / REPORT_FILE) as staged:
    staged.write_text('\n'.join(lines) + '\n', 'utf-8', 'backslashreplace')
  return assessment


def _read_images(
  model: model_lib.Model, source: data.Source, max_count: int
) -> tuple[np.ndarray, np.ndarray]:
  """Returns images that cover the classes, and their labels, shuffled."""
  images, labels = next(
    loader.iterate_labeled_images(
      source, model.image_size, max_count, max_count, model.channels
    )
  )
  order = np.random.default_rng(0).permutation(len(images))
  return images[order], labels[order]


def _select_conditions(
  model: model_lib.Model, source: data.Source, count: int
) -> tuple[np.ndarray, list[str] | None]:
  """Returns the labels of `count` random examples, and any captions."""
  rows = np.resize(np.random.default_rng(0).permutation(len(source)), count)
  if not (model.has_text and source.captions):
    return source.labels[rows], None
  return source.labels[rows], [source.captions[row] for row in rows]


def _make_sample_grid(
  model: model_lib.Model, source: data.Source
) -> np.ndarray:
  """Returns a column of samples for each of some captions, or classes."""
  labels, prompts = _select_conditions(model, source, _COLUMN_COUNT)
  if prompts:
    labels = np.tile(labels, _ROW_COUNT)
    samples = model.sample(labels, prompts=prompts * _ROW_COUNT)
    return image_io.make_grid(samples, _COLUMN_COUNT, prompts)
  names = model.class_names
  class_count = min(len(names), 2 * _COLUMN_COUNT)
  column_count = class_count * math.ceil(_COLUMN_COUNT / 2 / class_count)
  shown_labels = np.arange(class_count) * len(names) // class_count
  labels = np.resize(shown_labels, _ROW_COUNT * column_count)
  captions = [names[label] for label in labels[:column_count]]
  return image_io.make_grid(model.sample(labels), column_count, captions)


def _make_pair_grid(upper: np.ndarray, lower: np.ndarray) -> np.ndarray:
  """Returns a grid in which each image of `upper` is above that of `lower`."""
  column_count = min(_COLUMN_COUNT, len(upper))
  count = min(len(upper) // column_count, _PAIR_ROW_COUNT) * column_count
  pairs = np.stack([upper[:count], lower[:count]])
  rows = pairs.reshape(2, -1, column_count, *upper.shape[1:]).swapaxes(0, 1)
  # With a caption, even an empty one, `make_grid` enlarges small images.
  tiles = rows.reshape(-1, *upper.shape[1:])
  return image_io.make_grid(tiles, column_count, [''])


def _format_table(assessment: FitAssessment, class_count: int) -> str:
  columns = {
    'Samples': assessment.samples,
    'Reconstructed': assessment.reconstructions,
    'Held-out' if assessment.is_held_out else 'Training': assessment.real,
  }
  measures = [
    ('Distribution distance', 'distribution_distance', '.1f'),
    ('Distance to the nearest, of 255', 'nearest_distance', '.1f'),
    ('Copies', 'copy_fraction', '.0%'),
  ]
  if class_count > 1:
    measures.append(('Nearest has the same class', 'class_agreement', '.0%'))
  rows = []
  for title, field, number_format in measures:
    values = [getattr(statistics, field) for statistics in columns.values()]
    if not assessment.is_held_out and field != 'distribution_distance':
      values[1:] = None, None  # Each training image is its own neighbor.
    cells = ['-' if x is None else format(x, number_format) for x in values]
    rows.append([title, *cells])
  return tabulate.tabulate(
    rows,
    ['Against the training images', *columns],
    disable_numparse=True,
    colalign=['left', *['right'] * len(columns)],
  )
