from importlib import metadata

import numpy as np
import pytest

from official_bar.cli.main import main
from official_bar.diagnostics import doctor

RESULTS = {
  'loss': np.array(0.7),
  'update': np.arange(4.0),
  'sampled_bits': np.array([[0, 1, 1, 0]], np.uint8),
  'encoded_bits': np.array([1, 1, 0, 0], np.uint8),
  'pixels': np.array([0, 100, 200, 255], np.uint8),
}


@pytest.fixture
def run_doctor(monkeypatch, capsys):
  """Returns a function that runs the command, with `changes` in float16."""

  def run(*arguments, **changes):
    def run_workload(check, timeout):
      return RESULTS | changes if check.dtype == 'float16' else RESULTS

    monkeypatch.setattr(doctor, 'run_workload', run_workload)
    return main(['doctor', *arguments]), capsys.readouterr().out

  return run


def test_doctor_checks_each_dtype_and_all_gpus(install_gpus, run_doctor):
  install_gpus((8, 9), (7, 5))

  status, report = run_doctor()

  lines = [line for line in report.splitlines() if line.startswith('ok')]
  names = [line[2:].partition(':')[0].strip() for line in lines]
  assert names == ['GPU, float32', 'GPU, float16', '2 GPUs, float16']
  assert status == 0 and 'Driver 580.1: Test GPU' in report


@pytest.mark.parametrize(
  ('key', 'value'),
  [
    ('loss', np.array(np.nan)),
    ('update', np.zeros(4)),
    ('sampled_bits', np.array([[0, 1, 1, 0]] * 7 + [[0, 0, 0, 0]])),
    ('encoded_bits', np.zeros(4, np.uint8)),
    ('pixels', np.zeros(4, np.uint8)),
  ],
)
def test_doctor_fails_on_a_wrong_result(install_gpus, run_doctor, key, value):
  install_gpus((8, 9))

  status, report = run_doctor(**{key: value})

  name = key.replace('_', ' ')
  assert f'FAIL  GPU, float16: differs from the CPU in {name} by' in report
  assert status == 1 and report.count('FAIL') == 1


@pytest.mark.parametrize(
  ('capability', 'has_cuda', 'message'),
  [
    ((8, 9), False, "pip install 'official_bar[gpu]'"),
    ((12, 0), True, 'has no kernels for the Test GPU'),
    ((7, 0), True, "pip install 'nvidia-cudnn-cu12<9.11'"),
  ],
)
def test_doctor_fails_on_an_unusable_gpu(
  install_gpus,
  run_doctor,
  monkeypatch,
  capability,
  has_cuda,
  message,
):
  install_gpus(capability, has_cuda=has_cuda)
  monkeypatch.setattr(metadata, 'version', lambda _: '9.30.0')

  status, report = run_doctor()

  assert status == 1 and message in report


def test_doctor_checks_cudnn_attention_on_request(install_gpus, run_doctor):
  install_gpus((8, 0))
  assert 'ok    GPU, cuDNN attention' in run_doctor('--cudnn_attention')[1]

  install_gpus((7, 5))
  assert run_doctor('--cudnn_attention')[0] == 1


def test_run_workload_reports_a_timeout():
  with pytest.raises(doctor.BarError, match='did not finish in 0 s'):
    doctor.run_workload(doctor.Check('CPU', 'float32'), timeout=0.01)


def test_describe_failure_quotes_the_log_and_suggests_a_fix():
  text = doctor.describe_failure(-6, 'F0000 libdevice not found at ./\n')

  assert 'status -6. XLA cannot find libdevice' in text and 'F0000' in text


@pytest.mark.slow
def test_doctor_passes_on_this_machine(capsys):
  assert main(['doctor']) == 0

  assert capsys.readouterr().out.count('\nok ') >= 2
