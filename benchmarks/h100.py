"""Compiles the programs of `benchmarks.stablehlo` for an H100, with no GPU.

    python -match benchmarks.h100 [--top=15] programs/*.xz

It needs only `pip install 'jax[cuda13]==0.11.2'`, under Python 3.12. The memory
is the compiler's own buffer assignment. The time is an estimate: each kernel
costs the larger of its bytes, its arithmetic and a launch.
"""

import argparse
import collections
import lzma
import math
import os
import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

BYTES_PER_SECOND, FLOPS, LAUNCH_SECONDS = 2.7e12, 600e12, 2.5e-6
# The only loops whose length depends on the inputs go over groups of classes.
# They take this many iterations when all classes are distinct.
_CLASS_GROUP_COUNT = 4
_ITEM_SIZES = {
  'pred': 1,
  's8': 1,
  'u8': 1,
  'bf16': 2,
  'f16': 2,
  's16': 2,
  'u16': 2,
  'f32': 4,
  's32': 4,
  'u32': 4,
  'f64': 8,
  's64': 8,
  'u64': 8,
}
_SHAPE_PATTERN = re.compile(rf'\b({"|".join(_ITEM_SIZES)})\[([\d,]*)\]')
_KERNEL_OPS = 'fusion', 'custom-call', 'copy', 'sort'
_PARTIAL_READ_OPS = 'slice', 'dynamic-slice', 'gather'
_PARTIAL_WRITE_OPS = {
  'dynamic-update-slice': 1,
  'scatter': 2,
}  # The update's index.
_H100_TARGET_CONFIG = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32
  threads_per_core_limit: 2048
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  memory_bandwidth: 3352320000000 device_memory_size: 84942979072
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "13.0.0" dnn_version: "9.10.0"
  compile_time_toolkit_version: "13.0.0" cub_version: "3.1.2"
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""


class Op(NamedTuple):
  type: str
  kind: str
  operands: list[str]
  attributes: str


Computation = dict[str, Op]


def compile_for_h100(text: str) -> Any:
  os.environ.update(JAX_PLATFORMS='cpu', JAX_SKIP_CUDA_CONSTRAINTS_CHECK='1')
  from jax._src import compiler
  from jax._src.interpreters import mlir
  from jax._src.lib import xla_client
  from jax._src.lib.mlir import ir
  from jax.experimental import topologies

  [device] = topologies.get_topology_desc(
    platform='cuda', target_config=_H100_TARGET_CONFIG, topology='1x1x1'
  ).devices
  with mlir.make_ir_context():
    return device.client.compile(
      ir.Module.parse(text),
      xla_client.DeviceList((device,)),
      compiler.get_compile_options(1, 1),
    )


def parse_hlo(hlo: str) -> dict[str, Computation]:
  computations: dict[str, Computation] = {}
  for line in hlo.splitlines():
    if match := re.match(r'(?:ENTRY )?%(\S+) \(.*\{$', line):
      computation = computations[match[1]] = {}
    elif match := re.match(
      r'\s+(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)', line
    ):
      operands = re.findall(r'%([\w.-]+)', match[4]) or [match[4]]
      computation[match[1]] = Op(match[2], match[3], operands, match[5])
  return computations


def get_dimensions(hlo_type: str) -> list[int]:
  return [int(n) for n in _SHAPE_PATTERN.search(hlo_type)[2].split(',') if n]


def count_bytes(hlo_type: str) -> int:
  return sum(
    _ITEM_SIZES[match[1]] * math.prod(get_dimensions(match[0]))
    for match in _SHAPE_PATTERN.finditer(hlo_type)
  )


def count_bytes_read(name: str, computation: Computation) -> int:
  """Returns how much of a fusion's parameter its users read."""
  full_bytes, total = count_bytes(computation[name].type), 0
  for user, op in computation.items():
    if name not in op.operands:
      continue
    is_source = op.operands[0] == name
    if op.kind in ('bitcast', 'convert'):
      total += (
        count_bytes_read(user, computation) * full_bytes // count_bytes(op.type)
      )
    elif is_source and op.kind in _PARTIAL_READ_OPS:
      total += count_bytes_read(user, computation)
    elif not (is_source and op.kind in _PARTIAL_WRITE_OPS):
      return full_bytes
  return min(total, full_bytes) if name != list(computation)[-1] else full_bytes


def estimate_kernel_cost(
  op: Op, computation: Computation, computations: dict[str, Computation]
) -> tuple[int, int]:
  """Returns the bytes that a kernel moves, and its matmul FLOPs."""
  if op.kind != 'fusion':
    read_bytes = sum(
      count_bytes(computation[x].type) for x in op.operands if x in computation
    )
    flops = 0
    if match := re.search(
      r'"lhs_contracting_dimensions":\["(\d)"', op.attributes
    ):
      contracted_size = get_dimensions(computation[op.operands[0]].type)[
        int(match[1])
      ]
      flops = 2 * math.prod(get_dimensions(op.type)) * contracted_size
    return read_bytes + count_bytes(op.type), flops
  inner = computations[re.search(r'calls=%([\w.-]+)', op.attributes)[1]]
  byte_count, flops = count_bytes(op.type), 0
  for name, inner_op in inner.items():
    if inner_op.kind == 'parameter':
      byte_count += count_bytes_read(name, inner)
    elif inner_op.kind in _PARTIAL_WRITE_OPS and count_bytes(
      inner_op.type
    ) <= count_bytes(op.type):
      update = inner[inner_op.operands[_PARTIAL_WRITE_OPS[inner_op.kind]]]
      byte_count += count_bytes(update.type) - count_bytes(inner_op.type)
    elif inner_op.kind == 'dot':
      axes = re.search(
        r'lhs_contracting_dims=\{([\d,]*)\}', inner_op.attributes
      )[1]
      lhs_shape = get_dimensions(inner[inner_op.operands[0]].type)
      contracted_size = math.prod(
        lhs_shape[int(axis)] for axis in axes.split(',') if axis
      )
      flops += 2 * math.prod(get_dimensions(inner_op.type)) * contracted_size
  return max(byte_count, 0), flops


def iterate_kernels(
  computations: dict[str, Computation], name: str, run_count: float = 1
) -> Iterator:
  """Yields each kernel's label, seconds, bytes, FLOPs and launches.

  A loop counts for each iteration, and the branches of a switch share its runs
  equally.
  """
  computation = computations[name]
  for op_name, op in computation.items():
    if op.kind in _KERNEL_OPS:
      byte_count, flops = estimate_kernel_cost(op, computation, computations)
      seconds = max(
        byte_count / BYTES_PER_SECOND, flops / FLOPS, LAUNCH_SECONDS
      )
      label = (
        re.sub(r'\.\d+', '', op_name) + ' ' + _SHAPE_PATTERN.search(op.type)[0]
      )
      yield label, *(run_count * x for x in (seconds, byte_count, flops, 1))
    elif op.kind == 'while':
      inner = re.search(r'body=%([\w.-]+)', op.attributes)[1]
      trip_count = re.search(r'"known_trip_count":\{"n":"(\d+)"', op.attributes)
      iterations = int(trip_count[1]) if trip_count else _CLASS_GROUP_COUNT
      yield from iterate_kernels(computations, inner, run_count * iterations)
    elif op.kind == 'conditional':
      names = [
        n for n in re.findall(r'%([\w.-]+)', op.attributes) if n in computations
      ]
      # A nearly empty branch, as for a skipped update, is rare.
      names = [
        n for n in names if len(list(iterate_kernels(computations, n))) > 10
      ] or names
      for inner in names:
        yield from iterate_kernels(computations, inner, run_count / len(names))
    elif op.kind == 'call':
      inner = re.search(r'to_apply=%([\w.-]+)', op.attributes)[1]
      yield from iterate_kernels(computations, inner, run_count)


def print_report(hlo: str, top: int) -> None:
  """Prints the program's cost, and its costliest kinds of kernel."""
  totals = collections.defaultdict(lambda: [0.0] * 4)
  entry = re.search(r'^ENTRY %(\S+)', hlo, re.MULTILINE)[1]
  for label, *costs in iterate_kernels(parse_hlo(hlo), entry):
    totals[label] = [a + b for a, b in zip(totals[label], costs, strict=True)]
  seconds, byte_count, flops, count = map(
    sum, zip(*totals.values(), strict=True)
  )
  print(
    f'  {count:.0f} kernels, {byte_count / 1e9:.1f} GB, '
    f'{flops / 1e12:.2f} TFLOP, about {seconds * 1e3:.1f} ms'
  )
  for label in sorted(totals, key=totals.get, reverse=True)[:top]:
    print(
      f'  {totals[label][0] * 1e3:9.2f} ms {totals[label][3]:6.0f} x {label}'
    )


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('programs', nargs='+')
  parser.add_argument('--top', type=int, default=15)
  args = parser.parse_args()
  for path in args.programs:
    with lzma.open(path, 'rt') as file:
      text = file.read()
    start_time = time.process_time()
    executable = compile_for_h100(text)
    seconds = time.process_time() - start_time
    stats = executable.get_compiled_memory_stats()
    print(
      f'{path}: arguments {stats.argument_size_in_bytes / 1e9:.1f} GB, '
      f'temporaries {stats.temp_size_in_bytes / 1e9:.2f} GB, '
      f'compiled in {seconds:.0f} CPU s'
    )
    print_report(executable.hlo_modules()[0].to_string(), args.top)


if __name__ == '__main__':
  main()
