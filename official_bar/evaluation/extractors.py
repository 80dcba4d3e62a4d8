"""The networks whose features the scores compare."""

from pathlib import Path
from typing import Protocol

import numpy as np

from official_bar.utils import files, hardware
from official_bar.utils.errors import BarError, format_suggestion

DINOV2 = 'facebook/dinov2-small'


class Extractor(Protocol):
  """Computes features of images.

  Attributes:
    name: `inception` or `dinov2`.
    fingerprint: A hash of the weights, which comparable features share.
    class_weights: [D, classes], for the Inception Score, or None.
  """

  name: str
  fingerprint: str
  class_weights: np.ndarray | None

  def __call__(self, images: np.ndarray) -> dict[str, np.ndarray]:
    """Maps uint8 [B, H, W, 3] to features [B, D] for each Fréchet distance.

    The first entry also serves precision, recall and the Inception Score.
    """


def get_identity(extractor: Extractor) -> dict[str, str]:
  return {'name': extractor.name, 'fingerprint': extractor.fingerprint}


def load(name_or_path: files.PathLike) -> Extractor:
  """Returns an extractor.

  Args:
    name_or_path: `inception` or `dinov2`, which download; the Inception
      graph's file; or the directory or Hugging Face name of any DINOv2.
  """
  spec, path = str(name_or_path), files.expand_path(name_or_path)
  if spec.lower() == 'inception':
    return _load_inception(None)
  if spec.lower() == 'dinov2' and isinstance(name_or_path, str):
    if (path / 'config.json').is_file():
      raise BarError(
        f'{spec} is both a local directory and a published extractor. Write '
        f'./{spec} for the directory, or {DINOV2} for the published one.'
      )
    return _load_dinov2(DINOV2)
  if path.is_file():
    return _load_inception(path)
  if path.is_dir():
    return _load_dinov2(str(path))
  if '/' in spec and not path.is_absolute() and path.suffix != '.pb':
    return _load_dinov2(spec)
  raise BarError(
    'extractor must be inception, dinov2, or the path of either; got '
    f'{spec!r}.{format_suggestion(spec, ["inception", "dinov2"])}'
  )


# These two import TensorFlow only once the arguments have been checked.
def _load_inception(path: Path | None) -> Extractor:
  from official_bar.evaluation import inception

  hardware.configure_gpus()
  return inception.Inception(path or inception.download_graph())


def _load_dinov2(name_or_directory: str) -> Extractor:
  from official_bar.evaluation import dinov2

  hardware.configure_gpus()
  return dinov2.Dinov2(name_or_directory)
