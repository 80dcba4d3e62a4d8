"""Converts the networks of a model to LiteRT signatures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from official_bar.configs import quantization_resolver
from official_bar.inference.runtimes import base, flatbuffer
from official_bar.modeling import backbone, generator, layers
from official_bar.modeling.quantization import quantizers
from official_bar.sampling import backend, signatures
from official_bar.weights import model_directory, network_loader

Sites = Mapping[quantization_resolver.Site, quantization_resolver.Precision]


def convert_networks(
  directory: model_directory.ModelDirectory,
  names: Sequence[str],
  path: Path,
  dtype: str = 'float32',
  sites: Sites | None = None,
) -> None:
  """Writes networks of `directory` to one `.tflite` file.

  Args:
    directory: The model. Its simulated quantization is not converted.
    names: Any of `generator`, `encoder` and `decoder`.
    path: The file.
    dtype: The dtype of the dense kernels: `float32` or `float16`.
    sites: The dense layers with quantized weights here are stored as int8.
  """
  exported: dict[str, signatures.Signature] = {}
  stacks: list[layers.Layer] = []
  if 'generator' in names:
    model = directory.load_generator(quantized=False)
    metadata = base.build_metadata(model.config, directory.config.sampling)
    exported |= _build_generator_signatures(model, metadata['num_rounds'])
    stacks += [model.backbone, model.head]
  if 'decoder' in names:
    stacks.append(directory.load_decoder(quantized=False))
    exported['decode'] = signatures.build_decoder_signature(
      stacks[-1], directory.tokenizer_config
    )
  if 'encoder' in names:
    stacks.append(
      network_loader.load_network(directory, 'encoder', quantized=False)
    )
    exported['encode'] = signatures.build_encoder_signature(
      stacks[-1], directory.tokenizer_config
    )
  kernels = [
    flatbuffer.Kernel(layer, 'int8' if sites and sites[site].weights else dtype)
    for stack in stacks
    for layer, _, site, _ in quantizers.iterate_quantizable_operands(stack)
    if isinstance(layer, layers.Dense)
  ]
  variables = [variable for stack in stacks for variable in stack.weights]
  flatbuffer.write_model(path, exported, kernels, variables)


def _build_generator_signatures(
  model: generator.Generator, num_rounds: int
) -> dict[str, signatures.Signature]:
  """Returns the signatures, with a `step` that only reads the KV cache.

  LiteRT would copy a cache that is also an output, so the host updates it.
  """
  config, litert_backend = model.config, _LiteRtBackend(model)
  exported = signatures.build_generator_signatures(litert_backend, num_rounds)
  del exported['init_kv_cache']
  head_size = config.width // config.num_heads
  kv_specs = {
    f'{name}_{layer}': tf.TensorSpec([None, config.num_heads, *shape])
    for layer in range(config.num_layers)
    for name, shape in (
      ('keys', [None, head_size]),
      ('values', [head_size, None]),
    )
  }

  def step(**inputs: tf.Tensor) -> signatures.Tensors:
    kv_cache = [inputs.pop(name) for name in kv_specs]
    conditions, new_kv = litert_backend.step(**inputs, kv_cache=kv_cache)
    return {'conditions': conditions, 'new_kv': tf.concat(new_kv, 2)}

  specs = {
    name: spec
    for name, spec in exported['step'].inputs.items()
    if not name.startswith('kv_cache')
  }
  return exported | {'step': signatures.Signature(step, specs | kv_specs)}


class _LiteRtBackend(backend.GraphBackend):
  """Makes the KV cache the left operand of attention's matmuls.

  XNNPACK packs a right operand at every call, which more than doubles the time.
  The values are therefore cached transposed, as [M, H, d, S].
  """

  def _call_cached_block(self, block: Any, *arguments: Any) -> Any:
    *arguments, (keys, transposed_values) = arguments  # type: ignore[assignment]
    values = tf.linalg.matrix_transpose(transposed_values)

    def matmul(a: tf.Tensor, b: tf.Tensor, transpose_b: bool = False) -> Any:
      if b is not keys and b is not values:
        return tf.matmul(a, b, transpose_b=transpose_b)
      left = keys if b is keys else transposed_values
      return tf.linalg.matrix_transpose(tf.matmul(left, a, transpose_b=True))

    attention = block.attention.with_overrides(matmul=matmul)
    block = block.with_overrides(attention=attention)
    return block(*arguments, backbone.KVCache(keys, values))
