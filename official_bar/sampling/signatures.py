"""The TensorFlow functions that an export holds, and its host loop calls.

`standalone.sampler` is that loop, and `docs/export.md` lists the signatures.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from official_bar.configs import models
from official_bar.sampling import backend as backend_lib
from official_bar.sampling import unmasking

Tensors = dict[str, tf.Tensor]


class Signature(NamedTuple):
  """A function of named tensors that returns named tensors.

  Attributes:
    function: Takes the inputs as keyword arguments.
    inputs: Their specs. The leading axis of the first one is the batch.
  """

  function: Callable[..., Tensors]
  inputs: Mapping[str, tf.TensorSpec]


def _get_row_spec(*shape: int | None, dtype: Any = tf.float32) -> tf.TensorSpec:
  return tf.TensorSpec([None, *shape], dtype)


def build_generator_signatures(
  backend: backend_lib.GraphBackend, num_rounds: int
) -> dict[str, Signature]:
  """Returns the signatures of a generator.

  `step` takes the KV cache and returns it updated, in the backend's layout.

  Args:
    backend: The generator.
    num_rounds: The number of rounds that one call of `modulate_head` covers.
  """
  config = backend.config
  indices = _get_row_spec(dtype=tf.int32)
  bits = _get_row_spec(config.token_bits, dtype=tf.int32)
  classes = {'labels': indices}
  if config.text_width:
    classes['text_embeddings'] = _get_row_spec(config.text_width)
  if config.style_width:
    classes['styles'] = _get_row_spec(config.style_width)
  prefix = _get_row_spec(
    2 * config.num_layers,
    config.num_heads,
    config.num_class_tokens,
    config.width // config.num_heads,
    dtype=backend.dtype,
  )

  def prefill(first_cells: tf.Tensor, **classes: tf.Tensor) -> Tensors:
    embeddings = backend.embed_classes(**classes)
    return {
      'prefix': backend.prefill(embeddings, first_cells),
      'class_token': backend.embed_class_token(embeddings),
    }

  def init_kv_cache(prefix: tf.Tensor) -> Tensors:
    rows = tf.range(tf.shape(prefix)[0])
    return _name_kv_cache(backend.init_kv_cache(prefix, rows))

  def modulate(positions: tf.Tensor, **classes: tf.Tensor) -> Tensors:
    embeddings = backend.embed_classes(**classes)
    return {'modulations': backend.compute_modulations(embeddings, positions)}

  def step(**inputs: tf.Tensor) -> Tensors:
    kv_cache = [inputs.pop(f'kv_cache_{i}') for i in range(len(kv_specs))]
    conditions, new_kv = backend.step(**inputs, kv_cache=kv_cache)
    kv_cache = backend.update_kv_cache(kv_cache, new_kv, inputs['position'][0])
    return {'conditions': conditions, **_name_kv_cache(kv_cache)}

  def modulate_head(conditions: tf.Tensor, mask_ratios: tf.Tensor) -> Tensors:
    embeddings = backend.embed_ratios(mask_ratios)
    return {
      'modulations': backend.compute_head_modulations(conditions, embeddings)
    }

  def unmask(
    bits: tf.Tensor, modulations: tf.Tensor, **inputs: tf.Tensor
  ) -> Tensors:
    return unmask_rows(
      bits, backend.compute_logits(bits, modulations), **inputs
    )

  kv_specs = tf.nest.map_structure(
    tf.TensorSpec.from_tensor,
    tf.function(init_kv_cache, autograph=False)
    .get_concrete_function(prefix)
    .structured_outputs,
  )
  modulation_size = 6 * config.width * config.num_layers
  return {
    'prefill': Signature(prefill, classes | {'first_cells': indices}),
    'init_kv_cache': Signature(init_kv_cache, {'prefix': prefix}),
    'modulate': Signature(modulate, classes | {'positions': indices}),
    'step': Signature(
      step,
      {
        'class_token': _get_row_spec(config.width),
        'previous_token': bits,
        'cells': _get_row_spec(2, dtype=tf.int32),
        'modulations': _get_row_spec(modulation_size, dtype=backend.dtype),
        'position': tf.TensorSpec([1], tf.int32),
        **kv_specs,
      },
    ),
    'modulate_head': Signature(
      modulate_head,
      {
        'conditions': _get_row_spec(config.head.width),
        'mask_ratios': tf.TensorSpec([num_rounds]),
      },
    ),
    'unmask': Signature(
      unmask,
      {
        'bits': bits,
        'modulations': _get_row_spec(sum(backend.head_modulation_sizes)),
        'class_rows': _get_row_spec(None, dtype=tf.int32),
        'class_weights': _get_row_spec(None),
        'negative_rows': indices,
        'guidance_weight': _get_row_spec(),
        'logit_bias': _get_row_spec(config.token_bits, 2),
        'noise': _get_row_spec(config.token_bits, 3),
        'temperature': _get_row_spec(),
        'bit_count': tf.TensorSpec([1], tf.int32),
      },
    ),
  }


def _name_kv_cache(kv_cache: list[tf.Tensor]) -> Tensors:
  return {f'kv_cache_{i}': tensor for i, tensor in enumerate(kv_cache)}


def unmask_rows(
  bits: tf.Tensor,
  row_logits: tf.Tensor,
  *,
  class_rows: tf.Tensor,
  class_weights: tf.Tensor,
  negative_rows: tf.Tensor,
  guidance_weight: tf.Tensor,
  logit_bias: tf.Tensor,
  noise: tf.Tensor,
  temperature: tf.Tensor,
  bit_count: tf.Tensor,
) -> Tensors:
  """Runs one unmasking round for M rows. Returns `new_bits` and `logits`.

  Each row names the rows that it blends and is guided against, so the shapes
  depend on M alone, and one compiled program serves every kind of request.

  Args:
    bits: [M, K] the partly masked token.
    row_logits: [M, K, 2] the bit head's output for each row.
    class_rows: [M, C] the rows of the image's classes.
    class_weights: [M, C] their weights.
    negative_rows: [M] the image's unconditional row.
    guidance_weight: [M].
    logit_bias: [M, K, 2], added to the guided logits.
    noise: [M, K, 3].
    temperature: [M].
    bit_count: [1] the number of bits to unmask.
  """
  logits = unmasking.apply_guidance(
    unmasking.blend_logits(tf.gather(row_logits, class_rows), class_weights),
    tf.gather(row_logits, negative_rows),
    guidance_weight,
  )
  new_bits = unmasking.unmask_bits(
    bits, logits + logit_bias, noise, temperature, bit_count
  )
  return {'new_bits': new_bits, 'logits': logits}


def build_encoder_signature(
  encoder: Any, config: models.Tokenizer
) -> Signature:
  """Returns the signature `encode`, from uint8 images to uint8 bits."""
  size = config.image_size
  images = _get_row_spec(size, size, config.channels, dtype=tf.uint8)
  return Signature(
    lambda images: {'bits': encoder.encode(images)}, {'images': images}
  )


def build_decoder_signature(
  decoder: Any, config: models.Tokenizer
) -> Signature:
  """Returns the signature `decode`, from uint8 bits to uint8 images."""
  bits = _get_row_spec(config.grid_size**2, config.bits, dtype=tf.uint8)
  return Signature(
    lambda bits: {'images': decoder.decode(bits)}, {'bits': bits}
  )
