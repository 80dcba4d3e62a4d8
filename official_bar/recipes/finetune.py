"""`bar finetune`: adds the classes or captions of some data to a model."""

import logging
import shlex
from pathlib import Path
from typing import ClassVar

from official.core import task_factory

from official_bar import data
from official_bar.configs import finetune as finetune_config
from official_bar.configs import models, settings, training
from official_bar.configs.parsing import overrides as overrides_lib
from official_bar.configs.parsing import schema
from official_bar.configs.parsing.overrides import FlatConfig
from official_bar.configs.types import Count, Fraction
from official_bar.evaluation import pixel_similarity
from official_bar.inference import model as model_lib
from official_bar.recipes import base, plan_file, run_directory
from official_bar.tasks import memory_planner, replay, warm_start
from official_bar.training import distribution, run_metadata
from official_bar.utils import hardware
from official_bar.utils.errors import BarError
from official_bar.weights import model_directory, model_resolver

_log = logging.getLogger(__name__)

RANK, REPLAY = 'task.rank', 'task.replay'
_MATCH_CLASSES = 'task.match_classes'
_DEFAULT_RANK, _DEFAULT_REPLAY = 16, 0.5
_PROBE_IMAGE_COUNT = 32
_MIN_EXPLAINED_VARIANCE = {'luma': 0.25, 'chroma': 0.5}


class BaseModelRecipe(base.Recipe):
  """A recipe of one stage, which trains the generator of a base model."""

  def __init__(
    self,
    model_spec: str,
    spec: str,
    output_directory: Path,
    overrides: FlatConfig,
    minutes: float | None = None,
  ):
    """Describes the job.

    Args:
      model_spec: The base model, as `official_bar.load` takes it.
      spec: The training data; empty if there is none.
      output_directory: The run directory.
      overrides: The user's config values.
      minutes: The time budget.
    """
    super().__init__(output_directory, overrides, minutes)
    self.model_spec, self.spec = model_spec, spec
    self.model_paths = dict.fromkeys(
      ['task.init_checkpoint', 'task.tokenizer'], model_spec
    )

  def open_inputs(self) -> dict[str, str]:
    self.base_model = model_resolver.open_model(self.model_spec)
    self.generator_config = self.base_model.generator_config
    fingerprints = {'model': self.base_model.get_fingerprint()}
    if self.spec:
      self.source, _ = self.open_splits(self.spec)
      fingerprints |= base.compute_data_fingerprints(self.source)
    return fingerprints

  def prepare_stage(self, name: str, config: training.Experiment) -> FlatConfig:
    input_path = self.spec and base.ensure_token_cache(
      model_lib.Model(self.base_model),
      self.source,
      config,
      self.output_directory,
    )
    return self.model_paths | {base.INPUT_PATH: input_path}

  def plan_device_values(self, defaults: FlatConfig) -> FlatConfig:
    """Returns the dtype, XLA and LoRA rank that suit the device.

    Args:
      defaults: The recipe's other values, for the memory estimate.
    """
    device = hardware.get_device()
    values: FlatConfig = {
      'runtime.mixed_precision_dtype': device.get_fastest_dtype(
        self.base_model.count_parameters('generator'), allow_float16=True
      ),
      # On a CPU, XLA trains more slowly.
      'runtime.enable_xla': None if device.is_accelerator else False,
    }
    if RANK in self.overrides:
      rank = self.get_override('generator', RANK, Count | None)
    else:
      config = self.resolve_config('generator', defaults | values)
      rank = select_rank(config, device)
    return values | {RANK: rank}


def select_rank(
  config: training.Experiment, device: hardware.Device
) -> int | None:
  """Returns a LoRA rank, if training every weight would not suit `device`."""
  if config.task.model.resolve_quantization():
    return None
  replica_count = (
    distribution.count_gpus(config.runtime) or config.runtime.num_cpus
  )

  def select_plan(rank: int | None) -> memory_planner.MemoryPlan:
    candidate = schema.replace(config, {'task': {'rank': rank}})
    footprint = task_factory.get_task(candidate.task).footprint()
    footprint = footprint._replace(auxiliary_parameters=0)  # Tokens are cached.
    return memory_planner.select_plan(
      candidate, footprint, replica_count, device
    )

  plan = select_plan(None)
  if not device.has_memory_for(plan.total):
    reason = f'take {plan.total / 1e9:.0f} GB'
  elif (
    device.is_accelerator
    and plan.is_underutilized
    and not plan.is_size_fixed
    and select_plan(_DEFAULT_RANK).size >= 2 * plan.size
  ):
    reason = f'limit the micro-batch size to {plan.size}'
  else:
    return None
  _log.warning(
    'Training every weight would %s on %s, so this trains LoRA adapters, as '
    'with --rank=%d. Set task.rank=null to prevent that.',
    *(reason, device, _DEFAULT_RANK),
  )
  return _DEFAULT_RANK


class FinetuneRecipe(BaseModelRecipe):
  """Fine-tunes a generator for a fixed number of steps."""

  name = 'finetune'
  experiments: ClassVar = {'generator': 'bar_finetune'}

  def __init__(
    self,
    model_spec: str,
    spec: str,
    output_directory: Path,
    overrides: FlatConfig,
    train_blocks: int | None,
    check_tokenizer: bool,
  ):
    """Describes the job. The arguments are those of `official_bar.finetune`."""
    super().__init__(model_spec, spec, output_directory, overrides)
    self._train_blocks, self._check_tokenizer = train_blocks, check_tokenizer

  def open_inputs(self) -> dict[str, str]:
    fingerprints = super().open_inputs()
    if self._train_blocks:
      frozen = _list_frozen_paths(self.generator_config, self._train_blocks)
      self.overrides = {'task.frozen': frozen} | self.overrides
    return fingerprints

  def build_length(self, name: str, steps: int, first_step: int) -> FlatConfig:
    return finetune_config.build_schedule(steps)

  def create_stages(
    self, runtime: training.Runtime
  ) -> dict[str, plan_file.Stage]:
    if self._check_tokenizer and not self.source.has_tokens:
      _check_reconstructions(model_lib.Model(self.base_model), self.source)
    fraction, class_count = self._plan_replay()
    steps = self.get_requested_steps('generator')
    steps = steps or finetune_config.get_default_steps(
      len(self.source), fraction, class_count
    )
    layer_count = self.generator_config.num_layers
    values = {
      **finetune_config.derive_model_values(self.base_model.config),
      **finetune_config.build_schedule(steps),
      **self.model_paths,
      REPLAY: fraction,
      'task.balance_null_class': True,
      'task.distilled_guidance_scale': self._get_distilled_guidance_scale(),
      # The first layer learns at a quarter of the last one's rate.
      'trainer.optimizer_config.optimizer.vit_adamw.layer_decay': 0.25
      ** (1 / (layer_count + 1)),
    }
    values |= self.plan_device_values(values)
    values |= finetune_config.plan_learning(
      self.generator_config.width, values[RANK]
    )
    return {'generator': self.create_stage('generator', values)}

  def _plan_replay(self) -> tuple[float, int]:
    """Returns the replayed fraction, and the classes that the data lacks."""
    fraction = self.get_override('generator', REPLAY, Fraction | None)
    if REPLAY in self.overrides and fraction is None:
      return 0.0, 0
    base_names = self.base_model.config.class_names
    _, labels = warm_start.match_classes(
      base_names, self.source, self.overrides.get(_MATCH_CLASSES, 'auto')
    )
    class_count = len(
      replay.find_missing_classes(len(base_names), self.source.labels, labels)
    )
    if fraction is None:
      fraction = _DEFAULT_REPLAY if class_count else 0.0
    return fraction, class_count

  def _get_distilled_guidance_scale(self) -> float | None:
    config = self.base_model.config
    if config.sampling.guidance_scale > 1:
      return None
    scale = config.distilled_guidance_scale
    if scale is None and self.base_model.provenance.is_distilled:
      scale = models.Sampling().guidance_scale  # Format 1 did not store it.
    if not scale or scale <= 1:
      return None
    _log.info(
      'The base model is distilled, so the new classes are trained with '
      'guidance scale %g built in (task.distilled_guidance_scale).',
      scale,
    )
    return scale

  def recover_stages(self) -> dict[str, plan_file.Stage] | None:
    """Reads the config of a run that was stored before `plan.json` was."""
    path = self.output_directory / run_metadata.PARAMS_FILE
    values = overrides_lib.read_file(path) if path.exists() else {}
    tokens = self.output_directory / run_directory.TOKENS_SUBDIRECTORY
    if not (
      values.get('experiment') == 'bar_b'
      and values.get('task.init_checkpoint')
      and (tokens.exists() or values.get(base.INPUT_PATH) == self.spec)
    ):
      return None
    config = settings.resolve('bar_finetune', [path])
    stored_path = model_directory.find_model_directory(
      config.task.init_checkpoint
    )
    if stored_path and (
      model_directory.ModelDirectory(stored_path).get_fingerprint()
      != self.base_model.get_fingerprint()
    ):
      raise BarError(
        f'Cannot resume {self.output_directory}: model is {self.model_spec}, '
        f'but it was started from {config.task.init_checkpoint}.'
      )
    self.prepare_stage('generator', config)  # Rejects other data.
    stage = plan_file.Stage(settings=schema.to_dict(config), is_timed=False)
    trained_path = model_directory.find_model_directory(self.output_directory)
    base_names = self.base_model.config.class_names
    if (
      trained_path
      and model_directory.read_config(trained_path).class_names == base_names
      and self.source.class_names == [str(i) for i in range(len(base_names))]
    ):
      stage.update_settings({_MATCH_CLASSES: 'index'})
    return {'generator': stage}


def _check_reconstructions(model: model_lib.Model, source: data.Source) -> None:
  """Raises an error if the tokenizer loses what the generator should learn."""
  batches = data.iterate_images(
    source,
    model.image_size,
    _PROBE_IMAGE_COUNT,
    _PROBE_IMAGE_COUNT,
    channels=model.directory.tokenizer_config.channels,
  )
  if (originals := next(batches, None)) is None:
    return  # Tokenizing reports the corrupt images.
  reconstructions = model.decode(model.encode(originals))
  psnr = pixel_similarity.compute_psnr(originals, reconstructions)
  fractions = pixel_similarity.compute_explained_variance(
    originals, reconstructions
  )
  for name, fraction in fractions.items():
    if fraction < (minimum := _MIN_EXPLAINED_VARIANCE[name]):
      raise BarError(
        f'The tokenizer reconstructs {fraction:.0%} of the {name} in '
        f'{source.spec} (minimum {minimum:.0%}; PSNR {psnr:.1f} dB), and '
        'fine-tuning does not update it. Train one with `bar fit '
        f'--data={shlex.quote(source.spec)} --output=DIRECTORY`, or pass '
        '--no-check_tokenizer.'
      )
  _log.info('The tokenizer reconstructs the images at %.1f dB.', psnr)


def _list_frozen_paths(
  config: models.Generator, trained_block_count: int
) -> list[str]:
  """Returns a `task.frozen` that leaves out the classes and the last blocks."""
  blocks = range(max(config.num_layers - trained_block_count, 0))
  return [
    *(f'backbone/block_{index}/' for index in blocks),
    'backbone/input/embedding/',
    '_positions',
    'head/',
  ]
