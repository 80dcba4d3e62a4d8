"""Describes the software and the devices, and finds known problems in them."""

import contextlib
import os
import platform
from importlib import metadata
from typing import NamedTuple

from official_bar.utils import hardware
from official_bar.utils.errors import BarError

_PACKAGES = (
  'official_bar',
  'tensorflow',
  'tf-keras',
  'tf-models-official',
  'numpy',
  'ai-edge-litert',
  'jax',
  'nvidia-cuda-runtime-cu12',
  'nvidia-cudnn-cu12',
  'nvidia-nccl-cu12',
)
_VARIABLES = (
  'CUDA_VISIBLE_DEVICES',
  'TF_ENABLE_ONEDNN_OPTS',
  'TF_FORCE_GPU_ALLOW_GROWTH',
  'TF_XLA_FLAGS',
  'XLA_FLAGS',
)
# This release of cuDNN dropped the GPUs before that compute capability.
_CUDNN_WITHOUT_VOLTA, _TURING_CAPABILITY = (9, 11), (7, 5)


class Environment(NamedTuple):
  """What `inspect_environment` found.

  Attributes:
    lines: The description.
    problems: Each problem, with its fix.
    gpu: The least capable GPU that TensorFlow can use, if any.
    gpu_count: The number of usable GPUs.
  """

  lines: list[str]
  problems: list[str]
  gpu: hardware.Device | None = None
  gpu_count: int = 0


def inspect_environment() -> Environment:
  """Returns the versions and devices. It initializes no GPU."""
  import tensorflow as tf

  versions = {}
  for name in _PACKAGES:
    with contextlib.suppress(metadata.PackageNotFoundError):
      versions[name] = metadata.version(name)
  memory = hardware.get_cpu_device().memory
  lines = [
    f'Python {platform.python_version()} on {platform.platform()}',
    ', '.join(f'{name} {version}' for name, version in versions.items()),
    *(
      f'{name}={os.environ[name]}' for name in _VARIABLES if name in os.environ
    ),
    f'CPU: {hardware.count_cpus()} cores, {memory / 1e9:.0f} GB',
    *(
      f'Driver {gpu.driver_version}: {gpu.name}, '
      f'{gpu.total_memory / 1e9:.0f} GB'
      for gpu in hardware.list_driver_gpus()
    ),
  ]
  gpus = tf.config.list_physical_devices('GPU')
  if not gpus:
    problem = hardware.describe_missing_gpu()
    return Environment([*lines, 'GPU: none'], [problem] if problem else [])

  problems = []
  cudnn = versions.get('nvidia-cudnn-cu12', '0.0')
  lacks_volta = tuple(map(int, cudnn.split('.')[:2])) >= _CUDNN_WITHOUT_VOLTA
  for index, gpu in enumerate(gpus):
    details = tf.config.experimental.get_device_details(gpu)
    name = details.get('device_name', 'GPU')
    major, minor = details.get('compute_capability', (0, 0))
    lines.append(f'GPU {index}: {name}, compute capability {major}.{minor}')
    if lacks_volta and (major, minor) < _TURING_CAPABILITY:
      problems.append(
        f'cuDNN {cudnn} does not support the {name}. Run pip install '
        "'nvidia-cudnn-cu12<9.11'."
      )
  if contention := hardware.describe_gpu_contention():
    lines.append(contention.strip())
  try:
    hardware.configure_gpus()
  except BarError as error:
    return Environment(lines, [*problems, str(error)])
  return Environment(
    lines, problems, hardware.get_gpu_capabilities(), len(gpus)
  )
