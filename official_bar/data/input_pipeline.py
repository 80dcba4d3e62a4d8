"""Builds `tf.data` pipelines whose batches depend only on seed and position."""

import atexit
import contextlib
import functools
import math
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from official_bar.data import augmentation, images
from official_bar.data.loader import Loader
from official_bar.data.sources.source import Source
from official_bar.utils import tf_internals
from official_bar.utils.errors import BarError

_MAX_PREFETCH_BYTES = 2**28
_IDLE_SECONDS = 0.1

Batch = dict[str, np.ndarray]
# Returns further arrays [n, ...] for the examples at some indices [n].
RowFeatures = Callable[[np.ndarray], Mapping[str, np.ndarray]]


class _PyFunction:
  """A function that TensorFlow's threads call, and the errors that it raised.

  TensorFlow keeps the callable of a `tf.numpy_function` until the process ends,
  so it gets only a weak reference. The dataset holds the strong one.
  """

  def __init__(self, function: Callable[..., Any]):
    self.function = function
    self.errors: dict[str, Exception] = {}


class _PyFunctionRunner:
  """Runs `_PyFunction`s, re-raises their errors, and stops them at exit."""

  def __init__(self) -> None:
    self._condition = threading.Condition()
    self._active_count = 0
    self._is_closed = False
    self._functions = weakref.WeakSet[_PyFunction]()

  def wrap_weakly(self, py_function: _PyFunction) -> Callable[..., Any]:
    """Returns a callable for `tf.numpy_function`."""
    self._functions.add(py_function)
    reference = weakref.ref(py_function)
    return lambda *args: self._call_function(reference(), *args)

  def _call_function(self, py_function: _PyFunction | None, *args: Any) -> Any:
    self._update_active_count(1)
    try:
      if self._is_closed or py_function is None:
        raise ValueError('The dataset was deleted, or the process is exiting.')
      try:
        return py_function.function(*args)
      except Exception as error:
        # `tf.numpy_function` preserves only the message. Put a unique ID in
        # it, so that `reraise_errors` can find the original exception.
        error_id = f'[input error {uuid.uuid4().hex}]'
        py_function.errors[error_id] = error
        raise ValueError(f'{error_id} {error!a}') from None
    finally:
      self._update_active_count(-1)

  def _update_active_count(self, change: int) -> None:
    with self._condition:
      self._active_count += change
      self._condition.notify_all()

  @contextlib.contextmanager
  def reraise_errors(self) -> Iterator[None]:
    """Replaces the `OpError` of an input pipeline with its Python cause."""
    try:
      yield
    except tf.errors.OpError as op_error:
      for py_function in list(self._functions):
        for error_id, error in list(py_function.errors.items()):
          if error_id in op_error.message:
            raise error from None
      raise

  def close(self) -> None:
    """Rejects further calls, and waits until TensorFlow makes no more.

    TensorFlow joins its threads after Python has stopped running them, so a
    thread that is still in Python would hang the process.
    """
    with self._condition:
      self._is_closed = True
      while self._condition.wait(_IDLE_SECONDS) or self._active_count:
        pass


_runner = _PyFunctionRunner()
atexit.register(_runner.close)
reraise_input_errors = _runner.reraise_errors


def _describe_examples(
  source: Source, indices: np.ndarray, row_features: RowFeatures | None
) -> Batch:
  features = row_features(indices) if row_features and len(indices) else {}
  return {'label': source.labels[indices], **features}


def _build_batch_spec(
  source: Source,
  loader: Loader,
  batch_size: int,
  row_features: RowFeatures | None,
) -> dict[str, tf.TensorSpec]:
  """Returns the shapes and dtypes of the keys that all batches have."""
  width = augmentation.AUGMENTATION_WIDTH
  spec = {
    loader.key: tf.TensorSpec([batch_size, *loader.shape], tf.uint8),
    'label': tf.TensorSpec([batch_size], tf.int32),
    'position': tf.TensorSpec([batch_size], tf.int64),
    'augmentation': tf.TensorSpec([batch_size, width], tf.float32),
  }
  if row_features:
    for key, array in row_features(np.arange(min(1, len(source)))).items():
      spec[key] = tf.TensorSpec([batch_size, *array.shape[1:]], array.dtype)
  return spec


def _build_dataset(
  load_batch: Callable[[int], Batch],
  spec: Mapping[str, tf.TensorSpec],
  context: tf.distribute.InputContext,
  *,
  num_steps: int | None = None,
  get_start_step: Callable[[], int] = lambda: 0,
) -> tf.data.Dataset:
  """Returns this worker's batches, one for each of its replicas in turn.

  Args:
    load_batch: Returns the batch whose first example has the given position.
    spec: The shapes and dtypes of one replica's batch.
    context: Identifies this worker.
    num_steps: The number of steps. None is infinite.
    get_start_step: Returns an infinite iterator's first step when it starts.
  """
  replica_count = context.num_replicas_in_sync
  local_count = replica_count // context.num_input_pipelines
  batch_size = spec['position'].shape[0]

  def load_arrays(batch_index: np.ndarray) -> list[np.ndarray]:
    step, replica = divmod(int(batch_index), local_count)
    replica += context.input_pipeline_id * local_count
    batch = load_batch((step * replica_count + replica) * batch_size)
    return [batch[key] for key in spec]

  py_functions = _PyFunction(load_arrays), _PyFunction(get_start_step)
  weak_load_arrays, weak_get_start_step = map(_runner.wrap_weakly, py_functions)

  @tf.autograph.experimental.do_not_convert
  def load_tensors(batch_index: tf.Tensor) -> dict[str, tf.Tensor]:
    dtypes = [tensor_spec.dtype for tensor_spec in spec.values()]
    tensors = tf.numpy_function(weak_load_arrays, [batch_index], dtypes)
    for tensor, tensor_spec in zip(tensors, spec.values(), strict=True):
      tensor.set_shape(tensor_spec.shape)
    return dict(zip(spec, tensors, strict=True))

  @tf.autograph.experimental.do_not_convert
  def count_batches(_: tf.Tensor) -> tf.data.Dataset:
    start_step = tf.numpy_function(weak_get_start_step, [], tf.int64)
    return tf.data.Dataset.counter(tf.reshape(start_step, []) * local_count)

  if num_steps is None:
    # Without `repeat`, the cardinality is unknown, and several workers get
    # dynamic shapes.
    batch_indices = tf.data.Dataset.range(1).flat_map(count_batches).repeat()
  else:
    batch_indices = tf.data.Dataset.range(num_steps * local_count)
  batch_bytes = sum(
    tensor_spec.shape.num_elements() * tensor_spec.dtype.size
    for tensor_spec in spec.values()
  )
  buffer_size = min(2 * local_count, _MAX_PREFETCH_BYTES // batch_bytes)
  dataset = batch_indices.map(load_tensors).prefetch(max(1, buffer_size))
  # There is nothing to tune, and TensorFlow 2.20 can block for a minute when
  # it stops the autotuning thread of a deleted iterator.
  options = tf.data.Options()
  options.autotune.enabled = False
  tf_internals.disable_device_iterator_autotuning()
  dataset = dataset.with_options(options)
  # Iterators and derived datasets keep this dataset alive.
  dataset.py_functions = py_functions
  return dataset


def build_training_dataset(
  source: Source,
  crop: images.Crop,
  *,
  seed: int,
  global_batch_size: int,
  balance: int | None = None,
  start_step: Callable[[], int] = lambda: 0,
  input_context: tf.distribute.InputContext | None = None,
  num_workers: int | None = None,
  row_features: RowFeatures | None = None,
) -> tf.data.Dataset:
  """Returns infinite batches for `distribute_datasets_from_function`.

  The example and its augmentation depend only on `seed` and the position. A
  corrupt example is replaced by the next one of its epoch.

  Args:
    source: The training examples.
    crop: The crop, the augmentations and the channels.
    seed: Seeds the shuffle and the augmentations.
    global_batch_size: The examples of one step, over all replicas.
    balance: The maximum repetitions per epoch of an example of a rare class.
    start_step: Returns the first step. Each iterator calls it when it starts.
    input_context: Identifies this worker.
    num_workers: The number of decoding threads. None is one for each core.
    row_features: Returns further arrays of a batch for indices into `source`.

  Returns:
    Batches with `image`, uint8 [b, S, S, C], or `bits`, uint8 [b, cells, bits];
    `label`, int32 [b]; `position`, int64 [b], which counts the run's examples;
    and `augmentation`, float32 [b, 3], from `augmentation.encode_labels`.
  """
  context = input_context or tf.distribute.InputContext()
  batch_size, remainder = divmod(
    global_batch_size, context.num_replicas_in_sync
  )
  if remainder:
    raise BarError(
      f'The global batch size ({global_batch_size}) must be a multiple of the '
      f'number of devices ({context.num_replicas_in_sync}).'
    )
  if not source:
    raise BarError(f'{source.spec} has no examples to train on.')
  loader = Loader(source, crop, num_workers)
  class_sizes = np.bincount(source.labels)
  repeats = np.sqrt(class_sizes.max() / class_sizes[source.labels]).round()
  repeats = np.minimum(repeats.astype(int), balance or 1)
  epoch_indices = np.arange(len(source)).repeat(repeats)
  epoch_size = len(epoch_indices)

  # NumPy keeps raw bit streams stable between versions, but not its shuffles.
  def generate_bits(stream: int, counter: int, count: int) -> np.ndarray:
    key = (stream << 64) + int(seed)
    return np.random.Philox(key=key, counter=counter).random_raw(count)

  @functools.lru_cache(maxsize=2)
  def shuffle_epoch(epoch: int) -> np.ndarray:
    return epoch_indices[np.argsort(generate_bits(1 + epoch, 0, epoch_size))]

  def get_indices(positions: np.ndarray, skip_count: int) -> np.ndarray:
    epochs, offsets = np.divmod(positions, epoch_size)
    indices = (offsets + skip_count) % epoch_size
    for epoch in np.unique(epochs).tolist():
      indices[epochs == epoch] = shuffle_epoch(epoch)[indices[epochs == epoch]]
    return indices

  def load_batch(first_position: int) -> Batch:
    positions = np.arange(first_position, first_position + batch_size)
    # Philox generates four numbers for each value of its counter.
    bits = generate_bits(0, first_position, 4 * batch_size).reshape(-1, 4)
    uniforms = (bits[:, :3] >> 11) / 2**53
    indices = get_indices(positions, 0)
    values, is_valid = loader(indices, uniforms)
    for skip_count in range(1, epoch_size + 1):
      if is_valid.all():
        return {
          loader.key: values,
          'position': positions,
          'augmentation': loader.get_augmentation_labels(uniforms),
          **_describe_examples(source, indices, row_features),
        }
      retry = np.flatnonzero(~is_valid)
      indices[retry] = get_indices(positions[retry], skip_count)
      values[retry], is_valid[retry] = loader(indices[retry], uniforms[retry])
    raise BarError(f'Every training example in {source.spec} is corrupt.')

  spec = _build_batch_spec(source, loader, batch_size, row_features)
  return _build_dataset(load_batch, spec, context, get_start_step=start_step)


def build_evaluation_dataset(
  source: Source,
  crop: images.Crop,
  *,
  batch_size: int,
  input_context: tf.distribute.InputContext | None = None,
  num_workers: int | None = None,
  row_features: RowFeatures | None = None,
) -> tf.data.Dataset:
  """Returns each example once, as a central crop, in zero-padded batches.

  Args:
    source: The examples.
    crop: The size, the resize method and the channels.
    batch_size: The batch size of each replica. All get the same batch count.
    input_context: Identifies this worker.
    num_workers: The number of decoding threads. None is one for each core.
    row_features: Returns further arrays of a batch for indices into `source`.

  Returns:
    Batches with the keys of `build_training_dataset`, where `position` is the
    index in `source` and `augmentation` is zero; and with `weight`, float32
    [b], which is 0 for padding and for corrupt examples.
  """
  context = input_context or tf.distribute.InputContext()
  loader = Loader(source, crop.to_central_crop(), num_workers)
  spec = _build_batch_spec(source, loader, batch_size, row_features)
  spec['weight'] = tf.TensorSpec([batch_size], tf.float32)

  def load_batch(first_position: int) -> Batch:
    positions = np.arange(first_position, first_position + batch_size)
    indices = positions[positions < len(source)]
    values, is_valid = loader(indices)
    arrays = {loader.key: values, 'weight': is_valid, 'position': positions}
    arrays |= _describe_examples(source, indices, row_features)
    batch = {
      key: np.zeros(tensor_spec.shape, tensor_spec.dtype.as_numpy_dtype)
      for key, tensor_spec in spec.items()
    }
    for key, array in arrays.items():
      batch[key][: len(array)] = array
    return batch

  global_batch_size = batch_size * context.num_replicas_in_sync
  num_steps = math.ceil(len(source) / global_batch_size)
  return _build_dataset(load_batch, spec, context, num_steps=num_steps)
