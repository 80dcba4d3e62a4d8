"""Tiny training runs, in this process or in a subprocess."""

import json
import subprocess
import sys
import time

import numpy as np
import tensorflow as tf
from PIL import Image

from official_bar.cli.main import main
from official_bar.weights import checkpoints
from tests import fixtures

OPTIMIZERS = 'trainer.optimizer_config'
EMA = f'{OPTIMIZERS}.ema.enabled=true'
FOREVER = 'trainer.train_steps=100000'
SHARED = [
  'task.train_data.global_batch_size=8',
  'task.train_data.random_flip=true',
  'trainer.train_steps=6',
  'trainer.summary_interval=2',
  'trainer.preview_interval=null',
  f'{OPTIMIZERS}.learning_rate.warmup_steps=1',
  # Compiling takes longer than these runs; some tests turn it on.
  'runtime.enable_xla=false',
]


def write_images(root, names=fixtures.CLASS_NAMES, count=7, size=16):
  """Writes a directory per class, each with a different dominant color."""
  rng = np.random.default_rng(0)
  for label, name in enumerate(names):
    (root / name).mkdir(parents=True)
    for i in range(count):
      image = rng.integers(80, size=(size, size, 3), dtype=np.uint8)
      image[..., label % 3] += 160
      Image.fromarray(image).save(root / name / f'{i}.png')
  return root


def get_generator_arguments(images, tokenizer):
  model = 'width: 16, num_layers: 1, num_heads: 2, bits: 6, dropout: 0.1'
  return [
    '--experiment=bar_demo',
    f'task.train_data.input_path={images}',
    f'task.tokenizer={tokenizer}',
    f'task.model={{{model}, attention_dropout: 0.1}}',
    'task.model.head={width: 16, num_layers: 1}',
    'task.randomness_anneal_start=1',
    'task.randomness_anneal_end=5',
    *SHARED,
  ]


def get_tokenizer_arguments(images):
  stack = '{width: 16, num_layers: 1, num_heads: 2, mlp_width: 24}'
  return [
    '--experiment=bar_fsq_demo',
    f'task.train_data.input_path={images}',
    'task.model={image_size: 16, patch_size: 4}',
    f'task.model.encoder={stack}',
    f'task.model.decoder={stack}',
    *SHARED,
  ]


def train(model_dir, *arguments, mode='train', status=0):
  command = ['train', f'--model_dir={model_dir}', f'--mode={mode}', *arguments]
  assert main(command) == status
  return model_dir


def start_process(model_dir, *arguments, mode='train', **options):
  command = [sys.executable, '-m', 'official_bar', 'train', f'--mode={mode}']
  return subprocess.Popen(
    [*command, f'--model_dir={model_dir}', *arguments],
    stderr=subprocess.PIPE,
    text=True,
    **options,
  )


def wait_for_exit(process, timeout=180):
  """Returns the exit status and the stderr of `process`."""
  try:
    stderr = process.communicate(timeout=timeout)[1]
  finally:
    process.kill()
  return process.returncode, stderr


def wait_until(condition, *processes, timeout=180):
  deadline = time.monotonic() + timeout
  while not condition():
    for process in processes:
      assert process.poll() is None, process.stderr.read()
    assert time.monotonic() < deadline
    time.sleep(0.05)


def has_logged(model_dir, text):
  path = model_dir / 'logs' / 'train-0.log'
  return path.exists() and text in path.read_text()


def list_checkpoint_steps(model_dir):
  return checkpoints.CheckpointStore(model_dir, 1).list_steps()


def read_state(model_dir, step=None):
  """Returns every variable of the newest checkpoint, or that of `step`."""
  reader = tf.train.load_checkpoint(
    str(model_dir / f'ckpt-{step or list_checkpoint_steps(model_dir)[-1]}')
  )
  return {
    key.split('/')[1].replace('.S', '/'): reader.get_tensor(key)
    for key in reader.get_variable_to_shape_map()
    if key.startswith('state/')
  }


def assert_states_equal(left, right, tolerance=0):
  assert left.keys() == right.keys()
  for name in left:
    np.testing.assert_allclose(
      left[name], right[name], 0, tolerance, equal_nan=False, err_msg=name
    )


def read_evaluations(model_dir):
  lines = (model_dir / 'validation' / 'metrics.jsonl').read_text().splitlines()
  return [json.loads(line) for line in lines]


def read_summary_tags(directory):
  """Returns the tags in the TensorBoard event files of `directory`."""
  return {
    value.tag
    for path in directory.glob('events.*')
    for event in tf.compat.v1.train.summary_iterator(str(path))
    for value in event.summary.value
  }


def snapshot_files(directory):
  """Returns the content and modification time of every file, by path."""
  return {
    path: (path.read_bytes(), path.stat().st_mtime_ns)
    for path in directory.rglob('*')
    if path.is_file()
  }
