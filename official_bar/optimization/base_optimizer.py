"""Gradient clipping, layer-wise scaling and weight decay for all optimizers."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import gin
import tensorflow as tf
import tf_keras

from official_bar.optimization.parameter_groups import Grouping
from official_bar.optimization.update_chunking import UpdateChunker

Coefficients = dict[Any, Any]
Pairs = Sequence[tuple[Any, tf.Variable]]
serializable = tf_keras.saving.register_keras_serializable('official_bar')


@gin.configurable(
  allowlist=[
    'include_in_weight_decay',
    'exclude_from_weight_decay',
    'clipvalue',
  ]
)
class GroupedOptimizer(tf_keras.optimizers.legacy.Optimizer):
  """A mixin for a Keras optimizer; a subclass implements `_update_variable`.

  It takes `weight_decay_rate` and the fields of `Grouping` as keywords.
  `global_clipnorm` applies after the all-reduce. While it is set, a gradient
  that is not finite changes no weight.

  Attributes:
    grouping: Determines each variable's learning rate scale and weight decay.
    trained_variables: The variables that the optimizer was first given.
  """

  # These hide Keras' own global clip, which copies every gradient at once.
  global_clipnorm: float | None = None
  _global_clipnorm = None
  _uses_l2_penalty = False

  def __init__(
    self, *args: Any, weight_decay_rate: float = 0.0, **options: Any
  ) -> None:
    names = [field.name for field in dataclasses.fields(Grouping)]
    rules = {name: options.pop(name) for name in names if name in options}
    super().__init__(*args, **options)
    self.weight_decay_rate = weight_decay_rate
    self.grouping = Grouping(**rules)
    self.trained_variables: list[tf.Variable] = []

  def get_config(self) -> dict[str, Any]:
    return {
      **super().get_config(),
      **dataclasses.asdict(self.grouping),
      'weight_decay_rate': self.weight_decay_rate,
    }

  def build(self, variables: Sequence[tf.Variable]) -> None:
    """Checks the groups and creates the slots, ahead of the first update."""
    self._create_all_weights(variables)

  def _update_variable(
    self,
    grad: tf.Tensor,
    var: tf.Variable,
    rate: tf.Tensor,
    coeffs: Coefficients,
  ) -> Any:
    """Applies a dense `grad` at the learning `rate`; returns the last op."""
    raise NotImplementedError

  def _create_all_weights(self, var_list: Sequence[tf.Variable]) -> None:
    if not self.trained_variables:
      self.grouping.check(var_list)
      self.trained_variables = list(var_list)
    super()._create_all_weights(var_list)

  def _transform_gradients(self, grads_and_vars: Pairs) -> Pairs:
    # A clip must see a repeated row's sum, not its parts.
    summed = [(_sum_duplicates(grad), var) for grad, var in grads_and_vars]
    return super()._transform_gradients(summed)

  def _distributed_apply(
    self,
    distribution: tf.distribute.Strategy,
    grads_and_vars: Pairs,
    apply_state: Coefficients,
    name: str | None,
  ) -> Any:
    if self.global_clipnorm is not None:
      # By now all replicas hold the same gradients.
      get_local_values = distribution.experimental_local_results
      norm = tf.linalg.global_norm(
        [get_local_values(g)[0] for g, _ in grads_and_vars]
      )
      is_finite = tf.math.is_finite(norm)
      clip = tf.minimum(self.global_clipnorm / (norm + 1e-6), 1.0)
      apply_state['clip'] = tf.where(is_finite, clip, tf.zeros_like(clip))
      apply_state['finite'] = is_finite
    return super()._distributed_apply(
      distribution, grads_and_vars, apply_state, name
    )

  def _resource_apply_dense(
    self,
    grad: tf.Tensor,
    var: tf.Variable,
    apply_state: Coefficients | None = None,
  ) -> Any:
    return self._apply_gradient(lambda: grad, var, apply_state or {})

  def _resource_apply_sparse_duplicate_indices(
    self, grad: tf.Tensor, var: tf.Variable, indices: tf.Tensor, **state: Any
  ) -> Any:
    # Keras' SGD would take a shortcut here, which ignores the groups.
    return self._resource_apply_sparse(grad, var, indices, **state)

  def _resource_apply_sparse(
    self,
    grad: tf.Tensor,
    var: tf.Variable,
    indices: tf.Tensor,
    apply_state: Coefficients | None = None,
  ) -> Any:
    # Decay and momentum move every row, so slices would save nothing.
    def densify_gradient() -> tf.Tensor:
      return tf.math.unsorted_segment_sum(grad, indices, var.shape[0])

    return self._apply_gradient(densify_gradient, var, apply_state or {})

  def _apply_gradient(
    self,
    get_gradient: Callable[[], tf.Tensor],
    var: tf.Variable,
    state: Coefficients,
  ) -> Any:
    """Clips, decays and updates one variable. `state` lasts for one update."""
    dtype = var.dtype.base_dtype
    if (var.device, dtype) not in state:
      state[var.device, dtype] = self._fallback_apply_state(var.device, dtype)
    coeffs = state[var.device, dtype]
    _, scale, decays = self.grouping.get_group(var)
    decay = self.weight_decay_rate if decays else 0.0
    if scale not in coeffs:  # Variables of one scale weight these scalars.
      rate = coeffs['lr_t'] * scale
      if 'finite' in state:
        rate *= tf.cast(state['finite'], dtype)
      coeffs[scale] = rate, 1 - rate * self.weight_decay_rate
    rate, decay_factor = coeffs[scale]

    def run_update() -> Any:
      grad = get_gradient()
      if 'clip' in state:
        grad = tf.math.multiply_no_nan(grad, tf.cast(state['clip'], dtype))
      if decay and self._uses_l2_penalty:
        grad += decay * var
      elif decay:
        var.assign(var * decay_factor, read_value=False)
      return self._update_variable(grad, var, rate, coeffs)

    return coeffs.setdefault('chunker', UpdateChunker()).run_update(
      var, run_update
    )


def update_average(
  slot: tf.Variable, value: tf.Tensor, weight: tf.Tensor
) -> Any:
  return slot.assign_add(weight * (value - slot))


def update_moments(
  adam: GroupedOptimizer,
  grad: tf.Tensor,
  var: tf.Variable,
  coeffs: Coefficients,
) -> Sequence[tf.Tensor]:
  """Updates and returns the averages of the gradient and of its square."""
  return (
    update_average(adam.get_slot(var, 'm'), grad, coeffs['one_minus_beta_1_t']),
    update_average(
      adam.get_slot(var, 'v'), tf.square(grad), coeffs['one_minus_beta_2_t']
    ),
  )


def apply_update(var: tf.Variable, rate: tf.Tensor, step: tf.Tensor) -> Any:
  return tf.raw_ops.ResourceApplyGradientDescent(
    var=var.handle, alpha=rate, delta=step
  )


def _sum_duplicates(grad: Any) -> Any:
  if not isinstance(grad, tf.IndexedSlices):
    return grad
  rows, positions = tf.unique(grad.indices)
  sums = tf.math.unsorted_segment_sum(grad.values, positions, tf.size(rows))
  return tf.IndexedSlices(sums, rows, grad.dense_shape)
