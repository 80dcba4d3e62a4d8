"""Selects the runtime, the dtype and the compiler that run a model."""

import dataclasses
import math
from typing import Literal

from official_bar.configs import models
from official_bar.inference import batch_size
from official_bar.utils import hardware
from official_bar.utils.errors import BarError

DTYPES = ('float32', 'bfloat16', 'float16')
# On a CPU, XLA takes longer to compile than it saves in so few decoding steps.
_MAX_UNCOMPILED_STEPS = 512
# A smaller generator is a toy, which is seldom sampled often enough to repay
# its conversion.
_MIN_CONVERTED_PARAMETERS = 100_000


@dataclasses.dataclass(frozen=True)
class ExecutionPlan:
  """How a model runs.

  Attributes:
    runtime: The library that runs it. `litert` for a model directory that is
      not an export means a cached float32 conversion.
    dtype: The dtype of the matmuls; None for an export, which fixes its own.
    uses_xla: Whether the sampler is compiled, once for each batch size.
    scans_blocks: Whether uniform blocks are compiled as one loop.
    int8_kv_cache: Whether the sampler quantizes its keys and values.
  """

  runtime: Literal['tensorflow', 'litert', 'stablehlo']
  dtype: str | None
  uses_xla: bool
  scans_blocks: bool = False
  int8_kv_cache: bool = False


def check_options(
  config: models.Model,
  xla: bool | None,
  dtype: str | None,
  int8_kv_cache: bool,
) -> None:
  """Raises a `BarError` unless a model with `config` accepts the options."""
  if xla not in (None, True, False):
    raise BarError(f'xla must be True, False or None, got {xla!r}.')
  if dtype not in (None, *DTYPES):
    raise BarError(f'dtype must be one of {", ".join(DTYPES)}, got {dtype!r}.')
  if int8_kv_cache:
    _check_int8_kv_cache(config, xla)
  if config.runtime == 'tensorflow':
    return
  if dtype is not None:
    raise BarError(
      f'dtype is {dtype!r}, but a {config.runtime} export has a fixed dtype. '
      'Omit dtype, or export the model again with --dtype.'
    )
  is_compiled = config.runtime == 'stablehlo'
  if xla not in (None, is_compiled):
    raise BarError(
      f'xla is {xla}, but XLA {"always" if is_compiled else "never"} runs a '
      f'{config.runtime} export. Omit xla.'
    )


def _check_int8_kv_cache(config: models.Model, xla: bool | None) -> None:
  if config.runtime != 'tensorflow':
    problem = f'a model directory, got a {config.runtime} export'
  elif not (config.generator and config.generator.has_uniform_blocks):
    problem = 'a generator without custom classes or quantization'
  elif xla is False:
    problem = 'XLA, but xla is False'
  else:
    return
  raise BarError(f'int8_kv_cache needs {problem}.')


def select_execution_plan(
  config: models.Model,
  device: hardware.Device,
  num_parameters: int = 0,
  *,
  xla: bool | None = None,
  dtype: str | None = None,
  int8_kv_cache: bool = False,
  num_images: int | None = None,
  can_convert: bool = False,
) -> ExecutionPlan:
  """Returns the fastest plan that keeps the model's samples.

  Args:
    config: The model's config.
    device: What it runs on.
    num_parameters: The size of its generator.
    xla: Whether to compile the sampler; None decides by speed.
    dtype: The dtype of the matmuls. None is bfloat16 on an accelerator that has
      it, and float32 elsewhere.
    int8_kv_cache: Whether to quantize the KV cache, which changes the samples.
    num_images: The size of the process's only job. 0 stands for jobs of unknown
      sizes that must start at once, and None for a long-lived model.
    can_convert: Whether a LiteRT conversion of the weights can be cached.
  """
  check_options(config, xla, dtype, int8_kv_cache)
  if config.runtime != 'tensorflow':
    return ExecutionPlan(config.runtime, None, config.runtime == 'stablehlo')
  dtype = dtype or (
    device.get_fastest_dtype() if device.is_accelerator else 'float32'
  )
  if device.is_accelerator or int8_kv_cache:
    uses_xla = xla is not False
    return ExecutionPlan('tensorflow', dtype, uses_xla, uses_xla, int8_kv_cache)

  # A large model spends its time in matmuls, where XLA gains nothing. A short
  # job spends it importing TensorFlow and tracing, which a conversion saves.
  is_large = hardware.is_large_model(num_parameters)
  is_short_job = _count_steps(config, num_images) <= _MAX_UNCOMPILED_STEPS
  if xla is None:
    xla = not (is_large or is_short_job)
  prefers_litert = is_large or (
    is_short_job and num_parameters >= _MIN_CONVERTED_PARAMETERS
  )
  is_convertible = can_convert and all(
    part.has_uniform_blocks
    for part in (config.generator, config.tokenizer)
    if part is not None
  )
  if prefers_litert and is_convertible and dtype == 'float32' and not xla:
    return ExecutionPlan('litert', dtype, uses_xla=False)
  return ExecutionPlan('tensorflow', dtype, uses_xla=xla)


def _count_steps(config: models.Model, num_images: int | None) -> float:
  if num_images is None or config.generator is None:
    return math.inf
  num_batches = math.ceil(num_images / batch_size.MAX_CPU_BATCH_SIZE)
  return num_batches * config.generator.num_tokens
