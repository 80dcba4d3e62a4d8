"""Every private TensorFlow name that the package uses, with its reason.

Check this file, and run its tests, when upgrading TensorFlow. Each function
imports what it needs, so this module imports without TensorFlow.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.machinery
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
  import numpy as np
  import tensorflow as tf

# For `tf.function(experimental_attributes=...)`. Grappler would otherwise
# inline a copy of a shared function at every call, and optimize each copy.
NO_INLINE_ATTRIBUTES = {'_noinline': True}

# absl::SetMinLogLevel, in the Abseil release of TensorFlow 2.20.
_SET_MIN_LOG_LEVEL_SYMBOL = (
  '_ZN4absl12lts_2025012714SetMinLogLevelENS0_18LogSeverityAtLeastE'
)


def _import_xla_ops() -> Any:
  """Returns the ops that map directly to HLO. `tf.raw_ops` has none of them."""
  from tensorflow.compiler.tf2xla.python import xla

  return xla


def is_xla_active() -> bool:
  """Returns whether XLA will compile the ops that are being traced.

  No public function reports this, and the XLA ops below fail outside XLA.
  """
  import tensorflow as tf

  return tf.__internal__.get_enclosing_xla_context() is not None


def optimization_barrier(*tensors: tf.Tensor) -> list[tf.Tensor]:
  """Returns `tensors`. XLA moves no computation across this call."""
  return list(_import_xla_ops().optimization_barrier(*tensors))


def dynamic_slice(x: tf.Tensor, start: Any, size: Sequence[Any]) -> tf.Tensor:
  """Returns the block of `x` at `start` with shape `size`. It needs XLA.

  Unlike `tf.slice`, XLA can fuse it into the op that reads the block.
  """
  return _import_xla_ops().dynamic_slice(x, start, size)


def dynamic_update_slice(
  x: tf.Tensor, update: tf.Tensor, start: Any
) -> tf.Tensor:
  """Returns `x` with `update` at `start`, written in place. It needs XLA."""
  return _import_xla_ops().dynamic_update_slice(x, update, start)


def custom_call(
  target: str,
  operands: Sequence[tf.Tensor],
  result_specs: Sequence[tf.TensorSpec],
  backend_config: str = '',
) -> list[tf.Tensor]:
  """Calls a kernel of XLA's backend, such as cuDNN's fused attention.

  Args:
    target: The kernel's registered name.
    operands: Its inputs, which are passed in row-major layout.
    result_specs: The static shape and dtype of each result.
    backend_config: The kernel's options, in its own format.
  """
  xla = _import_xla_ops()
  return xla.custom_call_v2(target, operands, result_specs, backend_config)


def view_as_numpy(value: tf.Tensor | tf.Variable) -> np.ndarray:
  """Returns an array that shares a CPU tensor's memory. `numpy()` copies."""
  import tensorflow as tf

  return tf.convert_to_tensor(value)._numpy()


def list_layers(root: Any) -> list[Any]:
  """Returns the Keras layer `root` and all of the layers nested in it.

  The public `submodules` traverses every attribute, and omits `root`.
  """
  return list(root._flatten_layers())


def iterate_tfrecords(path: str) -> Iterator[bytes]:
  """Returns an iterator over a TFRecord file, with no `tf.data` pipeline.

  The public name of this function logs a deprecation warning.
  """
  import tensorflow as tf

  return tf.compat.v1.io.tf_record_iterator.__wrapped__(path)


@functools.cache
def disable_device_iterator_autotuning() -> None:
  """Stops a strategy's per-device iterators from starting autotune threads.

  These iterators ignore the options of their dataset, and have nothing to tune.
  TensorFlow 2.20 can fail to wake the thread when its iterator is deleted, and
  the deletion then blocks for up to a minute. The patch lasts for the process,
  because Model Garden's driver creates iterators at times of its own.
  """
  import tensorflow as tf
  from tensorflow.python.data.ops import multi_device_iterator_ops

  create_dataset = multi_device_iterator_ops._create_device_dataset

  @functools.wraps(create_dataset)
  def create_untuned_dataset(*args: Any) -> tf.data.Dataset:
    options = tf.data.Options()
    options.autotune.enabled = False
    return create_dataset(*args).with_options(options)

  multi_device_iterator_ops._create_device_dataset = create_untuned_dataset


@contextlib.contextmanager
def release_custom_gradients() -> Iterator[None]:
  """Unregisters, on exit, the custom gradients traced inside the block.

  `tf.custom_gradient` adds its closure to a global registry that has no public
  removal, and the closure keeps every variable of its graph alive.
  """
  from tensorflow.python.framework import ops

  registry = ops._gradient_registry._registry
  previous_names = set(registry)
  try:
    yield
  finally:
    for name in registry.keys() - previous_names:
      if name.startswith('CustomGradient-'):
        del registry[name]


@contextlib.contextmanager
def simulate_gpu_mirroring() -> Iterator[None]:
  """Makes `MirroredStrategy` on CPUs take its code path for XLA on GPUs.

  That path has no `merge_call`, and is selected by the device type alone.
  """
  from unittest import mock

  from tensorflow.python.distribute import mirrored_run, mirrored_strategy

  with (
    mock.patch.object(mirrored_run, '_is_gpu_device', lambda _: True),
    mock.patch.object(mirrored_strategy, '_is_gpu_device', lambda _: True),
  ):
    yield


def set_abseil_log_level(level: int) -> bool:
  """Sets the minimum severity of the C++ logs that go through Abseil.

  Those logs ignore TF_CPP_MIN_LOG_LEVEL. This can precede TensorFlow's import.

  Args:
    level: 0 for all logs, up to 3 for fatal errors only.

  Returns:
    Whether this build of TensorFlow has the function.
  """
  spec = importlib.machinery.PathFinder.find_spec('tensorflow')
  with contextlib.suppress(OSError, AttributeError):
    package_file = Path(str(spec and spec.origin))
    library = package_file.with_name('libtensorflow_framework.so.2')
    getattr(ctypes.CDLL(str(library)), _SET_MIN_LOG_LEVEL_SYMBOL)(level)
    return True
  return False


def get_registered_experiments() -> dict[str, Any]:
  """Returns Model Garden's experiment registry, which has no public listing."""
  from official.core import exp_factory

  return dict(exp_factory._REGISTERED_CONFIGS)
