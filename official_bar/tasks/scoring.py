"""The scores that `task.scoring` adds to evaluation."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from official_bar import data
from official_bar.configs import training
from official_bar.evaluation import extractors, scores
from official_bar.inference import model as model_lib
from official_bar.utils.errors import BarError


class Scorer:
  """Holds the extractor and the reference's features between evaluations."""

  def __init__(
    self,
    task: training.Task,
    validation: data.Source,
    image_size: int,
    channels: int,
  ):
    self._image_count, self._seed = task.scoring.num_images, task.seed
    if validation.has_tokens and not task.scoring.reference:
      raise BarError(
        'The validation data holds tokens, not images. Set '
        'task.scoring.reference to images or to reference statistics.'
      )
    self._validation = None if task.scoring.reference else validation
    self._extractor = extractors.load(task.scoring.extractor)
    self._reference = scores.load_reference(
      self._extractor,
      task.scoring.reference or validation,
      image_size,
      limit=None if task.scoring.reference else self._image_count,
      channels=channels,
    )

  def get_score_names(self) -> list[str]:
    """Returns the names of the scores."""
    subset = dataclasses.replace(
      self._reference, vectors=self._reference.vectors[:8]
    )
    return list(scores.compare(subset, subset))

  def score_model(self, model: model_lib.Model) -> dict[str, float]:
    """Returns the scores of images that `model` generates."""
    conditions = scores.select_conditions(model, self._validation)
    generated = scores.measure_model(
      self._extractor, model, self._image_count, self._seed, **conditions
    )
    return scores.compare(generated, self._reference)

  def score_images(self, batches: Iterable[np.ndarray]) -> dict[str, float]:
    """Returns the scores of uint8 batches [N, H, W, C]."""
    return scores.compare(
      scores.measure(self._extractor, batches), self._reference
    )
