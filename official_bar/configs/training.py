"""The config fields that all tasks share.

These extend Model Garden's classes. Only the fields declared here take effect;
those that are merely inherited cannot be changed.
"""

import dataclasses
import math
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Literal, Self

import tensorflow as tf
from annotated_types import Ge, Le
from official.core import config_definitions

from official_bar.configs.optimization import Optimization
from official_bar.configs.parsing import schema
from official_bar.configs.types import Count, Index, Positive, Seed, make_field
from official_bar.utils.errors import BarError

# The directories in which a run stores its other outputs.
_RESERVED_SUBDIRS = (
  *('damaged', 'imports', 'logs', 'own_samples', 'previews'),
  *('tokenizer', 'tokens', 'train', 'validation'),
)


@dataclasses.dataclass
class TrainData(schema.Config, config_definitions.DataConfig):
  """The training data.

  Attributes:
    input_path: A data source, written as for `--data`.
    global_batch_size: Examples in one update, over all devices and
      micro-batches.
    num_examples: The size of an epoch in a `--dry_run` without data. A run
      counts its data instead.
    resize_shorter_edge: Size of an image's shorter edge before the crop. Null
      is the tokenizer's image size.
    random_crop: Whether the crop is random instead of central.
    random_flip: Whether half of the images are mirrored.
    random_shift: The maximum shift of an image in each direction, in pixels,
      with its edge repeated. Null disables it.
    balance: Oversamples rare classes: an image is repeated in an epoch by the
      square root of the largest class's size over its class's, up to this many
      times. Null disables it.
    captions: Whether to train on the source's captions, as `--captions` does.
    num_workers: Threads that read and decode. Null is one for each core.
  """

  input_path: str = ''
  global_batch_size: Count = 2048
  num_examples: Count = 1_281_167
  resize_shorter_edge: Count | None = None
  random_crop: bool = False
  random_flip: bool = True
  random_shift: Count | None = None
  balance: Annotated[int, Ge(1), Le(100)] | None = None
  captions: bool = False
  num_workers: Count | None = None

  MODEL_GARDEN_DRIVER_FIELDS: ClassVar = {'is_training': Literal[True, None]}


@dataclasses.dataclass
class ValidationData(schema.Config, config_definitions.DataConfig):
  """The validation data.

  Attributes:
    input_path: A data source: its validation split if it has one, and never a
      training image. Empty is the training source's validation split or, where
      it has none, a fixed subset that is held out of training.
    global_batch_size: Examples in a batch, over all devices. Null is one
      micro-batch for each device.
  """

  input_path: str = ''
  global_batch_size: Count | None = None

  MODEL_GARDEN_DRIVER_FIELDS: ClassVar = {'is_training': Literal[False, None]}


@dataclasses.dataclass
class Scoring(schema.Config):
  """Sample quality scores, such as FID, that are added to each evaluation.

  Attributes:
    extractor: `inception`, `dinov2`, or the path of either. Empty disables
      scoring.
    num_images: Images to generate or reconstruct for each score.
    reference: The reference set for generated images, written as for
      `bar evaluate`. Empty is the validation data.
  """

  extractor: str = ''
  num_images: Count = 5000
  reference: str = ''


@dataclasses.dataclass
class Task(schema.Config, config_definitions.TaskConfig):
  """The fields of every task.

  Attributes:
    init_checkpoint: A model to start from, written as for `--model`.
    train_data: The training data.
    validation_data: The validation data.
    frozen: Variables whose name contains one of these substrings are not
      trained, and have no optimizer state.
    remat: Gradient checkpointing: whether blocks are recomputed in the backward
      pass, which saves memory and costs about a third more time. Null enables
      it if the device would otherwise hold too few examples.
    seed: Fixes initial weights, data order and all noise.
    num_previews: Images in each preview grid.
    scoring: Scores added to each evaluation.
  """

  init_checkpoint: str = ''
  train_data: TrainData = make_field(TrainData)
  validation_data: ValidationData = make_field(ValidationData)
  frozen: list[str] = make_field(list)
  remat: bool | None = None
  seed: Seed = 42
  num_previews: Count = 10
  scoring: Scoring = make_field(Scoring)

  def scale_step_values(self, factor: float) -> dict[str, Any]:
    """Returns the step-valued fields for a run `factor` times as long."""
    return {}


@dataclasses.dataclass
class Trainer(schema.Config, config_definitions.TrainerConfig):
  """The training loop.

  Attributes:
    optimizer_config: The optimizer, its learning rate schedule and EMA.
    train_steps: Length of the run and of its schedule.
    early_stop_steps: Ends the run at this step without changing its schedule.
    per_device_batch_size: The maximum micro-batch size. Gradients accumulate
      until the global batch is reached. Null is the largest that fits in the
      device's memory.
    summary_interval: Steps between TensorBoard scalars.
    preview_interval: Steps between preview grids. Null disables them.
    validation_interval: Steps between evaluations. Null evaluates only after
      the last step.
    validation_steps: Batches in an evaluation; -1 is all of them.
    checkpoint_interval: Steps between checkpoints.
    checkpoint_minutes: The maximum time between checkpoints.
    max_to_keep: Checkpoints to keep.
    resume: Whether a `model_dir` with checkpoints is resumed. If false, it is
      rejected.
    max_bad_steps: The number of consecutive steps with a non-finite loss or
      gradient that stops the run.
    best_checkpoint_export_subdir: Directory inside `model_dir` for the best
      model so far. `model` keeps the best in place of the latest. Empty
      disables it.
    best_checkpoint_eval_metric: The evaluation metric that selects it.
    best_checkpoint_metric_comp: Whether a lower or a higher value is better.
    continuous_eval_timeout: Seconds that `continuous_eval` waits for a new
      checkpoint.
    wandb_project: Mirrors TensorBoard to this Weights & Biases project, when
      `enable_wandb` is set.
    enable_wandb: Needs the `wandb` extra.
  """

  optimizer_config: Optimization = make_field(Optimization)
  train_steps: Count = 250_000
  early_stop_steps: Count | None = None
  per_device_batch_size: Count | None = None
  summary_interval: Count = 50
  preview_interval: Count | None = 5000
  validation_interval: Count | None = 5000
  validation_steps: Count | Literal[-1] = -1
  checkpoint_interval: Count = 50_000
  checkpoint_minutes: Positive = 30.0
  max_to_keep: Count = 3
  resume: bool = True
  max_bad_steps: Count = 10
  best_checkpoint_export_subdir: str = ''
  best_checkpoint_eval_metric: str = 'loss'
  best_checkpoint_metric_comp: Literal['lower', 'higher'] = 'lower'
  continuous_eval_timeout: Index = 3600
  wandb_project: str = 'bar'
  enable_wandb: bool = False

  MODEL_GARDEN_DRIVER_FIELDS: ClassVar = {
    'steps_per_loop': Count,
    'train_tf_function': bool,
    'train_tf_while_loop': bool,
    'eval_tf_function': bool,
    'validation_summary_subdir': str,
  }

  def __post_init__(self, *args: Any) -> None:
    # Model Garden's default sends requests to the GCE metadata host.
    self.preemption_on_demand_checkpoint = False
    self.recovery_max_trials = -1  # The step skips non-finite updates itself.
    super().__post_init__(*args)

  @property
  def steps_per_loop(self) -> int:
    """Orbit needs loops that end at every summary."""
    return math.gcd(vars(self)['steps_per_loop'], self.summary_interval)

  @property
  def last_step(self) -> int:
    return min(self.train_steps, self.early_stop_steps or self.train_steps)

  def check(self) -> None:
    self.optimizer_config.learning_rate.get_phases(self.train_steps, None)
    path = PurePath(self.best_checkpoint_export_subdir)
    if self.best_checkpoint_export_subdir and (
      path.is_absolute()
      or '..' in path.parts
      or not path.parts
      or path.parts[0] in _RESERVED_SUBDIRS
      or (path.parts[0] == 'model' and len(path.parts) > 1)
    ):
      raise BarError(
        'best_checkpoint_export_subdir is '
        f'{self.best_checkpoint_export_subdir!r}; expected the name of a '
        'directory inside model_dir that the run does not otherwise use.'
      )


@dataclasses.dataclass
class Runtime(schema.Config, config_definitions.RuntimeConfig):
  """Devices and numerical precision.

  Attributes:
    distribution_strategy: The `tf.distribute` strategy.
    num_gpus: GPUs to use on each host. Null is all that are visible.
    num_cpus: Logical CPUs to mirror over, where no GPU is used.
    tpu: The TPU's name; `local` on a TPU VM.
    worker_hosts: Comma-separated `host:port` of every worker, unless
      `TF_CONFIG` gives them.
    task_index: This worker's index in `worker_hosts`.
    mixed_precision_dtype: The dtype of matmuls. Weights, norms and losses stay
      float32. On a GPU without bfloat16, such as a T4 or V100, the default is
      float16 for a generator and float32 otherwise.
    enable_xla: Whether the step is compiled with XLA. Null compiles it except
      for large models on a CPU, which XLA would slow down.
    enable_tf32: Whether GPUs may use TensorFloat-32 for float32 matmuls.
    attention_kernel: `cudnn` uses fused attention, which needs XLA, a 16-bit
      dtype and a GPU of compute capability 8 or more.
  """

  distribution_strategy: Literal[
    'one_device', 'mirrored', 'multi_worker_mirrored', 'tpu'
  ] = 'mirrored'
  num_gpus: Index | None = None
  num_cpus: Count = 1
  tpu: str | None = None
  worker_hosts: str | None = None
  task_index: Index | None = None
  mixed_precision_dtype: Literal['float32', 'bfloat16', 'float16'] = 'bfloat16'
  enable_xla: bool | None = None
  enable_tf32: bool = True
  attention_kernel: Literal['matmul', 'cudnn'] = 'matmul'

  MODEL_GARDEN_DRIVER_FIELDS: ClassVar = {'all_reduce_alg': str | None}

  def resolve_num_gpus(self, available_count: int) -> int:
    """Returns how many of `available_count` GPUs each host uses."""
    if self.num_gpus is not None:
      return self.num_gpus
    is_one_device = self.distribution_strategy == 'one_device'
    return min(available_count, 1) if is_one_device else available_count

  def check(self) -> None:
    required_strategies = {
      'tpu': 'tpu',
      'worker_hosts': 'multi_worker_mirrored',
      'task_index': 'multi_worker_mirrored',
    }
    for name, strategy in required_strategies.items():
      is_set = getattr(self, name) is not None
      if is_set and self.distribution_strategy != strategy:
        raise BarError(
          f'{name} acts only with distribution_strategy {strategy}, and that '
          f'is {self.distribution_strategy}. Change it, or remove {name}.'
        )


@dataclasses.dataclass
class Experiment(schema.Config, config_definitions.ExperimentConfig):
  """Everything that defines a run.

  Attributes:
    task: The model, its data and its loss.
    trainer: The training loop.
    runtime: Devices and numerical precision.
  """

  task: Task = make_field(Task)
  trainer: Trainer = make_field(Trainer)
  runtime: Runtime = make_field(Runtime)

  def __post_init__(self, *args: Any) -> None:
    super().__post_init__(*args)
    self._link_children()

  def override(self, override_params: Any, is_strict: bool = True) -> None:
    super().override(override_params, is_strict)
    self._link_children()

  def replace(self, **values: Any) -> Self:
    config = super().replace(**values)
    config._link_children()
    return config

  def validate(self) -> None:
    super().validate()
    # Model Garden's train.py passes it on to a function that needs a number.
    gpu_count = len(tf.config.list_physical_devices('GPU'))
    self.runtime.__dict__['num_gpus'] = self.runtime.resolve_num_gpus(gpu_count)

  def _link_children(self) -> None:
    # Model Garden passes a task only `task`, and its optimizer factory only
    # `optimizer_config`, but the update depends on the other fields too.
    for child in self.task, self.trainer.optimizer_config:
      vars(child)['experiment'] = self

  def check(self) -> None:
    self._link_children()
    rate = self.trainer.optimizer_config.learning_rate
    rate.get_peak_rate(self.task.train_data.global_batch_size)

  def get_replica_batch_size(self, num_replicas: int) -> int:
    """Returns the number of examples that each replica takes in a step."""
    total = self.task.train_data.global_batch_size
    if total % num_replicas:
      raise BarError(
        f'task.train_data.global_batch_size ({total}) must be a multiple of '
        f'the number of devices ({num_replicas}).'
      )
    return total // num_replicas


def get_experiment(child: Any) -> Experiment:
  """Returns the experiment that a task or optimizer config belongs to."""
  if 'experiment' not in vars(child):
    raise BarError(
      f'This {type(child).__name__} belongs to no experiment of BAR. Take it '
      'from exp_factory.get_exp_config, or from a configs.training.Experiment.'
    )
  return child.experiment
