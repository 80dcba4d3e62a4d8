"""Makes TensorFlow and `nvidia-smi` report GPUs that are not there."""

import os
import types

import pytest
import tensorflow as tf

from official_bar.utils import hardware


def _clear_caches():
  hardware.configure_gpus.cache_clear()
  hardware._measure_gpu_memory.cache_clear()


@pytest.fixture
def install_gpus(monkeypatch, tmp_path):
  """Returns a function that installs GPUs, and returns their growth flags."""

  def install(*capabilities, available=23.1e9, has_cuda=True, processes=''):
    gpus = [f'GPU:{index}' for index in range(len(capabilities))] * has_cuda
    script = tmp_path / 'nvidia-smi'
    script.write_text(
      '#!/bin/sh\ncase $1 in\n'
      '--query-gpu=*) echo "Test GPU, 580.1, 24564";;\n'
      f'*) echo "{processes}";;\nesac\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv('PATH', str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv('CUDA_VISIBLE_DEVICES', raising=False)
    growth = {}
    functions = {
      'list_physical_devices': lambda kind: gpus,
      'get_visible_devices': lambda kind: gpus,
    }
    experimental = types.SimpleNamespace(
      set_memory_growth=growth.__setitem__,
      get_device_details=lambda gpu: {
        'compute_capability': capabilities[gpus.index(gpu)],
        'device_name': 'Test GPU',
      },
    )
    for name, value in {**functions, 'experimental': experimental}.items():
      monkeypatch.setattr(tf.config, name, value)
    monkeypatch.setattr(hardware, '_get_allocator_limit', lambda: available)
    _clear_caches()
    return growth

  yield install
  _clear_caches()
