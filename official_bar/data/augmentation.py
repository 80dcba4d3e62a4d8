"""Flips and shifts of training images, and the label that describes them."""

import itertools
from typing import NamedTuple

import numpy as np

# The label is (is flipped, horizontal shift, vertical shift).
AUGMENTATION_WIDTH = 3


class Augmentation(NamedTuple):
  """The transformation of one image: a shift in pixels, then a flip."""

  is_flipped: bool = False
  shift_x: int = 0
  shift_y: int = 0

  def apply(self, pixels: np.ndarray) -> np.ndarray:
    """Returns `pixels` [..., S, S, C] transformed, with the edge repeated."""
    if self.shift_x or self.shift_y:
      indices = np.arange(pixels.shape[-2])
      pixels = pixels.take(indices - self.shift_y, -3, mode='clip')
      pixels = pixels.take(indices - self.shift_x, -2, mode='clip')
    return pixels[..., ::-1, :] if self.is_flipped else pixels


def sample_augmentations(
  uniforms: np.ndarray, flip: bool, max_shift: int
) -> np.ndarray:
  """Returns the fields of an `Augmentation` for each example, int [n, 3].

  Args:
    uniforms: Random numbers in [0, 1), [n, 3]. 0.5 selects no transformation.
    flip: Whether half of the examples are mirrored.
    max_shift: The largest shift in each direction, in pixels.
  """
  shifts = max_shift - (uniforms[:, 1:] * (2 * max_shift + 1)).astype(int)
  return np.column_stack([(uniforms[:, 0] < 0.5) & flip, shifts])


def encode_labels(augmentations: np.ndarray, max_shift: int) -> np.ndarray:
  """Returns augmentation labels, float32 [n, 3] in [-1, 1]; zeros mean none.

  Args:
    augmentations: From `sample_augmentations`.
    max_shift: The shift that is encoded as 1.
  """
  is_flipped, shift_x, shift_y = augmentations.T
  # The flip reverses the shift, and the label describes the final image.
  shifts = np.column_stack([np.where(is_flipped, -shift_x, shift_x), shift_y])
  labels = np.column_stack([is_flipped, shifts / max(max_shift, 1)])
  return labels.astype(np.float32)


def list_augmentations(flip: bool, max_shift: int) -> list[Augmentation]:
  """Returns every augmentation, in the order that a token cache stores them.

  The original image is first and, with `flip`, its mirror image is second.

  Args:
    flip: Whether to include mirror images.
    max_shift: The largest shift in each direction, in pixels.
  """
  shifts = itertools.product(range(-max_shift, max_shift + 1), repeat=2)
  return [
    Augmentation(is_flipped, shift_x, shift_y)
    for shift_x, shift_y in sorted(shifts, key=any)
    for is_flipped in (False, True)[: 1 + flip]
  ]
