"""Device discovery, GPU setup, and the choices that depend on the device.

TensorFlow is imported inside the functions that need it, so the runtimes
without TensorFlow can use `Device` and `get_cpu_device`.
"""

import contextlib
import ctypes
import functools
import importlib.util
import itertools
import logging
import math
import os
import platform
import subprocess
import threading
import timeit
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

from official_bar.utils.errors import BarError

_log = logging.getLogger(__name__)

ChoiceT = TypeVar('ChoiceT')

_MIN_LARGE_MODEL_PARAMETERS = 50_000_000
# The preferred and the maximum fraction of memory that a plan may fill. The
# rest is for fragmentation, library workspaces and prefetched input.
_USABLE_MEMORY_FRACTIONS = 0.85, 0.95
# The allocator's limit varies by megabytes between runs, and plans must not.
_MEMORY_GRANULARITY = 250_000_000
# TensorFlow cannot query a TPU's memory. No core since v3 has had less.
_TPU_MEMORY = 16e9
_CGROUP_LIMIT_FILES = 'memory.max', 'memory/memory.limit_in_bytes'
_FLOAT16_CAPABILITY, _BFLOAT16_CAPABILITY = (7, 0), (8, 0)
_BLACKWELL_CAPABILITY = (10, 0)
# A desktop session uses less than this fraction of a GPU's memory.
_CONTENTION_FRACTION = 0.25
_NVIDIA_SMI_TIMEOUT_SECONDS = 20
# glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD, in bytes.
_MALLOC_OPTIONS = {-1: 2**30, -2: 64 * 2**20, -3: 32 * 2**20}
# The drivers of NVIDIA, of WSL 2 and of ROCm.
_GPU_DEVICE_FILES = '/dev/nvidiactl', '/dev/dxg', '/dev/kfd'


class Device(NamedTuple):
  """The device of one replica.

  Attributes:
    kind: `CPU`, `GPU` or `TPU`.
    memory: The bytes that this process can allocate on it.
    has_bfloat16: Whether it has matmul instructions for bfloat16.
    has_float16: Whether it is a GPU with fast float16 matmuls.
    name: A GPU's product name.
  """

  kind: str
  memory: float = math.inf
  has_bfloat16: bool = False
  has_float16: bool = False
  name: str = ''

  def __str__(self) -> str:
    return f'a {self.kind} with {self.memory / 1e9:.0f} GB'

  @property
  def is_accelerator(self) -> bool:
    return self.kind != 'CPU'

  def get_fastest_dtype(
    self, num_parameters: int = 0, allow_float16: bool = False
  ) -> str:
    """Returns the name of the dtype in which a model's matmuls are fastest.

    Args:
      num_parameters: The model's size. On a CPU, a small model loses more time
        to casts than it gains.
      allow_float16: Whether the computation is safe in float16's range. It is
        chosen only on GPUs without bfloat16, such as the T4 and V100.
    """
    if not (self.is_accelerator or is_large_model(num_parameters)):
      return 'float32'
    if self.has_bfloat16:
      return 'bfloat16'
    return 'float16' if self.has_float16 and allow_float16 else 'float32'

  def should_use_xla(self, requested: bool | None, num_parameters: int) -> bool:
    """Returns `requested` or, if it is None, whether XLA is faster.

    On a CPU, a model with large `num_parameters` spends its time in matmuls.
    XLA's are no faster than TensorFlow's, and its transposed ones are slower.
    """
    if requested is not None:
      return requested
    return self.is_accelerator or not is_large_model(num_parameters)

  def has_memory_for(self, num_bytes: float) -> bool:
    return num_bytes <= _USABLE_MEMORY_FRACTIONS[-1] * self.memory

  def select_first_fitting(
    self, count_bytes: Callable[[ChoiceT], float], *tiers: Sequence[ChoiceT]
  ) -> ChoiceT:
    """Returns the first choice that fits in memory, or else the smallest.

    Args:
      count_bytes: Returns the memory that a choice needs.
      *tiers: Choices in order of preference. A tight fit in one tier is
        preferred to a loose fit in the next.
    """
    for tier, fraction in itertools.product(tiers, _USABLE_MEMORY_FRACTIONS):
      for choice in tier:
        if count_bytes(choice) <= fraction * self.memory:
          return choice
    return min(itertools.chain(*tiers), key=count_bytes)


class DriverGpu(NamedTuple):
  """A GPU as the NVIDIA driver reports it. Memory is in bytes."""

  name: str
  driver_version: str
  total_memory: float


def is_large_model(num_parameters: int) -> bool:
  return num_parameters >= _MIN_LARGE_MODEL_PARAMETERS


def count_cpus() -> int:
  """Returns the usable cores, within CPU affinity and container limits."""
  import joblib

  return joblib.cpu_count()


def get_cpu_device() -> Device:
  """Returns the host, with its container's memory limit if that is lower."""
  limits = [psutil.virtual_memory().total]
  for name in _CGROUP_LIMIT_FILES:
    with contextlib.suppress(OSError, ValueError):  # No limit reads `max`.
      limits.append(int(Path('/sys/fs/cgroup', name).read_text()))
  return Device('CPU', min(limits), _has_cpu_bfloat16())


def may_have_accelerator() -> bool:
  """Returns whether a GPU or TPU may be usable. It imports no TensorFlow."""
  # The second is the directory of device plugins, such as Apple's Metal.
  if any(map(importlib.util.find_spec, ['libtpu', 'tensorflow-plugins'])):
    return True
  return not _are_gpus_hidden() and any(map(os.path.exists, _GPU_DEVICE_FILES))


def get_device() -> Device:
  """Returns the least capable of this process's accelerators, or its CPU.

  It initializes TensorFlow's devices, which then cannot be reconfigured.
  """
  import tensorflow as tf

  configure_gpus()
  if tf.config.list_logical_devices('TPU'):
    return Device('TPU', _TPU_MEMORY, has_bfloat16=True)
  if gpu := get_gpu_capabilities():
    return gpu._replace(memory=_measure_gpu_memory(gpu.name))
  return get_cpu_device()


def get_gpu_capabilities() -> Device | None:
  """Returns the least capable visible GPU, with unknown memory, or None.

  Unlike `get_device`, it does not initialize TensorFlow's devices.
  """
  import tensorflow as tf

  gpus = tf.config.get_visible_devices('GPU')
  if not gpus:
    return None
  capability, name = min(
    (details.get('compute_capability', (0, 0)), details.get('device_name', ''))
    for details in map(tf.config.experimental.get_device_details, gpus)
  )
  return Device(
    'GPU',
    has_bfloat16=capability >= _BFLOAT16_CAPABILITY,
    has_float16=capability >= _FLOAT16_CAPABILITY,
    name=name or 'GPU',
  )


@functools.cache
def configure_gpus() -> None:
  """Checks that TensorFlow can use the GPUs, and enables memory growth.

  Without growth, the first tensor takes all free memory, and no other process
  can share the GPU. Call this before the first TensorFlow op.

  Raises:
    BarError: If TensorFlow has no kernels for a visible GPU.
  """
  import tensorflow as tf

  if not tf.config.list_physical_devices('GPU'):
    if problem := describe_missing_gpu():
      _log.warning('%s', problem)
    return
  for gpu in tf.config.get_visible_devices('GPU'):
    _check_gpu_supported(tf.config.experimental.get_device_details(gpu))
  # The calling program may have configured or initialized the GPUs already.
  with contextlib.suppress(RuntimeError, ValueError):
    for gpu in tf.config.list_physical_devices('GPU'):
      tf.config.experimental.set_memory_growth(gpu, True)


def reserve_gpu_memory(num_bytes: float) -> None:
  """Makes each GPU's allocator take one region of at least `num_bytes`.

  With memory growth, the allocator adds separate regions as needed, and the
  large buffer of a compiled training step might then fit in none of them. The
  allocator keeps a region after its tensor is freed.
  """
  import tensorflow as tf

  for gpu in tf.config.list_logical_devices('GPU'):
    size = min(num_bytes, _USABLE_MEMORY_FRACTIONS[-1] * get_device().memory)
    with (
      tf.device(gpu.name),
      contextlib.suppress(tf.errors.ResourceExhaustedError),
    ):
      # Rows of 1 MiB, since each dimension is an int32.
      tf.raw_ops.Empty(shape=[int(size) // 2**20, 2**18], dtype=tf.float32)


def list_driver_gpus() -> list[DriverGpu]:
  """Returns the GPUs that `nvidia-smi` lists, whether or not they are used."""
  rows = _query_nvidia_smi('--query-gpu=name,driver_version,memory.total')
  return [
    DriverGpu(name, version, _parse_mebibytes(memory))
    for name, version, memory in rows
  ]


def describe_missing_gpu() -> str:
  """Explains why TensorFlow lists no GPU, or returns '' if that is expected."""
  if _are_gpus_hidden() or not (gpus := list_driver_gpus()):
    return ''
  return (
    f'Running on the CPU: TensorFlow cannot use the {gpus[0].name}. Its CUDA '
    "libraries are probably missing: run pip install 'official_bar[gpu]', then "
    '`bar doctor`. Set CUDA_VISIBLE_DEVICES= to choose the CPU.'
  )


def describe_gpu_contention() -> str:
  """Returns sentences on other processes that hold GPU memory, or ''."""
  rows = _query_nvidia_smi('--query-compute-apps=pid,used_memory')
  memory_by_pid: dict[str, float] = {}
  for pid, memory in rows:
    if pid != str(os.getpid()):
      memory_by_pid[pid] = max(
        memory_by_pid.get(pid, 0), _parse_mebibytes(memory)
      )
  if not memory_by_pid:
    return ''
  pid = max(memory_by_pid, key=memory_by_pid.__getitem__)
  return (
    f' Process {pid} holds {memory_by_pid[pid] / 1e9:.1f} GB of GPU memory. '
    'Stop it, or set CUDA_VISIBLE_DEVICES to another GPU, or to an empty '
    'string for the CPU.'
  )


def measure_flops() -> float:
  """Returns the device's floating-point operations per second in matmuls."""
  import tensorflow as tf

  device = get_device()
  size = 4096 if device.is_accelerator else 768
  matrix = tf.random.stateless_normal([size, size], [0, 0])
  matrix = tf.cast(matrix, device.get_fastest_dtype())

  def run_matmul() -> None:
    tf.matmul(matrix, matrix)[0, 0].numpy()  # Waits for the device.

  threads = tf.config.threading.get_intra_op_parallelism_threads()
  uses_all_cores = device.is_accelerator or not threads
  concurrent_ops = 1 if uses_all_cores else count_cpus() / threads
  seconds = min(timeit.repeat(run_matmul, number=1, repeat=10))
  return concurrent_ops * 2 * size**3 / seconds


def suit_small_ops() -> None:
  """Makes a CPU run ops concurrently, instead of each op on all cores.

  It also makes glibc keep freed memory, which it would otherwise unmap and
  page-fault again for every activation. Both are faster for small models and
  last for the process. The first has no effect once TensorFlow has run an op.
  """
  import tensorflow as tf

  if platform.libc_ver()[0] == 'glibc':
    for parameter, value in _MALLOC_OPTIONS.items():
      ctypes.CDLL(None).mallopt(parameter, value)
  with contextlib.suppress(RuntimeError):
    tf.config.threading.set_intra_op_parallelism_threads(count_cpus() // 2 or 1)


_tf32_lock = threading.Lock()
_saved_tf32_states: list[bool] = []


@contextlib.contextmanager
def disable_tf32() -> Iterator[None]:
  """Stops GPUs from rounding float32 matmul operands to TensorFloat-32."""
  import tensorflow as tf

  config = tf.config.experimental
  # The setting is global, so the last thread to leave restores it.
  with _tf32_lock:
    _saved_tf32_states.append(config.tensor_float_32_execution_enabled())
    config.enable_tensor_float_32_execution(False)
  try:
    yield
  finally:
    with _tf32_lock:
      config.enable_tensor_float_32_execution(_saved_tf32_states.pop())


@functools.cache
def _measure_gpu_memory(name: str) -> int:
  """Returns the bytes available on the visible GPUs, whose model is `name`."""
  import tensorflow as tf

  try:
    memory = _get_allocator_limit()
  except (tf.errors.OpError, RuntimeError) as error:
    reason = str(error).strip().partition('\n')[0].rstrip('.')
    raise BarError(
      f'TensorFlow cannot start on the {name}: {reason}.'
      f'{describe_gpu_contention() or " Run `bar doctor`."}'
    ) from error
  memory -= memory % _MEMORY_GRANULARITY
  total = min((gpu.total_memory for gpu in list_driver_gpus()), default=0)
  if memory < (1 - _CONTENTION_FRACTION) * total:
    message = f'Only {memory / 1e9:.1f} GB of the {name} are available.'
    if not memory:
      raise BarError(message + describe_gpu_contention())
    if contention := describe_gpu_contention():
      _log.warning('%s%s', message, contention)
  return memory


def _get_allocator_limit() -> int:
  """Returns the bytes that TensorFlow may allocate on its smallest GPU."""
  import tensorflow as tf

  tf.config.list_logical_devices()  # Initializes the GPUs with memory growth.
  # Only a session reports the limit.
  with tf.compat.v1.Session(graph=tf.Graph()) as session:
    devices = session.list_devices()
  return min(d.memory_limit_bytes for d in devices if d.device_type == 'GPU')


def _check_gpu_supported(details: dict) -> None:
  """Raises for a GPU that is too new for the kernels of TensorFlow's build."""
  import tensorflow as tf

  major, minor = details.get('compute_capability', (0, 0))
  targets = tf.sysconfig.get_build_info().get('cuda_compute_capabilities', ())
  has_kernels = any(target[:-1].endswith(f'_{major}') for target in targets)
  if (major, minor) >= _BLACKWELL_CAPABILITY and not has_kernels:
    raise BarError(
      f'TensorFlow {tf.__version__} has no kernels for the '
      f'{details.get("device_name", "GPU")} (compute capability '
      f'{major}.{minor}). Set CUDA_VISIBLE_DEVICES to an older GPU, or to an '
      'empty string for the CPU. To sample on this GPU, export the model with '
      '--format=stablehlo.'
    )


def _are_gpus_hidden() -> bool:
  return os.environ.get('CUDA_VISIBLE_DEVICES') in ('', '-1')


def _query_nvidia_smi(query: str) -> list[list[str]]:
  """Returns the rows of an `nvidia-smi` query, or none if it fails."""
  try:
    output = subprocess.check_output(
      ['nvidia-smi', query, '--format=csv,noheader,nounits'],
      stderr=subprocess.DEVNULL,
      text=True,
      timeout=_NVIDIA_SMI_TIMEOUT_SECONDS,
    )
  except (OSError, subprocess.SubprocessError):
    return []
  rows = [line.split(', ') for line in output.splitlines()]
  return [row for row in rows if len(row) == query.count(',') + 1]


def _parse_mebibytes(text: str) -> float:
  """Returns a size in bytes. Some drivers report `[N/A]`, which gives 0."""
  return int(text) * 2**20 if text.isdigit() else 0


def _has_cpu_bfloat16() -> bool:
  """Returns whether oneDNN is enabled and the CPU has bfloat16 instructions."""
  if os.environ.get('TF_ENABLE_ONEDNN_OPTS', '1').lower() not in ('1', 'true'):
    return False
  with contextlib.suppress(OSError), open('/proc/cpuinfo') as file:
    flags = next((line for line in file if line.startswith('flags')), '')
    return 'avx512_bf16' in flags.split()
  return False
