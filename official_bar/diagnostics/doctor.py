"""Runs a workload on each device configuration, and compares with the CPU.

Each configuration has its own process, since TensorFlow cannot reconfigure its
devices, and since a faulty driver can crash or hang a process.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from official_bar.diagnostics import environment
from official_bar.utils import hardware
from official_bar.utils.errors import BarError

Results = Mapping[str, np.ndarray]

# The maximum difference from the CPU, in float32 and in 16 bits. On a CPU,
# bfloat16 changes the update by 0.02, and wrong attention scores by 0.3.
_TOLERANCES = {
  'loss': (0.005, 0.02),
  'update': (0.05, 0.15),
  'sampled bits': (0.02, 0.1),
  'encoded bits': (0.01, 0.01),
  'pixels': (0.004, 0.02),
}
_BYTES_PER_PROCESS = 3e9
_GPU_FIX = (
  "Reinstall with pip install 'official_bar[gpu]' in a new environment, and "
  'update the NVIDIA driver.'
)
# Words in a failed process's log, and the fix for each.
_FIXES = {
  'ptxas': 'XLA cannot find the CUDA compiler. ' + _GPU_FIX,
  'libdevice': 'XLA cannot find libdevice. ' + _GPU_FIX,
  'out of memory': 'Stop the other processes on the GPU.',
  'nccl': (
    'The GPUs cannot communicate. Try NCCL_P2P_DISABLE=1 and, in a container, '
    'a larger /dev/shm.'
  ),
  'dnn': 'cuDNN failed. Remove other versions from LD_LIBRARY_PATH. '
  + _GPU_FIX,
}


class Check(NamedTuple):
  """A configuration to compare with the reference.

  Attributes:
    name: Its label in the report.
    dtype: The dtype of matmuls.
    overrides: `KEY=VALUE` overrides that select the devices.
    uses_gpus: Whether its process sees the GPUs.
  """

  name: str
  dtype: str
  overrides: tuple[str, ...] = ()
  uses_gpus: bool = False


def list_checks(
  system: environment.Environment, cudnn_attention: bool
) -> list[Check]:
  """Returns the checks for the GPUs of `system`, or else for its CPU."""
  gpu, gpu_count = system.gpu, system.gpu_count
  if cudnn_attention and not (gpu and gpu.has_bfloat16):
    raise BarError('--cudnn_attention needs compute capability 8.0 or more.')
  if not gpu:
    return [
      Check('CPU, float32, XLA', 'float32', ('runtime.enable_xla=true',)),
      Check('CPU, bfloat16', 'bfloat16', ('runtime.enable_xla=false',)),
    ]
  dtypes = ['float32']
  dtypes += ['bfloat16'] * gpu.has_bfloat16 + ['float16'] * gpu.has_float16
  checks = [
    Check(f'GPU, {dtype}', dtype, ('runtime.num_gpus=1',), True)
    for dtype in dtypes
  ]
  if gpu_count > 1:
    dtype = gpu.get_fastest_dtype(allow_float16=True)
    checks.append(Check(f'{gpu_count} GPUs, {dtype}', dtype, (), True))
  if cudnn_attention:
    overrides = 'runtime.num_gpus=1', 'runtime.attention_kernel=cudnn'
    checks.append(Check('GPU, cuDNN attention', 'bfloat16', overrides, True))
  return checks


def compute_differences(actual: Results, expected: Results) -> dict[str, float]:
  """Returns how far the results `actual` are from `expected`; 0 is equal."""

  def compute_relative_error(name: str) -> float:
    error = np.linalg.norm(actual[name] - expected[name])
    return float(error / np.linalg.norm(expected[name]))

  def compute_mean_error(x: np.ndarray, y: np.ndarray) -> float:
    return float(np.abs(x.astype(float) - y).mean())

  return {
    'loss': compute_relative_error('loss'),
    'update': compute_relative_error('update'),
    # There is a result for each device, and the worst counts.
    'sampled bits': max(
      compute_mean_error(bits, expected['sampled_bits'][0])
      for bits in actual['sampled_bits']
    ),
    'encoded bits': compute_mean_error(
      actual['encoded_bits'], expected['encoded_bits']
    ),
    'pixels': compute_mean_error(actual['pixels'], expected['pixels']) / 255,
  }


def compare_results(check: Check, actual: Results, expected: Results) -> str:
  """Returns the differences as text, or raises if one exceeds its tolerance."""
  differences = compute_differences(actual, expected)
  limits = {
    name: tolerances[check.dtype != 'float32']
    for name, tolerances in _TOLERANCES.items()
  }
  # NaN fails too.
  if failed := [n for n in differences if not differences[n] <= limits[n]]:
    details = ', '.join(
      f'{name} by {differences[name]:.1%} (at most {limits[name]:.1%})'
      for name in failed
    )
    fix = f' {_GPU_FIX}' if check.uses_gpus else ''
    raise BarError(
      f'differs from the CPU in {details}. Do not train or sample with this '
      f'configuration.{fix}'
    )
  return ', '.join(f'{name} {value:.1%}' for name, value in differences.items())


def run_workload(check: Check, timeout: float) -> Results:
  """Returns the results of `check` from a new process, or raises."""
  variables = {**os.environ, 'TF_CPP_MIN_LOG_LEVEL': '1'}
  if not check.uses_gpus:
    variables['CUDA_VISIBLE_DEVICES'] = ''
  with tempfile.TemporaryDirectory() as directory:
    variables['XDG_CACHE_HOME'] = str(Path(directory, 'cache'))
    command = [sys.executable, '-m', 'official_bar.diagnostics.workload']
    try:
      process = subprocess.run(
        [*command, directory, check.dtype, *check.overrides],
        env=variables,
        capture_output=True,
        text=True,
        errors='replace',
        timeout=timeout,
      )
    except subprocess.TimeoutExpired:
      raise BarError(
        f'did not finish in {timeout:.0f} s. On a busy machine, raise '
        '--timeout. On several GPUs, try NCCL_P2P_DISABLE=1.'
      ) from None
    if process.returncode:
      raise BarError(describe_failure(process.returncode, process.stderr))
    with np.load(Path(directory, 'results.npz')) as results:
      return dict(results)


def describe_failure(exit_status: int, log: str) -> str:
  """Returns the end of a failed process's `log`, and a fix if one is known."""
  lines = [line for line in log.splitlines() if line.strip()][-8:]
  text = '\n'.join(lines).lower()
  fixes = [fix for word, fix in _FIXES.items() if word in text]
  fix = fixes[0] if fixes else 'Please report this output as a bug.'
  excerpt = ''.join(f'\n    {line[:300]}' for line in lines)
  return f'exited with status {exit_status}. {fix}{excerpt}'


def run_checks(timeout: float, cudnn_attention: bool = False) -> int:
  """Prints the report, and returns the number of failed checks.

  Args:
    timeout: The seconds after which a configuration's process is ended.
    cudnn_attention: Whether to check training with fused attention too.
  """
  system = environment.inspect_environment()
  print(*system.lines, sep='\n')
  print()
  for problem in system.problems:
    print(f'FAIL  {problem}')
  failure_count = len(system.problems)

  reference = Check('CPU, float32', 'float32', ('runtime.enable_xla=false',))
  checks = list_checks(system, cudnn_attention)
  print(f'Differences from {reference.name}:', flush=True)
  max_processes = hardware.get_cpu_device().memory // _BYTES_PER_PROCESS
  with ThreadPoolExecutor(int(max(1, max_processes))) as pool:
    futures = {
      check: pool.submit(run_workload, check, timeout)
      for check in (reference, *checks)
    }
    try:
      expected = futures[reference].result()
    except BarError as error:
      print(f'FAIL  {reference.name}: {error}')
      return failure_count + 1
    for check in checks:
      try:
        summary = compare_results(check, futures[check].result(), expected)
        print(f'ok    {check.name}: {summary}', flush=True)
      except BarError as error:
        failure_count += 1
        print(f'FAIL  {check.name}: {error}', flush=True)
  return failure_count
