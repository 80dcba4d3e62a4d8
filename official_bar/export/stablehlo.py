"""Exports a model as StableHLO programs, which JAX runs without TensorFlow.

A program has static shapes, so each signature is lowered for a few batch sizes.
The weights are its arguments, already cast and stacked.
"""

import json
import math
import re
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from official_bar.configs.parsing import schema
from official_bar.export import standalone
from official_bar.inference import batch_size as batch_size_lib
from official_bar.inference import execution_plan
from official_bar.inference.runtimes import base
from official_bar.sampling import backend, signatures, xla_backend
from official_bar.utils import hardware, outputs
from official_bar.utils.errors import BarError
from official_bar.weights import model_directory

DEFAULT_BATCH_SIZES = (1, 8, 32, 128)
_BLEND_SIZE = 16  # The maximum number of classes in a blend.


def export_stablehlo(
  source: model_directory.ModelDirectory,
  output_directory: Path,
  dtype: str = 'bfloat16',
  batch_sizes: Sequence[int] = DEFAULT_BATCH_SIZES,
) -> None:
  """Writes the export.

  Args:
    source: The model. It must have a generator.
    output_directory: A new directory.
    dtype: The dtype of the generator's and the decoder's matmuls.
    batch_sizes: The numbers of images to which a batch can be padded.
  """
  if dtype not in execution_plan.DTYPES:
    raise BarError(
      'dtype of a stablehlo export must be one of '
      f'{", ".join(execution_plan.DTYPES)}, got {dtype!r}.'
    )
  config = schema.replace(source.config, {'runtime': 'stablehlo'})
  with outputs.create_output(
    output_directory, is_directory=True, inputs=[source.path]
  ) as staged:
    with zipfile.ZipFile(
      staged / 'programs.zip', 'w', zipfile.ZIP_DEFLATED
    ) as archive:
      writer = _ProgramWriter(archive)
      kv_cache_dtype = _write_generator(writer, source, dtype, batch_sizes)
      writer.write_weights('generator', staged)
      if config.tokenizer is not None:
        _write_tokenizer(writer, source, dtype, batch_sizes)
        writer.write_weights('tokenizer', staged)
    metadata = {
      'dtype': dtype,
      'kv_cache_dtype': kv_cache_dtype,
      'blend_size': _BLEND_SIZE,
      'signatures': writer.signatures,
      'weights': writer.weight_specs,
    }
    standalone.write_common_files(
      source, staged, config, f'StableHLO in {dtype}', metadata
    )


def _write_generator(
  writer: '_ProgramWriter',
  source: model_directory.ModelDirectory,
  dtype: str,
  batch_sizes: Sequence[int],
) -> str:
  """Writes the generator's programs. Returns the dtype of its KV cache."""
  model = source.load_generator(dtype)
  is_uniform = model.config.has_uniform_blocks
  backend_class = xla_backend.XlaBackend if is_uniform else backend.GraphBackend
  decode_backend = backend_class(model)
  metadata = base.build_metadata(model.config, source.config.sampling)
  exported = signatures.build_generator_signatures(
    decode_backend, metadata['num_rounds']
  )
  row_counts = [2 * size for size in batch_sizes]
  # Four calls cover a class for each image, and the unconditional one.
  group_sizes = [max(2, math.ceil((size + 1) / 4)) for size in batch_sizes]
  for name, signature in exported.items():
    sizes = group_sizes if name in ('prefill', 'modulate') else row_counts
    writer.write_programs('generator', name, signature, sizes)
  return decode_backend.dtype


def _write_tokenizer(
  writer: '_ProgramWriter',
  source: model_directory.ModelDirectory,
  dtype: str,
  batch_sizes: Sequence[int],
) -> None:
  config = source.tokenizer_config
  max_size = batch_size_lib.get_tokenizer_batch_size(
    config, is_accelerator=True
  )
  sizes = [min(size, max_size) for size in batch_sizes]
  encoder, decoder = source.load_encoder(), source.load_decoder(dtype)
  if config.has_uniform_blocks:
    encoder, decoder = map(xla_backend.scan_vit_blocks, (encoder, decoder))
  decode = signatures.build_decoder_signature(decoder, config)
  writer.write_programs('tokenizer', 'decode', decode, sizes)
  with hardware.disable_tf32():  # It would flip the bits that are near zero.
    encode = signatures.build_encoder_signature(encoder, config)
    writer.write_programs('tokenizer', 'encode', encode, sizes)


class _ProgramWriter:
  """Lowers signatures, and collects the weights that they capture.

  Attributes:
    signatures: The batch sizes, arguments and results of each signature.
    weight_specs: The shape and dtype of each weight, by part and name.
  """

  def __init__(self, archive: zipfile.ZipFile):
    self._archive = archive
    self.signatures: dict[str, dict[str, Any]] = {}
    self.weight_specs: dict[str, dict[str, Any]] = {}
    self._weights: dict[Any, tuple[str, tf.Tensor]] = {}
    self._kv_cache_specs: dict[int, dict[str, tf.TensorSpec]] = {}

  def write_programs(
    self,
    part: str,
    name: str,
    signature: signatures.Signature,
    batch_sizes: Iterable[int],
  ) -> None:
    """Writes the program of `signature` for each of `batch_sizes`."""
    input_names, batch_sizes = list(signature.inputs), sorted(set(batch_sizes))

    @tf.function(autograph=False, jit_compile=True)
    def call(*inputs: tf.Tensor) -> signatures.Tensors:
      return signature.function(**dict(zip(input_names, inputs, strict=True)))

    for size in batch_sizes:
      specs = [
        self._get_static_spec(*x, size) for x in signature.inputs.items()
      ]
      function = call.get_concrete_function(*specs)
      results = function.structured_outputs
      if name == 'init_kv_cache':
        self._kv_cache_specs[size] = results
      self.signatures[name] = {
        'part': part,
        'batch_sizes': batch_sizes,
        'inputs': input_names,
        'weights': self._add_weights(function),
        'outputs': sorted(results),
      }
      text = call.experimental_get_compiler_ir(*specs)(stage='stablehlo')
      aliases = {
        input_names.index(result): index
        for index, result in enumerate(sorted(results))
        if result.startswith('kv_cache') and result in input_names
      }
      self._archive.writestr(
        f'{name}_{size}.mlir', _add_aliases(make_portable(text), aliases)
      )

  def _get_static_spec(
    self, name: str, spec: tf.TensorSpec, batch_size: int
  ) -> tf.TensorSpec:
    if name.startswith('kv_cache'):
      return tf.TensorSpec.from_tensor(self._kv_cache_specs[batch_size][name])
    first, *others = spec.shape
    shape = [first or batch_size, *(size or _BLEND_SIZE for size in others)]
    return tf.TensorSpec(shape, spec.dtype)

  def _add_weights(self, function: Any) -> list[str]:
    """Returns the names of the tensors and variables that `function` reads."""
    variables = {id(v.handle): v for v in function.variables}
    names = []
    for tensor in function.captured_inputs:
      weight = f'weight_{len(self._weights)}', variables.get(id(tensor), tensor)
      names.append(self._weights.setdefault(id(tensor), weight)[0])
    return names

  def write_weights(self, part: str, output_directory: Path) -> None:
    """Writes the weights that were captured since the last call."""
    arrays, specs = {}, {}
    for name, tensor in self._weights.values():
      specs[name] = {'shape': list(tensor.shape), 'dtype': tensor.dtype.name}
      is_bfloat16 = tensor.dtype == tf.bfloat16  # NumPy has no such dtype.
      arrays[name] = tf.bitcast(tensor, tf.uint16) if is_bfloat16 else tensor
    np.savez(output_directory / f'{part}.npz', **arrays)
    self.weight_specs[part] = specs
    self._weights.clear()


def make_portable(text: str) -> str:
  """Rewrites what later versions of XLA read differently, or not at all."""

  def unpack_booleans(match: re.Match[str]) -> str:
    shape = [int(size) for size in match[2].split('x')]
    packed = np.frombuffer(bytes.fromhex(match[1]), np.uint8)
    bits = np.unpackbits(packed, count=math.prod(shape), bitorder='little')
    values = json.dumps(bits.astype(bool).reshape(shape).tolist())
    return f'dense<{values}> : tensor<{match[2]}xi1>'

  text = text.replace('mhlo.copy', 'stablehlo.convert')
  pattern = r'dense<"0x(\w+)"> : tensor<([\dx]+)xi1>'
  return re.sub(pattern, unpack_booleans, text)


def _add_aliases(text: str, aliases: dict[int, int]) -> str:
  """Lets each result in `aliases` reuse the buffer of its argument."""
  start = text.index('@main(')
  main = text[start:]
  for argument, result in aliases.items():
    main = re.sub(
      rf'%arg{argument}: tensor<\w+>',
      rf'\g<0> {{tf.aliasing_output = {result} : i32}}',
      main,
      count=1,
    )
  return text[:start] + main
