"""The outputs of `bar train`, and the arguments that it rejects."""

import json
import re
import shutil
import subprocess
import sys
import types
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import yaml
from official.core import task_factory

import official_bar
from official_bar.cli.main import main
from official_bar.configs import settings
from official_bar.data import text_encoder
from official_bar.training import distribution
from tests import fixtures
from tests.training import runs


@pytest.fixture
def run_copy(finished, tmp_path):
  return shutil.copytree(finished, tmp_path / 'copy')


def test_run_records_config_versions_and_groups(finished, generator):
  [start] = map(
    json.loads, (finished / 'starts.jsonl').read_text().splitlines()
  )
  groups = json.loads((finished / 'parameter_groups.json').read_text())

  assert start['versions']['tensorflow'] == tf.__version__
  assert start['params'] == (finished / 'params.yaml').read_text()
  assert (
    settings.resolve(None, [finished / 'params.yaml']).trainer.train_steps == 6
  )
  assert {group['weight_decay'] for group in groups['model']} == {0, 0.03}
  assert 'visible_weight' in (finished / 'operative_config.gin').read_text()
  assert tf.train.latest_checkpoint(str(finished)) == str(finished / 'ckpt-6')


def test_model_directory_has_ema_weights(finished):
  model, state = official_bar.load(finished), runs.read_state(finished)
  name = 'head/logits/kernel'

  stored = model.directory.read('generator', name)

  np.testing.assert_array_equal(stored, state[f'ema/average/{name}'])
  assert not np.array_equal(stored, state[f'model/{name}'])
  assert model.class_names == fixtures.CLASS_NAMES
  assert (
    str(finished.parent)
    not in (model.directory.path / 'config.yaml').read_text()
  )


@pytest.mark.parametrize('mode', ['eval', 'continuous_eval'])
def test_eval_mode_matches_evaluation_during_training(
  generator, run_copy, mode, capsys
):
  runs.train(run_copy, *generator, 'trainer.per_device_batch_size=2', mode=mode)

  during, alone = runs.read_evaluations(run_copy)
  assert during['ema'] and alone == pytest.approx(during, 1e-5)
  assert 'EMA weights' in capsys.readouterr().err


@pytest.mark.slow
def test_evaluation_counts_each_example_once(generator, run_copy, tmp_path):
  others = runs.write_images(tmp_path / 'others', size=20)
  validation_path = f'task.validation_data.input_path={others}'
  for size in 1, 8:  # 21 images leave the last batch of 8 short.
    batch_arguments = (
      f'trainer.per_device_batch_size={size}',
      'runtime.num_cpus=2',
    )
    runs.train(
      run_copy,
      *generator,
      validation_path,
      *batch_arguments[: 1 + (size > 1)],
      mode='eval',
    )

  held_out, unbatched, batched = runs.read_evaluations(run_copy)
  assert unbatched == pytest.approx(batched, 1e-5)
  assert unbatched['loss'] != pytest.approx(held_out['loss'], 1e-5)


@pytest.mark.slow
def test_best_export_has_weights_of_best_evaluation(tokenizer, tmp_path):
  arguments = [
    *tokenizer,
    'trainer.validation_interval=2',
    'trainer.best_checkpoint_export_subdir=best',
    'trainer.best_checkpoint_metric_comp=higher',  # So the last is not it.
  ]
  runs.train(tmp_path, *arguments, mode='train_and_eval')

  best = max(runs.read_evaluations(tmp_path), key=lambda result: result['loss'])
  assert best['step'] < 6
  assert json.loads((tmp_path / 'best' / 'metrics.json').read_text()) == best
  np.testing.assert_array_equal(
    official_bar.load(tmp_path / 'best').directory.read(
      'tokenizer', 'decoder/positions'
    ),
    runs.read_state(tmp_path, best['step'])['model/decoder/positions'],
  )


@pytest.mark.parametrize(
  ('change', 'message'),
  [
    ('task.model.num_heads=4', 'task.model.num_heads: 2 -> 4'),
    ('task.model.num_layers=2', 'num_layers'),
    ('task.seed=1', 'task.seed'),
    ('task.train_data.global_batch_size=4', 'global_batch_size'),
    (f'{runs.OPTIMIZERS}.ema.enabled=false', 'ema.enabled'),
    ('trainer.resume=false', 'resume is false'),
  ],
)
def test_resume_rejects_incompatible_config(
  generator, run_copy, change, message, capsys
):
  before = (run_copy / 'params.yaml').read_text()

  runs.train(run_copy, *generator, runs.EMA, change, status=1)

  assert message in capsys.readouterr().err
  assert (run_copy / 'params.yaml').read_text() == before


def test_resume_rejects_other_data_or_tokenizer(
  generator, run_copy, tmp_path, capsys
):
  data = runs.write_images(tmp_path / 'data', count=9)
  other = fixtures.write_model(tmp_path / 'other', seed=1)
  changes = f'task.train_data.input_path={data}', f'task.tokenizer={other}'

  runs.train(run_copy, *generator, runs.EMA, *changes, status=1)

  stderr = capsys.readouterr().err
  assert 'training data changed' in stderr and 'tokenizer changed' in stderr


def test_resume_rejects_one_changed_image(
  generator, run_copy, images, tmp_path, capsys
):
  moved = shutil.copytree(images, tmp_path / 'moved')
  arguments = *generator, runs.EMA, f'task.train_data.input_path={moved}'
  runs.train(run_copy, *arguments)
  with (moved / 'dog/0.png').open('ab') as file:
    file.write(b'edited')

  runs.train(run_copy, *arguments, status=1)

  assert 'content of the training images changed' in capsys.readouterr().err


def test_resume_logs_compatible_changes(generator, run_copy, capsys):
  runs.train(run_copy, *generator, runs.EMA, 'trainer.max_to_keep=7')

  assert 'trainer.max_to_keep: 3 -> 7' in capsys.readouterr().err


@pytest.mark.parametrize(
  ('mode', 'change', 'message'),
  [
    ('eval', 'task.seed=0', 'no checkpoint to evaluate'),
    (
      'continuous_eval',
      'trainer.continuous_eval_timeout=0',
      'No checkpoint appeared',
    ),
    ('train', 'task.train_data.input_path=', 'Set task.train_data.input_path'),
    ('train', 'task.tokenizer=', 'Set task.tokenizer'),
    ('train', 'task.init_checkpoint=EMPTY', 'is not a model'),
    ('train', 'task.model.bits=8', '(grid_size, bits)'),
    ('train', 'task.model.num_classes=2', 'the data has 3'),
    ('train', 'task.frozen=[nothing]', "no variable has 'nothing'"),
    ('train', 'trainer.checkpoint_interval=0', 'checkpoint_interval'),
    ('train', 'task.model.num_class_tokens=10000000', 'per_device_batch_size'),
    ('train', 'runtime.num_gpus=64', 'TensorFlow sees'),
    (
      'train',
      'runtime.distribution_strategy=multi_worker_mirrored',
      'worker_hosts',
    ),
    ('train', '--gin_params=Nobody.x = 1', 'gin:'),
    ('train', '--gin_params=import nowhere', 'gin:'),
    ('train', '--gin_params=GeneratorTask.visible_weight = %x', 'gin:'),
    ('train', "--gin_params=GroupedOptimizer.clipvalue = '1'", 'gin:'),
    (
      'train',
      '--gin_params=official.core.base_trainer.Trainer.train = 0',
      'no effect',
    ),
  ],
)
def test_invalid_arguments_give_one_line_error(
  generator, mode, change, message, tmp_path, capsys
):
  (tmp_path / 'empty').mkdir()
  change = change.replace('EMPTY', str(tmp_path / 'empty'))

  runs.train(tmp_path / 'run', *generator, change, mode=mode, status=1)

  last = capsys.readouterr().err.splitlines()[-1]
  assert last.startswith('error: ') and message in last


def test_unknown_best_metric_is_rejected_before_training(
  tokenizer, tmp_path, capsys
):
  best = 'trainer.best_checkpoint_'
  changes = f'{best}export_subdir=best', f'{best}eval_metric=pnsr'

  runs.train(tmp_path, *tokenizer, *changes, mode='train_and_eval', status=1)

  assert 'psnr' in capsys.readouterr().err and not runs.list_checkpoint_steps(
    tmp_path
  )


def test_train_rejects_directory_with_model(generator, tmp_path, capsys):
  fixtures.write_model(tmp_path / 'model')

  runs.train(tmp_path, *generator, status=1)

  assert 'would overwrite' in capsys.readouterr().err


@pytest.mark.slow
def test_gin_binds_task_and_optimizer(generator, finished, tmp_path):
  (tmp_path / 'a.gin').write_text('GeneratorTask.visible_weight = 0.5\n')
  gin = [
    f'--gin_file={tmp_path / "a.gin"}',
    "--gin_params=GroupedOptimizer.exclude_from_weight_decay = ['.']",
  ]

  path = runs.train(
    tmp_path / 'run', *generator, runs.EMA, *gin, mode='train_and_eval'
  )

  assert 'visible_weight = 0.5' in (path / 'operative_config.gin').read_text()
  assert (
    runs.read_evaluations(path)[0]['loss']
    != runs.read_evaluations(finished)[0]['loss']
  )
  groups = json.loads((path / 'parameter_groups.json').read_text())['model']
  assert {group['weight_decay'] for group in groups} == {0}


def test_dry_run_needs_no_data(tmp_path, monkeypatch, capsys):
  monkeypatch.chdir(tmp_path)

  assert main(['train', '--experiment=bar_l', '--dry_run']) == 0

  printed = capsys.readouterr().out
  assert yaml.safe_load(printed)['task']['model']['width'] == 1280
  # The published count, less the 294 table rows that nothing reads.
  assert f'{1_107_798_990 - 294 * 1280:,}' in printed
  assert 'Epochs: 399.6' in printed and 'Estimated memory' in printed
  assert not list(tmp_path.iterdir())


def test_list_experiments_prints_registered_names(capsys):
  assert main(['train', '--list_experiments']) == 0

  lines = capsys.readouterr().out.splitlines()
  assert {'bar_l', 'bar_demo', 'bar_fsq_demo'} < {x.split()[0] for x in lines}


def test_tensorboard_and_wandb_get_scalars_and_images(generator, tmp_path):
  extras = 'trainer.preview_interval=6', 'trainer.enable_wandb=true'

  runs.train(tmp_path, *generator, *extras, mode='train_and_eval')

  assert runs.read_summary_tags(tmp_path / 'train') >= {
    *('loss', 'bit_accuracy', 'learning_rate', 'gradient_norm', 'order_ratio'),
    *('images_per_second', 'config', 'samples_raster', 'samples_random'),
  }
  assert 'loss' in runs.read_summary_tags(tmp_path / 'validation')
  assert (tmp_path / 'previews' / 'samples_random-0000006.png').exists()
  mirrored = next(tmp_path.glob('wandb/offline-*/*.wandb')).read_bytes()
  assert b'train/bit_accuracy' in mirrored and b'samples_raster' in mirrored


@pytest.mark.slow
def test_tensorboard_serves_run(finished):
  program = Path(sys.executable).with_name('tensorboard')
  # The fast loader would look for Google Cloud credentials.
  options = '--host=127.0.0.1', '--port=0', '--load_fast=false'
  server = subprocess.Popen(
    [program, f'--logdir={finished}', *options],
    stderr=subprocess.PIPE,
    text=True,
  )
  try:
    matches = (re.search(r'http://127[\d.:]+', line) for line in server.stderr)
    url = next(filter(None, matches))[0] + '/data/plugin/scalars/tags'
    runs.wait_until(
      lambda: json.load(urllib.request.urlopen(url)).get('validation'), server
    )
  finally:
    server.kill()


def test_tpu_strategy_uses_cluster_resolver(monkeypatch):
  recorded = {}
  monkeypatch.setattr(
    tf.distribute.cluster_resolver,
    'TPUClusterResolver',
    lambda tpu: recorded.setdefault('tpu', tpu),
  )
  monkeypatch.setattr(
    tf.tpu.experimental, 'initialize_tpu_system', lambda _: None
  )
  monkeypatch.setattr(
    tf.distribute, 'TPUStrategy', lambda resolver, **_: ('tpu', resolver)
  )
  config = settings.resolve(
    'bar_l', overrides=['runtime.distribution_strategy=tpu']
  )

  assert distribution.make_strategy(config.runtime) == ('tpu', 'local')
  assert config.runtime.mixed_precision_dtype == 'bfloat16'


@pytest.mark.parametrize(
  'name', ['generator', pytest.param('tokenizer', marks=pytest.mark.slow)]
)
def test_step_compiles_with_static_shapes_in_bfloat16(name, request):
  """Static shapes, bfloat16 matmuls, and nothing that XLA cannot compile."""
  experiment, *overrides = request.getfixturevalue(name)
  overrides += [
    'runtime={mixed_precision_dtype: bfloat16, enable_xla: true}',
    'trainer.per_device_batch_size=4',
  ]
  config = settings.resolve(experiment.partition('=')[2], overrides=overrides)
  task = task_factory.get_task(config.task)
  task.build_model()
  task.create_optimizer(config.trainer.optimizer_config)
  dataset = task.build_inputs(config.task.train_data)
  arguments = next(iter(dataset)), tf.constant(0, tf.int64), tf.constant(1.0)

  compile_ = task.step.compute_gradients.function.experimental_get_compiler_ir
  program = compile_('model', *arguments)('hlo')

  assert all(s.shape.is_fully_defined() for s in dataset.element_spec.values())
  assert '[<=' not in program and 'set-dimension-size' not in program
  assert 'custom-call' not in program and 'f64' not in program
  assert any(
    'bf16' in line and ' dot(' in line for line in program.splitlines()
  )


def test_defaults_follow_tokenizer_and_train_steps(model_path, capsys):
  command = ['train', '--experiment=bar_b', '--dry_run']
  command += [f'task.tokenizer={model_path}', 'trainer.train_steps=100000']

  assert main([*command, 'task.randomness_anneal_end=60000']) == 0

  task = yaml.safe_load(capsys.readouterr().out)['task']
  assert (task['model']['grid_size'], task['model']['bits']) == (4, 6)
  assert task['randomness_anneal_start'] == 50_000
  assert task['randomness_anneal_end'] == 60_000


def test_extended_run_logs_new_learning_rate(
  generator, finished, tmp_path, capsys
):
  longer = 'trainer.train_steps=11', 'trainer.early_stop_steps=6'

  runs.train(
    shutil.copytree(finished, tmp_path / 'a'), *generator, runs.EMA, *longer
  )

  assert 'back to 0.0015 (50% of the peak)' in capsys.readouterr().err


def test_captions_option_is_rejected_for_tokenizer(tokenizer, tmp_path, capsys):
  runs.train(tmp_path, *tokenizer, '--captions', status=1)

  assert 'TokenizerTask does not use captions' in capsys.readouterr().err


def test_captions_option_trains_text_conditioning(
  generator, images, tmp_path, monkeypatch
):
  def encode_texts(texts):
    shape = len(texts), text_encoder.EMBEDDING_SIZE
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)

  encoder = types.SimpleNamespace(
    encode=encode_texts, width=text_encoder.EMBEDDING_SIZE
  )
  monkeypatch.setattr(text_encoder, 'load_encoder', lambda *_: encoder)
  source = f'task.train_data.input_path={images}::caption=filenames'

  runs.train(tmp_path, *generator, source, '--captions')

  assert official_bar.load(tmp_path).has_text
  assert runs.read_state(tmp_path)[
    'model/backbone/input/conditioning/text'
  ].any()
