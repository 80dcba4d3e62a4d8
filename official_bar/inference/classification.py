"""Classifies a data source into a CSV file, and finds its likely mislabels."""

import contextlib
import csv
import dataclasses
import heapq
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from official_bar import data
from official_bar.data import loader
from official_bar.inference import image_writer, validation
from official_bar.inference import model as model_lib
from official_bar.utils import outputs, progress
from official_bar.utils.errors import BarError

_COLUMNS = (
  'image',
  'class',
  'confidence',
  'anomaly_score',
  'label',
  'label_margin',
)
_MAX_SUSPECTS = 10
_ROWS_PER_BATCH = 1024  # Pairs of an image and a class.
# A spreadsheet evaluates a cell that starts with one of these.
_FORMULA_PREFIXES = ('=', '+', '-', '@')


class Prediction(NamedTuple):
  """The result for one image.

  Attributes:
    image: Its name in the source.
    class_name: The most likely class.
    confidence: The posterior probability of that class.
    anomaly_score: Higher for images unlike the training data.
    label: Its class in the source, if that is one of the candidates.
    label_margin: By how many nats `class_name` is likelier than `label`.
  """

  image: str
  class_name: str
  confidence: float
  anomaly_score: float
  label: str | None
  label_margin: float | None


@dataclasses.dataclass
class Summary:
  """The totals of a classified source.

  Attributes:
    image_count: The images that were classified.
    labeled_count: Those whose label is one of the candidate classes.
    correct_count: Those whose label is their most likely class.
    suspects: The misclassified images with the largest `label_margin`.
  """

  image_count: int = 0
  labeled_count: int = 0
  correct_count: int = 0
  suspects: list[Prediction] = dataclasses.field(default_factory=list)

  def add(self, prediction: Prediction) -> None:
    self.image_count += 1
    self.labeled_count += prediction.label is not None
    self.correct_count += prediction.label_margin == 0
    if prediction.label_margin:
      self.suspects = heapq.nlargest(
        _MAX_SUSPECTS,
        [*self.suspects, prediction],
        key=lambda suspect: suspect.label_margin or 0,
      )


def write_predictions(
  model: model_lib.Model,
  source: data.Source,
  output: Path,
  classes: validation.Labels | None = None,
  overwrite: bool = False,
) -> Summary:
  """Writes a row of `Prediction` for each valid image of `source`.

  Args:
    model: The classifier.
    source: Images, with or without labels.
    output: The CSV file.
    classes: The candidate classes; by default, all.
    overwrite: Whether `output` may exist.
  """
  summary = Summary()
  inputs = [
    *image_writer.list_inputs(model),
    *data.list_input_paths(source.spec),
  ]
  with (
    outputs.create_output(
      output, is_directory=False, overwrite=overwrite, inputs=inputs
    ) as staged,
    staged.open(
      'w', encoding='utf-8', errors='backslashreplace', newline=''
    ) as file,
  ):
    writer = csv.writer(file)
    writer.writerow(_COLUMNS)
    for prediction in iterate_predictions(model, source, classes):
      writer.writerow(map(_format_cell, prediction))
      summary.add(prediction)
  return summary


def iterate_predictions(
  model: model_lib.Model,
  source: data.Source,
  classes: validation.Labels | None = None,
) -> Iterator[Prediction]:
  """Yields the predictions that `write_predictions` writes."""
  source.require_images()
  names = model.class_names
  model_labels = _match_classes(source, names)
  load = loader.Loader(
    source, data.Crop(model.image_size, channels=model.channels)
  )
  class_count = len(names if classes is None else classes) or 1
  batch_size = min(
    model.tokenizer_batch_size, _ROWS_PER_BATCH // class_count or 1
  )
  with progress.ProgressBar('Classifying', len(source)) as progress_bar:
    for start in range(0, len(source), batch_size):
      indices = np.arange(start, min(start + batch_size, len(source)))
      images, is_valid = load(indices)
      result = model.likelihood.classify(images[is_valid], classes)
      columns = {label: i for i, label in enumerate(result.candidates.tolist())}
      for index, log_probs, predicted, confidence, anomaly_score in zip(
        indices[is_valid],
        result.log_probs,
        result.labels,
        result.confidences,
        result.anomaly_scores,
        strict=True,
      ):
        label = model_labels[source.labels[index]]
        is_labeled = label in columns
        yield Prediction(
          source.get_name(index),
          names[predicted],
          float(confidence),
          float(anomaly_score),
          names[label] if is_labeled else None,
          float(log_probs.max() - log_probs[columns[label]])
          if is_labeled
          else None,
        )
      progress_bar.update(len(indices))


def _match_classes(
  source: data.Source, class_names: Sequence[str]
) -> list[int]:
  """Returns the model's label for each class of `source`, or -1 for none."""
  labels = [-1] * len(source.class_names)
  known = set(map(validation.normalize_class_name, class_names))
  for index, name in enumerate(source.class_names):
    # Numbers are labels only in a source that has no class names.
    is_known = validation.normalize_class_name(name) in known
    if index != source.store.unlabeled_class and (
      is_known or source.store.class_names is None
    ):
      with contextlib.suppress(BarError):
        [labels[index]] = validation.parse_labels([name], class_names).tolist()
  return labels


def _format_cell(value: str | float | None) -> str | None:
  """Returns a CSV cell that a spreadsheet will not evaluate as a formula."""
  if isinstance(value, float):
    return f'{value:.4f}'
  is_formula = value and value.lstrip().startswith(_FORMULA_PREFIXES)
  return f"'{value}" if is_formula else value
