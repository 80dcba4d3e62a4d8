"""cuDNN's fused attention, through XLA's custom calls.

The kernel never writes the [B, H, T, T] scores to memory. XLA has no pass that
selects it, so the program names it, in the format of XLA's
`CudnnfMHABackendConfig`. It needs a GPU of compute capability 8 or more.
"""

import json
from collections.abc import Callable, Mapping

import tensorflow as tf

from official_bar.utils import tf_internals

ELEMENT_TYPES = {'bfloat16': 'BF16', 'float16': 'F16'}
HEAD_SIZES = range(8, 129, 8)

# The contracted axis of the left and of the right operand of each matmul.
_FORWARD_MATMULS = {'bmm1': (3, 3), 'bmm2': (3, 2)}
_BACKWARD_MATMULS = {
  'bmm1_grad_gemm1': (2, 2),
  'bmm1_grad_gemm2': (3, 2),
  'bmm2_grad_gemm1': (2, 2),
  'bmm2_grad_gemm2': (3, 3),
}
_WORKSPACE = tf.TensorSpec([0], tf.uint8)  # The compiler sets its size.


def compute_attention(
  q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, is_causal: bool
) -> tf.Tensor:
  """Returns softmax(q kᵀ / √d) v, differentiably. It must run under XLA.

  Args:
    q: Queries [B, H, T, d], with a static shape and a 16-bit dtype.
    k: Keys, like `q`.
    v: Values, like `q`.
    is_causal: Whether a query attends only to its own and earlier positions.
  """
  spec = tf.TensorSpec(q.shape, q.dtype)
  statistics_spec = tf.TensorSpec(q.shape[:3], tf.float32)

  @tf.custom_gradient
  def run_forward(
    q: tf.Tensor, k: tf.Tensor, v: tf.Tensor
  ) -> tuple[tf.Tensor, Callable]:
    output, statistics, _ = tf_internals.custom_call(
      '__cudnn$fmhaSoftmax',
      [q, k, v],
      [spec, statistics_spec, _WORKSPACE],
      _build_backend_config(spec, is_causal, _FORWARD_MATMULS),
    )

    def run_backward(upstream: tf.Tensor) -> list[tf.Tensor]:
      return tf_internals.custom_call(
        '__cudnn$fmhaSoftmaxBackward',
        [q, k, v, statistics, upstream, output],
        [spec, spec, spec, _WORKSPACE],
        _build_backend_config(spec, is_causal, _BACKWARD_MATMULS),
      )[:3]

    return output, run_backward

  return run_forward(q, k, v)


def _build_backend_config(
  spec: tf.TensorSpec, is_causal: bool, matmuls: Mapping[str, tuple[int, int]]
) -> str:
  batch_size, num_heads, length, head_size = spec.shape
  config = {
    'fmha_scale': head_size**-0.5,
    'dropout_rate': 0,
    'mask_type': 'CAUSAL' if is_causal else 'NO_MASK',
    'is_flash_attention': True,
    'max_seg_per_batch': 1,
    'intermediate_tensor_shape': {
      'element_type': ELEMENT_TYPES[spec.dtype.name],
      'dimensions': [batch_size, num_heads, length, length],
      'is_dynamic_dimension': [False] * 4,
      'layout': {'minor_to_major': [3, 2, 1, 0]},
    },
  }
  for name, (left_axis, right_axis) in matmuls.items():
    config[f'{name}_dot_dimension_numbers'] = {
      'lhs_contracting_dimensions': [left_axis],
      'rhs_contracting_dimensions': [right_axis],
      'lhs_batch_dimensions': [0, 1],
      'rhs_batch_dimensions': [0, 1],
    }
  return json.dumps({'cudnn_fmha_backend_config': config})
