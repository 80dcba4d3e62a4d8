"""PyTorch's resizes without antialiasing, as matrices for `vit.resize_grid`.

TensorFlow's resizes use other weights, or have no gradient under XLA.
"""

from collections.abc import Callable

import numpy as np


def build_bilinear_matrix(input_size: int, output_size: int) -> np.ndarray:
  """Returns [output_size, input_size] for a bilinear resize."""
  return _build_interpolation_matrix(
    input_size, output_size, lambda d: np.maximum(1 - d, 0)
  )


def build_bicubic_matrix(input_size: int, output_size: int) -> np.ndarray:
  """Returns [output_size, input_size] for Keys' cubic kernel, a = -0.75."""

  def compute_weights(d: np.ndarray) -> np.ndarray:
    near, far = (1.25 * d - 2.25) * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2
    return np.where(d <= 1, near, far)

  return _build_interpolation_matrix(input_size, output_size, compute_weights)


def build_area_matrix(input_size: int, output_size: int) -> np.ndarray:
  """Returns [output_size, input_size] for adaptive average pooling."""
  rows, columns = np.ogrid[:output_size, :input_size]
  overlap = (columns * output_size < (rows + 1) * input_size) & (
    rows * input_size < (columns + 1) * output_size
  )
  return (overlap / overlap.sum(1, keepdims=True)).astype(np.float32)


def _build_interpolation_matrix(
  input_size: int, output_size: int, kernel: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
  """Weights the four nearest pixels by their distance; edges repeat."""
  rows = np.arange(output_size)[:, None]
  centers = (rows + 0.5) * input_size / output_size - 0.5
  taps = np.floor(centers).astype(int) + np.arange(-1, 3)
  matrix = np.zeros([output_size, input_size], np.float32)
  np.add.at(
    matrix, (rows, taps.clip(0, input_size - 1)), kernel(abs(taps - centers))
  )
  return matrix
