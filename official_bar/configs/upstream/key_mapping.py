"""The mapping from the authors' config keys to native keys."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from official_bar.configs import presets, tokenizer
from official_bar.configs.parsing import scalars
from official_bar.configs.types import Count
from official_bar.utils.errors import BarError, format_list


class ConvertedKey(NamedTuple):
  """A native key, and a converter that takes the upstream value and key."""

  key: str
  convert: Callable[[Any, str], Any]


class DerivedKey(NamedTuple):
  """An upstream key whose value follows from `source`, and is only checked."""

  source: str
  compute: Callable[[Any], float]


def _convert_precision(value: Any, key: str) -> str:
  names = {'no': 'float32', 'bf16': 'bfloat16', 'fp16': 'float16'}
  name = 'no' if value in (None, False) else str(value).lower()
  if name not in names:
    raise BarError(f'{key} must be one of {format_list(names)}; got {value!r}.')
  return names[name]


def _convert_optimizer(value: Any, key: str) -> Any:
  return 'vit_adamw' if str(value).lower() == 'adamw' else value


def _convert_grid_size(value: Any, key: str) -> int:
  cell_count = scalars.convert(Count, value, key)
  if math.isqrt(cell_count) ** 2 != cell_count:
    raise BarError(f'{key} ({cell_count}) must be a square, as the grid is.')
  return math.isqrt(cell_count)


def _convert_tokenizer(value: Any, key: str) -> Any:
  for name, file in presets.TOKENIZERS.items():
    if value in (f'assets/{file}', f'assets/tokenizer/{name}.bin'):
      return value if Path(value).exists() else name
  return value


def _convert_dino_path(value: Any, key: str) -> Any:
  is_default = value == 'assets/models/dino_vit_small_patch8_224.pth'
  is_missing = is_default and not Path(value).exists()
  return tokenizer.Pretrained.dino if is_missing else value


def _convert_perceptual_loss(value: Any, key: str) -> dict[str, Any]:
  combined = re.fullmatch(r'lpips-convnext_s-([\d.]+)-([\d.]+)', str(value))
  single_losses = {'lpips': (1, 0), 'convnext_s': (0, 1)}
  if not (
    weights := combined.groups() if combined else single_losses.get(str(value))
  ):
    raise BarError(
      f'{key} must be lpips, convnext_s or lpips-convnext_s-WEIGHT-WEIGHT; got '
      f'{value!r}.'
    )
  return {'lpips_share': weights[0], 'convnext_share': weights[1]}


OPTIMIZER = 'trainer.optimizer_config.optimizer'
_LEARNING_RATE = 'trainer.optimizer_config.learning_rate'
TOKENS = 'dataset.params.pretokenization'
SHARDS = 'dataset.params.train_shards_path_or_url'
_GRID_SIZE = DerivedKey('image_seq_len', lambda c: c.task.model.grid_size)
_LEVELS = DerivedKey('binary tokens', lambda c: 2)

# None marks a key with no counterpart. `*` stands for the selected optimizer.
Target = str | ConvertedKey | DerivedKey | None
Table = dict[str, Target]
_COMMON: Table = {
  'config': None,
  'experiment.project': 'trainer.wandb_project',
  'experiment.name': None,
  'experiment.output_dir': None,
  'experiment.logging_dir': None,
  'experiment.max_train_examples': 'task.train_data.num_examples',
  'experiment.save_every': 'trainer.checkpoint_interval',
  'experiment.eval_every': 'trainer.validation_interval',
  'experiment.generate_every': 'trainer.preview_interval',
  'experiment.log_every': 'trainer.summary_interval',
  'experiment.log_grad_norm_every': None,
  'experiment.resume': 'trainer.resume',
  'experiment.strict_loading': None,
  'model.vq_model.token_size': 'task.model.bits',
  'model.vq_model.codebook_size': DerivedKey(
    'token_size', lambda c: 2**c.task.model.bits
  ),
  'model.vq_model.levels_per_channel': _LEVELS,
  'model.vq_model.cnn_refine': None,
  SHARDS: 'task.train_data.input_path',
  'dataset.params.eval_shards_path_or_url': 'task.validation_data.input_path',
  'dataset.params.num_workers_per_gpu': None,
  'dataset.params.dataset_with_class_label': None,
  'dataset.preprocessing.resize_shorter_edge': (
    'task.train_data.resize_shorter_edge'
  ),
  'dataset.preprocessing.random_crop': 'task.train_data.random_crop',
  'dataset.preprocessing.random_flip': 'task.train_data.random_flip',
  'optimizer.name': ConvertedKey(f'{OPTIMIZER}.type', _convert_optimizer),
  'optimizer.params.learning_rate': f'{_LEARNING_RATE}.base_rate',
  'optimizer.params.beta1': f'{OPTIMIZER}.*.beta_1',
  'optimizer.params.beta2': f'{OPTIMIZER}.*.beta_2',
  'optimizer.params.weight_decay': f'{OPTIMIZER}.*.weight_decay_rate',
  'lr_scheduler.scheduler': f'{_LEARNING_RATE}.type',
  'lr_scheduler.params.learning_rate': DerivedKey(
    'optimizer.params.learning_rate',
    lambda c: c.trainer.optimizer_config.learning_rate.base_rate,
  ),
  'lr_scheduler.params.warmup_steps': f'{_LEARNING_RATE}.warmup_steps',
  'lr_scheduler.params.end_lr': f'{_LEARNING_RATE}.end_rate',
  'training.compile_model': 'runtime.enable_xla',
  'training.num_generated_images': 'task.num_previews',
  'training.gradient_accumulation_steps': None,
  'training.per_gpu_batch_size': 'trainer.per_device_batch_size',
  'training.mixed_precision': ConvertedKey(
    'runtime.mixed_precision_dtype', _convert_precision
  ),
  'training.enable_tf32': 'runtime.enable_tf32',
  'training.enable_wandb': 'trainer.enable_wandb',
  'training.use_ema': 'trainer.optimizer_config.ema.enabled',
  'training.seed': 'task.seed',
  'training.max_train_steps': 'trainer.train_steps',
  'training.max_grad_norm': f'{OPTIMIZER}.*.global_clipnorm',
}
GENERATOR: Table = _COMMON | {
  'tokenizer_config': None,
  'experiment.tokenizer_checkpoint': ConvertedKey(
    'task.tokenizer', _convert_tokenizer
  ),
  'experiment.generator_checkpoint': None,
  'experiment.num_fid_samples': None,
  'experiment.per_proc_batch_size': None,
  'experiment.random_seed': None,
  'experiment.sample_speed_benchmark': None,
  'model.vq_model.vit_dec_patch_size': None,
  'model.vq_model.clip_align_layer_id': None,
  'model.vq_model.encoder_lr_mult': None,
  'model.vq_model.use_checkpoint': None,
  'model.generator.hidden_size': 'task.model.width',
  'model.generator.num_hidden_layers': 'task.model.num_layers',
  'model.generator.num_attention_heads': 'task.model.num_heads',
  'model.generator.image_seq_len': ConvertedKey(
    'task.model.grid_size', _convert_grid_size
  ),
  'model.generator.latent_height': _GRID_SIZE,
  'model.generator.latent_width': _GRID_SIZE,
  'model.generator.patch_size': 'task.model.patch_size',
  'model.generator.condition_num_classes': 'task.model.num_classes',
  'model.generator.target_codebook_size': _LEVELS,
  'model.generator.repeat_class_condition': 'task.model.num_class_tokens',
  'model.generator.dropout': 'task.model.dropout',
  'model.generator.attn_drop': 'task.model.attention_dropout',
  'model.generator.class_label_dropout': 'task.label_dropout',
  'model.generator.use_checkpoint': 'task.remat',
  'model.generator.randomness_anneal_start': 'task.randomness_anneal_start',
  'model.generator.randomness_anneal_end': 'task.randomness_anneal_end',
  'model.generator.guidance_scale': 'task.preview_sampling.guidance_scale',
  'model.generator.mbm_head.width': 'task.model.head.width',
  'model.generator.mbm_head.num_layers': 'task.model.head.num_layers',
  'model.generator.mbm_head.randomize_temperature': (
    'task.preview_sampling.temperature'
  ),
  'model.generator.mbm_head.tokens_allocation': (
    'task.preview_sampling.tokens_allocation'
  ),
  TOKENS: 'task.train_data.input_path',
  'dataset.preprocessing.crop_size': None,
  'optimizer.params.discriminator_learning_rate': None,
  'training.online_tokenization_with_noises': None,
}
TOKENIZER: Table = _COMMON | {
  'model.vq_model.vit_dec_patch_size': 'task.model.patch_size',
  'model.vq_model.clip_align_layer_id': 'task.model.align_layer',
  'model.vq_model.encoder_lr_mult': 'task.encoder_lr_mult',
  'model.vq_model.use_checkpoint': 'task.remat',
  'model.discriminator.dino_ckpt_path': ConvertedKey(
    'task.pretrained.dino', _convert_dino_path
  ),
  'model.discriminator.norm_type': 'task.discriminator.norm_type',
  'losses.discriminator_start': 'task.discriminator.start',
  'losses.discriminator_factor': 'task.discriminator.factor',
  'losses.discriminator_weight': 'task.losses.adversarial',
  'losses.perceptual_loss': ConvertedKey(
    'task.losses', _convert_perceptual_loss
  ),
  'losses.perceptual_weight': 'task.losses.perceptual',
  'losses.reconstruction_weight_l1': 'task.losses.l1',
  'losses.reconstruction_weight_l2': 'task.losses.l2',
  'losses.clip_loss_weight': 'task.losses.alignment',
  'losses.gram_loss_weight': 'task.losses.gram',
  'dataset.preprocessing.crop_size': 'task.model.image_size',
  'optimizer.params.discriminator_learning_rate': (
    'task.discriminator.learning_rate'
  ),
}
