"""The features of a set of images, and the file that stores them."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from official_bar.evaluation import adm_npz, extractors, metrics
from official_bar.utils import files, outputs
from official_bar.utils.errors import BarError

# For each Fréchet distance, the arrays that hold its mean and covariance. The
# first two pairs are ADM's names.
_GAUSSIAN_ARRAYS = {
  'fid': ('mu', 'sigma'),
  'sfid': ('mu_s', 'sigma_s'),
  'fd_dinov2': ('mu_dinov2', 'sigma_dinov2'),
}


@dataclasses.dataclass
class Features:
  """The features that one extractor computes for a set of images.

  Attributes:
    extractor: The network that computed them.
    gaussians: The statistics behind each Fréchet distance.
    vectors: [N, D], for precision, recall and the Inception Score. N may be
      below `count`.
    count: The number of images measured; 0 if there were only statistics.
    image_size: Their height, if known.
    origin: JSON-serializable facts about where the images came from.
    classes: The class name of each vector, [N], where it is known.
    channels: 4 if some image was transparent, and otherwise 3.
  """

  extractor: extractors.Extractor
  gaussians: dict[str, metrics.Gaussian]
  vectors: np.ndarray
  count: int
  image_size: int | None
  origin: dict[str, Any] = dataclasses.field(default_factory=dict)
  classes: np.ndarray | None = None
  channels: int = 3

  def reorder_vectors(self, order: np.ndarray) -> None:
    self.vectors = self.vectors[order]
    self.classes = None if self.classes is None else self.classes[order]

  def to_summary(self) -> dict[str, Any]:
    """Returns what a report records about this set."""
    return {
      **self.origin,
      'num_images': self.count,
      'num_vectors': len(self.vectors),
      'image_size': self.image_size,
      'channels': self.channels,
    }

  def save(self, path: files.PathLike, overwrite: bool = False) -> None:
    """Writes an `.npz` that `restore_features` reads."""
    notes = {
      'extractor': extractors.get_identity(self.extractor),
      'count': self.count,
      'image_size': self.image_size,
      'origin': self.origin,
      'channels': self.channels,
    }
    arrays: dict[str, Any] = {
      adm_npz.NOTES_ARRAY: adm_npz.pack_notes(notes),
      'vectors': self.vectors,
    }
    for key, gaussian in self.gaussians.items():
      mean, covariance = _GAUSSIAN_ARRAYS[key]
      arrays |= {mean: gaussian.mean, covariance: gaussian.covariance}
    # Given a path, NumPy would add `.npz` to `.NPZ`.
    with (
      outputs.create_output(
        Path(path), is_directory=False, overwrite=overwrite
      ) as staged,
      staged.open('wb') as file,
    ):
      np.savez(file, **arrays)


def has_saved_features(file: adm_npz.Reader) -> bool:
  """Returns whether `Features.save` wrote the file."""
  return 'extractor' in file.notes


def restore_features(
  file: adm_npz.Reader, extractor: extractors.Extractor
) -> Features:
  """Returns saved features, which `extractor` must have computed."""
  notes, saved_identity = file.notes, file.notes['extractor']
  if saved_identity != extractors.get_identity(extractor):
    raise BarError(
      f'{file.path} was computed with {saved_identity["name"]} '
      f'{saved_identity["fingerprint"][:8]}, '
      f'not {extractor.name} {extractor.fingerprint[:8]}. Use that extractor, '
      'or save the reference again.'
    )
  return Features(
    extractor,
    read_gaussians(file, extractor),
    file.read_array('vectors'),
    notes['count'],
    notes['image_size'],
    {**notes['origin'], 'saved_in': str(file.path.absolute())},
    channels=notes.get('channels', 3),
  )


def read_gaussians(
  file: adm_npz.Reader, extractor: extractors.Extractor
) -> dict[str, metrics.Gaussian]:
  """Returns the file's statistics, saved here or by ADM, for `extractor`."""
  gaussians = {}
  for key, probe in extractor(np.zeros((1, 8, 8, 3), np.uint8)).items():
    if not any(name in file for name in _GAUSSIAN_ARRAYS[key]):
      continue
    width, arrays = probe.shape[1], []
    for rank, name in enumerate(_GAUSSIAN_ARRAYS[key], 1):
      array = file.read_array(name)
      is_valid = array.shape == (width,) * rank and array.dtype.kind == 'f'
      if not is_valid or not np.isfinite(array).all():
        raise BarError(
          f'{name} in {file.path} must be {[width] * rank} finite floats; '
          f'got {array.dtype} {list(array.shape)}. Use statistics that this '
          'extractor computed.'
        )
      arrays.append(array.astype(np.float64))
    gaussians[key] = metrics.Gaussian(*arrays)
  return gaussians
