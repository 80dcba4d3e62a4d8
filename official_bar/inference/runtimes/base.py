"""What all runtimes share: batching, padding and error reporting."""

import abc
import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from official_bar.configs import models
from official_bar.inference import batch_size as batch_size_lib
from official_bar.inference import execution_plan
from official_bar.sampling.standalone import sampler
from official_bar.utils import hardware
from official_bar.utils.errors import BarError
from official_bar.weights import model_directory

METADATA_FILENAME = 'export.json'
# A narrower network compiles in a few seconds on a CPU, which needs no notice.
_MIN_LOGGED_WIDTH = 64
_log = logging.getLogger(__name__)


def find_device() -> hardware.Device:
  """Returns the device for inference. Only a GPU needs TensorFlow."""
  if hardware.may_have_accelerator():
    device = hardware.get_device()
    # Only a distribution strategy would place the networks on a TPU.
    if device.kind != 'TPU':
      return device
  return hardware.get_cpu_device()


def build_metadata(
  config: models.Generator, sampling: models.Sampling
) -> dict[str, Any]:
  """Returns what the host loop reads of a generator, as in `export.json`."""
  names = 'num_classes num_class_tokens num_tokens token_bits patch_size'
  metadata = {name: getattr(config, name) for name in names.split()}
  return metadata | {
    'text_width': config.text_width,
    'style_width': config.style_width,
    'num_rounds': len(sampling.get_allocation(config.token_bits)),
  }


def log_compilation(
  program: str,
  batch_size: int,
  config: models.Generator | models.ViT,
  device: hardware.Device,
) -> None:
  """Reports a compilation that is long enough to look like a hang."""
  if device.is_accelerator or config.width >= _MIN_LOGGED_WIDTH:
    _log.info('Compiling the %s for a batch of %d.', program, batch_size)


def build_corrupt_file_error(path: Path) -> BarError:
  return BarError(f'{path} is missing, truncated or corrupt. Copy it again.')


class Runtime(abc.ABC):
  """Runs the networks of a model. Arrays are NumPy's, in batches of any size.

  Attributes:
    directory: The model.
    plan: The runtime, dtype and compiler.
    device: What it runs on.
    has_encoder: False only for an int8 export of format version 1.
  """

  has_encoder = True

  def __init__(
    self,
    directory: model_directory.ModelDirectory,
    plan: execution_plan.ExecutionPlan,
    device: hardware.Device,
  ):
    self.directory, self.plan, self.device = directory, plan, device

  @property
  def generator_config(self) -> models.Generator:
    return self.directory.generator_config

  @property
  def activation_dtype(self) -> str:
    """The dtype in which the sampler stores prefixes and modulations."""
    return 'float32'

  @property
  def kv_cache_dtype(self) -> str:
    return 'int8' if self.plan.int8_kv_cache else self.activation_dtype

  @property
  @abc.abstractmethod
  def weight_bytes(self) -> int:
    """The device memory that it takes at any batch size."""

  def list_replica_devices(self) -> list[str]:
    """Returns the names of the devices on which replicas can run."""
    return []

  def list_batch_sizes(self, max_size: int) -> list[int]:
    """Returns the sampler's batch sizes up to `max_size`, in rising order."""
    return batch_size_lib.list_bucket_sizes(max_size)

  @abc.abstractmethod
  def sample_batch(self, request: sampler.Request) -> np.ndarray:
    """Returns uint8 bits [B, cells, bits] for one batch."""

  @abc.abstractmethod
  def encode_batch(self, images: np.ndarray) -> np.ndarray:
    """Returns the bits of one batch of images."""

  @abc.abstractmethod
  def decode_batch(self, bits: np.ndarray) -> np.ndarray:
    """Returns the images of one batch of bits."""

  def get_padded_size(self, count: int, batch_size: int) -> int:
    """Returns the size of a batch of `count` in a job of `batch_size`."""
    return count

  def is_out_of_memory(self, error: Exception) -> bool:
    return isinstance(error, MemoryError)

  def sample(self, request: sampler.Request, batch_size: int) -> np.ndarray:
    """Returns uint8 bits [B, cells, bits], `batch_size` images at a time."""
    config, count = self.generator_config, len(request.labels)
    bits = np.empty([count, config.grid_size**2, config.bits], np.uint8)
    request = _with_checked_hooks(request)
    # Images of one class share their prefix, so they go into one batch.
    order = np.argsort(request.labels[:, 0], kind='stable')
    with self._convert_memory_errors(batch_size):
      for start in range(0, count, batch_size):
        rows = order[start : start + batch_size]
        size = self.get_padded_size(len(rows), batch_size)
        cache_bytes = batch_size_lib.get_kv_cache_bytes(
          config, self.kv_cache_dtype
        )
        if size * cache_bytes > self.device.memory:
          raise MemoryError  # The host would kill the process with no message.
        batch = _select_images(request, np.resize(rows, size))
        bits[rows] = self.sample_batch(batch)[: len(rows)]
    if np.any(bits == sampler.MASKED):
      raise BarError(
        f'The logits of {self.directory.path} are not finite. float16 can '
        'overflow: use float32. A logits_processor must leave one value of '
        'each bit finite. Otherwise the weights are corrupt.'
      )
    return bits

  def encode(self, images: np.ndarray, batch_size: int) -> np.ndarray:
    """Returns uint8 bits [B, cells, bits] for uint8 `images` [B, S, S, C]."""
    config = self.directory.tokenizer_config
    shape = config.grid_size**2, config.bits
    return self._map_batches(self.encode_batch, images, shape, batch_size)

  def decode(self, bits: np.ndarray, batch_size: int) -> np.ndarray:
    """Returns uint8 images [B, S, S, C] for uint8 `bits` [B, cells, bits]."""
    config = self.directory.tokenizer_config
    shape = config.image_size, config.image_size, config.channels
    return self._map_batches(self.decode_batch, bits, shape, batch_size)

  def _map_batches(
    self,
    function: Any,
    inputs: np.ndarray,
    shape: tuple[int, ...],
    batch_size: int,
  ) -> np.ndarray:
    outputs = np.empty([len(inputs), *shape], np.uint8)
    with self._convert_memory_errors(batch_size):
      for start in range(0, len(inputs), batch_size):
        batch = slice(start, start + batch_size)
        outputs[batch] = function(inputs[batch])
    return outputs

  @contextlib.contextmanager
  def _convert_memory_errors(self, batch_size: int) -> Iterator[None]:
    try:
      yield
    except Exception as error:
      if not self.is_out_of_memory(error):
        raise
      advice = 'Use a smaller batch_size.'
      if batch_size == 1 and self.plan.scans_blocks:
        advice = (
          'XLA holds the weights twice: pass xla=False, or use `bar export '
          '--format=stablehlo`.'
        )
      if self.device.is_accelerator:
        advice += hardware.describe_gpu_contention()
      raise BarError(
        f'A batch of {batch_size} does not fit in memory. {advice}'
      ) from error


def _select_images(
  request: sampler.Request, rows: np.ndarray
) -> sampler.Request:
  arrays = {
    name: value[rows]
    for name, value in vars(request).items()
    if isinstance(value, np.ndarray)
  }
  return dataclasses.replace(request, **arrays)


def _with_checked_hooks(request: sampler.Request) -> sampler.Request:
  """Returns `request` with hooks that reject their own invalid results."""
  schedule, processor = request.guidance_schedule, request.logits_processor

  def call_schedule(scales: np.ndarray, progress: np.ndarray) -> np.ndarray:
    assert schedule is not None
    weights = np.asarray(schedule(scales, progress), np.float32)
    shape = len(scales), len(progress)
    with contextlib.suppress(ValueError):
      if np.isfinite(weights).all():
        return np.broadcast_to(weights, shape)
    raise BarError(
      'guidance_schedule must return finite weights that broadcast to '
      f'{list(shape)}, got {np.array2string(weights, threshold=4)} with shape '
      f'{list(weights.shape)}.'
    )

  def call_processor(logits: np.ndarray, state: Any) -> np.ndarray:
    assert processor is not None
    processed = np.asarray(processor(logits, state), np.float32)
    if processed.shape != logits.shape or not np.all(processed < np.inf):
      raise BarError(
        f'logits_processor must return logits of shape {list(logits.shape)} '
        f'with no NaN or +inf, got shape {list(processed.shape)} and maximum '
        f'{processed.max(initial=-np.inf)}.'
      )
    return processed

  return dataclasses.replace(
    request,
    guidance_schedule=schedule and call_schedule,
    logits_processor=processor and call_processor,
  )
