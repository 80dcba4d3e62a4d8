import operator
import re
from pathlib import Path

import pytest

from official_bar.configs import models, settings
from official_bar.configs.parsing import overrides, schema
from official_bar.configs.upstream import key_mapping, translator
from official_bar.utils.errors import BarError

REFERENCE = Path(__file__).parents[2] / 'reference'
OPTIMIZER = 'trainer.optimizer_config.optimizer'
LEARNING_RATE = 'trainer.optimizer_config.learning_rate'

# A variation on BAR-B, with the authors' keys.
GENERATOR = """
experiment:
  name: bar_b
  output_dir: somewhere
  save_every: 700
  tokenizer_checkpoint: assets/tokenizer/bar_sfq_10bits_res512.bin
model:
  vq_model: {token_size: 16, codebook_size: 65536}
  generator: {hidden_size: 96, image_seq_len: 64, guidance_scale: 1.5}
dataset:
  params:
    pretokenization: /path/to/tokens
    train_shards_path_or_url: /path/to/train-{00..09}.tar
    eval_shards_path_or_url: /path/to/val-{00..09}.tar
optimizer:
  name: adamw
  params: {learning_rate: 2e-4, beta2: 0.9, weight_decay: 0.05}
lr_scheduler:
  params:
    learning_rate: ${optimizer.params.learning_rate}
    end_lr: ${optimizer.params.learning_rate}
training: {mixed_precision: no, use_ema: True, gradient_accumulation_steps: 2}
"""
TOKENIZER = """
experiment: {name: bar_fsq_16bits}
model:
  vq_model: {token_size: 12, codebook_size: 4096, vit_dec_patch_size: 8}
  discriminator: {dino_ckpt_path: assets/models/dino_vit_small_patch8_224.pth}
losses: {perceptual_loss: lpips-convnext_s-2.0-0.5, clip_loss_weight: 0.3}
dataset: {preprocessing: {crop_size: 128}}
optimizer:
  params:
    discriminator_learning_rate: ${optimizer.params.learning_rate}
"""


@pytest.fixture
def resolve(write_yaml):
  path = write_yaml(GENERATOR)
  return lambda *overrides: settings.resolve(None, [path], overrides=overrides)


def test_upstream_keys_apply_or_are_reported(resolve, caplog):
  defaults = schema.to_dict(settings.resolve('bar_b'))
  changes = settings.diff_configs(defaults, schema.to_dict(resolve()))
  assert {key: new for key, _, new in changes} == {
    'task.tokenizer': 'bar_fsq_10bits_res512',
    'task.model.width': 96,
    'task.model.grid_size': 8,
    'task.preview_sampling.guidance_scale': 1.5,
    'trainer.checkpoint_interval': 700,
    'trainer.optimizer_config.ema.enabled': True,
    f'{OPTIMIZER}.vit_adamw.beta_2': 0.9,
    f'{OPTIMIZER}.vit_adamw.weight_decay_rate': 0.05,
    f'{LEARNING_RATE}.base_rate': 2e-4,
    f'{LEARNING_RATE}.end_rate': 2e-4,
    'runtime.mixed_precision_dtype': 'float32',
  }
  (line,) = caplog.messages
  assert 'experiment.output_dir, training.gradient_accumulation_steps' in line


def test_upstream_tokenizer_file_is_translated(write_yaml):
  task = settings.resolve(
    None, [write_yaml(TOKENIZER)], f'{LEARNING_RATE}.base_rate=0.5'
  ).task
  model, losses = task.model, task.losses
  assert (model.bits, model.patch_size, model.image_size) == (12, 8, 128)
  assert (losses.lpips_share, losses.convnext_share) == (2, 0.5)
  assert losses.alignment == 0.3
  assert task.discriminator.learning_rate == 0.5
  assert task.pretrained.dino == 'timm/vit_small_patch8_224.dino'


@pytest.mark.parametrize(
  ('name', 'table'),
  [
    ('bar_b', key_mapping.GENERATOR),
    ('bar_fsq_16bits', key_mapping.TOKENIZER),
  ],
)
def test_every_target_is_a_native_key(name, table):
  config = settings.resolve(name)
  native_keys = overrides.flatten(schema.to_dict(config))
  assert set(translator.get_key_aliases(config).values()) <= native_keys.keys()
  for target in table.values():
    if isinstance(target, key_mapping.ConvertedKey):
      operator.attrgetter(target.key)(config)


@pytest.mark.parametrize(
  'key', ['optimizer.params.learning_rate', f'{LEARNING_RATE}.base_rate']
)
def test_references_follow_either_alias(resolve, key):
  rate = resolve(f'{key}=3e-4').trainer.optimizer_config.learning_rate
  assert rate.base_rate == rate.end_rate == 3e-4


def test_overrides_accept_upstream_keys(resolve):
  config = resolve(
    'model.generator.mbm_head.tokens_allocation=[2,2,5,7]',
    'training.max_grad_norm=3',
    'optimizer.name=SGD',
    'trainer.wandb_project=${experiment.output_dir}-${task.model.width}',
  )
  sgd = config.trainer.optimizer_config.optimizer.sgd
  assert (sgd.global_clipnorm, sgd.weight_decay_rate) == (3, 0.05)
  assert config.task.preview_sampling.tokens_allocation == [2, 2, 5, 7]
  assert config.trainer.wandb_project == 'somewhere-96'


def test_placeholders_are_ignored_and_tokens_override_shards(resolve, caplog):
  shards = 'dataset.params.train_shards_path_or_url=a-{0..3}.tar'
  tokens = 'dataset.params.pretokenization='
  task = resolve().task
  assert task.train_data.input_path == task.validation_data.input_path == ''
  assert resolve(shards).task.train_data.input_path == 'a-{0..3}.tar'
  assert resolve(shards, tokens).task.train_data.input_path == 'a-{0..3}.tar'
  assert 'train_shards' not in caplog.text
  assert resolve(f'{tokens}b', shards).task.train_data.input_path == 'b'
  assert 'train_shards' in caplog.text


def test_existing_tokenizer_file_overrides_the_released_name(
  resolve, tmp_path, monkeypatch
):
  path = 'assets/tokenizer/bar_sfq_10bits_res512.bin'
  monkeypatch.chdir(tmp_path)
  Path(path).parent.mkdir(parents=True)
  Path(path).touch()
  assert resolve().task.tokenizer == path


@pytest.mark.parametrize(
  ('arguments', 'message'),
  [
    ('training.sed=1', "Did you mean 'training.seed'?"),
    ('training.mixed_precision=fp8', 'must be one of no, bf16, fp16'),
    ('model.generator.image_seq_len=60', 'must be a square'),
    ('model.generator.latent_height=4', 'must be 8'),
    ('model.generator.target_codebook_size=4', 'must be 2'),
    ('model.vq_model.codebook_size=1024', 'must be 65536'),
    ('lr_scheduler.params.learning_rate=1', 'must be 0.0002'),
    ('losses.gram_loss_weight=1', 'is a key of a tokenizer'),
    ('training.seed=1 task.seed=2', 'set the same value'),
  ],
)
def test_invalid_upstream_values_are_rejected(resolve, arguments, message):
  with pytest.raises(BarError, match=re.escape(message)):
    resolve(*arguments.split())


def test_read_generator_config_reads_the_model_section():
  path = REFERENCE / 'generator_patch2' / 'config.yaml'
  model, sampling = translator.read_generator_config(path)
  assert model == models.Generator(
    width=24,
    num_layers=2,
    num_heads=2,
    grid_size=8,
    bits=10,
    patch_size=2,
    num_classes=4,
    num_class_tokens=2,
    head=models.BitHead(width=28, num_layers=1),
  )
  assert sampling == models.Sampling(
    guidance_scale=4.0, temperature=1.5, tokens_allocation=[4, 8, 12, 16]
  )


def test_read_generator_config_rejects_missing_sizes(write_yaml):
  with pytest.raises(BarError, match=r'lacks .*num_attention_heads'):
    translator.read_generator_config(write_yaml(GENERATOR))
