"""The inputs of a task: its data, its input models and their history."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import tensorflow as tf
from official.core import base_task

from official_bar import data
from official_bar.configs import training
from official_bar.utils.errors import BarError
from official_bar.weights import model_resolver, provenance

# Keys of `get_input_fingerprints`. Checkpoints store them.
DATA_IDENTITY_KEY = 'the training data'
DATA_CONTENT_KEY = 'the content of the training images'

RowFeatures = Callable[[np.ndarray], dict[str, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class ResumeState:
  """What a resumed task takes from its checkpoint instead of deciding anew.

  Attributes:
    data_identity: The training split's identity, which selects the same split.
    micro_batch_size: Another size would round the gradients differently.
    remat: Likewise.
    init_fingerprint: Of `task.init_checkpoint` at the first start, if known.
    parent_provenance: Of the input models at the first start, if known.
  """

  data_identity: str | None
  micro_batch_size: int
  remat: bool
  init_fingerprint: str | None
  parent_provenance: provenance.Provenance | None


class IndexedDataTask(base_task.Task):
  """A Model Garden task whose batches depend only on the seed and the step.

  Attributes:
    needs_labels: Whether images without a class are skipped.
    provenance_action: What the model card says that the task did. None is
      `train`, or `finetune` if there is a `task.init_checkpoint`.
    resume_state: Set by `resume_from`.
  """

  needs_labels = True
  provenance_action: Literal['train', 'finetune', 'distill'] | None = None
  resume_state: ResumeState | None = None
  _exported_step: int | None = None

  @property
  @abc.abstractmethod
  def image_size(self) -> int:
    """The height and width of the images that the task reads, in pixels."""

  @property
  def image_channels(self) -> int:
    """3 for RGB, or 4 for RGBA."""
    return 3

  @abc.abstractmethod
  def count_steps_taken(self) -> int:
    """Returns the step at which a new training iterator starts."""

  @abc.abstractmethod
  def get_micro_batch_size(self) -> int:
    """Returns the number of examples that a device holds at once."""

  def resume_from(self, state: ResumeState) -> None:
    """Makes the task repeat a checkpoint's choices. Call it first of all."""
    if '_sources' in vars(self):
      raise RuntimeError('resume_from was called after the data was opened.')
    self.resume_state = state

  # Data.

  @property
  def input_path(self) -> str:
    if not (spec := self.task_config.train_data.input_path):
      raise BarError(
        'There is no training data. Set task.train_data.input_path to a '
        'directory of class directories, to another source, or to `demo`.'
      )
    return spec

  def open_splits(self) -> tuple[data.Source, data.Source]:
    """Returns the training and the validation source. Called once."""
    return data.open_splits(
      self.input_path,
      self.task_config.validation_data.input_path,
      needs_labels=self.needs_labels,
      needs_captions=self.task_config.train_data.captions,
      identity=self.resume_state.data_identity if self.resume_state else None,
    )

  @functools.cached_property
  def _sources(self) -> tuple[data.Source, data.Source]:
    return self.open_splits()

  @property
  def train_source(self) -> data.Source:
    return self._sources[0]

  @property
  def validation_source(self) -> data.Source:
    return self._sources[1]

  @functools.cached_property
  def crop(self) -> data.Crop:
    config = self.task_config.train_data
    return data.Crop(
      self.image_size,
      config.resize_shorter_edge,
      config.random_crop,
      config.random_flip,
      config.random_shift,
      channels=self.image_channels,
    )

  def get_row_features(self, source: data.Source) -> RowFeatures | None:
    """Returns a function from rows of `source` to more arrays for a batch."""
    return None

  @property
  def supports_captions(self) -> bool:
    """Whether the task overrides `get_row_features`, to add text to batches."""
    return type(self).get_row_features is not IndexedDataTask.get_row_features

  @property
  def steps_per_epoch(self) -> float:
    batch_size = self.task_config.train_data.global_batch_size
    return len(self.train_source) / batch_size

  def check_inputs(self) -> None:
    """Opens everything that the run reads, before a model is built."""
    if self.task_config.train_data.captions and not self.supports_captions:
      raise BarError(
        f'task.train_data.captions is true, but {type(self).__name__} does not '
        'use captions. Only a generator does.'
      )
    _ = self.train_source, self.validation_source, self.crop

  def get_input_fingerprints(self) -> dict[str, Any]:
    """Returns what must not change when a run resumes, besides its config."""
    return {
      DATA_IDENTITY_KEY: self.train_source.identity,
      DATA_CONTENT_KEY: self._content_hash,
    }

  @functools.cached_property
  def _content_hash(self) -> str:
    return data.compute_content_hash(self.train_source)

  def get_validation_batch_size(self, replica_count: int) -> int:
    """Returns the number of examples in one replica's validation batch."""
    if total := self.task_config.validation_data.global_batch_size:
      return math.ceil(total / replica_count)
    return self.get_micro_batch_size()

  def build_inputs(
    self,
    params: training.TrainData | training.ValidationData,
    input_context: tf.distribute.InputContext | None = None,
  ) -> tf.data.Dataset:
    """Returns a replica's batches. Training ones start at the current step.

    Args:
      params: The task's `train_data` or its `validation_data`.
      input_context: Identifies this worker among the others.
    """
    config = self.task_config
    if params not in (config.train_data, config.validation_data):
      raise BarError(
        'params is neither the train_data nor the validation_data of the '
        'config that the task was created with.'
      )
    self.check_inputs()
    options = {
      'input_context': input_context,
      'num_workers': config.train_data.num_workers,
    }
    if isinstance(params, training.ValidationData):
      replica_count = input_context.num_replicas_in_sync if input_context else 1
      return data.build_evaluation_dataset(
        self.validation_source,
        self.crop,
        batch_size=self.get_validation_batch_size(replica_count),
        row_features=self.get_row_features(self.validation_source),
        **options,
      )
    return data.build_training_dataset(
      self.train_source,
      self.crop,
      seed=config.seed,
      global_batch_size=params.global_batch_size,
      balance=params.balance,
      # Model Garden's trainer builds the dataset before it restores.
      start_step=self.count_steps_taken,
      row_features=self.get_row_features(self.train_source),
      **options,
    )

  # Input models.

  @property
  def needs_init_checkpoint(self) -> bool:
    """Whether `task.init_checkpoint` is also read after the first step."""
    return bool(self.task_config.get('replay'))

  def compute_init_fingerprint(self) -> str | None:
    """Hashes the weights of `task.init_checkpoint`, if that is a BAR model."""
    if not (spec := self.task_config.init_checkpoint):
      return None
    try:
      model = model_resolver.open_model(
        spec, tokenizer_only=not self._trains_generator
      )
      part = 'generator' if self._trains_generator else 'tokenizer'
      return model.get_weights_fingerprint(part)
    except BarError:  # `initialize` reports it, or reads another format.
      return None

  @functools.cached_property
  def init_fingerprint(self) -> str | None:
    """`compute_init_fingerprint` at the first start of the run."""
    if self.resume_state:
      return self.resume_state.init_fingerprint
    return self.compute_init_fingerprint()

  @functools.cached_property
  def parent_provenance(self) -> provenance.Provenance:
    """The history of the input models, which may be deleted later."""
    if self.resume_state and self.resume_state.parent_provenance is not None:
      return self.resume_state.parent_provenance
    config = self.task_config
    specs = {'tokenizer': config.init_checkpoint}
    if self._trains_generator:
      specs = {'tokenizer': config.tokenizer, 'generator': specs['tokenizer']}
    parents = provenance.Provenance()
    for part, spec in specs.items():
      if spec:
        parents += model_resolver.get_provenance(spec, part)
    return parents

  @property
  def _trains_generator(self) -> bool:
    return 'tokenizer' in self.task_config

  def build_provenance(
    self, part: Literal['generator', 'tokenizer']
  ) -> provenance.Provenance:
    """Returns the history of the weights that `save_model` is writing.

    Args:
      part: What the task trains: `generator` or `tokenizer`.
    """
    config, source = self.task_config, self.train_source
    record = provenance.Record(
      action=self.provenance_action
      or ('finetune' if config.init_checkpoint else 'train'),
      part=part,
      steps=self._exported_step or self.count_steps_taken(),
      batch_size=config.train_data.global_batch_size,
      example_count=len(source),
      class_count=len(source.class_names),
      rank=config.get('rank'),
    )
    terms = provenance.DEMO_TERMS if source.is_demo else provenance.DATA_TERMS
    return self.parent_provenance + provenance.Provenance(
      records=[record], terms=[terms]
    )
