import json

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import official_bar
from official_bar.configs import settings
from official_bar.modeling import layers, random
from official_bar.modeling.losses import discriminator
from official_bar.tasks import tokenizer
from official_bar.training import launch
from official_bar.utils.errors import BarError
from official_bar.weights import model_directory, pretrained, variable_io
from tests import fixtures
from tests.training import runs

STACK = {'width': 16, 'num_layers': 1, 'num_heads': 2, 'mlp_width': 24}
MODEL = {
  'image_size': 40,
  'patch_size': 8,
  'position_grid': 4,
  'encoder': STACK,
  'decoder': STACK,
  'align_layer': 0,
  'align_width': 8,
}
RATE = 'trainer.optimizer_config.learning_rate'
OPTIMIZER = 'trainer.optimizer_config.optimizer'
WITHOUT_VGG = {'task.losses.lpips_share': 0, 'task.losses.gram': 0}
WITHOUT_PERCEPTUAL = {'task.losses.perceptual': 0, 'task.losses.gram': 0}
PIXEL_LOSSES_ONLY = WITHOUT_PERCEPTUAL | {
  'task.losses.alignment': 0,
  'task.losses.adversarial': 0,
}


@pytest.fixture(scope='module')
def resolve_config(parts, images_with_split):
  def resolve_config(changes, experiment='bar_fsq_16bits'):
    values = {
      'task.model': MODEL,
      'task.pretrained': parts,
      'task.losses.image_size': 32,
      'task.discriminator': {'start': 1, 'group_size': 2},
      'task.train_data.input_path': str(images_with_split),
      'task.train_data.global_batch_size': 4,
      'task.validation_data.input_path': str(images_with_split / 'val'),
      'trainer.train_steps': 5,
      'trainer.validation_steps': 1,
      f'{RATE}.warmup_steps': 0,
      f'{RATE}.base_rate': 1e-2,
      'runtime.mixed_precision_dtype': 'float32',
      'runtime.enable_xla': False,
    }
    if experiment.endswith('decoder'):
      del values['task.model']
    return settings.resolve(
      experiment,
      params_override=json.dumps(values),
      overrides=[f'{k}={json.dumps(v)}' for k, v in changes.items()],
    )

  return resolve_config


def build_task(config):
  task = tokenizer.TokenizerTask(config.task)
  model = task.build_model()
  task.initialize(model)
  return task, model, task.build_objectives(model, config)


def compute_losses(objective, step=0, size=40, channels=3):
  images = np.random.default_rng(0).integers(0, 256, [2, size, size, channels])
  batch = {'image': tf.constant(images, tf.uint8)}
  keys = random.make_keys(0, tf.range(2))
  means = objective.losses(batch, keys, tf.constant(step, tf.int64))
  return {name: mean.total for name, mean in means.items()}


def run_training(config, model_dir, mode='train'):
  launch.run('bar_fsq_16bits', config, model_dir, mode)
  return runs.read_state(model_dir)


def test_loss_has_the_authors_term_weights(resolve_config):
  _, _, objectives = build_task(resolve_config({}))
  actual = compute_losses(objectives['adversarial'])
  weights = {
    'l1': 0.1,
    'l2': 1,
    'lpips': 1,
    'convnext': 0.1,
    'gram': 10,
    'alignment': 0.7,
    'adversarial': 0.05,
  }
  terms = [weight * actual[f'{name}_loss'] for name, weight in weights.items()]
  assert np.all(np.array(terms) != 0)
  np.testing.assert_allclose(actual['loss'], sum(terms), rtol=1e-6)


def test_bit_noise_flips_the_decoder_input_only_in_training(
  resolve_config, monkeypatch
):
  config = resolve_config(PIXEL_LOSSES_ONLY | {'task.bit_noise': 0.4})
  task, model, objectives = build_task(config)
  inputs, decode = [], model.decoder.call
  monkeypatch.setattr(
    model.decoder, 'call', lambda codes: inputs.append(codes) or decode(codes)
  )
  images = np.random.default_rng(0).integers(256, size=[200, 40, 40, 3])
  batch = {'image': tf.constant(images, tf.uint8)}
  keys = random.make_keys(0, tf.range(200))

  objectives['model'].losses(batch, keys, tf.constant(0, tf.int64))
  task.validation_losses(model, batch, keys)

  bits = model.encoder.encode(batch['image']).numpy()
  training, validation = (np.mean((x > 0) != bits, (1, 2)) for x in inputs)
  assert not validation.any()
  quartiles = np.quantile(training, [0.25, 0.5, 0.75])
  np.testing.assert_allclose(quartiles, [0.1, 0.2, 0.3], atol=0.04)


@pytest.mark.parametrize(
  ('size', 'path'), [(40, 'crop'), (40, 'pool'), (24, 'bicubic')]
)
def test_adversarial_gradient_reaches_decoder(
  resolve_config, size, path, monkeypatch
):
  config = resolve_config(WITHOUT_PERCEPTUAL | {'task.model.image_size': size})
  _, model, objectives = build_task(config)
  branch_draw = 0.1 if path == 'crop' else 0.9
  monkeypatch.setattr(
    discriminator.random, 'uniform', lambda *_: tf.fill([1, 3], branch_draw)
  )

  with tf.GradientTape() as tape:
    term = compute_losses(objectives['adversarial'], size=size)[
      'adversarial_loss'
    ]

  gradient = tape.gradient(term, model.decoder.from_codes.kernel)
  assert 0 < np.abs(gradient).max() < np.inf


def test_rgba_losses_composite_for_rgb_networks(resolve_config):
  changes = WITHOUT_VGG | {'task.model.channels': 4, 'task.losses.texture': 1}
  config = resolve_config(changes)
  task = tokenizer.TokenizerTask(config.task)
  objectives = task.build_objectives(task.build_model(), config)
  transparent = -tf.ones([2, 40, 40, 4])

  terms = task._reconstruction_loss.compare_pixels(transparent, -transparent)

  assert np.all(terms['convnext'] == 0) and np.all(terms['l1'] == 2)
  for name in 'adversarial', 'discriminator':
    losses = compute_losses(objectives[name], channels=4)
    assert np.isfinite(losses['loss']).all()


def test_zero_weight_term_loads_no_network(resolve_config, tmp_path):
  absent = dict.fromkeys(['vgg', 'convnext', 'dino'], str(tmp_path / 'absent'))
  changes = PIXEL_LOSSES_ONLY | {'task.pretrained': absent | {'siglip': ''}}
  task, model, objectives = build_task(resolve_config(changes))

  assert list(objectives) == ['model']
  assert not task.get_extra_state()
  assert task.get_objective_name(2) == 'model'
  trained = [v.name for v in objectives['model'].learner.variables]
  assert model.decoder.projector
  assert not any('projector' in name for name in trained)
  with pytest.raises(BarError, match='There is no VGG16'):
    build_task(resolve_config(changes | {'task.losses.gram': 1}))


@pytest.mark.parametrize('bits', [1, 65, 256])
def test_bits_start_balanced_and_have_gradients(resolve_config, bits):
  _, model, objectives = build_task(
    resolve_config(PIXEL_LOSSES_ONLY | {'task.model.bits': bits})
  )
  with tf.GradientTape() as tape:
    actual = compute_losses(objectives['model'])

  gradient = tape.gradient(actual['loss'], model.encoder.to_latents.kernel)
  assert np.all(np.abs(gradient).max(0) > 0)
  # One bit has a random offset, so balance is over at least 64 initial values.
  pixels = np.random.default_rng(0).uniform(-1, 1, [2, 40, 40, 3]).astype('f')
  features = model.encoder.compute_features(pixels)
  tf_keras.utils.set_random_seed(0)
  projection_class = type(model.encoder.to_latents)
  latents = [
    projection_class('to_latents', 16, bits)(features)
    for _ in range(64 // bits + 1)
  ]
  assert 0.35 < np.mean(np.array(latents) > 0) < 0.65
  assert actual['bit_usage'].shape == (2, bits)


def test_discriminator_has_separate_steps_and_learning_rate(resolve_config):
  changes = {
    'trainer.train_steps': 30,
    'task.discriminator.start': 10,
    'task.discriminator.learning_rate': 2e-2,
    f'{RATE}.warmup_steps': 4,
    f'{OPTIMIZER}.vit_adamw.layer_scales': [1, 1, 1, 1],
  }
  task, model, objectives = build_task(
    resolve_config(WITHOUT_PERCEPTUAL | changes)
  )
  optimizer = objectives['model'].learner.optimizer.optimizer  # Inside the EMA.
  discriminator_optimizer = objectives['discriminator'].learner.optimizer

  assert [task.get_objective_name(step) for step in range(9, 13)] == [
    'model',
    'adversarial',
    'discriminator',
    'adversarial',
  ]
  np.testing.assert_allclose(
    [discriminator_optimizer.learning_rate(step) for step in (0, 4, 12, 20)],
    [0, 2e-2, (2e-2 + 2e-5) / 2, 2e-5],
    rtol=1e-5,
  )
  scales = {
    'encoder/block_0/mlp/dense_1/kernel': 0.1,
    'encoder/norm/scale': 0.1,
    'encoder/to_latents/kernel': 1,
    'decoder/positions': 1,
  }
  named = layers.get_named_weights(model)
  assert {
    n: optimizer.grouping.get_group(named[n]).scale for n in scales
  } == scales


@pytest.mark.parametrize(
  ('changes', 'message'),
  [
    ({'task.discriminator.group_size': 8}, 'groups of 8'),
    ({f'{RATE}.warmup_steps': 5}, 'leaves the discriminator 4 steps'),
    ({'task.pretrained.siglip': ''}, r'needs pretrained\.siglip'),
    ({'task.model.align_layer': None}, r'needs model\.align_layer'),
    ({'task.losses.l1': 0, 'task.losses.l2': 0}, 'No term compares'),
    ({'task.model_from_checkpoint': True}, 'model has no effect'),
    ({'task.model.bits': 257}, 'bits'),
    ({'task.model.channels': 4}, 'SigLIP takes RGB'),
  ],
)
def test_invalid_config_is_rejected(resolve_config, changes, message):
  with pytest.raises(BarError, match=message):
    build_task(resolve_config(WITHOUT_PERCEPTUAL | changes))


def test_run_trains_both_networks_and_saves_no_pretrained_weights(
  resolve_config, parts, tmp_path
):
  config = resolve_config(WITHOUT_PERCEPTUAL)
  state = run_training(config, tmp_path, 'train_and_eval')

  assert state['optimizers/model/iterations'] == 3
  assert state['optimizers/discriminator/iterations'] == 2
  assert state['ema/updates'] == 3
  assert not [name for name in state if 'average/discriminator' in name]
  vector = state['task/discriminator/head_0/unit_2/conv/vector']
  assert np.linalg.norm(vector) == pytest.approx(1, abs=1e-5)
  assert not [name for name in state if 'teacher/' in name or 'dino/' in name]
  teacher = pretrained.Siglip(parts['siglip'], config.task.model).load_teacher()
  encoder = model_directory.ModelDirectory(tmp_path).load_encoder()
  np.testing.assert_array_equal(
    encoder.embedding.positions, teacher.embedding.positions
  )
  assert np.any(encoder.vit.norm.scale != teacher.vit.norm.scale)
  logs = json.loads((tmp_path / 'validation' / 'metrics.jsonl').read_text())
  assert {'loss', 'psnr', 'ssim', 'mae', 'mse', 'bit_usage'} <= logs.keys()
  assert list((tmp_path / 'previews').glob('reconstructions-*.png'))


def test_decoder_training_leaves_the_tokens_identical(resolve_config, tmp_path):
  start = fixtures.write_model(tmp_path / 'start', ['tokenizer'])
  changes = WITHOUT_PERCEPTUAL | {'task.losses.adversarial': 0}
  with pytest.raises(BarError, match=r'task\.init_checkpoint'):
    run_training(
      resolve_config(changes, 'bar_fsq_16bits_decoder'), tmp_path / 'none'
    )

  changes['task.init_checkpoint'] = str(start)
  run_training(
    resolve_config(changes, 'bar_fsq_16bits_decoder'), tmp_path / 'run'
  )

  before, after = official_bar.load(start), official_bar.load(tmp_path / 'run')
  images = np.random.default_rng(0).integers(0, 256, [8, 16, 16, 3], np.uint8)
  bits = before.encode(images)
  assert (
    after.directory.get_tokenizer_fingerprint()
    == before.directory.get_tokenizer_fingerprint()
  )
  np.testing.assert_array_equal(after.encode(images), bits)
  assert np.any(after.decode(bits) != before.decode(bits))


@pytest.mark.parametrize(
  ('requested', 'is_flat', 'expected'),
  [(None, True, 0.1), (None, False, 0), (0.03, False, 0.03), (0, True, 0)],
)
def test_null_deblocking_is_calibrated_on_the_training_images(
  resolve_config, tmp_path, requested, is_flat, expected
):
  noise = np.random.default_rng(0).integers(256, size=[8, 40, 40, 3])
  images = np.full_like(noise, 128) if is_flat else noise
  np.save(tmp_path / 'images.npy', images.astype(np.uint8))
  changes = PIXEL_LOSSES_ONLY | {
    'task.losses.texture': 10,
    'task.model.deblocking': requested,
    'task.train_data.input_path': str(tmp_path / 'images.npy'),
  }
  task, model, _ = build_task(resolve_config(changes))

  task.save_model(model, tmp_path / 'model')

  saved = official_bar.load(tmp_path / 'model')
  assert saved.config.tokenizer.deblocking == expected


def test_init_checkpoint_of_other_architecture_is_rejected(
  resolve_config, tmp_path
):
  start = fixtures.write_model(tmp_path, ['tokenizer'])
  with pytest.raises(BarError, match=r'task\.model\.bits=6'):
    build_task(
      resolve_config(PIXEL_LOSSES_ONLY | {'task.init_checkpoint': str(start)})
    )


def test_init_checkpoint_takes_precedence_over_siglip(resolve_config, tmp_path):
  config = resolve_config(PIXEL_LOSSES_ONLY)
  task, model, _ = build_task(config)
  task.save_model(fixtures.randomize_weights(model), tmp_path)

  _, restored, _ = build_task(
    resolve_config(PIXEL_LOSSES_ONLY | {'task.init_checkpoint': str(tmp_path)})
  )

  np.testing.assert_equal(
    variable_io.get_variable_arrays(restored),
    variable_io.get_variable_arrays(model),
  )


@pytest.mark.slow
def test_replicas_accumulation_xla_and_a_restart_change_nothing(
  resolve_config, tmp_path
):
  # Adam would turn rounding errors in a zero gradient into whole steps.
  changes = WITHOUT_VGG | {
    f'{OPTIMIZER}.type': 'momentum',
    'task.train_data.global_batch_size': 8,
  }
  distributed = changes | {
    'runtime.num_cpus': 2,
    'runtime.enable_xla': True,
    'trainer.per_device_batch_size': 2,
  }
  expected = run_training(resolve_config(changes), tmp_path / 'plain')

  run_training(
    resolve_config(distributed | {'trainer.early_stop_steps': 3}),
    tmp_path / 'distributed',
  )
  state = run_training(resolve_config(distributed), tmp_path / 'distributed')

  for name, value in expected.items():
    np.testing.assert_allclose(state[name], value, atol=2e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize('xla', [True, False])
@pytest.mark.parametrize('dtype', ['bfloat16', 'float16'])
def test_full_recipe_runs_in_mixed_precision(
  xla, resolve_config, dtype, tmp_path
):
  changes = {
    'runtime.mixed_precision_dtype': dtype,
    'runtime.enable_xla': xla,
    'task.remat': True,
    'task.discriminator.start': 0,
    'trainer.train_steps': 12,
  }
  state = run_training(resolve_config(changes), tmp_path, 'train_and_eval')

  assert state['optimizers/model/iterations'] > 0
  assert state['optimizers/discriminator/iterations'] > 0
  logs = json.loads((tmp_path / 'validation' / 'metrics.jsonl').read_text())
  assert 0 < logs['lpips'] < 2
