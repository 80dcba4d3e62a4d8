"""The training history and license terms of a model, stored in origin.json."""

import re
from pathlib import Path
from typing import Any, Literal

import pydantic

from official_bar.utils.errors import format_count
from official_bar.weights import model_directory

DATA_TERMS = (
  'The terms of the training images apply. They are not recorded here.'
)
DEMO_TERMS = 'Fashion-MNIST, by Zalando, is under the MIT license.'
SIGLIP_TERMS = (
  'The tokenizer starts from, or learns from, SigLIP2. Google releases that '
  'under Apache-2.0.'
)
RELEASED_TERMS = [
  "BAR's authors release their work under Apache-2.0.",
  'Their weights were trained on ImageNet, whose terms of access allow '
  'non-commercial research and education only.',
  SIGLIP_TERMS,
]

_TRAINING_SENTENCE = (
  '{verb} the {part} for {steps:,} steps at batch size {batch_size}, on '
  '{example_count:,} examples of {classes}{adapters}.'
)
_TRAINING_VERBS = {
  'train': 'Trained',
  'finetune': 'Fine-tuned',
  'distill': 'Distilled',
}
_OTHER_SENTENCES = {
  'download': 'Downloaded {} from Hugging Face.',
  'convert': "Converted weights from the layout of the authors' code.",
  'export': 'Exported to {}.',
  'unknown': 'Started from a model of unrecorded origin.',
  'note': '{}',
}
# Format version 1 stored only sentences.
_V1_ACTIONS = {'Trained': 'train', 'Tuned': 'finetune', 'Distilled': 'distill'}
_V1_TRAINING_SENTENCE = re.compile(
  r'(?P<verb>Trained|Tuned|Distilled) the (?P<part>generator|tokenizer) for '
  r'(?P<steps>[\d,]+) steps of (?P<batch_size>\d+), on '
  r'(?P<example_count>[\d,]+) examples of (?P<class_count>[\d,]+) classes'
  r'(?:, through adapters of rank (?P<rank>\d+))?\.'
)


class Record(pydantic.BaseModel):
  """One event in the history of a model. It never contains a local path.

  Attributes:
    action: What was done. `note` is a sentence of format version 1.
    part: The network that it affected. None is both.
    steps: The optimizer steps of a training action that the weights have had.
    batch_size: Its global batch size.
    example_count: The size of its training set.
    class_count: The classes of its training set.
    rank: Its LoRA rank, if it trained adapters.
    detail: The name of a download, the format of an export, or a note's text.
  """

  action: Literal[
    'train',
    'finetune',
    'distill',
    'download',
    'convert',
    'export',
    'unknown',
    'note',
  ]
  part: Literal['generator', 'tokenizer'] | None = None
  steps: int = 0
  batch_size: int = 0
  example_count: int = 0
  class_count: int = 0
  rank: int | None = None
  detail: str = ''

  @property
  def is_training(self) -> bool:
    return self.action in _TRAINING_VERBS

  def format_sentence(self) -> str:
    """Returns the line that the model card shows for this record."""
    if not self.is_training:
      return _OTHER_SENTENCES[self.action].format(self.detail)
    return _TRAINING_SENTENCE.format(
      verb=_TRAINING_VERBS[self.action],
      classes=format_count(self.class_count, 'class'),
      adapters=f', with LoRA rank {self.rank}' if self.rank else '',
      **self.model_dump(),
    )


def _parse_v1_sentence(sentence: str) -> Record:
  if not (match := _V1_TRAINING_SENTENCE.fullmatch(sentence)):
    return Record(action='note', detail=sentence)
  fields = {k: v.replace(',', '') for k, v in match.groupdict().items() if v}
  return Record.model_validate(fields | {'action': _V1_ACTIONS[match['verb']]})


class Provenance(pydantic.BaseModel):
  """The history of a model and of every model that it was derived from.

  Attributes:
    records: The events, oldest first.
    terms: The license terms that apply to the weights.
  """

  records: list[Record] = []
  terms: list[str] = []

  @pydantic.model_validator(mode='before')
  @classmethod
  def _upgrade_v1(cls, values: Any) -> Any:
    if not isinstance(values, dict) or 'records' in values:
      return values
    sentences = pydantic.TypeAdapter(list[str]).validate_python(
      values.get('made', [])
    )
    return values | {'records': [*map(_parse_v1_sentence, sentences)]}

  @property
  def sentences(self) -> list[str]:
    """The sentence of each record."""
    return [record.format_sentence() for record in self.records]

  @property
  def is_distilled(self) -> bool:
    return any(record.action == 'distill' for record in self.records)

  @property
  def step(self) -> int | None:
    """The training step of the weights, if their last event was training."""
    is_trained = self.records and self.records[-1].is_training
    return self.records[-1].steps if is_trained else None

  def __add__(self, other: 'Provenance') -> 'Provenance':
    """Concatenates two histories. An event that both parts share stays once."""
    added = [x for x in other.records if x.part or x not in self.records]
    terms = dict.fromkeys(self.terms + other.terms)
    return Provenance(records=self.records + added, terms=list(terms))

  def select_part(self, part: str | None) -> 'Provenance':
    """Returns the history of `generator` or `tokenizer`; of both for None."""
    records = [x for x in self.records if not part or x.part in (None, part)]
    return Provenance(records=records, terms=self.terms)

  def without_last_record(self) -> 'Provenance':
    """Returns the history from before the run that wrote this one."""
    return Provenance(records=self.records[:-1], terms=self.terms)

  def at_step(self, step: int) -> 'Provenance':
    """Returns the history of an earlier checkpoint of the last run."""
    if self.step is None:
      return self
    last = self.records[-1].model_copy(update={'steps': step})
    return self.without_last_record() + Provenance(records=[last])


UNKNOWN = Provenance(
  records=[Record(action='unknown')], terms=['The terms of that model apply.']
)


def parse_provenance(content: bytes) -> Provenance:
  """Returns the content of an origin.json, or `UNKNOWN` if it is invalid."""
  try:
    return Provenance.model_validate_json(content)
  except ValueError:
    return UNKNOWN


def read_provenance(directory: Path) -> Provenance:
  """Returns the provenance of a model directory, or `UNKNOWN` without one."""
  path = directory / model_directory.PROVENANCE_FILENAME
  return parse_provenance(path.read_bytes()) if path.is_file() else UNKNOWN
