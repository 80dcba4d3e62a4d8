"""Writes the programs that a GPU would run as StableHLO, with no GPU.

    python -m benchmarks.stablehlo --output=programs sample:bar_l:512 \
      decode:bar_l:64 train:bar_b:64 [KEY=VALUE ...]

WORK is sample, export, decode, train or attention. Without programs, it writes
those of docs/benchmarks.md. A training batch of 0 is chosen as on a GPU with
--memory. `benchmarks.h100` estimates the cost of the programs, and
`benchmarks.accelerator` times them where there is JAX but no TensorFlow. Each
has a `.npz` file with its small arguments, and a `.json` file with all shapes.
"""

import argparse
import contextlib
import json
import lzma
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from benchmarks import synthetic

# isort: split
import tensorflow as tf

from official_bar.configs import models, presets
from official_bar.export import stablehlo
from official_bar.inference.runtimes import base, tensorflow
from official_bar.modeling import (
  attention,
  cudnn_attention,
  generator,
  layers,
  tokenizer,
)
from official_bar.sampling import decoding, int8_backend, xla_backend
from official_bar.sampling.standalone import sampler
from official_bar.utils import hardware
from official_bar.weights import model_directory

_DEFAULT_PROGRAMS = (
  'sample:bar_b_patch4:512',
  'sample:bar_b:512',
  'sample:bar_l:512',
  'sample:bar_b:512:int8',
  'sample:bar_l:512:int8',
  'export:bar_b:512',
  'decode:bar_b:64',
  'decode:bar_b:64:cudnn',
  'train:bar_b:64',
  'train:bar_b:64:cudnn',
  'attention:bar_b:8:cudnn',
)
# Larger float arrays are not stored, and are random when the program runs.
_MAX_STORED_ELEMENTS = 2**12
_MIN_UNFILLED_ELEMENTS = 2**16
_DTYPE = 'bfloat16'


class Program(NamedTuple):
  """A function compiled by XLA, with its arguments.

  Attributes:
    function: A `tf.function` with `jit_compile`.
    arguments: Its explicit arguments.
    batch_size: The images that one call processes.
    zero_variables: Variables that start at zero, such as optimizer state.
  """

  function: Any
  arguments: Sequence[Any]
  batch_size: int
  zero_variables: Sequence[tf.Variable] = ()


def _create_unfilled(create: Callable, **options: Any) -> tf.Variable:
  """Creates large variables on untouched pages, which use no memory."""
  # An optimizer's slot has its shape in its initializer.
  keywords = {**options, **getattr(options['initial_value'], 'keywords', {})}
  shape = tf.TensorShape(keywords['shape'])
  is_large = (shape.num_elements() or 0) >= _MIN_UNFILLED_ELEMENTS
  if tf.executing_eagerly() and is_large:
    empty = tf.raw_ops.Empty(shape=shape, dtype=options['dtype'])
    options['initial_value'] = empty
  return create(**options)


@contextlib.contextmanager
def _unfilled_inference_scope() -> Iterator[None]:
  # The outer scope discards the kernels that `inference_scope` has cast.
  with (
    tf.variable_creator_scope(_create_unfilled),
    layers.inference_scope(_DTYPE),
    tf.variable_creator_scope(_create_unfilled),
  ):
    yield


def _get_shape_and_dtype(tensor: tf.Tensor) -> tuple[tf.TensorShape, tf.DType]:
  """Describes `tensor`, or the variable whose handle it is."""
  if tensor.dtype != tf.resource:
    return tensor.shape, tensor.dtype
  variable = tensor._handle_data.shape_and_type[0]
  return tf.TensorShape(variable.shape), tf.as_dtype(variable.dtype)


def write_program(path: Path, program: Program) -> dict[str, Any]:
  """Writes `program` beside `path`, and returns its metadata."""
  function, arguments = program.function, program.arguments
  concrete = function.get_concrete_function(*arguments)
  zero_ids = {id(variable.handle) for variable in program.zero_variables}
  stored, descriptions = {}, []
  tensors = [*tf.nest.flatten(arguments), *concrete.captured_inputs]
  # XLA turns an empty argument into a constant.
  tensors = [tensor for tensor in tensors if 0 not in tensor.shape]
  for index, tensor in enumerate(tensors):
    shape, dtype = _get_shape_and_dtype(tensor)
    source = 'zeros' if id(tensor) in zero_ids else 'random'
    if not dtype.is_floating or shape.num_elements() <= _MAX_STORED_ELEMENTS:
      source = 'stored'
      if tensor.dtype == tf.resource:
        tensor = tf.raw_ops.ReadVariableOp(resource=tensor, dtype=dtype)
      stored[str(index)] = tf.cast(
        tensor, tf.float32 if dtype.is_floating else dtype
      )
    descriptions.append([shape.as_list(), dtype.name, source])
  np.savez_compressed(path.with_suffix('.npz'), **stored)
  text = function.experimental_get_compiler_ir(*arguments)(stage='stablehlo')
  compressed = lzma.compress(stablehlo.make_portable(text).encode(), preset=1)
  path.with_suffix('.xz').write_bytes(compressed)
  return {'batch_size': program.batch_size, 'arguments': descriptions}


def build_sampler(name: str, batch_size: int, is_int8: bool) -> Program:
  """Returns guided sampling of the preset `name`, with distinct classes."""
  model_config = synthetic.build_model_config(name)
  config, sampling = model_config.generator, model_config.sampling
  with _unfilled_inference_scope():
    model = generator.Generator(config)
  allocation = sampling.get_allocation(config.token_bits)
  request = sampler.Request(
    labels=np.arange(batch_size)[:, None] % config.num_classes,
    class_weights=np.ones([batch_size, 1]),
    seeds=np.zeros(batch_size, int),
    indices=np.arange(batch_size),
    guidance_scales=np.full(batch_size, sampling.guidance_scale),
    temperatures=np.full(batch_size, sampling.temperature),
    tokens_allocation=allocation,
  )
  rows = sampler.build_rows(request, base.build_metadata(config, sampling))
  batch = tensorflow._build_batch(config, request, rows)

  @tf.function(autograph=False, jit_compile=True)
  def sample(batch: decoding.Batch) -> tf.Tensor:
    backend = int8_backend.Int8Backend if is_int8 else xla_backend.XlaBackend
    return decoding.decode(backend(model), allocation, True, batch)

  batch = tf.nest.map_structure(tf.convert_to_tensor, batch)
  return Program(sample, [batch], batch_size)


def write_export(path: Path, name: str, batch_size: int, root: Path) -> None:
  """Writes the StableHLO export of preset `name`, without its float weights."""
  synthetic.write_zero_generator(root, name)
  source = model_directory.ModelDirectory(root)
  stablehlo.export_stablehlo(source, path, _DTYPE, [batch_size])
  specs = json.loads((path / 'export.json').read_text())['weights']['generator']
  with np.load(path / 'generator.npz') as archive:
    integers = {
      key: archive[key] for key in specs if 'float' not in specs[key]['dtype']
    }
  np.savez(path / 'generator.npz', **integers)


def build_decoder(name: str, batch_size: int) -> Program:
  """Returns the tokenizer's decoder of the preset `name`."""
  config = presets.GENERATORS[name].generator
  with _unfilled_inference_scope():
    decoder = tokenizer.Decoder(
      models.Tokenizer(image_size=16 * config.grid_size, bits=config.bits)
    )
  shape = batch_size, config.grid_size**2, config.bits
  bits = np.random.default_rng(0).integers(0, 2, shape, np.uint8)
  decode = tf.function(
    lambda bits: xla_backend.scan_vit_blocks(decoder).decode(bits),
    autograph=False,
    jit_compile=True,
  )
  return Program(decode, [tf.constant(bits)], batch_size)


def build_attention_check(name: str, batch_size: int) -> Program:
  """Returns the relative errors of cuDNN's attention against float32 matmuls.

  They are those of the output and of the gradients of q, k and v: four with a
  causal mask, then four without.
  """
  config = presets.GENERATORS[name].generator
  length = config.num_class_tokens + config.num_tokens
  head_size = config.width // config.num_heads
  shape = batch_size, config.num_heads, length, head_size

  def attend_in_float32(q: Any, k: Any, v: Any, is_causal: bool) -> tf.Tensor:
    q, k, v = (tf.cast(x, tf.float32) for x in (q, k, v))
    scores = tf.matmul(q, k, transpose_b=True) * head_size**-0.5
    if is_causal:
      scores += np.triu(np.full([length, length], -1e30, np.float32), 1)
    return tf.cast(tf.nn.softmax(scores) @ v, _DTYPE)

  def differentiate(attend: Callable, inputs: Any, is_causal: bool) -> Any:
    *operands, output_gradient = inputs
    with tf.GradientTape() as tape:
      tape.watch(operands)
      output = attend(*operands, is_causal)
    gradients = tape.gradient(output, operands, output_gradient)
    return [tf.cast(x, tf.float32) for x in (output, *gradients)]

  @tf.function(autograph=False, jit_compile=True)
  def compare(*inputs: tf.Tensor) -> tf.Tensor:
    inputs = [tf.cast(x / tf.math.reduce_std(x), _DTYPE) for x in inputs]
    errors = []
    for is_causal in True, False:
      expected = differentiate(attend_in_float32, inputs, is_causal)
      actual = differentiate(
        cudnn_attention.compute_attention, inputs, is_causal
      )
      for x, y in zip(actual, expected, strict=True):
        errors.append(tf.norm(x - y) / tf.norm(y))
    return tf.stack(errors)

  return Program(compare, [tf.zeros(shape) for _ in range(4)], batch_size)


def build_training_step(
  name: str, batch_size: int, root: Path, overrides: Sequence[str]
) -> Program:
  """Returns a step with its update, which yields the loss and gradient norm."""
  with tf.variable_creator_scope(_create_unfilled):
    trainer = synthetic.build_trainer(root, name, batch_size, _DTYPE, overrides)
  task = trainer.task
  objective = task.get_objective_name(trainer.config.trainer.train_steps - 2)
  batch = next(iter(task.build_inputs(task.task_config.train_data)))

  @tf.function(autograph=False, jit_compile=True)
  def step(batch: Any) -> tf.Tensor:
    logs = trainer.strategy.run(task.step, (batch, (), objective))
    return tf.stack([logs['loss'], logs['gradient_norm']])

  print(*task.plan.describe(), sep='\n')
  optimizer_state = [
    variable
    for key, variable in task.step.get_state().items()
    if key.startswith('optimizers/')
  ]
  batch_size = task.plan.size * task.plan.count
  return Program(step, [batch], batch_size, optimizer_state)


def write_spec(spec: str, args: argparse.Namespace, root: Path) -> Path:
  """Writes the program `spec` to `args.output`, with `root` for its inputs."""
  work, name, size, *kernels = spec.split(':')
  batch_size, kernel = int(size), kernels[0] if kernels else 'matmul'
  overrides = [argument for argument in args.programs if '=' in argument]
  options = [re.sub(r'^[\w.]*\.', '', override) for override in overrides]
  path = args.output / re.sub(r'\W', '-', '-'.join([spec, *options]))
  metadata = {
    'work': work,
    'model': 'decoder' if work == 'decode' else name,
    'variant': ' '.join([_DTYPE, *kernels, *options]),
  }
  if work == 'export':
    write_export(path, name, batch_size, root)
    metadata |= {'work': 'sample', 'variant': f'{_DTYPE} export'}
    metadata['batch_size'] = batch_size
  elif work == 'train':
    overrides.insert(0, f'runtime.attention_kernel={kernel}')
    program = build_training_step(name, batch_size, root, overrides)
    metadata |= write_program(path, program)
  elif work == 'sample':
    program = build_sampler(name, batch_size, is_int8=kernel == 'int8')
    metadata |= write_program(path, program)
  else:
    builders = {'decode': build_decoder, 'attention': build_attention_check}
    with attention.kernel_scope(kernel):
      metadata |= write_program(path, builders[work](name, batch_size))
  path.with_suffix('.json').write_text(json.dumps(metadata))
  return path


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  add = parser.add_argument
  add('programs', nargs='*', metavar='WORK:MODEL:BATCH[:cudnn|:int8]')
  add('--output', required=True, type=Path)
  add('--memory', type=float, default=80, help='in GB')
  args = parser.parse_args()
  args.output.mkdir(parents=True, exist_ok=True)
  specs = [argument for argument in args.programs if '=' not in argument]
  gpu = hardware.Device('GPU', args.memory * 1e9, True, True)
  for spec in specs or _DEFAULT_PROGRAMS:
    with (
      mock.patch.object(hardware, 'get_device', lambda: gpu),
      tempfile.TemporaryDirectory() as root,
    ):
      print(f'Wrote {write_spec(spec, args, Path(root))}', flush=True)


if __name__ == '__main__':
  main()
