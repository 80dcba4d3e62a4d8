"""Runs a model in TensorFlow. Each network is loaded when it is first used."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from official_bar.configs import models
from official_bar.inference import batch_size as batch_size_lib
from official_bar.inference import execution_plan
from official_bar.inference.runtimes import base
from official_bar.modeling import generator, scan_layers, tokenizer
from official_bar.sampling import (
  backend,
  decoding,
  int8_backend,
  signatures,
  xla_backend,
)
from official_bar.sampling.standalone import sampler
from official_bar.utils import hardware
from official_bar.utils.errors import BarError
from official_bar.weights import model_directory

# A compiled decoder takes a multiple of this batch size, so it compiles seldom.
_DECODER_BATCH_MULTIPLE = 8
# Training holds each weight, two optimizer slots, an average and a gradient.
_TRAINING_COPIES = 5


class TensorFlowRuntime(base.Runtime):
  """Runs each network as one graph."""

  def __init__(
    self,
    directory: model_directory.ModelDirectory,
    network: generator.Generator | None = None,
    *,
    device: hardware.Device | None = None,
    plan: execution_plan.ExecutionPlan | None = None,
    device_name: str | None = None,
  ):
    """Loads nothing yet.

    Args:
      directory: The model.
      network: A generator that is being trained, in place of the directory's.
      device: The device to plan for; by default, this process's.
      plan: By default, the fastest in TensorFlow on `device`.
      device_name: Where to place the networks, instead of the default device.
    """
    self.directory, self._network = directory, network
    self._device_name = device_name
    device = device or base.find_device()
    plan = plan or execution_plan.select_execution_plan(
      directory.config, device, self._count_parameters()
    )
    super().__init__(directory, plan, device)
    self._samplers: dict[tuple[Any, ...], Callable] = {}
    self._compiled_shapes: set[tuple[Any, ...]] = set()

  def __del__(self) -> None:
    # Traced graphs hold the weights in reference cycles, and the next model may
    # need their GPU memory before Python's next collection.
    if 'device' in vars(self) and self.device.is_accelerator:
      vars(self).clear()
      gc.collect()

  def _count_parameters(self) -> int:
    if self._network:
      return self._network.count_params()
    return self.directory.count_parameters('generator')

  @property
  def generator_config(self) -> models.Generator:
    if self._network:
      return self._network.config
    return self.directory.generator_config

  @functools.cached_property
  def generator(self) -> generator.Generator:
    return self._network or self.directory.load_generator(self._dtype)

  @functools.cached_property
  def encoder(self) -> tokenizer.Encoder:
    return self.directory.load_encoder()

  @functools.cached_property
  def decoder(self) -> tokenizer.Decoder:
    return self.directory.load_decoder(self._dtype)

  @property
  def _dtype(self) -> str:
    return self.plan.dtype or 'float32'

  def _should_scan_blocks(
    self, config: models.Generator | models.Tokenizer
  ) -> bool:
    return self.plan.scans_blocks and config.has_uniform_blocks

  @property
  def _backend_class(self) -> type[backend.GraphBackend]:
    if self.plan.int8_kv_cache:
      return int8_backend.Int8Backend
    if self._should_scan_blocks(self.generator_config):
      return xla_backend.XlaBackend
    return backend.GraphBackend

  @property
  def activation_dtype(self) -> str:
    if not self._should_scan_blocks(self.generator_config):
      return 'float32'
    return self._network.head.compute_dtype if self._network else self._dtype

  @property
  def weight_bytes(self) -> int:
    # A program that scans the blocks holds a stacked copy of their weights.
    copies = 2 if self.device.is_accelerator else 1
    dtype_size = batch_size_lib.get_dtype_size(self.activation_dtype)
    total = copies * dtype_size * self._count_parameters()
    for variable in self._network.weights if self._network else ():
      copies = _TRAINING_COPIES if variable.trainable else 1
      total += copies * variable.dtype.size * variable.shape.num_elements()
    return total + 4 * self.directory.count_parameters('tokenizer')

  def list_replica_devices(self) -> list[str]:
    return [device.name for device in tf.config.list_logical_devices('GPU')]

  def get_padded_size(self, count: int, batch_size: int) -> int:
    return batch_size if self.plan.uses_xla else count

  def is_out_of_memory(self, error: Exception) -> bool:
    return isinstance(error, MemoryError | tf.errors.ResourceExhaustedError)

  def get_sampler(
    self, allocation: tuple[int, ...], is_guided: bool, blend_size: int = 1
  ) -> Callable[[decoding.Batch], tf.Tensor]:
    """Returns `decoding.decode` as a graph function of its batch."""
    key = allocation, is_guided, blend_size
    if key not in self._samplers:
      model, backend_class = self.generator, self._backend_class
      self._samplers[key] = tf.function(
        lambda batch: decoding.decode(
          backend_class(model), allocation, is_guided, batch
        ),
        [decoding.get_batch_spec(model.config, len(allocation), blend_size)],
        autograph=False,
        jit_compile=self.plan.uses_xla,
      )
    return self._samplers[key]

  def sample_batch(self, request: sampler.Request) -> np.ndarray:
    config = self.generator_config
    metadata = base.build_metadata(config, models.Sampling())
    with tf.device(self._device_name):
      if request.logits_processor:
        if self.plan.int8_kv_cache:
          raise BarError('logits_processor does not support int8_kv_cache.')
        runner = _SignatureRunner(self._step_functions, metadata)
        return sampler.sample_bits(runner, request)
      rows = sampler.build_rows(request, metadata)
      count, blend_size = request.labels.shape
      is_guided = rows.guidance_weights is not None
      key = tuple(request.tokens_allocation), is_guided, blend_size
      if self.plan.uses_xla:
        self._log_new_shape('sampler', count, config, key)
      return self.get_sampler(*key)(_build_batch(config, request, rows)).numpy()

  def _log_new_shape(
    self, program: str, batch_size: int, config: Any, key: Any = ()
  ) -> None:
    if (program, batch_size, key) not in self._compiled_shapes:
      self._compiled_shapes.add((program, batch_size, key))
      base.log_compilation(program, batch_size, config, self.device)

  @functools.cached_property
  def _step_functions(self) -> dict[str, Callable]:
    """The signatures of an export, between which Python code can run."""
    metadata = base.build_metadata(self.generator_config, models.Sampling())
    exported = signatures.build_generator_signatures(
      backend.GraphBackend(self.generator), metadata['num_rounds']
    )
    return {
      name: tf.function(function, autograph=False).get_concrete_function(
        **specs
      )
      for name, (function, specs) in exported.items()
    }

  def _share_block_graph(self, network: Any) -> Any:
    """Returns a copy of an encoder or decoder that is quick to trace."""
    config = self.directory.tokenizer_config
    if self.device.is_accelerator or not config.has_uniform_blocks:
      return network
    blocks = scan_layers.share_traced_function(network.vit.blocks)
    return network.with_overrides(vit=network.vit.with_overrides(blocks=blocks))

  @functools.cached_property
  def encode_function(self) -> Callable[[Any], tf.Tensor]:
    encoder = self._share_block_graph(self.encoder)
    _, specs = signatures.build_encoder_signature(
      encoder, self.directory.tokenizer_config
    )
    return tf.function(encoder.encode, [specs['images']], autograph=False)

  @functools.cached_property
  def decode_function(self) -> Callable[[Any], tf.Tensor]:
    config, decoder = self.directory.tokenizer_config, self.decoder
    spec = signatures.build_decoder_signature(decoder, config).inputs['bits']
    if self._should_scan_blocks(config):
      return tf.function(
        lambda bits: xla_backend.scan_vit_blocks(decoder).decode(bits),
        [spec],
        autograph=False,
        jit_compile=True,
      )
    decode = self._share_block_graph(decoder).decode
    return tf.function(decode, [spec], autograph=False)

  def encode_batch(self, images: np.ndarray) -> np.ndarray:
    # TF32 would flip the bits whose latents are near zero.
    with tf.device(self._device_name), hardware.disable_tf32():
      return self.encode_function(images).numpy()

  def decode_batch(self, bits: np.ndarray) -> np.ndarray:
    count, config = len(bits), self.directory.tokenizer_config
    if self._should_scan_blocks(config):
      padding = -count % _DECODER_BATCH_MULTIPLE
      bits = np.pad(bits, [(0, padding), (0, 0), (0, 0)])
      self._log_new_shape('decoder', len(bits), config.decoder)
    with tf.device(self._device_name):
      return self.decode_function(bits).numpy()[:count]


def _build_batch(
  config: models.Generator, request: sampler.Request, rows: sampler.Rows
) -> decoding.Batch:
  count, num_rounds = len(request.labels), len(request.tokens_allocation)
  orders, known_bits, weights = (
    request.orders,
    request.known_bits,
    rows.guidance_weights,
  )
  if orders is None:
    orders = np.tile(np.arange(config.num_tokens), (count, 1))
  if known_bits is None:
    known_bits = np.full(
      [count, config.grid_size**2, config.bits], sampler.MASKED
    )
  if weights is None:
    weights = np.ones([count, config.num_tokens])
  conditions = rows.get_conditions(slice(None))
  return decoding.Batch(
    **conditions,
    group_ids=sampler.find_distinct(*conditions.values())[1],
    class_weights=request.class_weights.astype(np.float32),
    orders=orders.astype(np.int32),
    known_bits=known_bits.astype(np.uint8),
    noise=decoding.sample_noise(
      config, num_rounds, request.seeds, request.indices
    ),
    guidance_weights=weights.astype(np.float32),
    temperatures=request.temperatures.astype(np.float32),
  )


class _SignatureRunner:
  """A `sampler.Runner` of TensorFlow functions, for a logits processor."""

  xp: Any = np
  has_static_shapes = False

  def __init__(self, functions: dict[str, Callable], metadata: dict[str, Any]):
    self._functions, self.metadata = functions, metadata

  def get_batch_size(self, signature: str, row_count: int) -> int:
    return row_count

  def call(self, signature: str, **inputs: Any) -> dict[str, Any]:
    outputs = self._functions[signature](**inputs)
    return {name: tensor.numpy() for name, tensor in outputs.items()}

  def init_kv_cache(self, prefixes: Any, indices: np.ndarray) -> Any:
    return self._functions['init_kv_cache'](prefix=prefixes[indices])

  def step(self, kv_cache: Any, **inputs: Any) -> Any:
    kv_cache.update(self._functions['step'](**inputs, **kv_cache))
    return kv_cache.pop('conditions')

  def jit(self, function: Callable, *static_arguments: Any) -> Callable:
    return functools.partial(function, *static_arguments)
