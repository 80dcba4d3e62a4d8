"""`plan.json`: the inputs of a recipe, and the config of each of its stages."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic

from official_bar.configs.parsing import overrides as overrides_lib
from official_bar.data.sources import source
from official_bar.utils import files, format_version
from official_bar.utils.errors import BarError

FILENAME = 'plan.json'
CLASS_NAMES = 'class names'  # A key of `fingerprints`.
_FORMAT_VERSION = 2


class Stage(pydantic.BaseModel):
  """The plan of one training run.

  Attributes:
    settings: The complete config, so that new defaults do not change it. Each
      start replaces its input paths, so that the directories can move.
    is_timed: Whether the measured step time has yet to set the length.
    override_keys: The keys that the user set, of those that affect weights.
    first_step: The step at which the stage was last extended, or 0.
    planned_steps: The length for which the network was sized.
    min_steps: A lower limit on a timed length.
    max_steps: An upper limit on a timed length.
    stop_step: The step at which early stopping ended the stage, if it did.
    has_new_tokenizer: Whether the tokenizer was trained further after
      `first_step`, so that this stage resumes on other tokens.
  """

  settings: dict[str, Any]
  is_timed: bool
  override_keys: list[str] = []
  first_step: int = 0
  planned_steps: int = 0
  min_steps: int = 0
  max_steps: int | None = None
  stop_step: int | None = None
  has_new_tokenizer: bool = False

  @property
  def values(self) -> overrides_lib.FlatConfig:
    """`settings` by dotted key."""
    return overrides_lib.flatten(self.settings)

  @property
  def last_step(self) -> int:
    trainer = self.settings['trainer']
    limits = trainer['train_steps'], trainer['early_stop_steps'], self.stop_step
    return min(filter(None, limits))

  def update_settings(self, values: Mapping[str, Any]) -> None:
    """Replaces `values`, by dotted key, except those that the user set."""
    values = {k: v for k, v in values.items() if k not in self.override_keys}
    self.settings = overrides_lib.unflatten(self.values | values)


class RecipePlan(pydantic.BaseModel):
  """What a recipe was given, and what it decided.

  Attributes:
    format_version: Of this file.
    recipe: `fit`, `finetune` or `distill`.
    fingerprints: A hash of the content of each input, by parameter name.
    content: Version 1 only: one hash of the model and the data.
    minutes: The time budget, if the recipe has one.
    stages: By name, in the order in which they run.
    seconds: The time used so far, over all starts.
    extension_seconds: The time used before the budget was last raised.
    report_fingerprint: Of the model that `report.txt` describes.
  """

  format_version: int = _FORMAT_VERSION
  recipe: str
  fingerprints: dict[str, str] = {}
  content: str | None = None
  minutes: float | None = None
  stages: dict[str, Stage]
  seconds: float = 0.0
  extension_seconds: float = 0.0
  report_fingerprint: str | None = None

  def list_changed_inputs(self, fingerprints: Mapping[str, str]) -> list[str]:
    """Returns the names of the inputs that differ from `fingerprints`."""
    if self.content:
      content = fingerprints['model'] + fingerprints.get('data', '')
      is_same = source.compute_digest(content.encode()) == self.content
      return [] if is_same else ['model or data']
    # Version 1 did not store the class names.
    stored = {CLASS_NAMES: fingerprints.get(CLASS_NAMES), **self.fingerprints}
    return [
      name
      for name in {**stored, **fingerprints}
      if stored.get(name) != fingerprints.get(name)
    ]

  def write(self, output_directory: Path) -> None:
    """Writes the plan atomically into `output_directory`."""
    with files.write_atomically(output_directory / FILENAME) as path:
      path.write_text(self.model_dump_json(indent=2), encoding='utf-8')


def read_plan(output_directory: Path) -> RecipePlan | None:
  """Returns the plan in `output_directory`, or None if there is none."""
  if not (path := output_directory / FILENAME).exists():
    return None
  try:
    values = dict(json.loads(path.read_bytes()))
    version = values.get('format_version')
    format_version.check_version(version, _FORMAT_VERSION, path)
    if version == 1:
      values = _upgrade_version_1(values)
    return RecipePlan.model_validate(values)
  except BarError:
    raise
  except (ValueError, TypeError, KeyError) as error:
    reason = ' '.join(str(error).split())[:200]
    raise BarError(
      f'{path} is corrupt ({reason}). Restore it from a backup.'
    ) from None


def _upgrade_version_1(values: dict[str, Any]) -> dict[str, Any]:
  values = {**values, 'format_version': _FORMAT_VERSION, 'recipe': 'distill'}
  if 'tokenizer' in values['stages']:
    fingerprints = {'data': values.pop('content')}
    values |= {'recipe': 'fit', 'fingerprints': fingerprints}
  for stage in values['stages'].values():
    if stage['settings']['trainer']['early_stop_steps']:  # Never a default.
      stage['override_keys'] = ['trainer.early_stop_steps']
  return values
