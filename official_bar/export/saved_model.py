"""A SavedModel from labels to images, laid out for TensorFlow Serving."""

import gc
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2

from official_bar.export import image_decode_ops
from official_bar.inference import batch_size, execution_plan
from official_bar.inference.runtimes import tensorflow
from official_bar.modeling import conditioning, generator, layers, random
from official_bar.sampling import decoding, signatures
from official_bar.sampling.signatures import Tensors
from official_bar.sampling.standalone import sampler
from official_bar.utils import hardware, outputs
from official_bar.utils.errors import BarError
from official_bar.weights import model_directory

# An export must run anywhere, so it takes nothing from this machine.
_GENERIC_DEVICE = hardware.Device('CPU')
_FILES_SPEC = tf.TensorSpec([None], tf.string)
_NUM_CHECKED_SEEDS = 3  # A near tie may change the image of one seed.


def export_saved_model(
  source: model_directory.ModelDirectory,
  output_directory: Path,
  version: int = 1,
  xla: bool = True,
) -> Path:
  """Writes a SavedModel, checks it against `source`, and returns its path.

  Args:
    source: The model.
    output_directory: The base path for TensorFlow Serving.
    version: The name of the SavedModel's directory in it.
    xla: Whether the sampler is compiled.
  """
  path = output_directory / str(version)
  with outputs.create_output(
    path, is_directory=True, inputs=[source.path]
  ) as staged:
    _save_model(_open_runtime(source, xla), staged)
    if not any(
      _matches_source(source, staged, xla, seed)
      for seed in range(_NUM_CHECKED_SEEDS)
    ):
      raise BarError(
        f'The export did not reproduce the images of {source.path}, so it was '
        'discarded.'
      )
  return path


def _open_runtime(
  source: model_directory.ModelDirectory, xla: bool
) -> tensorflow.TensorFlowRuntime:
  plan = execution_plan.ExecutionPlan('tensorflow', 'float32', xla)
  return tensorflow.TensorFlowRuntime(source, device=_GENERIC_DEVICE, plan=plan)


def _save_model(runtime: tensorflow.TensorFlowRuntime, path: Path) -> None:
  tokenizer = _Tokenizer(runtime)
  networks = [runtime.encoder, runtime.decoder]
  functions = tokenizer.trace_signatures()
  if has_generator := runtime.directory.config.generator is not None:
    networks.append(runtime.generator)
    functions |= _Generator(runtime, tokenizer).trace_signatures()
  # Only the variables: Keras layers would add each method's graph again.
  root = tf.Module()
  root.weights = [variable for net in networks for variable in net.weights]
  tf.saved_model.save(root, str(path), functions)
  if has_generator:
    _write_warmup_request(path, _build_example_inputs(runtime, seed=0))


def _trace_signature(
  function: Callable[..., Tensors], **specs: tf.TensorSpec
) -> Callable:
  named = {k: tf.TensorSpec(v.shape, v.dtype, k) for k, v in specs.items()}
  return tf.function(function, autograph=False).get_concrete_function(**named)


def _assert_all(is_valid: tf.Tensor, message: str) -> tf.Operation:
  return tf.debugging.Assert(tf.reduce_all(is_valid), [message])


def _map_batches(
  function: Callable[[tf.Tensor], tf.Tensor],
  count: tf.Tensor,
  max_size: int,
  spec: tf.TensorSpec,
) -> tf.Tensor:
  """Concatenates `function(rows)`, which has `spec`, over `count` rows."""

  def run_batch(start: tf.Tensor, results: tf.Tensor) -> tuple[tf.Tensor, ...]:
    rows = tf.range(start, tf.minimum(start + max_size, count))
    return start + max_size, tf.concat([results, function(rows)], 0)

  return tf.while_loop(
    lambda start, _: start < count,
    run_batch,
    (0, tf.zeros([0, *spec.shape[1:]], spec.dtype)),
    shape_invariants=(tf.TensorShape([]), spec.shape),
    parallel_iterations=1,
  )[1]


class _Tokenizer:
  """The graphs of the encoder and the decoder, for any number of rows."""

  def __init__(self, runtime: tensorflow.TensorFlowRuntime):
    self.config = config = runtime.directory.tokenizer_config
    encoder, decoder = runtime.encoder, runtime.decoder
    [self.image_spec], [self.bits_spec] = (
      signatures.build_encoder_signature(encoder, config).inputs.values(),
      signatures.build_decoder_signature(decoder, config).inputs.values(),
    )
    self._batch_size = batch_size.select_tokenizer_batch_size(config, runtime)
    self.encode = self._batch(encoder.encode, self.image_spec, self.bits_spec)
    self.decode = self._batch(decoder.decode, self.bits_spec, self.image_spec)

  def _batch(
    self,
    function: Callable,
    input_spec: tf.TensorSpec,
    output_spec: tf.TensorSpec,
  ) -> Callable[[tf.Tensor], tf.Tensor]:
    def call(inputs: tf.Tensor) -> tf.Tensor:
      return _map_batches(
        lambda rows: function(tf.gather(inputs, rows)),
        tf.shape(inputs)[0],
        self._batch_size,
        output_spec,
      )

    return tf.function(call, [input_spec], autograph=False)

  def read_images(self, files: tf.Tensor) -> tf.Tensor:
    return image_decode_ops.decode_images(
      files, self.config.image_size, self.config.channels
    )

  def trace_signatures(self) -> dict[str, Callable]:
    def encode(image: tf.Tensor) -> Tensors:
      return {'bits': self.encode(image)}

    def encode_file(image_bytes: tf.Tensor) -> Tensors:
      return encode(self.read_images(image_bytes))

    def decode(bits: tf.Tensor) -> Tensors:
      check = _assert_all(bits <= 1, 'bits must be 0 or 1')
      with tf.control_dependencies([check]):
        return {'image': self.decode(tf.identity(bits))}

    return {
      'encode_file': _trace_signature(encode_file, image_bytes=_FILES_SPEC),
      'encode': _trace_signature(encode, image=self.image_spec),
      'decode': _trace_signature(decode, bits=self.bits_spec),
    }


class _Generator:
  """The graphs that sample and inpaint. Each input has one value a row."""

  def __init__(
    self, runtime: tensorflow.TensorFlowRuntime, tokenizer: _Tokenizer
  ):
    self.tokenizer, self.config = tokenizer, runtime.generator_config
    self.class_names = list(runtime.directory.config.class_names)
    self.sampling = runtime.directory.config.sampling
    allocation = self.sampling.get_allocation(self.config.token_bits)
    self.num_rounds = len(allocation)
    # A guidance scale of 1 or less gives the unconditional row no weight.
    self.sample_bits = runtime.get_sampler(allocation, is_guided=True)
    self.bucket_sizes = batch_size.list_bucket_sizes(
      batch_size.select_sampling_batch_size(self.config, runtime)
    )
    self.specs = {
      name: tf.TensorSpec([None, *value.shape[1:]], value.dtype)
      for name, value in _build_example_inputs(runtime, seed=0).items()
    }
    self.sample_images = tf.function(self._sample_images, autograph=False)

  def _sample_batch(self, request: Tensors, rows: tf.Tensor) -> tf.Tensor:
    """Returns the bits of `rows`. Padding bounds the number of compilations."""
    config, count = self.config, tf.size(rows)
    sizes = tf.constant(self.bucket_sizes)
    size = tf.reduce_min(tf.boolean_mask(sizes, sizes >= count))
    padded_rows = tf.gather(rows, tf.minimum(tf.range(size), count - 1))
    request = {name: tf.gather(x, padded_rows) for name, x in request.items()}
    null_labels = tf.fill([size], config.num_classes)
    group_ids = labels = tf.concat([request['label'], null_labels], 0)
    text_embeddings = tf.zeros([2 * size, 0])
    keys = random.fold(random.make_keys(request['seed'], 0), 'style')
    # The rule of `sampler.build_rows`.
    has_style = tf.reduce_all(request['known_bits'] == sampler.MASKED, [1, 2])
    if config.style_width:
      group_ids = tf.minimum(tf.range(2 * size), size)
    if config.text_width:
      has_style &= ~conditioning.is_present(request['text_embedding'])
      has_style &= request['label'] < config.num_classes
      group_ids = tf.range(2 * size)
      text_embeddings = tf.concat(
        [request['text_embedding'], request['negative_text_embedding']], 0
      )
    styles = random.normal(keys, [config.style_width])
    styles = tf.where(has_style[:, None], styles, 0.0)
    progress = tf.range(config.num_tokens, dtype=tf.float32) / config.num_tokens
    batch = decoding.Batch(
      labels=labels,
      text_embeddings=text_embeddings,
      styles=tf.concat([styles, tf.zeros_like(styles)], 0),
      group_ids=group_ids,
      class_weights=tf.ones([size, 1]),
      orders=request['orders'],
      known_bits=request['known_bits'],
      noise=decoding.sample_noise(config, self.num_rounds, request['seed'], 0),
      guidance_weights=sampler.compute_guidance(
        request['guidance_scale'][:, None], progress, config.style_width
      ),
      temperatures=request['temperature'],
    )
    return self.sample_bits(batch)[:count]

  def _check_labels(self, labels: tf.Tensor, max_label: int) -> tf.Operation:
    is_valid = (labels >= 0) & (labels <= max_label)
    return _assert_all(is_valid, f'label must be from 0 to {max_label}')

  def _sample_images(
    self, request: Tensors, bits: tf.Tensor, is_masked: tf.Tensor
  ) -> tf.Tensor:
    """Samples the tokens that `is_masked` [B, N] selects; keeps the rest."""
    config, count = self.config, tf.size(request['label'])
    scales = tf.concat([request['guidance_scale'], request['temperature']], 0)
    checks = [
      _assert_all(
        [tf.shape(x)[0] == count for x in [*request.values(), bits, is_masked]],
        'every input must have one value for each row',
      ),
      # A prompt needs no class, which is the label after the last.
      self._check_labels(
        request['label'], len(self.class_names) - (not config.text_width)
      ),
      _assert_all(request['seed'] >= 0, 'seed must not be negative'),
      _assert_all(
        tf.math.is_finite(scales) & (scales >= 0),
        'guidance_scale and temperature must be finite and not negative',
      ),
    ]
    with tf.control_dependencies(checks):
      count, is_masked = tf.identity(count), tf.identity(is_masked)
    tokens = generator.to_tokens(bits, config)
    tokens = tf.where(is_masked[..., None], sampler.MASKED, tokens)
    # The kept tokens come first, each group in raster order.
    sort_keys = tf.range(config.num_tokens) + tf.where(
      is_masked, config.num_tokens, 0
    )
    request = request | {
      'known_bits': generator.to_bits(tokens, config),
      'orders': tf.argsort(sort_keys),
    }
    new_bits = _map_batches(
      lambda rows: self._sample_batch(request, rows),
      count,
      self.bucket_sizes[-1],
      self.tokenizer.bits_spec,
    )
    return self.tokenizer.decode(new_bits)

  def trace_signatures(self) -> dict[str, Callable]:
    config, tokenizer = self.config, self.tokenizer
    defaults = {
      'guidance_scale': float(self.sampling.guidance_scale),
      'temperature': float(self.sampling.temperature),
    }

    def sample(**request: tf.Tensor) -> Tensors:
      count = tf.size(request['label'])
      bits = tf.zeros([count, config.grid_size**2, config.bits], tf.uint8)
      is_masked = tf.ones([count, config.num_tokens], tf.bool)
      return {'image': self.sample_images(request, bits, is_masked)}

    def sample_png(**request: tf.Tensor) -> Tensors:
      # TensorFlow Serving's JSON gives an output named *_bytes as base64.
      return {'png_bytes': tf.io.encode_png(sample(**request)['image'])}

    def inpaint(
      image_bytes: tf.Tensor, mask_bytes: tf.Tensor, **request: tf.Tensor
    ) -> Tensors:
      size = tokenizer.config.image_size
      images = tokenizer.read_images(image_bytes)
      masks = image_decode_ops.decode_masks(mask_bytes, size)[..., None]
      patches = layers.to_patches(masks, size // config.token_grid)
      sampled = self.sample_images(
        request, tokenizer.encode(images), tf.reduce_any(patches, -1)
      )
      return {'png_bytes': tf.io.encode_png(tf.where(masks, sampled, images))}

    # TensorFlow Serving cannot call `metadata`, which has no input.
    def describe_labels(label: tf.Tensor) -> Tensors:
      check = self._check_labels(label, len(self.class_names) - 1)
      with tf.control_dependencies([check]):
        values = defaults | {'num_classes': len(self.class_names)}
        rows = {name: tf.fill(tf.shape(label), x) for name, x in values.items()}
        return rows | {'class_name': tf.gather(self.class_names, label)}

    def get_metadata() -> Tensors:
      values = defaults | {'class_names': self.class_names}
      return {name: tf.constant(value) for name, value in values.items()}

    return {
      'serving_default': _trace_signature(sample, **self.specs),
      'inpaint': _trace_signature(
        inpaint, image_bytes=_FILES_SPEC, mask_bytes=_FILES_SPEC, **self.specs
      ),
      'png': _trace_signature(sample_png, **self.specs),
      'describe': _trace_signature(describe_labels, label=self.specs['label']),
      'metadata': _trace_signature(get_metadata),
    }


def _build_example_inputs(
  runtime: tensorflow.TensorFlowRuntime, seed: int
) -> dict[str, np.ndarray]:
  """Returns one guided row of the inputs of `serving_default`."""
  config, sampling = runtime.generator_config, runtime.directory.config.sampling
  inputs: dict[str, np.ndarray] = {
    'label': np.array(
      [len(runtime.directory.config.class_names) - 1], np.int32
    ),
    'seed': np.array([seed], np.int64),
    'guidance_scale': np.array([max(sampling.guidance_scale, 2)], np.float32),
    'temperature': np.array([sampling.temperature], np.float32),
  }
  if config.text_width:
    rng, shape = np.random.default_rng(seed), (1, config.text_width)
    for name in 'text_embedding', 'negative_text_embedding':
      inputs[name] = rng.normal(0, shape[1] ** -0.5, shape).astype(np.float32)
  return inputs


def _build_examples(
  runtime: tensorflow.TensorFlowRuntime, seed: int
) -> dict[str, tuple[dict[str, np.ndarray], np.ndarray]]:
  """Returns inputs for some signatures, and the library's output for them."""
  config = runtime.directory.config
  tokenizer_config = runtime.directory.tokenizer_config
  shape = 1, tokenizer_config.grid_size**2, tokenizer_config.bits
  bits = np.random.default_rng(seed).integers(2, size=shape, dtype=np.uint8)
  image = runtime.decode(bits, 1)
  examples = {
    'decode': ({'bits': bits}, image),
    'encode': ({'image': image}, runtime.encode(image, 1)),
  }
  if config.generator is not None:
    inputs = _build_example_inputs(runtime, seed)
    request = sampler.Request(
      labels=inputs['label'][:, None],
      class_weights=np.ones([1, 1]),
      seeds=inputs['seed'],
      indices=np.zeros(1, np.int64),
      guidance_scales=inputs['guidance_scale'],
      temperatures=inputs['temperature'],
      tokens_allocation=config.sampling.get_allocation(
        config.generator.token_bits
      ),
      text_embeddings=inputs.get('text_embedding'),
      negative_text_embeddings=inputs.get('negative_text_embedding'),
    )
    sampled = runtime.decode(runtime.sample(request, 1), 1)
    examples['serving_default'] = inputs, sampled
  return examples


def _matches_source(
  source: model_directory.ModelDirectory, path: Path, xla: bool, seed: int
) -> bool:
  """Compares the export with `source`, with one of them in memory at a time."""
  gc.collect()
  examples = _build_examples(_open_runtime(source, xla), seed)
  gc.collect()
  loaded = tf.saved_model.load(str(path))
  for name, (inputs, expected) in examples.items():
    [(key, actual)] = loaded.signatures[name](**inputs).items()
    tolerance = 1 if key == 'image' else 0  # A pixel may round the other way.
    if np.abs(actual.numpy().astype(int) - expected).max() > tolerance:
      return False
  return True


def _write_warmup_request(path: Path, inputs: dict[str, np.ndarray]) -> None:
  """Makes the server compile for one image before it accepts requests."""
  request = predict_pb2.PredictRequest(
    inputs={name: tf.make_tensor_proto(value) for name, value in inputs.items()}
  )
  request.model_spec.signature_name = 'serving_default'
  log = prediction_log_pb2.PredictionLog(predict_log={'request': request})
  (path / 'assets.extra').mkdir()
  file = path / 'assets.extra' / 'tf_serving_warmup_requests'
  with tf.io.TFRecordWriter(str(file)) as writer:
    writer.write(log.SerializeToString())
