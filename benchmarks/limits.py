"""A roofline estimate of the least time in which this machine could sample.

A matmul takes at least as long as reading its weights, and as its arithmetic.
Only the large dense layers and the reads of the KV cache are counted.
"""

import math
import time
from typing import NamedTuple

from official_bar.configs import presets


class Machine(NamedTuple):
  """The bytes read from memory, and the float32 operations, in a second."""

  bandwidth: float
  flops: float


def measure_machine(threads: int) -> Machine:
  """Returns the best rates of matmuls with one row, and with many."""
  import tensorflow as tf

  tf.config.threading.set_intra_op_parallelism_threads(threads)
  kernels = [tf.random.normal([2048, 8192]) for _ in range(8)]
  weight_count = sum(math.prod(kernel.shape) for kernel in kernels)

  def time_matmuls(row_count: int) -> float:
    x, start_time = tf.ones([row_count, 2048]), time.perf_counter()
    for kernel in kernels:
      tf.matmul(x, kernel)
    return time.perf_counter() - start_time

  return Machine(
    4 * weight_count / min(time_matmuls(1) for _ in range(10)),
    2 * 512 * weight_count / min(time_matmuls(512) for _ in range(5)),
  )


def estimate_min_seconds(
  machine: Machine, model: str, batch_size: int, class_count: int, is_int8: bool
) -> float:
  """Returns the bound for guided sampling. int8 is taken as 4 times as fast."""
  config = presets.GENERATORS[model].generator
  num_tokens, prefix_length = config.num_tokens, config.num_class_tokens
  row_count = 2 * batch_size
  # The weights of each stack are a multiple of these.
  backbone_size = config.num_layers * config.width**2
  head_layer_size = config.head.width**2
  head_size = config.head.num_layers * head_layer_size

  def estimate_matmul(weight_count: float, row_count: int) -> float:
    seconds = max(4 / machine.bandwidth, 2 * row_count / machine.flops)
    return weight_count * seconds / (4 if is_int8 else 1)

  mean_length = prefix_length + num_tokens / 2
  cache_bytes = 8 * row_count * config.num_layers * config.width * mean_length
  token_seconds = (
    estimate_matmul(12 * backbone_size, row_count)
    + cache_bytes / machine.bandwidth
    + estimate_matmul(3 * head_size + 2 * head_layer_size, 4 * row_count)
    + 4 * estimate_matmul(8 * head_size + head_layer_size, row_count)
  )
  prefix_rows = (class_count + 1) * prefix_length
  modulation_rows = prefix_rows + (class_count + 1) * num_tokens
  return (
    num_tokens * token_seconds
    + estimate_matmul(6 * backbone_size, modulation_rows)
    + estimate_matmul(12 * backbone_size, prefix_rows)
  )
