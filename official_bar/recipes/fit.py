"""`bar fit`: trains a tokenizer, and then a generator on its tokens."""

import contextlib
import dataclasses
import itertools
import logging
import shlex
import shutil
import statistics
from pathlib import Path
from typing import ClassVar

import numpy as np

from official_bar import data
from official_bar.configs import fit as fit_config
from official_bar.configs import models, training
from official_bar.configs.parsing import schema
from official_bar.configs.parsing.overrides import FlatConfig
from official_bar.data import images, loader
from official_bar.data.sources import validation_split
from official_bar.inference import model as model_lib
from official_bar.recipes import (
  base,
  fit_report,
  plan_file,
  pretrained_base,
  run_directory,
)
from official_bar.training import distribution, summaries
from official_bar.utils import hardware
from official_bar.utils.errors import BarError
from official_bar.weights import model_directory, model_resolver

_log = logging.getLogger(__name__)

# Prefixes of the keys that apply to both stages. Others are the generator's.
_SHARED_PREFIXES = (
  'runtime',
  'trainer',
  'task.seed',
  'task.remat',
  'task.scoring',
  'task.train_data',
  'task.validation_data',
  'task.num_previews',
)
# The keys of `task.model` that may differ from the pretrained base's.
_BASE_INDEPENDENT_KEYS = 'dropout', 'style_width', 'deblocking'
_PROBE_IMAGE_COUNT, _PROBE_SIZE = 64, 16
_MIN_PHOTOGRAPH_SIZE = 128
# With more images than this, a model from scratch can compete with a tuned one.
_MAX_FINETUNING_ADVICE_COUNT = 100_000
_REPORT_GRIDS = 'samples', 'nearest', 'reconstructions'
_IMAGE_SIZE = 'task.model.image_size'
_STYLE_WIDTH = 'task.model.style_width'
_BATCH_SIZE = 'task.train_data.global_batch_size'
_FLIP, _SHIFT = 'task.train_data.random_flip', 'task.train_data.random_shift'
_AUGMENTATION_LABELS = 'task.augmentation_labels'
_INIT_CHECKPOINT = 'task.init_checkpoint'


class FitRecipe(base.Recipe):
  """Trains both networks from the pretrained base, a fit or scratch."""

  name = 'fit'
  experiments: ClassVar = {'tokenizer': 'bar_fsq_fit', 'generator': 'bar_fit'}
  reserved_keys: ClassVar = base.Recipe.reserved_keys | {
    _INIT_CHECKPOINT: '--init',
    'task.tokenizer': '--init, or bar train',
  }
  finalization_factor = 1.5  # Includes the report.

  def __init__(
    self,
    spec: str,
    output_directory: Path,
    overrides: FlatConfig,
    minutes: float | None,
    image_size: int | None,
    init: str | None,
    pretrained: bool,
  ):
    """Describes the job. The arguments are those of `official_bar.fit`."""
    if {_IMAGE_SIZE, f'tokenizer.{_IMAGE_SIZE}'} & overrides.keys():
      raise BarError(f'bar fit sets {_IMAGE_SIZE}. Use --image_size.')
    super().__init__(output_directory, overrides, minutes)
    self._spec, self._image_size, self._init = spec, image_size, init
    self._allows_pretrained = pretrained
    self._base_path = output_directory.absolute() / pretrained_base.SUBDIRECTORY

  def get_overrides(self, name: str) -> FlatConfig:
    shared, prefixed = {}, {}
    for key, value in self.overrides.items():
      prefix, _, suffix = key.partition('.')
      if prefix == name:
        prefixed[suffix] = value
      elif prefix not in self.experiments and (
        name == 'generator'
        or (key.startswith(_SHARED_PREFIXES) and key != base.CAPTIONS)
      ):
        shared[key] = value
    if name == 'tokenizer' and self._image_size:
      shared[_IMAGE_SIZE] = self._image_size
    return shared | prefixed

  def open_inputs(self) -> dict[str, str]:
    self._source, self._validation_source = self.open_splits(self._spec)
    self._source.require_images()
    fingerprints = base.compute_data_fingerprints(self._source)
    if self._init:
      self._base_model = model_resolver.open_model(self._init)
      fingerprints['init'] = self._base_model.get_weights_fingerprint()
    elif not self._allows_pretrained:
      fingerprints['pretrained'] = 'false'
    return fingerprints

  def create_stages(
    self, runtime: training.Runtime
  ) -> dict[str, plan_file.Stage]:
    if self.get_overrides('generator').keys() & {
      'task.model.grid_size',
      'task.model.bits',
    }:
      raise BarError(
        'task.model.grid_size and task.model.bits follow from the tokenizer. '
        'Set tokenizer.task.model.patch_size or tokenizer.task.model.bits.'
      )
    budget, initial_config = self._select_initial_model(runtime)
    self.minutes = budget.minutes
    values = fit_config.plan_tokenizer(
      budget, self.get_requested_steps('tokenizer'), initial_config.tokenizer
    )
    stages = {'tokenizer': self._create_stage('tokenizer', values)}
    tokenizer = schema.build(
      models.Tokenizer, stages['tokenizer'].settings['task']['model']
    )
    dtype = hardware.get_device().get_fastest_dtype(allow_float16=True)
    budget = dataclasses.replace(budget, dtype=dtype)
    values = fit_config.plan_generator(
      budget,
      tokenizer,
      self.get_requested_steps('generator'),
      initial_config.generator,
    )
    # Labels are on unless flips are off, so that a longer fit can add flips.
    values[_AUGMENTATION_LABELS] = bool(
      self.get_override('generator', _FLIP, bool | None) is not False
      or self.get_overrides('generator').get(_SHIFT, values.get(_SHIFT))
    )
    stages['generator'] = self._create_stage('generator', values)
    if budget.is_pretrained:
      shutil.rmtree(self._base_path, ignore_errors=True)  # Of a replaced plan.
      for stage in stages.values():
        stage.update_settings({_INIT_CHECKPOINT: pretrained_base.SUBDIRECTORY})
    _log_plan(tokenizer, stages['generator'], budget.is_pretrained)
    return stages

  def _select_initial_model(
    self, runtime: training.Runtime
  ) -> tuple[fit_config.FitBudget, models.Model]:
    """Returns the budget, and the networks to start from, which may be none."""
    order = validation_split.get_stratified_order(self._source.labels)
    probe = self._source.take(order[:_PROBE_IMAGE_COUNT])
    budget = self._measure_budget(runtime, probe)
    if self._init:
      return self._adapt_to_base_model(budget), self._base_model.config
    budget = budget.apply_options(self._image_size, self.minutes)
    sets_architecture = any(
      'task.model' in key and not key.endswith(_BASE_INDEPENDENT_KEYS)
      for key in self.overrides
    )
    config = None
    if self._allows_pretrained and not sets_architecture:
      config = pretrained_base.select_config(budget, probe)
    budget = dataclasses.replace(budget, is_pretrained=config is not None)
    return budget, config or models.Model()

  def _create_stage(self, name: str, values: FlatConfig) -> plan_file.Stage:
    stage = self.create_stage(name, values | self._get_validation_limits())
    stage.max_steps = fit_config.get_max_steps(
      len(self._source), stage.values[_BATCH_SIZE]
    )
    return stage

  def _get_validation_limits(self) -> FlatConfig:
    """Turns early stopping off where there is no validation image."""
    if self._validation_source:
      return {}
    return {'trainer.best_checkpoint_export_subdir': ''}

  def _measure_budget(
    self, runtime: training.Runtime, probe: data.Source
  ) -> fit_config.FitBudget:
    """Measures the devices, and `probe`, which has some training images."""
    source, device = self._source, hardware.get_device()
    sizes = list(loader.iterate_native_sizes(probe))
    native_size = statistics.median_low(
      sizes or [loader.get_native_size(source)]
    )
    batches = data.iterate_images(probe, _PROBE_SIZE, len(probe), channels=4)
    pixels = next(batches, np.zeros([1, 4], np.uint8))
    has_transparency = data.has_transparency(source)
    if any(map(self.get_requested_steps, self.experiments)):
      flops = (  # A measurement would make the plan depend on the load.
        fit_config.NOMINAL_ACCELERATOR_FLOPS
        if device.is_accelerator
        else fit_config.NOMINAL_CPU_FLOPS
      )
    else:
      flops = hardware.measure_flops()
    gpu_count = distribution.count_gpus(runtime)
    budget = fit_config.FitBudget(
      example_count=len(source),
      native_size=native_size,
      is_grayscale=not np.ptp(pixels[..., :3], axis=-1).any(),
      channels=4 if has_transparency else 3,
      flops=flops * (gpu_count or 1),
      replica_count=gpu_count or runtime.num_cpus,
      is_accelerator=device.is_accelerator,
      # A prompt takes the place of a style.
      allows_styles=not self.has_captions
      and self.get_override('generator', _STYLE_WIDTH, int | None) != 0,
      dtype=device.get_fastest_dtype(),
    )
    if not self._init and _should_finetune(budget, pixels):
      _log.warning(
        'These %s images look like photographs. On a GPU, fine-tuning a '
        'released model should give better samples than training from '
        'scratch: bar finetune --model=bar_b --data=%s --output=DIRECTORY',
        f'{len(source):,}',
        shlex.quote(self._spec),
      )
    return budget

  def _adapt_to_base_model(
    self, budget: fit_config.FitBudget
  ) -> fit_config.FitBudget:
    tokenizer = self._base_model.tokenizer_config
    if hardware.is_large_model(self._base_model.count_parameters('tokenizer')):
      raise BarError(
        f'init is {self._init}, whose tokenizer is too large for bar fit to '
        'train. Use bar finetune.'
      )
    if self._image_size not in (None, tokenizer.image_size):
      raise BarError(
        f'image_size is {self._image_size}, but init ({self._init}) has '
        f'{tokenizer.image_size}. Remove one of the two.'
      )
    budget = dataclasses.replace(budget, channels=tokenizer.channels)
    return budget.apply_options(tokenizer.image_size, self.minutes)

  def prepare_stage(self, name: str, config: training.Experiment) -> FlatConfig:
    paths = {base.INPUT_PATH: self._spec}
    if self._init and getattr(self._base_model.config, name):
      paths[_INIT_CHECKPOINT] = self._init
    elif config.task.init_checkpoint == pretrained_base.SUBDIRECTORY:
      if name == 'tokenizer' and not self._base_path.exists():
        pretrained_base.write_resized_copy(
          self._base_path, config.task.model, self._source.class_names
        )
      paths[_INIT_CHECKPOINT] = str(self._base_path)
    if name == 'generator':
      tokenizer_path = self.get_directory('tokenizer').absolute()
      paths['task.tokenizer'] = str(tokenizer_path)
      paths[base.INPUT_PATH] = base.ensure_token_cache(
        model_lib.load(tokenizer_path),
        self._source,
        config,
        self.output_directory,
      )
    return paths

  def get_time_fraction(self, name: str, stage: plan_file.Stage) -> float:
    if name == 'generator':
      return 1.0
    if stage.values[_INIT_CHECKPOINT] == pretrained_base.SUBDIRECTORY:
      return fit_config.PRETRAINED_TOKENIZER_TIME_FRACTION
    return fit_config.TOKENIZER_TIME_FRACTION

  def extend_stages(self, plan: plan_file.RecipePlan, names: list[str]) -> None:
    """Prepares the generator for a tokenizer that is trained further."""
    if 'tokenizer' not in names:
      return
    generator = plan.stages['generator']
    if 'generator' not in names:
      self._restart_generator(generator)
    generator.has_new_tokenizer = True
    image_size = plan.stages['tokenizer'].values[_IMAGE_SIZE]
    for name in names:
      stage = plan.stages[name]
      values = fit_config.plan_regularization(
        name,
        stage.values[base.TRAIN_STEPS],
        stage.values[_BATCH_SIZE],
        len(self._source),
        image_size,
      )
      if name == 'generator' and not stage.values.get(_AUGMENTATION_LABELS):
        values = {k: v for k, v in values.items() if k not in (_FLIP, _SHIFT)}
      stage.update_settings(values | self._get_validation_limits())
    tokens = self.output_directory / run_directory.TOKENS_SUBDIRECTORY
    shutil.rmtree(tokens, ignore_errors=True)

  def _restart_generator(self, stage: plan_file.Stage) -> None:
    """Moves a generator that cannot continue aside, to train it again."""
    root = self.output_directory
    candidates = (root / 'earlier' / str(n) for n in itertools.count(1))
    archive = next(path for path in candidates if not path.exists())
    if saved_step := self.get_saved_step('generator'):
      subdirectory = model_directory.RUN_SUBDIR
      shutil.copytree(root / subdirectory, archive / subdirectory)
      (root / subdirectory / 'metrics.json').unlink(missing_ok=True)
      for pattern in 'ckpt-*', 'checkpoint', 'train', 'validation':
        for path in root.glob(pattern):
          path.rename(archive / path.name)
      _log.info(
        'The generator starts again on the improved tokenizer. Its run of %d '
        'steps is now in %s.',
        *(saved_step, archive),
      )
    stage.stop_step, stage.first_step = None, 0
    stage.is_timed = not self.get_requested_steps('generator')

  def finish(self, plan: plan_file.RecipePlan) -> None:
    """Writes the report, unless it already describes these weights."""
    directory = self.output_directory
    model = model_directory.ModelDirectory(directory)
    fingerprint = model.get_weights_fingerprint()
    has_report = (directory / 'report.txt').exists()
    if not has_report or fingerprint != plan.report_fingerprint:
      fit_report.write_report(
        directory, self._source, self._validation_source, plan.minutes
      )
      _write_report_summaries(directory, self.get_saved_step('generator'))
      plan.report_fingerprint = fingerprint
      plan.write(directory)


def _write_report_summaries(directory: Path, step: int) -> None:
  """Adds the image grids of the report to the previews in TensorBoard."""
  paths = [directory / f'{name}.png' for name in _REPORT_GRIDS]
  grids = {
    path.stem: np.asarray(images.read_full_image(path))
    for path in paths
    if path.exists()
  }
  with contextlib.closing(summaries.SummaryWriter(directory)) as writer:
    writer.write_previews(step, grids)


def _should_finetune(budget: fit_config.FitBudget, pixels: np.ndarray) -> bool:
  """Returns whether a released model suits the data and the devices.

  Args:
    budget: The data and the devices.
    pixels: Thumbnails of some images, uint8 [n, S, S, 4].
  """
  if not (
    budget.is_accelerator
    and budget.native_size >= _MIN_PHOTOGRAPH_SIZE
    and budget.example_count <= _MAX_FINETUNING_ADVICE_COUNT
    and budget.channels == 3
    and not budget.is_grayscale
  ):
    return False
  # Drawings and icons have areas of exactly one color; photographs do not.
  is_flat = (pixels[:, :, 1:] == pixels[:, :, :-1]).all(-1)
  return bool(np.median(is_flat.mean((1, 2))) < 0.15)


def _log_plan(
  tokenizer: models.Tokenizer, generator: plan_file.Stage, is_pretrained: bool
) -> None:
  _log.info(
    'Plan: %d px %s, %d tokens of %d bits; generator of width %d and depth %d.',
    tokenizer.image_size,
    'RGBA' if tokenizer.channels == 4 else 'RGB',
    tokenizer.grid_size**2,
    tokenizer.bits,
    generator.values['task.model.width'],
    generator.values['task.model.num_layers'],
  )
  if is_pretrained:
    _log.info('Starting from the pretrained base (see --no-pretrained).')
  if tokenizer.channels == 4:
    _log.info(
      'The model keeps transparency. --background=COLOR makes an RGB one.'
    )
