"""ViTAdamW: AdamW with layer-wise learning rate decay."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from official.modeling.optimization import legacy_adamw

from official_bar.optimization import base_optimizer
from official_bar.optimization.base_optimizer import (
  Coefficients,
  GroupedOptimizer,
)
from official_bar.utils.errors import BarError


@base_optimizer.serializable
class ViTAdamW(GroupedOptimizer, legacy_adamw.AdamWeightDecay):
  """AdamW as PyTorch defines it, with layer-wise learning rate decay.

  The learning rate and weight decay of a variable whose name contains
  `vars_substr[i]` are scaled by
  `layer_decay ** (max(layers_idx) + 1 - layers_idx[i])`. Other variables get
  the full learning rate. `GroupedOptimizer` documents the other keywords.
  """

  def __init__(
    self,
    learning_rate: Any = 1e-3,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-8,
    amsgrad: bool = False,
    *,
    layer_decay: float | None = None,
    vars_substr: Sequence[str] | None = None,
    layers_idx: Sequence[int] | None = None,
    **options: Any,
  ) -> None:
    if options.pop('gradient_clip_norm', 0.0):
      raise BarError(
        'gradient_clip_norm would clip each replica by itself. Use '
        'global_clipnorm.'
      )
    options.setdefault('name', type(self).__name__)
    super().__init__(
      learning_rate,
      beta_1,
      beta_2,
      epsilon,
      amsgrad,
      layer_decay=layer_decay,
      vars_substr=vars_substr,
      layers_idx=layers_idx,
      gradient_clip_norm=0.0,
      **options,
    )

  # Keras calls one of these two for each variable. In place of Model Garden's,
  # both scale the rate by the variable's layer, clip, decay the weight, and
  # pass `_update_variable` a dense gradient.
  _resource_apply_dense = GroupedOptimizer._resource_apply_dense
  _resource_apply_sparse = GroupedOptimizer._resource_apply_sparse

  def _prepare_local(
    self, device: str, dtype: tf.DType, state: Coefficients
  ) -> None:
    super()._prepare_local(device, dtype, state)
    coeffs = state[device, dtype]
    coeffs['bias_correction'] = tf.sqrt(1 - coeffs['beta_2_power'])
    # The kernel adds epsilon before the bias correction, PyTorch after it.
    coeffs['epsilon'] *= coeffs['bias_correction']

  def _update_variable(
    self,
    grad: tf.Tensor,
    var: tf.Variable,
    rate: tf.Tensor,
    coeffs: Coefficients,
  ) -> Any:
    if self.amsgrad:  # XLA lacks the fused kernel.
      m, v = base_optimizer.update_moments(self, grad, var, coeffs)
      max_v = self.get_slot(var, 'vhat')
      v = max_v.assign(tf.maximum(max_v, v))
      rate *= coeffs['bias_correction'] / (1 - coeffs['beta_1_power'])
      return base_optimizer.apply_update(
        var, rate, m / (tf.sqrt(v) + coeffs['epsilon'])
      )
    return tf.raw_ops.ResourceApplyAdam(
      var=var.handle,
      m=self.get_slot(var, 'm').handle,
      v=self.get_slot(var, 'v').handle,
      beta1_power=coeffs['beta_1_power'],
      beta2_power=coeffs['beta_2_power'],
      lr=rate,
      beta1=coeffs['beta_1_t'],
      beta2=coeffs['beta_2_t'],
      epsilon=coeffs['epsilon'],
      grad=grad,
    )
