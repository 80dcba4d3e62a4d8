"""Opens `RUN/ckpt-STEP` and `RUN/best` by exporting them into a cache."""

import hashlib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from official_bar.configs.parsing import overrides
from official_bar.modeling import lora
from official_bar.utils import files, outputs
from official_bar.utils.errors import BarError, format_list
from official_bar.weights import checkpoints, model_card, model_directory

_MAX_CACHED_EXPORTS = 3


def export_checkpoint(path: Path) -> Path:
  """Returns a model directory with the weights of `RUN/ckpt-STEP` or `best`."""
  run = path.parent
  if path.name == 'best' and (best_export := find_best_export(run)):
    return best_export
  step = select_step(run, path.name)
  prefix, latest = run / f'ckpt-{step}', model_directory.ModelDirectory(run)
  part = 'generator' if latest.config.generator else 'tokenizer'
  provenance = latest.provenance.at_step(step)

  def write_export(staged: Path) -> None:
    reader = checkpoints.CheckpointReader(prefix)
    if part == 'generator':
      _check_tokenizer(reader, latest)
      latest.copy_weights('tokenizer', staged)
    weights = lora.merge_lora_weights(reader.read_weights())
    model_directory.write_weights(staged, part, weights)
    model_directory.write_config(staged, latest.config)
    model_card.write_model_card(staged, provenance)

  key_parts = (
    model_directory.FORMAT_VERSION,
    prefix.with_suffix('.index').read_bytes(),  # Has every array's checksum.
    latest.config.as_dict(),
    part == 'generator' and latest.get_weights_fingerprint('tokenizer'),
    provenance.model_dump(),
  )
  key = hashlib.sha256(ascii(key_parts).encode()).hexdigest()[:16]
  export = outputs.get_or_create_cached(
    files.get_cache_directory() / 'checkpoints' / key,
    write_export,
    lambda directory: bool(model_directory.find_model_directory(directory)),
  )
  files.evict_oldest(
    export.parent, max_count=_MAX_CACHED_EXPORTS, in_use=export
  )
  return export


def read_run_config(run: Path) -> Mapping[str, Any]:
  """Returns the params.yaml of the run directory `run`, by dotted key."""
  return overrides.read_file(run / 'params.yaml')


def find_best_export(run: Path) -> Path | None:
  """Returns the best model that `run` has exported, if it exports one."""
  name = read_run_config(run)['trainer.best_checkpoint_export_subdir']
  return model_directory.find_model_directory(run / name) if name else None


def select_step(run: Path, name: str) -> int:
  """Returns the step of the checkpoint that `name` selects.

  Args:
    run: The run directory.
    name: `best`, or `ckpt-STEP` with or without the suffix of one of its files.
  """
  steps = checkpoints.CheckpointStore(run, 1).list_steps()
  if name == 'best':
    return _find_best_step(run, steps)
  step = int(re.findall(r'\d+', name)[0])
  if step not in steps:
    raise BarError(
      f'{run} keeps the steps {format_list(steps)}, and not {step}.'
    )
  return step


def _check_tokenizer(
  reader: checkpoints.CheckpointReader, latest: model_directory.ModelDirectory
) -> None:
  expected = reader.record.get('facts', {}).get('the tokenizer')
  if expected not in (None, latest.get_tokenizer_fingerprint()):
    raise BarError(
      f'{reader.prefix} was trained on the tokens of another encoder than the '
      f'one in {latest.path}. Choose a later checkpoint.'
    )


def _find_best_step(run: Path, steps: list[int]) -> int:
  """Returns the one of `steps` with the best evaluation."""
  config = read_run_config(run)
  metric = config['trainer.best_checkpoint_eval_metric']
  is_lower_better = config['trainer.best_checkpoint_metric_comp'] == 'lower'
  values = {
    row['step']: row[metric]
    for row in checkpoints.read_evaluations(run)
    if row['step'] in steps and math.isfinite(row.get(metric, math.nan))
  }
  if not values:
    raise BarError(
      f'No checkpoint that {run} keeps has been evaluated by {metric}. Name '
      f'one as ckpt-STEP: {format_list(steps)}.'
    )
  return (min if is_lower_better else max)(values, key=values.__getitem__)
