"""The memory plan of a run."""

import functools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from official.core import task_factory

from official_bar import BarError, registry_imports  # noqa: F401
from official_bar.cli.main import main
from official_bar.configs import settings
from official_bar.tasks import memory_planner
from official_bar.utils import hardware
from tests import fixtures
from tests.training import runs


def make_gpu(gigabytes):
  return fixtures.H100._replace(memory=gigabytes * 1e9)


@functools.cache
def resolve(name, *overrides):
  return settings.resolve(name, overrides=overrides)


@functools.cache
def get_footprint(name):
  return task_factory.get_task(resolve(name).task).footprint()


def select_plan(name, device, *overrides, replicas=1):
  config = resolve(name, *overrides)
  return memory_planner.select_plan(
    config, get_footprint(name), replicas, device
  )


@pytest.mark.slow
@given(
  st.sampled_from(['bar_b_patch4', 'bar_l', 'bar_fsq_16bits']),
  st.integers(40, 200),
  st.sampled_from([1, 2, 8]),
)
def test_plan_fits_and_keeps_global_batch(name, gigabytes, replicas):
  plan = select_plan(name, make_gpu(gigabytes), replicas=replicas)

  assert plan.total <= 0.85 * gigabytes * 1e9
  total = resolve(name).task.train_data.global_batch_size
  assert replicas * plan.count * plan.size == total
  assert plan.size % get_footprint(name).batch_multiple == 0


def test_remat_is_selected_only_if_device_would_be_idle():
  assert not select_plan('bar_l', make_gpu(80)).remat
  assert select_plan('bar_l', make_gpu(24)).remat


@pytest.mark.parametrize('gigabytes', [5, 14, 21, 23, 40, 80])
@pytest.mark.parametrize(
  'name',
  [pytest.param('bar_b_patch4', marks=pytest.mark.slow), 'bar_b', 'bar_l'],
)
def test_plan_fits_real_gpu_or_is_rejected_with_advice(name, gigabytes):
  plan = select_plan(name, make_gpu(gigabytes))
  min_gigabytes = 23 if name == 'bar_l' else 14

  if gigabytes < min_gigabytes:
    with pytest.raises(BarError, match=r'task\.rank for LoRA'):
      plan.check_fits_in_memory()
  else:
    plan.check_fits_in_memory()
    assert plan.total <= 1e9 * gigabytes
    assert bool(plan.collect_warnings()) == (plan.size < 4)


def test_explicit_batch_size_and_remat_override_plan():
  size, remat = 'trainer.per_device_batch_size=64', 'task.remat='

  assert select_plan('bar_l', make_gpu(80), size).size == 64
  assert select_plan('bar_l', make_gpu(80), size).remat
  assert not select_plan('bar_l', make_gpu(80), size, remat + 'false').remat
  assert select_plan('bar_b', make_gpu(80), remat + 'true').remat


def test_oversized_state_is_rejected_with_advice():
  with pytest.raises(BarError, match=r'18\.\d GB .* with 16 GB.*task\.frozen'):
    select_plan('bar_l', make_gpu(16)).check_fits_in_memory()

  frozen = 'task.frozen=[backbone/block_1, backbone/block_2]'
  select_plan('bar_l', make_gpu(16), frozen).check_fits_in_memory()


def test_dry_run_counts_data(generator, capsys):
  assert main(['train', *generator, '--dry_run']) == 0

  printed = capsys.readouterr().out
  held_out = int(re.search(r'(\d+) held out', printed)[1])
  assert '21 images in 3 classes' in printed
  assert f'over {21 - held_out} examples' in printed


@pytest.mark.slow
def test_resume_on_larger_gpu_is_exact(
  generator, tmp_path, monkeypatch, capsys
):
  arguments = [*generator, runs.EMA, 'runtime.enable_xla=null']
  arguments += ['trainer.checkpoint_interval=3']
  config = settings.resolve('bar_demo', overrides=arguments[1:])
  full_plan = task_factory.get_task(config.task).plan
  small_gpu = make_gpu((full_plan.state + full_plan.activations / 10) / 0.85e9)
  monkeypatch.setattr(hardware, 'get_device', lambda: small_gpu)
  runs.train(tmp_path, *arguments)
  expected = runs.read_state(tmp_path)
  (tmp_path / 'ckpt-6.index').unlink()

  monkeypatch.setattr(hardware, 'get_device', lambda: make_gpu(80))
  runs.train(tmp_path, *arguments)

  runs.assert_states_equal(runs.read_state(tmp_path), expected)
  lines = [x for x in capsys.readouterr().err.splitlines() if 'batches ×' in x]
  assert lines[0] == lines[1] and '× 8,' not in lines[0]
