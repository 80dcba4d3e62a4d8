"""The interface of a recipe, and the helpers with which it plans its stages."""

import abc
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from official.core import exp_factory

from official_bar import data
from official_bar.configs import fit as fit_config
from official_bar.configs import settings, training
from official_bar.configs.parsing import overrides as overrides_lib
from official_bar.configs.parsing import scalars, schema
from official_bar.configs.parsing.overrides import FlatConfig
from official_bar.configs.types import Count
from official_bar.data.sources import source as source_lib
from official_bar.inference import model as model_lib
from official_bar.recipes import plan_file, run_directory
from official_bar.weights import checkpoints, model_directory

TRAIN_STEPS = 'trainer.train_steps'
INPUT_PATH = 'task.train_data.input_path'
CAPTIONS = 'task.train_data.captions'
# Prefixes of the keys that choose where a job runs and what it logs. They are
# not part of its identity, and apply only to the start that sets them.
_OPERATIONAL_PREFIXES = (
  'runtime.',
  'task.num_previews',
  'task.preview_sampling.',
  'task.remat',
  'task.scoring.',
  'task.train_data.num_workers',
  'task.validation_data.',
  'trainer.checkpoint_',
  'trainer.enable_wandb',
  'trainer.max_',
  'trainer.per_device_batch_size',
  'trainer.preview_interval',
  'trainer.summary_interval',
  'trainer.validation_',
  'trainer.wandb_project',
)
_VALIDATION_PATH = 'task.validation_data.input_path'
_DTYPE = 'runtime.mixed_precision_dtype'


class Recipe(abc.ABC):
  """A job that `stages.run_recipe` plans once, and then runs stage by stage.

  Attributes:
    name: The name of its command.
    experiments: The experiment of each stage, in the order in which they run.
    reserved_keys: The option to use for each key that the recipe sets itself.
    finalization_factor: See `time_budget.TimeBudgetCallback`.
    output_directory: The run directory.
    overrides: The user's config values.
    minutes: The time budget. If it is None, `create_stages` may choose one.
  """

  name: ClassVar[str]
  experiments: ClassVar[dict[str, str]]
  reserved_keys: ClassVar[dict[str, str]] = {
    INPUT_PATH: '--data',
    'task.init_checkpoint': '--model',
    'task.tokenizer': '--model',
  }
  finalization_factor: ClassVar[float] = 0.0

  def __init__(
    self,
    output_directory: Path,
    overrides: FlatConfig,
    minutes: float | None = None,
  ):
    self.output_directory, self.overrides = output_directory, overrides
    self.minutes = minutes

  @abc.abstractmethod
  def open_inputs(self) -> dict[str, str]:
    """Opens the data and any base model, and returns their fingerprints."""

  @abc.abstractmethod
  def create_stages(
    self, runtime: training.Runtime
  ) -> dict[str, plan_file.Stage]:
    """Plans each stage of a new job, for the devices of `runtime`."""

  @abc.abstractmethod
  def prepare_stage(self, name: str, config: training.Experiment) -> FlatConfig:
    """Writes the caches that a stage needs, and returns its input paths."""

  def get_overrides(self, name: str) -> FlatConfig:
    """Returns the user's values for the stage `name`."""
    return self.overrides

  def get_time_fraction(self, name: str, stage: plan_file.Stage) -> float:
    """Returns the fraction of the time budget at which a stage ends."""
    return 1.0

  def recover_stages(self) -> dict[str, plan_file.Stage] | None:
    """Returns the stages of a run that was stored without a plan, if any."""
    return None

  def build_length(self, name: str, steps: int, first_step: int) -> FlatConfig:
    """Returns the values with which a stage at `first_step` ends at `steps`."""
    if not first_step:
      return fit_config.build_schedule(name, steps)
    return fit_config.build_ending(name, steps, (steps - first_step) // 2)

  def extend_stages(self, plan: plan_file.RecipePlan, names: list[str]) -> None:  # noqa: B027
    """Is called when the stages `names` of `plan` have been made longer."""

  def finish(self, plan: plan_file.RecipePlan) -> None:  # noqa: B027
    """Is called after the last stage, also where no stage had to run."""

  @property
  def has_captions(self) -> bool:
    """Whether the user has asked to train the generator on captions."""
    return bool(self.get_override('generator', CAPTIONS, bool | None))

  def open_splits(self, spec: str) -> tuple[data.Source, data.Source]:
    """Returns the generator's training and validation data for `spec`."""
    return data.open_splits(
      spec,
      self.get_override('generator', _VALIDATION_PATH, str | None) or '',
      needs_captions=self.has_captions,
    )

  def get_directory(self, name: str) -> Path:
    """Returns the run directory of a stage. The generator's is the output."""
    is_generator = name == 'generator'
    return self.output_directory / ('' if is_generator else name)

  def get_saved_step(self, name: str) -> int:
    """Returns the step of a stage's newest checkpoint, or 0."""
    store = checkpoints.CheckpointStore(self.get_directory(name), 1)
    return max(store.list_steps(), default=0)

  def is_finished(self, name: str, stage: plan_file.Stage) -> bool:
    """Returns whether a stage has exported and evaluated its last step."""
    directory = self.get_directory(name)
    steps = [row['step'] for row in checkpoints.read_evaluations(directory)]
    return (
      not stage.is_timed
      and max(steps, default=0) >= stage.last_step
      and model_directory.find_model_directory(directory) is not None
    )

  def get_requested_steps(self, name: str) -> int | None:
    """Returns the user's `trainer.train_steps` for a stage, if there is one."""
    return self.get_override(name, TRAIN_STEPS, Count | None)

  def get_override(self, name: str, key: str, value_type: Any) -> Any:
    """Returns the user's value of `key` for a stage, or None."""
    return scalars.convert(value_type, self.get_overrides(name).get(key), key)

  def resolve_config(
    self, name: str, defaults: Mapping[str, Any]
  ) -> training.Experiment:
    """Returns the config of a stage: the user's values over `defaults`."""
    return settings.resolve(
      self.experiments[name],
      overrides=self.get_overrides(name),
      recipe=overrides_lib.unflatten(defaults),
    )

  def create_stage(
    self, name: str, defaults: FlatConfig, **limits: Any
  ) -> plan_file.Stage:
    """Returns the plan of a stage.

    Args:
      name: The stage.
      defaults: The recipe's values. `trainer.train_steps` is an estimate, if
        the recipe has a time budget and the user sets no length.
      **limits: `min_steps` and `max_steps` of `plan_file.Stage`.
    """
    requested_steps = self.get_requested_steps(name)
    steps = requested_steps or defaults[TRAIN_STEPS]
    defaults = defaults | self.build_length(name, steps, 0)
    self.resolve_config(name, defaults)  # Checks the operational keys too.
    overrides = select_training_overrides(self.get_overrides(name))
    config = settings.resolve(
      self.experiments[name],
      overrides=overrides,
      recipe=overrides_lib.unflatten(defaults),
    )
    values = overrides_lib.flatten(schema.to_dict(config))
    unplanned_values = overrides_lib.flatten(
      schema.to_dict(exp_factory.get_exp_config(self.experiments[name]))
    )
    has_length = requested_steps or config.trainer.early_stop_steps
    return plan_file.Stage(
      settings=schema.to_dict(config),
      is_timed=bool(self.minutes) and not has_length,
      # An override that repeats a fixed default can be removed again.
      override_keys=[
        key
        for key in overrides
        if key in defaults or values.get(key) != unplanned_values.get(key)
      ],
      planned_steps=steps,
      **limits,
    )


def select_training_overrides(overrides: FlatConfig) -> FlatConfig:
  """Returns those of `overrides` that affect the trained model."""
  return {
    key: value
    for key, value in overrides.items()
    if key == _DTYPE or not key.startswith(_OPERATIONAL_PREFIXES)
  }


def compute_data_fingerprints(source: data.Source) -> dict[str, str]:
  """Returns hashes of the examples of `source`, and of its class names."""
  # A single class is named after its directory, which may be renamed.
  names = source.class_names if len(source.class_names) > 1 else []
  return {
    'data': data.compute_content_hash(source),
    plan_file.CLASS_NAMES: source_lib.compute_digest(ascii(names).encode()),
  }


def ensure_token_cache(
  model: model_lib.Model,
  source: data.Source,
  config: training.Experiment,
  output_directory: Path,
) -> str:
  """Writes a token cache to `output_directory/tokens`, and returns its path.

  Args:
    model: Has the tokenizer.
    source: The training data.
    config: The generator's config.
    output_directory: The run directory.

  Returns:
    The path of the cache, or `source.spec` if `source` holds tokens or if its
    crops vary in a way that the cache does not store.
  """
  data_config = config.task.train_data
  if (
    source.has_tokens
    or data_config.random_crop
    or data_config.resize_shorter_edge
    or data_config.random_shift
  ):
    return source.spec
  path = (output_directory / run_directory.TOKENS_SUBDIRECTORY).absolute()
  data.write_token_cache(
    source,
    path,
    encode=model.encode,
    image_size=model.image_size,
    fingerprint=model.directory.get_tokenizer_fingerprint(),
    batch_size=model.tokenizer_batch_size,
    flip=data_config.random_flip,
    channels=model.directory.tokenizer_config.channels,
  )
  return str(path)
