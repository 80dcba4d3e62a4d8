"""Multi-head attention, with a choice of kernel.

Axes: B examples, H heads of size d, T queries, S keys, and D = H·d.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from official_bar.modeling import cudnn_attention, layers, random
from official_bar.utils import tf_internals
from official_bar.utils.errors import BarError

KERNELS = 'matmul', 'cudnn'
_kernel = contextvars.ContextVar('attention_kernel', default='matmul')


@contextlib.contextmanager
def kernel_scope(kernel: str) -> Iterator[None]:
  """Selects the attention kernel of the layers that are created in the scope.

  Args:
    kernel: `matmul` runs on every device. `cudnn` is cuDNN's fused attention.
      It applies to calls under XLA with a static batch size and no KV cache;
      other calls of the same layer use `matmul`.
  """
  if kernel not in KERNELS:
    raise BarError(f'attention_kernel must be in {KERNELS}, got {kernel!r}.')
  token = _kernel.set(kernel)
  try:
    yield
  finally:
    _kernel.reset(token)


class KeyValueSegment(NamedTuple):
  """Keys and values [B, H, S, d], and which of them each query sees [T, S]."""

  k: tf.Tensor
  v: tf.Tensor
  visible: tf.Tensor | None = None


class Attention(layers.Layer):
  """Scaled dot-product attention, with its input and output projections."""

  def __init__(self, path: str, width: int, num_heads: int, dropout: float = 0):
    super().__init__(path)
    self.num_heads, self.head_width = num_heads, width // num_heads
    self.dropout = dropout
    self.qkv = layers.Dense(f'{path}/qkv', width, 3 * width)
    self.out = layers.Dense(f'{path}/out', width, width)
    self.uses_cudnn = _kernel.get() == 'cudnn'
    if self.uses_cudnn:
      self._check_cudnn_support()

  def _check_cudnn_support(self) -> None:
    if self.compute_dtype not in cudnn_attention.ELEMENT_TYPES:
      problem = f'bfloat16 or float16, got {self.compute_dtype}'
    elif self.head_width not in cudnn_attention.HEAD_SIZES:
      problem = f'a head size of 8, 16, ... or 128, got {self.head_width}'
    else:
      return
    raise BarError(f'attention_kernel=cudnn needs {problem}.')

  def get_quantizable_operands(self) -> dict[str, tuple[str, int]]:
    return {
      role: (f'attention.attn_acts.{role}', self.head_width)
      for role in ('q', 'k', 'v', 'probs')
    }

  def project(self, x: tf.Tensor) -> list[tf.Tensor]:
    """Returns queries, keys and values [B, H, T, d] for `x` [B, T, D]."""
    shape = [-1, x.shape[1], self.num_heads, self.head_width]
    return [
      tf.transpose(tf.reshape(part, shape), [0, 2, 1, 3])
      for part in self.qkv.call_and_split(x, 3)
    ]

  def attend(
    self,
    q: tf.Tensor,
    k: tf.Tensor,
    v: tf.Tensor,
    *,
    is_causal: bool = False,
    cached: KeyValueSegment | None = None,
    rng_keys: tf.Tensor | None = None,
  ) -> tf.Tensor:
    """Returns the projected attention output [B, T, D].

    Args:
      q: Queries [B, H, T, d].
      k: Keys of the same T positions.
      v: Their values.
      is_causal: Whether a query attends only to its own and earlier positions.
      cached: Keys and values of earlier positions. They are a separate segment
        because concatenating would copy the whole KV cache.
      rng_keys: [B] RNG keys, which enable dropout.
    """
    if self.uses_cudnn and cached is None and _is_compiled_statically(q):
      x = self._attend_with_cudnn(q, k, v, is_causal, rng_keys)
    else:
      indices = tf.range(q.shape[2])
      visible = indices <= indices[:, None] if is_causal else None
      segments = [KeyValueSegment(k, v, visible)]
      if cached is not None:
        segments.append(cached)
      x = self._attend_with_matmuls(q, segments, rng_keys)
    x = tf.transpose(x, [0, 2, 1, 3])
    return self.out(tf.reshape(x, [-1, q.shape[2], self.out.kernel.shape[0]]))

  def _attend_with_cudnn(
    self,
    q: tf.Tensor,
    k: tf.Tensor,
    v: tf.Tensor,
    is_causal: bool,
    rng_keys: tf.Tensor | None,
  ) -> tf.Tensor:
    if self.dropout and rng_keys is not None:
      # cuDNN's dropout cannot use each example's RNG key, as resuming requires.
      raise BarError(
        f'attention_kernel=cudnn needs attention_dropout=0, got {self.dropout}.'
      )
    if self.quantizers:
      raise BarError(
        'attention_kernel=cudnn cannot quantize the operands of attention. '
        'Set quantization.attention.attn_acts.prec to null.'
      )
    q, k, v = (tf.cast(x, self.compute_dtype) for x in (q, k, v))
    output = cudnn_attention.compute_attention(q, k, v, is_causal)
    return tf.cast(output, tf.float32)

  def _attend_with_matmuls(
    self,
    q: tf.Tensor,
    segments: Sequence[KeyValueSegment],
    rng_keys: tf.Tensor | None,
  ) -> tf.Tensor:
    q = self.quantize_operand('q', q * self.head_width**-0.5)
    scores = []
    for k, _, visible in segments:
      score = self.matmul(q, self.quantize_operand('k', k), transpose_b=True)
      if visible is not None:  # LiteRT adds far faster than it selects.
        score += tf.where(visible, 0.0, -1e30)
      scores.append(score)
    # The backward pass stores the weights, which are the largest activations.
    # XLA rounds only the stored values; outside XLA, a 16-bit softmax would
    # round each intermediate result.
    dtype = self.compute_dtype if tf_internals.is_xla_active() else tf.float32
    weights = tf.nn.softmax(tf.cast(tf.concat(scores, -1), dtype))
    weights = self.quantize_operand('probs', tf.cast(weights, tf.float32))
    weights = random.dropout(weights, self.dropout, rng_keys, self.name)
    lengths = [segment.k.shape[2] or -1 for segment in segments]
    first, *rest = (
      self.matmul(segment_weights, self.quantize_operand('v', segment.v))
      for segment_weights, segment in zip(
        tf.split(weights, lengths, -1), segments, strict=True
      )
    )
    return sum(rest, first)

  def call(self, x: tf.Tensor) -> tf.Tensor:
    return self.attend(*self.project(x))


def _is_compiled_statically(x: tf.Tensor) -> bool:
  return tf_internals.is_xla_active() and x.shape.is_fully_defined()
