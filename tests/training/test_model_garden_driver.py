"""Model Garden's calls and driver, compared with this project's trainer."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from official.core import exp_factory, task_factory, train_lib
from official.modeling import hyperparams, optimization

import official_bar
from official_bar import registry_imports  # noqa: F401
from official_bar.configs import settings
from official_bar.configs.parsing import overrides
from official_bar.modeling import layers
from official_bar.tasks import generator as generator_task
from official_bar.training import distribution
from official_bar.utils.errors import BarError
from official_bar.weights import model_directory, variable_io
from tests import fixtures
from tests.training import runs

RATE = f'{runs.OPTIMIZERS}.learning_rate'


def build_config(arguments):
  """Builds the config of `train.py`'s arguments with Model Garden's calls."""
  name, *changes = arguments
  config = exp_factory.get_exp_config(name.removeprefix('--experiment='))
  config.override(overrides.unflatten(overrides.parse_overrides(changes)))
  config.validate()
  config.lock()
  return config


def run_driver(
  model_dir, arguments, mode='train_and_post_eval', replicas=1, **more
):
  config = build_config(arguments)
  strategy = distribution.get_mirrored_strategy(
    *(f'CPU:{i}' for i in range(replicas))
  )
  with strategy.scope():
    task = task_factory.get_task(config.task, logging_dir=str(model_dir))
  return train_lib.run_experiment(
    strategy, task, mode, config, str(model_dir), **more
  )


def assert_same_weights(model, run, tolerance=0):
  state = runs.read_state(run)
  weights = layers.get_named_weights(model)
  runs.assert_states_equal(
    {name: variable.numpy() for name, variable in weights.items()},
    {name: state[f'model/{name}'] for name in weights},
    tolerance,
  )


def read_exported_weights(run, part='generator'):
  model = model_directory.ModelDirectory(run / 'model')
  return {name: model.read(part, name) for name in model.get_shapes(part)}


def test_driver_trains_resumes_and_evaluates_like_train_py(
  generator, finished, tmp_path, capsys
):
  """With EMA, and an interruption between two checkpoints."""
  arguments = [*generator, runs.EMA, 'trainer.checkpoint_interval=2']
  arguments.append('trainer.best_checkpoint_export_subdir=best')
  run_driver(tmp_path, arguments, 'train', enable_async_checkpointing=True)
  assert not (tmp_path / 'model').exists()
  (tmp_path / 'checkpoint').write_text('model_checkpoint_path: "ckpt-4"')

  model, logs = run_driver(tmp_path, arguments)

  assert_same_weights(model, finished)
  runs.assert_states_equal(
    read_exported_weights(tmp_path), read_exported_weights(finished), 1e-7
  )
  expected = runs.read_evaluations(finished)[-1]
  assert logs['validation_loss'] == pytest.approx(expected['loss'], 1e-6)
  assert logs['bit_accuracy'] == pytest.approx(expected['bit_accuracy'], 1e-6)
  assert official_bar.load(tmp_path).class_names == fixtures.CLASS_NAMES
  assert list(tmp_path.glob('best/best_ckpt*.index'))
  runs.train(tmp_path, *arguments, status=1)
  assert "by Model Garden's driver" in capsys.readouterr().err


@pytest.mark.slow
def test_drivers_agree_with_discriminator_and_replicas(
  tokenizer, parts, tmp_path
):
  arguments = [
    *tokenizer,
    'task.losses={adversarial: 0.5, image_size: 32}',
    f'task.pretrained.dino={parts["dino"]}',
    'task.discriminator={start: 1, group_size: 2}',
    runs.EMA,
    'trainer.checkpoint_interval=2',
    'trainer.per_device_batch_size=2',
    # The graphs round differently, which Adam would turn into full steps.
    f'{runs.OPTIMIZERS}.optimizer.type=momentum',
    f'{RATE}.base_rate=0.02',
    'runtime.num_cpus=2',
  ]
  expected = runs.train(tmp_path / 'expected', *arguments)

  uninterrupted, _ = run_driver(tmp_path, arguments, 'train', replicas=2)
  (tmp_path / 'checkpoint').write_text('model_checkpoint_path: "ckpt-4"')
  resumed, _ = run_driver(tmp_path, arguments, 'train', replicas=2)

  assert_same_weights(uninterrupted, expected, 2e-6)
  runs.assert_states_equal(
    variable_io.get_variable_arrays(resumed),
    variable_io.get_variable_arrays(uninterrupted),
  )


def test_seed_determines_initial_weights(tokenizer):
  task = task_factory.get_task(build_config(tokenizer).task)

  np.random.seed(7)

  first, second = task.build_model(), task.build_model()

  assert np.random.rand() == np.random.RandomState(7).rand()
  runs.assert_states_equal(
    variable_io.get_variable_arrays(first),
    variable_io.get_variable_arrays(second),
  )


def get_tiny_arguments(name, generator, tokenizer, parts, tmp_path):
  """Returns a registered experiment at a small size, with its recipe."""
  if not name.startswith('bar_fsq'):
    [_, data, path, *model_arguments] = (
      a for a in generator if 'init_check' not in a
    )
    patch = exp_factory.get_exp_config(name).task.model.patch_size
    allocation = f'{{tokens_allocation: [{6 * patch**2}]}}'
    arguments = [
      data,
      path,
      *model_arguments,
      'task.model={grid_size: 4, num_classes: 3}',
    ]
    arguments += [f'task.{x}sampling={allocation}' for x in ('', 'preview_')]
    if name == 'bar_distill':
      arguments += [generator[-1], 'task.model.num_class_tokens=1']
  else:
    arguments = [tokenizer[1], *runs.SHARED, 'task.losses.image_size=32']
    arguments += [
      f'task.pretrained.{part}={path}' for part, path in parts.items()
    ]
    arguments += ['task.discriminator={start: 0, group_size: 2}']
    arguments += ['task.pretrained.siglip=null'] * (name == 'bar_fsq_fit')
    if name.endswith('decoder'):
      arguments += [
        f'task.init_checkpoint={fixtures.write_model(tmp_path / "0")}'
      ]
    else:
      stack = '{width: 16, num_layers: 1, num_heads: 2, mlp_width: 24}'
      arguments += [
        'task.model={image_size: 32, patch_size: 8, position_grid: 4}',
        'task.model={align_layer: 0, align_width: 8}',
        *(f'task.model.{part}={stack}' for part in ('encoder', 'decoder')),
      ]
  if name.endswith('_fit'):
    arguments += [f'{runs.OPTIMIZERS}.learning_rate.cooldown_steps=1']
  return [name, *arguments, 'trainer.train_steps=3']


@pytest.mark.slow
@pytest.mark.parametrize('name', settings.list_experiments())
def test_every_experiment_trains_and_evaluates(
  name, generator, tokenizer, parts, tmp_path
):
  arguments = get_tiny_arguments(name, generator, tokenizer, parts, tmp_path)
  task = task_factory.get_task(build_config(arguments).task)
  task.initialize(start := task.build_model())

  model, logs = run_driver(tmp_path / 'run', arguments)

  before, after = (
    variable_io.get_variable_arrays(start),
    variable_io.get_variable_arrays(model),
  )
  assert any(not np.array_equal(before[key], after[key]) for key in before)
  assert 0 < logs['validation_loss'] < np.inf
  assert model_directory.find_model_directory(tmp_path / 'run')


@pytest.mark.slow
def test_model_garden_train_script_gives_same_weights(
  generator, finished, tmp_path
):
  config = build_config([*generator, runs.EMA])
  hyperparams.save_params_dict_to_yaml(config, tmp_path / 'settings.yaml')
  script = (
    "import os, runpy; del os.environ['TF_USE_LEGACY_KERAS']; "
    'from official.vision import registry_imports; '
    'from official_bar import registry_imports; '
    "runpy.run_module('official.vision.train', run_name='__main__')"
  )
  flags = {
    'experiment': 'bar_demo',
    'mode': 'train_and_eval',
    'model_dir': tmp_path / 'run',
    'config_file': tmp_path / 'settings.yaml',
  }
  command = [sys.executable, '-c', script]
  command += [f'--{name}={value}' for name, value in flags.items()]

  status, stderr = runs.wait_for_exit(
    subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
  )

  assert status == 0, stderr
  runs.assert_states_equal(
    read_exported_weights(tmp_path / 'run'),
    read_exported_weights(finished),
    1e-7,
  )


@pytest.mark.slow
def test_custom_loop_gives_same_weights(generator, finished):
  config = build_config([*generator, runs.EMA])
  task = task_factory.get_task(config.task)
  task.initialize(model := task.build_model())
  factory = optimization.OptimizerFactory(config.trainer.optimizer_config)
  optimizer = factory.build_optimizer(factory.build_learning_rate())
  metrics = task.build_metrics()
  step = tf.function(task.train_step)

  for batch in task.build_inputs(config.task.train_data).take(6):
    step(batch, model, optimizer, metrics)
  optimizer.swap_weights()
  state = None
  for batch in task.build_inputs(config.task.validation_data):
    state = task.aggregate_logs(state, task.validation_step(batch, model))
  optimizer.swap_weights()

  assert_same_weights(model, finished)
  assert all(metric.result() > 0 for metric in metrics)
  assert task.reduce_aggregated_logs(state)['loss'] == pytest.approx(
    runs.read_evaluations(finished)[-1]['loss'], 1e-6
  )


@pytest.mark.parametrize(
  'optimizers', [tf_keras.optimizers, tf_keras.optimizers.legacy]
)
def test_train_step_takes_a_keras_optimizer(tokenizer, optimizers):
  config = build_config(tokenizer)
  task = task_factory.get_task(config.task)
  model, optimizer = task.build_model(), optimizers.SGD(0.5)
  batch = next(iter(task.build_inputs(config.task.train_data)))
  pixels = tf.cast(batch['image'], tf.float32) / 127.5 - 1
  kernel = model.decoder.from_codes.kernel
  with tf.GradientTape() as tape:
    loss = task.build_losses(pixels, model(pixels))
  expected = kernel - 0.5 * tape.gradient(loss, kernel)

  logs = task.train_step(batch, model, optimizer)

  np.testing.assert_allclose(logs[task.loss], loss, 1e-5)
  np.testing.assert_allclose(kernel, expected, atol=1e-6)


def test_build_losses_is_the_cross_entropy_of_the_bits(generator):
  task = task_factory.get_task(build_config(generator).task)
  rng = np.random.default_rng(0)
  bits, logits = rng.integers(2, size=[2, 3, 6]), rng.normal(size=[2, 3, 6, 2])
  expected = tf_keras.losses.SparseCategoricalCrossentropy(True)(bits, logits)

  loss = task.build_losses(bits, tf.cast(logits, tf.float32), [2.0])

  np.testing.assert_allclose(loss, expected + 2, 1e-6)


def test_unused_build_losses_override_is_rejected(generator):
  class Changed(generator_task.GeneratorTask):
    def build_losses(self, labels, model_outputs, aux_losses=None):
      return 0.0

  with pytest.raises(BarError, match='Override example_losses'):
    Changed(build_config(generator).task)


@pytest.mark.parametrize(
  'change',
  ['trainer.early_stop_steps=2', 'trainer.resume=off', 'runtime.num_cpus=2'],
)
def test_driver_rejects_unsupported_config(generator, change, tmp_path):
  with pytest.raises(BarError, match=change.partition('=')[0]):
    run_driver(tmp_path, [*generator, change])


def test_driver_rejects_train_py_checkpoints(generator, finished):
  config = build_config(generator)
  task = task_factory.get_task(config.task)

  with pytest.raises(BarError, match="a run of this project's"):
    train_lib.run_experiment(None, task, 'eval', config, str(finished))


@pytest.mark.slow
def test_driver_stops_after_max_bad_steps(tokenizer, monkeypatch, tmp_path):
  monkeypatch.setattr(
    'official_bar.modeling.losses.pixel_losses.reduce_per_image',
    lambda x: np.nan * tf.reduce_mean(x, [1, 2, 3]),
  )

  with pytest.raises(tf.errors.InvalidArgumentError, match='not finite'):
    run_driver(tmp_path, [*tokenizer, 'trainer.max_bad_steps=2'], 'train')
