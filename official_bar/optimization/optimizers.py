"""The optimizers besides ViTAdamW. Keras keeps their hyperparameters and slots.

As in PyTorch, the learning rate multiplies the finished update and never enters
a slot, so a schedule or a group's scale takes effect at once.
"""

from typing import Any

import tensorflow as tf
from tf_keras.optimizers import legacy

from official_bar.optimization.base_optimizer import (
  Coefficients,
  GroupedOptimizer,
  apply_update,
  serializable,
  update_average,
  update_moments,
)
from official_bar.optimization.vit_adamw import ViTAdamW


@serializable
class Adam(ViTAdamW):
  """Adam, whose decay is an L2 penalty that passes through the moments."""

  _uses_l2_penalty = True


@serializable
class Nadam(GroupedOptimizer, legacy.Adam):
  """Adam with Nesterov momentum. Keras' own does not take a schedule."""

  def _prepare_local(
    self, device: str, dtype: tf.DType, state: Coefficients
  ) -> None:
    super()._prepare_local(device, dtype, state)
    coeffs = state[device, dtype]

    def get_momentum(step: tf.Tensor) -> tf.Tensor:
      return coeffs['beta_1_t'] * (1 - 0.5 * 0.96 ** (0.004 * step))

    t = tf.cast(self.iterations + 1, dtype)
    # The product of all momenta so far needs no state: 64 make it vanish.
    steps = tf.range(1, 65, dtype=dtype)
    product = tf.reduce_prod(tf.where(steps <= t, get_momentum(steps), 1))
    coeffs['gradient_weight'] = (1 - get_momentum(t)) / (1 - product)
    coeffs['mean_weight'] = get_momentum(t + 1) / (
      1 - product * get_momentum(t + 1)
    )
    coeffs['correction'] = 1 - coeffs['beta_2_power']

  def _update_variable(
    self,
    grad: tf.Tensor,
    var: tf.Variable,
    rate: tf.Tensor,
    coeffs: Coefficients,
  ) -> Any:
    m, v = update_moments(self, grad, var, coeffs)
    lookahead = coeffs['gradient_weight'] * grad + coeffs['mean_weight'] * m
    denominator = tf.sqrt(v / coeffs['correction']) + coeffs['epsilon']
    return apply_update(var, rate, lookahead / denominator)


@serializable
class RAdam(GroupedOptimizer, legacy.Adam):
  """Rectified Adam: momentum alone, until the variance is tractable."""

  def _prepare_local(
    self, device: str, dtype: tf.DType, state: Coefficients
  ) -> None:
    super()._prepare_local(device, dtype, state)
    coeffs = state[device, dtype]
    t = tf.cast(self.iterations + 1, dtype)
    coeffs['correction'] = 1 - coeffs['beta_2_power']
    # The length of the simple average that is equivalent to `v`.
    limit = 2 / coeffs['one_minus_beta_2_t'] - 1
    length = limit - 2 * t * coeffs['beta_2_power'] / coeffs['correction']
    coeffs['is_rectified'] = length >= 5
    rectifier = tf.sqrt(
      (length - 4) / (limit - 4) * (length - 2) / (limit - 2) * limit / length
    )
    coeffs['gain'] = tf.where(coeffs['is_rectified'], rectifier, 1) / (
      1 - coeffs['beta_1_power']
    )

  def _update_variable(
    self,
    grad: tf.Tensor,
    var: tf.Variable,
    rate: tf.Tensor,
    coeffs: Coefficients,
  ) -> Any:
    m, v = update_moments(self, grad, var, coeffs)
    denominator = tf.sqrt(v / coeffs['correction']) + coeffs['epsilon']
    return apply_update(
      var,
      rate * coeffs['gain'],
      m / tf.where(coeffs['is_rectified'], denominator, 1),
    )


@serializable
class Momentum(GroupedOptimizer, legacy.SGD):
  """Gradient descent with plain or Nesterov momentum."""

  def _update_variable(
    self,
    grad: tf.Tensor,
    var: tf.Variable,
    rate: tf.Tensor,
    coeffs: Coefficients,
  ) -> Any:
    if not self._momentum:
      return apply_update(var, rate, grad)
    return tf.raw_ops.ResourceApplyMomentum(
      var=var.handle,
      accum=self.get_slot(var, 'momentum').handle,
      lr=rate,
      grad=grad,
      momentum=coeffs['momentum'],
      use_nesterov=self.nesterov,
    )


@serializable
class Nesterov(Momentum):
  """Gradient descent with Nesterov momentum."""

  def __init__(self, *args: Any, **options: Any) -> None:
    super().__init__(*args, **{'nesterov': True, **options})


@serializable
class Adadelta(GroupedOptimizer, legacy.Adadelta):
  """Adadelta."""

  def _update_variable(
    self,
    grad: tf.Tensor,
    var: tf.Variable,
    rate: tf.Tensor,
    coeffs: Coefficients,
  ) -> Any:
    return tf.raw_ops.ResourceApplyAdadelta(
      var=var.handle,
      accum=self.get_slot(var, 'accum_grad').handle,
      accum_update=self.get_slot(var, 'accum_var').handle,
      lr=rate,
      rho=coeffs['rho'],
      epsilon=coeffs['epsilon'],
      grad=grad,
    )


@serializable
class RMSprop(GroupedOptimizer, legacy.RMSprop):
  """RMSprop with momentum. The fused kernel has epsilon under the root."""

  def _update_variable(
    self,
    grad: tf.Tensor,
    var: tf.Variable,
    rate: tf.Tensor,
    coeffs: Coefficients,
  ) -> Any:
    v = update_average(
      self.get_slot(var, 'rms'), tf.square(grad), coeffs['one_minus_rho']
    )
    step = grad / (tf.sqrt(v) + coeffs['epsilon'])
    if self._momentum:
      velocity = self.get_slot(var, 'momentum')
      step = velocity.assign(coeffs['momentum'] * velocity + step)
    return apply_update(var, rate, step)
