"""Converts functions to one LiteRT file, and adds the kernels afterwards.

The converter sees the dense kernels as inputs, so its time and memory do not
grow with them. They then become constants that all signatures share, stored
after the flatbuffer, where its limit of 2 GB does not apply.
"""

import contextlib
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from official_bar.modeling import layers
from official_bar.sampling.signatures import Signature
from official_bar.utils.errors import BarError

_ALIGNMENT = 64
_KERNEL_PREFIX = 'kernel_'
# The first version of FULLY_CONNECTED with a scale for each output channel.
_PER_CHANNEL_VERSION = 12


class Kernel(NamedTuple):
  """A dense layer, and its kernel's dtype: `int8`, `float16` or `float32`."""

  layer: layers.Dense
  dtype: str

  @property
  def shape(self) -> list[int]:
    """[outputs, inputs], as LiteRT stores it."""
    return self.layer.kernel.shape.as_list()[::-1]

  def compute_scales(self) -> np.ndarray:
    """Returns the int8 step size of each output channel."""
    peaks = tf.reduce_max(tf.abs(self.layer.kernel), 0).numpy()
    return (peaks + np.float32(2**-23)) / 127

  def compute_values(self) -> np.ndarray:
    values = self.layer.kernel
    if self.dtype == 'int8':
      values = tf.round(values / self.compute_scales())
    return tf.transpose(tf.cast(values, self.dtype)).numpy()


def write_model(
  path: Path,
  signatures: Mapping[str, Signature],
  kernels: Sequence[Kernel],
  variables: Sequence[tf.Variable],
) -> None:
  """Writes the file, with one kernel at a time in memory.

  Args:
    path: The `.tflite` file.
    signatures: The functions, by name.
    kernels: Every dense layer that they call.
    variables: Every variable that they read.
  """
  model = _convert_signatures(signatures, kernels, variables)
  buffer_indices: dict[int, int] = {}
  for signature in model.signatureDefs:
    _replace_kernel_inputs(model, signature, kernels, buffer_indices)
  for graph in model.subgraphs:
    _fix_dynamic_shapes(model, graph)
  # Offsets have a fixed width, so their values do not change the length.
  end = len(_serialize_model(model))
  for buffer_index in buffer_indices.values():
    buffer = model.buffers[buffer_index]
    buffer.offset = end + -end % _ALIGNMENT
    end = buffer.offset + buffer.size
  with path.open('wb') as file:
    file.write(_serialize_model(model))
    for kernel_index, buffer_index in buffer_indices.items():
      file.seek(model.buffers[buffer_index].offset)
      file.write(kernels[kernel_index].compute_values().data)
    file.write(bytes(_ALIGNMENT))  # XNNPACK may read a little past a tensor.


@contextlib.contextmanager
def _use_kernel_inputs(
  kernels: Sequence[Kernel], inputs: Mapping[str, tf.Tensor]
) -> Iterator[None]:
  """Makes each dense layer multiply by its input, not by its variable."""
  for i, (layer, _) in enumerate(kernels):
    layer.quantizers['product'] = lambda x, *_, i=i: tf.matmul(
      x, inputs[f'{_KERNEL_PREFIX}{i}'], transpose_b=True
    )
  try:
    yield
  finally:
    for layer, _ in kernels:
      del layer.quantizers['product']


def _convert_signatures(
  signatures: Mapping[str, Signature],
  kernels: Sequence[Kernel],
  variables: Sequence[tf.Variable],
) -> schema.ModelT:
  kernel_specs = {
    f'{_KERNEL_PREFIX}{i}': tf.TensorSpec(kernel.shape)
    for i, kernel in enumerate(kernels)
  }

  def trace_signature(signature: Signature) -> Any:
    def call(**inputs: tf.Tensor) -> dict[str, tf.Tensor]:
      with _use_kernel_inputs(kernels, inputs):
        return signature.function(**{x: inputs[x] for x in signature.inputs})

    function = tf.function(call, autograph=False)
    return function.get_concrete_function(**signature.inputs, **kernel_specs)

  kernel_names = {layer.kernel.name for layer, _ in kernels}
  root = tf.Module()
  root.weights = [v for v in variables if v.name not in kernel_names]
  functions = {name: trace_signature(x) for name, x in signatures.items()}
  with tempfile.TemporaryDirectory() as directory:
    tf.saved_model.save(root, directory, functions)
    converter = tf.lite.TFLiteConverter.from_saved_model(
      directory, list(signatures)
    )
    return schema.ModelT.InitFromPackedBuf(converter.convert(), 0)


def _replace_kernel_inputs(
  model: schema.ModelT,
  signature: schema.SignatureDefT,
  kernels: Sequence[Kernel],
  buffer_indices: dict[int, int],
) -> None:
  """Turns the kernel inputs of `signature` into constants.

  Args:
    model: The model, which is changed in place.
    signature: One of its signatures.
    kernels: As in `write_model`.
    buffer_indices: The buffer of each kernel so far. New ones are added.
  """
  graph = model.subgraphs[signature.subgraphIndex]
  kernel_indices = {
    entry.tensorIndex: int(entry.name.decode().removeprefix(_KERNEL_PREFIX))
    for entry in signature.inputs
    if entry.name.decode().startswith(_KERNEL_PREFIX)
  }
  signature.inputs = [
    x for x in signature.inputs if x.tensorIndex not in kernel_indices
  ]
  graph.inputs = [x for x in graph.inputs if x not in kernel_indices]
  for tensor_index in kernel_indices:
    graph.tensors[tensor_index].shape = [0]  # Unless an operator reads it.
  float16_indices = []
  for operator in graph.operators:
    for tensor_index in kernel_indices.keys() & set(operator.inputs):
      code = model.operatorCodes[operator.opcodeIndex]
      kernel_index = kernel_indices[tensor_index]
      kernel, tensor = kernels[kernel_index], graph.tensors[tensor_index]
      if code.builtinCode != schema.BuiltinOperator.FULLY_CONNECTED:
        raise BarError(f'LiteRT cannot run the matmul of {kernel.layer.name}.')
      if kernel_index not in buffer_indices:
        buffer_indices[kernel_index] = _add_buffer(model, kernel)
      tensor.shape, tensor.buffer = kernel.shape, buffer_indices[kernel_index]
      if kernel.dtype == 'float16':
        float16_indices.append(tensor_index)
      elif kernel.dtype == 'int8':
        tensor.type = schema.TensorType.INT8
        tensor.quantization = schema.QuantizationParametersT()
        tensor.quantization.scale = kernel.compute_scales()
        tensor.quantization.zeroPoint = np.zeros(kernel.shape[0], np.int64)
        operator.builtinOptions.asymmetricQuantizeInputs = True
        code.version = _PER_CHANNEL_VERSION
  for tensor_index in sorted(set(float16_indices)):
    _read_from_float16(model, graph, tensor_index)


def _fix_dynamic_shapes(model: schema.ModelT, graph: schema.SubGraphT) -> None:
  """Lets LiteRT infer every shape in `graph` from those of its inputs."""
  for tensor in graph.tensors:
    # For an einsum, the converter writes a -1 that LiteRT rejects.
    if tensor.shape is not None and -1 in tensor.shape:
      tensor.shape = [max(int(size), 1) for size in tensor.shape]
  for operator in graph.operators:
    # If its input has a dimension marked as unknown, TOPK_V2 resizes its output
    # only at run time, which is too late to allocate the signature's outputs.
    code = model.operatorCodes[operator.opcodeIndex].builtinCode
    if code == schema.BuiltinOperator.TOPK_V2:
      graph.tensors[operator.inputs[0]].shapeSignature = None


def _add_buffer(model: schema.ModelT, kernel: Kernel) -> int:
  buffer = schema.BufferT()
  buffer.offset = 2  # A placeholder: 0 and 1 would mean that it has none.
  buffer.size = math.prod(kernel.shape) * np.dtype(kernel.dtype).itemsize
  model.buffers.append(buffer)
  return len(model.buffers) - 1


def _read_from_float16(
  model: schema.ModelT, graph: schema.SubGraphT, tensor_index: int
) -> None:
  """Moves a tensor's buffer to a float16 tensor, which DEQUANTIZE widens."""
  tensor, stored = graph.tensors[tensor_index], schema.TensorT()
  stored.name, stored.shape = tensor.name + b'_float16', tensor.shape
  stored.type, stored.buffer = schema.TensorType.FLOAT16, tensor.buffer
  tensor.buffer = 0
  graph.tensors.append(stored)
  dequantize = schema.BuiltinOperator.DEQUANTIZE
  if model.operatorCodes[-1].builtinCode != dequantize:
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = dequantize
    code.version = 3  # The first that reads float16.
    model.operatorCodes.append(code)
  operator = schema.OperatorT()
  operator.opcodeIndex = len(model.operatorCodes) - 1
  operator.inputs, operator.outputs = [len(graph.tensors) - 1], [tensor_index]
  graph.operators.insert(0, operator)


def _serialize_model(model: schema.ModelT) -> bytes:
  builder = flatbuffers.Builder()
  builder.Finish(model.Pack(builder), file_identifier=b'TFL3')
  return builder.Output()
