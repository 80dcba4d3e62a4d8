"""Muon: orthogonalized momentum for matrices, and AdamW for the rest."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from official_bar.configs.optimization import DEFAULT_ADAMW_SUBSTRINGS
from official_bar.optimization import base_optimizer
from official_bar.optimization.base_optimizer import Coefficients
from official_bar.optimization.parameter_groups import get_variable_path
from official_bar.optimization.vit_adamw import ViTAdamW
from official_bar.utils.errors import BarError

# The root mean square of AdamW's usual update, so that one learning rate suits
# both.
_ADAMW_RMS = 0.2
# (a, b, c) of each Newton-Schulz step, which maps a singular value s to
# a s + b s³ + c s⁵, by the number of steps.
_POLYNOMIALS = {
  # Muon's published coefficients.
  5: [(3.4445, -4.775, 2.0315)] * 5,
  # Each is the minimax fit to 1 on the range that the previous one produces.
  # Together they map [0.003, 1] into [0.78, 1.23].
  4: [
    (8.2218, -23.3469, 16.6338),
    (4.0097, -2.9279, 0.5427),
    (3.4951, -2.5693, 0.5032),
    (2.504, -1.8181, 0.4223),
  ],
}
_EPSILON = 1e-7


def orthogonalize(
  matrix: tf.Tensor, step_count: int = 5, allow_gram: bool = False
) -> tf.Tensor:
  """Returns `matrix` with its singular values near 1, by Newton-Schulz.

  Args:
    matrix: [M, N].
    step_count: 5 or 4.
    allow_gram: Whether an oblong matrix may iterate on its small Gram matrix
      alone. That is the same function in fewer operations, but it can diverge
      with less precise matmuls than float32, such as a GPU's TensorFloat-32.
  """
  short_side, long_side = sorted(matrix.shape)
  is_tall = matrix.shape[0] > short_side
  identity = tf.eye(short_side)

  def compute_gram(x: tf.Tensor) -> tf.Tensor:
    return tf.matmul(x, x, transpose_a=is_tall, transpose_b=not is_tall)

  def multiply(factor: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return x @ factor if is_tall else factor @ x

  def compute_factor(gram: tf.Tensor, index: int) -> tf.Tensor:
    a, b, c = _POLYNOMIALS[step_count][index]
    return gram @ (c * gram + b * identity) + a * identity

  gram = compute_gram(matrix)
  # Both bound the largest singular value. Four steps need the tighter bound.
  squared_bound = tf.linalg.trace(gram) if step_count == 5 else tf.norm(gram)
  scale = 1 / (tf.sqrt(squared_bound) + _EPSILON)
  gram *= tf.square(scale)
  factor = compute_factor(gram, 0)
  product = scale * factor
  if allow_gram and 2 * long_side > 3 * short_side:
    for index in range(1, step_count):
      gram = factor @ gram @ factor
      factor = compute_factor(gram, index)
      product = multiply(factor, product)
    return multiply(product, matrix)
  matrix = multiply(product, matrix)
  for index in range(1, step_count):
    matrix = multiply(compute_factor(compute_gram(matrix), index), matrix)
  return matrix


@base_optimizer.serializable
class Muon(ViTAdamW):
  """Muon for each dense kernel whose name contains none of `adamw_substr`.

  Those have one slot. Every other variable, and every other keyword, is
  `ViTAdamW`'s.
  """

  def __init__(
    self,
    *args: Any,
    momentum: float = 0.95,
    newton_schulz_steps: int = 5,
    adamw_substr: Sequence[str] = DEFAULT_ADAMW_SUBSTRINGS,
    **options: Any,
  ) -> None:
    if newton_schulz_steps not in _POLYNOMIALS:
      raise BarError(
        f'newton_schulz_steps is {newton_schulz_steps}; expected 4 or 5.'
      )
    super().__init__(*args, **options)
    self.momentum, self.adamw_substr = momentum, list(adamw_substr)
    self.newton_schulz_steps = newton_schulz_steps

  def get_config(self) -> dict[str, Any]:
    return super().get_config() | {
      'momentum': self.momentum,
      'newton_schulz_steps': self.newton_schulz_steps,
      'adamw_substr': list(self.adamw_substr),
    }

  def _is_matrix(self, var: tf.Variable) -> bool:
    path = get_variable_path(var)
    is_kernel = var.shape.rank == 2 and path.endswith('kernel')
    return is_kernel and not any(part in path for part in self.adamw_substr)

  def _create_slots(self, var_list: Sequence[tf.Variable]) -> None:
    super()._create_slots([v for v in var_list if not self._is_matrix(v)])
    for var in filter(self._is_matrix, var_list):
      self.add_slot(var, 'm')

  def _update_variable(
    self,
    grad: tf.Tensor,
    var: tf.Variable,
    rate: tf.Tensor,
    coeffs: Coefficients,
  ) -> Any:
    if not self._is_matrix(var):
      return super()._update_variable(grad, var, rate, coeffs)
    slot = self.get_slot(var, 'm')
    velocity = slot.assign(self.momentum * slot + grad)
    update = orthogonalize(
      grad + self.momentum * velocity,
      self.newton_schulz_steps,
      allow_gram=tf.DeviceSpec.from_string(var.device).device_type == 'CPU',
    )
    scale = _ADAMW_RMS * math.sqrt(max(var.shape))
    return base_optimizer.apply_update(var, rate * scale, update)
