"""Builds the distribution strategy for a runtime config."""

import functools
import json
import os
from typing import NamedTuple

import tensorflow as tf
from official.common import distribute_utils

from official_bar.configs import training
from official_bar.utils import hardware
from official_bar.utils.errors import BarError


class Cluster(NamedTuple):
  """This process's index among the workers. Worker 0 is the chief."""

  worker_index: int = 0
  worker_count: int = 1


def get_cluster(runtime: training.Runtime) -> Cluster:
  """Reads the cluster from `runtime` or `TF_CONFIG`, without connecting."""
  if runtime.distribution_strategy != 'multi_worker_mirrored':
    return Cluster()
  if runtime.worker_hosts:
    count = len(runtime.worker_hosts.split(','))
    if runtime.task_index is None or runtime.task_index >= count:
      raise BarError(
        f'runtime.task_index is {runtime.task_index}; expected an index into '
        f'runtime.worker_hosts, from 0 to {count - 1}.'
      )
    return Cluster(runtime.task_index, count)
  try:
    tf_config = json.loads(os.environ['TF_CONFIG'])
    cluster, task = tf_config['cluster'], tf_config['task']
    chief_count = len(cluster.get('chief', []))
    offset = 0 if task['type'] == 'chief' else chief_count
    worker_count = chief_count + len(cluster.get('worker', []))
    return Cluster(task['index'] + offset, worker_count)
  except (KeyError, ValueError, TypeError) as error:
    raise BarError(
      'multi_worker_mirrored needs runtime.worker_hosts and '
      'runtime.task_index, or a TF_CONFIG with a cluster and a task.'
    ) from error


def count_gpus(runtime: training.Runtime) -> int:
  """Returns the number of GPUs that each host uses."""
  return runtime.resolve_num_gpus(len(tf.config.list_physical_devices('GPU')))


def select_dtype(runtime: training.Runtime, allow_float16: bool) -> str:
  """Returns the dtype of `runtime`, unless the GPUs would emulate bfloat16.

  It does not initialize the devices, so they can still be configured.

  Args:
    runtime: The config.
    allow_float16: Whether the model trains correctly in float16.
  """
  gpu = hardware.get_gpu_capabilities() if count_gpus(runtime) else None
  if gpu and runtime.mixed_precision_dtype == 'bfloat16':
    return gpu.get_fastest_dtype(allow_float16=allow_float16)
  return runtime.mixed_precision_dtype


def configure_devices(runtime: training.Runtime) -> None:
  """Selects TensorFlow's devices. Call it before the first TensorFlow op."""
  count, gpus = count_gpus(runtime), tf.config.list_physical_devices('GPU')
  if count > len(gpus):
    hardware.configure_gpus()  # It explains a GPU that TensorFlow cannot load.
    raise BarError(
      f'runtime.num_gpus is {count}, but TensorFlow sees {len(gpus)}. Lower '
      'it, or install the `gpu` extra.'
    )
  if count and runtime.num_cpus > 1:
    raise BarError(
      f'runtime.num_cpus is {runtime.num_cpus}, which needs runtime.num_gpus=0.'
    )
  if tf.config.get_visible_devices('GPU') != gpus[:count]:
    tf.config.set_visible_devices(gpus[:count], 'GPU')
  hardware.configure_gpus()
  [cpu] = tf.config.list_physical_devices('CPU')
  logical_cpus = tf.config.get_logical_device_configuration(cpu) or [cpu]
  if len(logical_cpus) < runtime.num_cpus:
    tf.config.set_logical_device_configuration(
      cpu, [tf.config.LogicalDeviceConfiguration()] * runtime.num_cpus
    )
  tf.config.experimental.enable_tensor_float_32_execution(runtime.enable_tf32)


def make_strategy(runtime: training.Runtime) -> tf.distribute.Strategy:
  """Returns the strategy, or raises at once if its devices are missing."""
  configure_devices(runtime)
  name, gpu_count = runtime.distribution_strategy, count_gpus(runtime)
  if runtime.num_cpus > 1:
    return get_mirrored_strategy(*(f'CPU:{i}' for i in range(runtime.num_cpus)))
  if name == 'mirrored' and gpu_count > 1:
    return get_mirrored_strategy(*(f'GPU:{i}' for i in range(gpu_count)))
  if runtime.worker_hosts:
    os.environ.pop('TF_CONFIG', None)  # Model Garden would prefer it.
    distribute_utils.configure_cluster(runtime.worker_hosts, runtime.task_index)
  try:
    return distribute_utils.get_distribution_strategy(
      name,
      gpu_count,
      # By default, several hosts would exchange gradients through gRPC.
      all_reduce_alg='nccl' if gpu_count and 'worker' in name else None,
      tpu_address=runtime.tpu or 'local',
    )
  except (tf.errors.OpError, ValueError, RuntimeError) as error:
    reason = str(error).strip().splitlines()[0]
    if name == 'tpu':
      reason += ' A TPU VM needs the package tensorflow-tpu.'
    raise BarError(f'Cannot start the {name} strategy: {reason}') from error


@functools.cache
def get_mirrored_strategy(*devices: str) -> tf.distribute.Strategy:
  """Returns this process's only strategy over `devices`.

  A second one would reuse the collective keys of the first, and TensorFlow
  would confuse their all-reduces.
  """
  return tf.distribute.MirroredStrategy(devices)
