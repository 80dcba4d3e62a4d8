"""Default batch sizes, and the sizes to which batches are padded."""

from typing import TYPE_CHECKING

from official_bar import sampling
from official_bar.configs import models

if TYPE_CHECKING:
  from official_bar.inference.runtimes import base

# Few sizes mean few compilations. No accelerator gains from more than the last.
BUCKET_SIZES = (
  1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512,
)  # fmt: skip
# A CPU gains nothing from a larger batch, or from a larger KV cache.
MAX_CPU_BATCH_SIZE = 128
_MAX_CPU_KV_CACHE_BYTES = 4 * 2**30
# The number of values in one activation of the tokenizer.
_CPU_ACTIVATION_SIZE = 2**21
_ACCELERATOR_ACTIVATION_SIZE = 2**24
_MAX_TOKENIZER_BATCH_SIZE = 128


def get_bucket_size(count: int) -> int:
  """Returns the batch size to which `count` images are padded."""
  return next((size for size in BUCKET_SIZES if size >= count), count)


def list_bucket_sizes(max_size: int) -> list[int]:
  """Returns every padded size of a batch of at most `max_size` images."""
  return [*(size for size in BUCKET_SIZES if size < max_size), max_size]


def get_dtype_size(dtype: str) -> int:
  return 4 if dtype == 'float32' else 2


def get_kv_cache_bytes(config: models.Generator, dtype: str) -> int:
  """Returns the size of one image's KV cache: two rows of keys and values."""
  length = config.num_class_tokens + config.num_tokens
  if dtype == 'int8':  # Each head has a float32 scale.
    vector_bytes = config.width + 4 * config.num_heads
  else:
    vector_bytes = config.width * get_dtype_size(dtype)
  return 4 * length * config.num_layers * vector_bytes


def _estimate_image_bytes(
  config: models.Generator, runtime: 'base.Runtime'
) -> int:
  """Returns the memory of sampling one image, beside the weights."""
  # Each image may have its own class, and so its own prefix and modulations.
  vector_count = 2 * config.num_class_tokens + 6 * sampling.MAX_CHUNK_SIZE
  if config.text_width:  # And its own negative prompt.
    vector_count *= 2
  dtype_size = get_dtype_size(runtime.activation_dtype)
  vector_bytes = config.num_layers * config.width * dtype_size
  class_bytes = 5 * vector_count // 4 * vector_bytes
  noise_bytes = 100 * config.num_tokens * config.token_bits
  cache_bytes = get_kv_cache_bytes(config, runtime.kv_cache_dtype)
  return cache_bytes + class_bytes + noise_bytes


def select_sampling_batch_size(
  config: models.Generator, runtime: 'base.Runtime'
) -> int:
  """Returns the largest batch size that fits the device and gains speed."""
  dtype, max_size = runtime.kv_cache_dtype, BUCKET_SIZES[-1]
  if not runtime.device.is_accelerator:
    fitting_size = _MAX_CPU_KV_CACHE_BYTES // get_kv_cache_bytes(config, dtype)
    max_size = min(MAX_CPU_BATCH_SIZE, fitting_size or 1)
  weight_bytes = runtime.weight_bytes
  image_bytes = _estimate_image_bytes(config, runtime)
  return runtime.device.select_first_fitting(
    lambda size: weight_bytes + size * image_bytes,
    runtime.list_batch_sizes(max_size)[::-1],
  )


def select_tokenizer_batch_size(
  config: models.Tokenizer, runtime: 'base.Runtime'
) -> int:
  """Returns a batch size that keeps the device busy, in little memory."""
  return get_tokenizer_batch_size(config, runtime.device.is_accelerator)


def get_tokenizer_batch_size(
  config: models.Tokenizer, is_accelerator: bool
) -> int:
  """Returns `select_tokenizer_batch_size` for a kind of device."""
  size = (
    _ACCELERATOR_ACTIVATION_SIZE if is_accelerator else _CPU_ACTIVATION_SIZE
  )
  size //= config.grid_size**2 * config.decoder.width
  return max(1, min(size, _MAX_TOKENIZER_BATCH_SIZE))
