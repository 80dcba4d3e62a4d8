"""Selects a run's micro-batch size and remat from the device's memory."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from official_bar.configs import training
from official_bar.utils import hardware
from official_bar.utils.errors import BarError

# Other optimizers have two slots per variable, as Muon does for a negligible
# fraction of the parameters.
_SLOT_COUNTS = dict.fromkeys(['sgd', 'nesterov', 'momentum', 'muon'], 1)
# With fewer tokens in a matmul, a device mostly waits for the weights, and a
# larger micro-batch is worth the cost of remat.
_MIN_EFFICIENT_TOKENS = 1024
# A CPU gains nothing from a micro-batch whose activations take more bytes.
_MAX_CPU_ACTIVATION_BYTES = 2e9
# The ops of a small model form a chain that keeps few cores busy, so a CPU runs
# two halves of a batch concurrently if each has this many tokens.
_MIN_CONCURRENT_TOKENS = 256
_DEFAULT_MICRO_BATCH_SIZE = 64
_REDUCE_STATE_ADVICE = (
  'Train fewer weights (task.rank for LoRA, or task.frozen), use the muon '
  'optimizer, disable the EMA, or choose a smaller model.'
)


class Footprint(NamedTuple):
  """What a task holds on a device.

  Attributes:
    shapes: The shapes of the model's float32 weights, by name.
    auxiliary_parameters: The parameter count of frozen networks beside it.
    example: The bytes of one example's activations under XLA in 16 bits,
      without and with remat. None is unknown.
    tokens_per_example: The rows that one example contributes to a matmul.
    batch_multiple: A number that must divide the micro-batch size.
    low_precision_parameters: The count of frozen parameters outside `shapes`
      that are stored in the compute dtype.
  """

  shapes: Mapping[str, Sequence[int]]
  auxiliary_parameters: int = 0
  example: tuple[float, float] | None = None
  tokens_per_example: int = 1
  batch_multiple: int = 1
  low_precision_parameters: int = 0


@dataclasses.dataclass(frozen=True)
class MemoryPlan:
  """How each device processes its part of the global batch.

  Attributes:
    device: One of the devices.
    replicas: The number of devices.
    count: The number of micro-batches that each takes in a step.
    size: The number of examples in a micro-batch.
    remat: Whether blocks are recomputed in the backward pass.
    state: The estimated bytes of weights, gradients and optimizer state.
    activations: The estimated bytes of the rest, if the task knows them.
    is_underutilized: Whether the micro-batch leaves the device mostly idle,
      although the batch would allow a larger one.
    is_size_fixed: Whether `trainer.per_device_batch_size` set the size.
    is_concurrent: Whether the micro-batches run at the same time.
  """

  device: hardware.Device
  replicas: int
  count: int
  size: int
  remat: bool
  state: float
  activations: float
  is_underutilized: bool = False
  is_size_fixed: bool = False
  is_concurrent: bool = False

  @property
  def total(self) -> float:
    return self.state + self.activations

  def describe(self) -> list[str]:
    return [
      f'Global batch: {self.replicas * self.count * self.size} = '
      f'{self.replicas} devices × {self.count} '
      f'{"concurrent " * self.is_concurrent}micro-batches × {self.size}, '
      f'{"with" if self.remat else "without"} remat',
      f'Estimated memory: {self.total / 1e9:.1f} GB ({self.state / 1e9:.1f} '
      f'for weights and optimizer) on {self.device}',
    ]

  def check_fits_in_memory(self) -> None:
    """Raises before a run that would fail, since a full host gives no error."""
    memory = self.device.memory
    if self.state > memory:
      raise BarError(
        f'Each device needs {self.state / 1e9:.1f} GB for weights, gradients '
        f'and optimizer alone, and this is {self.device}. '
        f'{_REDUCE_STATE_ADVICE}{hardware.describe_gpu_contention()}'
      )
    # The estimate is approximate, so a size that the user sets gets a margin.
    if self.is_size_fixed and self.state + self.activations / 2 > memory:
      raise BarError(
        f'A micro-batch of {self.size} needs about {self.total / 1e9:.1f} GB, '
        f'and this is {self.device}. Lower or unset '
        'trainer.per_device_batch_size and task.remat.'
      )
    if not self.is_size_fixed and self.total > memory:
      raise BarError(
        f'Even a micro-batch of {self.size} needs about {self.total / 1e9:.1f} '
        f'GB, and this is {self.device}. {_REDUCE_STATE_ADVICE} To try anyway, '
        f'set trainer.per_device_batch_size={self.size}.'
        f'{hardware.describe_gpu_contention()}'
      )

  def collect_warnings(self) -> list[str]:
    is_slow = self.is_underutilized and self.device.is_accelerator
    if not is_slow or self.is_size_fixed:
      return []
    return [
      f'Only {self.size} examples fit on {self.device} at once, so training '
      f'will be slow.\n{_REDUCE_STATE_ADVICE}'
    ]


def count_parameters(shapes: Mapping[str, Sequence[int]]) -> int:
  return sum(map(math.prod, shapes.values()))


def select_plan(
  config: training.Experiment,
  footprint: Footprint,
  replicas: int,
  device: hardware.Device,
  previous_choice: tuple[int, bool] | None = None,
) -> MemoryPlan:
  """Returns the fastest plan that fits, within what `config` fixes.

  Args:
    config: The config of the run.
    footprint: The result of `task.footprint`.
    replicas: The number of devices that share a batch.
    device: One of them.
    previous_choice: The size and remat of a resumed run. It is preferred, since
      another would round the gradients differently.
  """
  batch_size = config.get_replica_batch_size(replicas)
  max_size = config.trainer.per_device_batch_size
  if footprint.example is None:
    max_size = max_size or _DEFAULT_MICRO_BATCH_SIZE
  candidates = range(min(max_size or batch_size, batch_size), 0, -1)
  sizes = [size for size in candidates if batch_size % size == 0]
  sizes = [x for x in sizes if x % footprint.batch_multiple == 0] or sizes
  if previous_choice:  # An older checkpoint has the maximum allowed size.
    previous_size, previous_remat = previous_choice
    previous_size = next((x for x in sizes if x <= previous_size), 0)
    previous_choice = previous_size, previous_remat
  remats = [False, True] if config.task.remat is None else [config.task.remat]
  plans = [
    _estimate_plan(config, footprint, replicas, device, size, remat, sizes[0])
    for remat in remats
    for size in sizes[: 1 if max_size else None]
  ]

  def get_drawbacks(plan: MemoryPlan) -> tuple[bool, ...]:
    is_wasteful = plan.activations > _MAX_CPU_ACTIVATION_BYTES and not max_size
    return (
      (plan.size, plan.remat) != previous_choice,
      is_wasteful and not device.is_accelerator,
      plan.is_underutilized,
    )

  groups = itertools.groupby(sorted(plans, key=get_drawbacks), get_drawbacks)
  tiers = [list(group) for _, group in groups]
  plan = device.select_first_fitting(lambda plan: plan.total, *tiers)
  is_small_cpu_job = (
    not device.is_accelerator
    and config.runtime.enable_xla is False
    and not hardware.is_large_model(count_parameters(footprint.shapes))
    and not max_size
    and plan.count * plan.activations <= _MAX_CPU_ACTIVATION_BYTES
  )
  half_size = batch_size / 2
  if (
    is_small_cpu_job
    and half_size in sizes
    and half_size * footprint.tokens_per_example >= _MIN_CONCURRENT_TOKENS
    and plan.size == (half_size if previous_choice else batch_size)
  ):
    return dataclasses.replace(
      plan,
      count=2,
      size=int(half_size),
      activations=plan.count * plan.activations,
      is_concurrent=True,
    )
  return plan


def _estimate_plan(
  config: training.Experiment,
  footprint: Footprint,
  replicas: int,
  device: hardware.Device,
  size: int,
  remat: bool,
  max_size: int,
) -> MemoryPlan:
  runtime, optimization = config.runtime, config.trainer.optimizer_config
  count = config.get_replica_batch_size(replicas) // size
  model_parameters = count_parameters(footprint.shapes)
  frozen_parameters = footprint.low_precision_parameters
  trained_parameters = sum(
    math.prod(shape)
    for name, shape in footprint.shapes.items()
    if not any(substring in name for substring in config.task.frozen)
  )
  slot_count = _SLOT_COUNTS.get(optimization.optimizer.type, 2)
  copy_count = 1 + slot_count + optimization.ema.enabled  # 1 is the gradient.
  state_bytes = 4 * (
    model_parameters
    + footprint.auxiliary_parameters
    + copy_count * trained_parameters
  )
  dtype = runtime.mixed_precision_dtype
  state_bytes += frozen_parameters * tf.as_dtype(dtype).size
  batch_bytes = size * footprint.example[remat] if footprint.example else 0
  is_emulated = (
    dtype == 'bfloat16' and device.kind == 'GPU' and not device.has_bfloat16
  )
  uses_xla = device.should_use_xla(
    runtime.enable_xla, model_parameters + frozen_parameters
  )
  if dtype == 'float32':
    working_bytes = 2 * batch_bytes
  elif uses_xla and not is_emulated:
    # The kernels' 16-bit copies, and gradients on their way to the sum.
    working_bytes = batch_bytes + 2 * model_parameters
    working_bytes += trained_parameters * (count > 1)
    working_bytes += 2.3 * frozen_parameters  # XLA keeps a padded copy.
  else:
    # Each activation exists in both dtypes, as do the kernels.
    working_bytes = 3 * batch_bytes + 2 * model_parameters
  # An all-reduce packs the gradients and returns a copy, once all is freed.
  working_bytes = max(working_bytes, 8 * trained_parameters * (replicas > 1))
  token_count = size * footprint.tokens_per_example
  return MemoryPlan(
    device,
    replicas,
    count,
    size,
    remat,
    state_bytes,
    working_bytes,
    is_underutilized=token_count < _MIN_EFFICIENT_TOKENS and size < max_size,
    is_size_fixed=bool(config.trainer.per_device_batch_size),
  )
