"""Signals, kills, full disks and corrupt files, with real processes."""

import os
import random
import resource
import shutil
import signal
import socket
import time

import psutil
import pytest

import official_bar
from tests.training import runs


@pytest.mark.slow
def test_sigterm_saves_and_second_job_is_rejected(generator, tmp_path, capsys):
  arguments = [*generator, runs.EMA, runs.FOREVER]
  process = runs.start_process(tmp_path / 'a', *arguments)
  runs.wait_until(lambda: runs.has_logged(tmp_path / 'a', 'step 2:'), process)
  process.send_signal(signal.SIGTERM)
  process.send_signal(signal.SIGSTOP)
  runs.train(tmp_path / 'a', *arguments, status=1)
  process.send_signal(signal.SIGCONT)
  status, stderr = runs.wait_for_exit(process)

  assert 'Another job is using' in capsys.readouterr().err
  [step] = runs.list_checkpoint_steps(tmp_path / 'a')
  assert status == 128 + signal.SIGTERM
  assert f'saved at step {step}' in stderr
  assert 'Traceback' not in stderr and 'WARNING' not in stderr
  assert official_bar.load(tmp_path / 'a').class_names
  for name in 'ab':
    runs.train(
      tmp_path / name, *arguments, f'trainer.early_stop_steps={step + 3}'
    )
  runs.assert_states_equal(*(runs.read_state(tmp_path / name) for name in 'ab'))


def test_resume_after_kill_matches_uninterrupted_run(
  tokenizer, tmp_path, capsys
):
  arguments = [*tokenizer, runs.FOREVER]
  process = runs.start_process(
    tmp_path / 'a', *arguments, 'trainer.checkpoint_minutes=1e-4'
  )
  runs.wait_until(
    lambda: len(runs.list_checkpoint_steps(tmp_path / 'a')) > 2, process
  )
  process.kill()
  runs.wait_for_exit(process)
  step = runs.list_checkpoint_steps(tmp_path / 'a')[-1]

  for name in 'ab':
    runs.train(
      tmp_path / name, *arguments, f'trainer.early_stop_steps={step + 3}'
    )

  assert (
    f'Resuming from the checkpoint of step {step}' in capsys.readouterr().err
  )
  runs.assert_states_equal(
    runs.read_state(tmp_path / 'a'), runs.read_state(tmp_path / 'b')
  )
  assert not list((tmp_path / 'a').glob('*temp*'))


@pytest.mark.slow
def test_full_disk_keeps_the_last_checkpoint(generator, finished, tmp_path):
  shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
  (tmp_path / 'ckpt-6.index').unlink()
  max_bytes = next(tmp_path.glob('ckpt-4.data*')).stat().st_size // 2

  def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))

  process = runs.start_process(
    tmp_path, *generator, runs.EMA, preexec_fn=limit_file_size
  )
  status, stderr = runs.wait_for_exit(process)
  assert status == 1
  assert (
    'disk full' in stderr
    and 'from step 4' in stderr
    and 'Traceback' not in stderr
  )

  runs.train(tmp_path, *generator, runs.EMA)
  runs.assert_states_equal(runs.read_state(tmp_path), runs.read_state(finished))


def flip_a_bit(path):
  content = bytearray(path.read_bytes())
  content[len(content) // 2] ^= 1
  path.write_bytes(content)


def test_resume_skips_corrupt_checkpoints(
  generator, finished, tmp_path, capsys
):
  shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
  flip_a_bit(next(tmp_path.glob('ckpt-6.data*')))
  os.truncate(next(tmp_path.glob('ckpt-4.data*')), 1000)
  (tmp_path / 'ckpt-5.index').write_bytes(b'')
  (tmp_path / 'checkpoint').write_bytes(b'')

  runs.train(tmp_path, *generator, runs.EMA)

  stderr = capsys.readouterr().err
  assert 'ckpt-6 is corrupt' in stderr and 'checkpoint of step 2.' in stderr
  runs.assert_states_equal(runs.read_state(tmp_path), runs.read_state(finished))
  assert (tmp_path / 'damaged' / 'ckpt-6.index').exists()


def test_resume_fails_if_all_checkpoints_are_corrupt(
  generator, finished, tmp_path, capsys
):
  shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
  for path in tmp_path.glob('ckpt-*.data*'):
    path.unlink()

  runs.train(tmp_path, *generator, runs.EMA, status=1)

  assert 'No checkpoint in' in capsys.readouterr().err


def start_workers(model_dir, *arguments):
  ports = []
  for _ in range(2):
    with socket.socket() as probe_socket:
      probe_socket.bind(('127.0.0.1', 0))
      ports.append(probe_socket.getsockname()[1])
  cluster = [
    'runtime.distribution_strategy=multi_worker_mirrored',
    f'runtime.worker_hosts={",".join(f"127.0.0.1:{port}" for port in ports)}',
  ]
  return [
    runs.start_process(
      model_dir,
      *arguments,
      *cluster,
      f'runtime.task_index={i}',
      mode='train_and_eval',
    )
    for i in range(2)
  ]


@pytest.mark.slow
def test_two_workers_are_killed_stopped_and_resumed(generator, tmp_path):
  path, arguments = tmp_path / 'a', [*generator, runs.EMA, runs.FOREVER]
  workers = []
  try:
    workers = start_workers(path, *arguments, 'trainer.checkpoint_interval=2')
    runs.wait_until(lambda: runs.list_checkpoint_steps(path), *workers)
    for worker in workers:
      worker.kill()
      runs.wait_for_exit(worker)
    killed_at = runs.list_checkpoint_steps(path)[-1]

    workers = start_workers(path, *arguments)
    runs.wait_until(
      lambda: runs.has_logged(path, f'step {killed_at + 4}:'), *workers
    )
    workers[1].terminate()  # The chief gets no signal, and still saves.
    assert [runs.wait_for_exit(worker)[0] for worker in workers] == [143, 143]
    stopped_at = runs.list_checkpoint_steps(path)[-1]
    assert stopped_at >= killed_at + 4

    end = f'trainer.early_stop_steps={stopped_at + 2}'
    workers = start_workers(path, *arguments, end)
    assert [runs.wait_for_exit(worker)[0] for worker in workers] == [0, 0]
  finally:
    for worker in workers:
      worker.kill()

  runs.train(
    tmp_path / 'b', *arguments, end, 'runtime.num_cpus=2', mode='train_and_eval'
  )
  runs.assert_states_equal(
    runs.read_state(path), runs.read_state(tmp_path / 'b')
  )
  assert runs.read_evaluations(path) == runs.read_evaluations(tmp_path / 'b')
  assert len((path / 'starts.jsonl').read_text().splitlines()) == 3
  assert len(list((path / 'train').iterdir())) <= 3
  assert 'Resuming from' in (path / 'logs' / 'train-1.log').read_text()


@pytest.mark.slow
def test_random_kills_change_neither_weights_nor_memory(generator, tmp_path):
  """Thirty kills at random moments change nothing, and memory stays flat."""
  rng, path = random.Random(0), tmp_path / 'a'
  arguments = [
    *generator,
    runs.EMA,
    runs.FOREVER,
    'trainer.per_device_batch_size=4',
  ]
  memory = []
  for _ in range(30):
    before = runs.list_checkpoint_steps(path)
    process = runs.start_process(
      path, *arguments, 'trainer.checkpoint_interval=3'
    )
    if rng.random() < 0.2:  # While it starts or restores.
      time.sleep(rng.uniform(0, 9))
    else:  # While it trains or, more intervals, saves.
      runs.wait_until(
        lambda old=before: runs.list_checkpoint_steps(path)[-1:] > old[-1:],
        process,
      )
      time.sleep(rng.uniform(0, 1))
      memory.append(psutil.Process(process.pid).memory_info().rss)
    assert process.poll() is None, process.stderr.read()
    process.kill()
    runs.wait_for_exit(process)
  end = (
    f'trainer.early_stop_steps={runs.list_checkpoint_steps(path)[-1] + 1000}'
  )
  # Few lines, as nothing reads its pipe meanwhile.
  intervals = 'trainer.checkpoint_interval=20', 'trainer.summary_interval=100'
  process = runs.start_process(path, *arguments, end, *intervals)
  while process.poll() is None:
    memory.append(psutil.Process(process.pid).memory_info().rss)
    time.sleep(0.5)
  assert runs.wait_for_exit(process)[0] == 0

  runs.train(tmp_path / 'b', *arguments, end)
  runs.assert_states_equal(
    runs.read_state(path), runs.read_state(tmp_path / 'b')
  )
  print(f'MB: {memory[0] / 1e6:.0f} at first, {max(memory) / 1e6:.0f} at most.')
  assert max(memory) < 1.1 * memory[0]
