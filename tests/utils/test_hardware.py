import math
from pathlib import Path

import pytest
import tensorflow as tf

from official_bar import BarError
from official_bar.utils import hardware


@pytest.mark.parametrize(
  ('capabilities', 'expected', 'expected_without_float16'),
  [
    ([(6, 1)], 'float32', 'float32'),
    ([(7, 0)], 'float16', 'float32'),
    ([(8, 9)], 'bfloat16', 'bfloat16'),
    ([(9, 0), (7, 5)], 'float16', 'float32'),
  ],
)
def test_fastest_dtype_follows_the_least_capable_gpu(
  install_gpus, capabilities, expected, expected_without_float16
):
  install_gpus(*capabilities)

  device = hardware.get_device()

  assert device.get_fastest_dtype(allow_float16=True) == expected
  assert device.get_fastest_dtype() == expected_without_float16


def test_get_device_enables_growth_and_rounds_memory_down(install_gpus, caplog):
  growth = install_gpus((8, 9), (8, 9), available=21.9e9)

  assert hardware.get_device().memory == 21.75e9
  assert growth == {'GPU:0': True, 'GPU:1': True}
  assert not caplog.messages


@pytest.mark.parametrize('capability', [(10, 0), (12, 0)])
def test_get_device_rejects_a_gpu_without_kernels(install_gpus, capability):
  install_gpus((8, 9), capability)

  with pytest.raises(BarError, match=r'no kernels .*CUDA_VISIBLE') as caught:
    hardware.get_device()

  assert '\n' not in str(caught.value)


def test_get_device_accepts_a_build_for_a_new_gpu(install_gpus, monkeypatch):
  install_gpus((12, 0))
  build = {'cuda_compute_capabilities': ['sm_89', 'compute_120']}
  monkeypatch.setattr(tf.sysconfig, 'get_build_info', lambda: build)

  assert hardware.get_device().kind == 'GPU'


def test_get_device_warns_once_without_cuda_libraries(install_gpus, caplog):
  install_gpus((8, 9), has_cuda=False)

  assert hardware.get_device().kind == hardware.get_device().kind == 'CPU'

  [message] = caplog.messages
  assert 'cannot use the Test GPU' in message and '[gpu]' in message


def test_get_device_is_silent_when_gpus_are_hidden(
  install_gpus, monkeypatch, caplog
):
  install_gpus((8, 9), has_cuda=False)
  monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')

  assert hardware.get_device().kind == 'CPU' and not caplog.messages


def test_get_device_names_the_process_that_holds_memory(install_gpus, caplog):
  processes = '41, 200\n42, 19000\n43, [N/A]'
  install_gpus((8, 9), available=3e9, processes=processes)
  assert hardware.get_device().memory == 3e9
  assert 'Process 42 holds 19.9 GB' in caplog.text

  install_gpus((8, 9), available=1e8, processes=processes)
  with pytest.raises(BarError, match=r'Process 42 .*CUDA_VISIBLE_DEVICES'):
    hardware.get_device()


def test_cpu_memory_is_limited_by_the_container(monkeypatch):
  assert 1000 < hardware.get_cpu_device().memory < math.inf

  monkeypatch.setattr(Path, 'read_text', lambda _: '1000\n')

  assert hardware.get_cpu_device().memory == 1000
