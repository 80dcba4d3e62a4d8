"""Exports the trained variables of a LoRA run as a small adapter file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from official_bar.configs import models
from official_bar.configs.parsing import schema
from official_bar.modeling import lora
from official_bar.utils import files, outputs
from official_bar.utils.errors import BarError
from official_bar.weights import (
  adapter_file,
  checkpoint_export,
  checkpoints,
  model_directory,
  model_resolver,
  provenance,
)

# The fields of the generator's config that describe added variables.
_CONDITIONING_FIELDS = (
  'text_encoder',
  'text_width',
  'style_width',
  'augmentation_width',
)


def export_adapter(model: files.PathLike, output: Path) -> None:
  """Writes a LoRA file.

  Args:
    model: A run that trained LoRA adapters, `RUN/best` or `RUN/ckpt-STEP`. Its
      base model must still exist.
    output: The new safetensors file.
  """
  run, step = _find_checkpoint(files.expand_path(model))
  run_config = checkpoint_export.read_run_config(run)
  if not run_config.get('task.rank'):
    raise BarError(
      f'{run} trained all weights, so it has no adapters. Train with --rank.'
    )
  tuned = model_directory.ModelDirectory(run)
  base = model_resolver.open_model(run_config['task.init_checkpoint'])
  with outputs.create_output(
    output, is_directory=False, inputs=[tuned.path, base.path]
  ) as staged:
    weights = checkpoints.CheckpointReader(run / f'ckpt-{step}').read_weights()
    arrays = _select_arrays(weights, base, tuned)
    history = tuned.provenance.at_step(step)
    header = adapter_file.AdapterHeader(
      base_fingerprint=base.get_weights_fingerprint('generator'),
      class_names=list(tuned.config.class_names),
      base_labels=_match_classes(base.config, tuned.config),
      config_changes=_get_config_changes(base.config, tuned.config),
      constants=[name for name in arrays if not lora.is_trainable(name)],
      history=provenance.Provenance(
        records=history.records[-1:], terms=history.terms
      ),
    )
    adapter_file.write_adapter(staged, header, arrays)


def _find_checkpoint(path: Path) -> tuple[Path, int]:
  """Returns the run of `path`, and the step of the weights that it names."""
  if model_resolver.is_checkpoint_path(path):
    run, name = path.parent, path.name
    directory = name == 'best' and checkpoint_export.find_best_export(run)
  else:
    directory = model_directory.find_model_directory(path)
    run, name = directory.parent if directory else path, ''
  if not (run / 'params.yaml').is_file() or not (name or directory):
    raise BarError(
      f'{path} is not a run. An adapter is exported from the checkpoints of '
      '`bar finetune --rank`, since a model directory holds merged weights.'
    )
  if directory:
    name = f'ckpt-{model_directory.ModelDirectory(directory).step or 0}'
  return run, checkpoint_export.select_step(run, name)


def _select_arrays(
  weights: dict[str, np.ndarray],
  base: model_directory.ModelDirectory,
  tuned: model_directory.ModelDirectory,
) -> dict[str, np.ndarray]:
  """Returns the trained and added `weights`. The rest must equal `base`'s."""
  base_shapes, arrays = base.get_shapes('generator'), {}
  for name, value in weights.items():
    if lora.is_trainable(name) or name not in base_shapes:
      arrays[name] = value.astype(np.float32)
    # A frozen kernel may be stored in 16 bits.
    elif not np.array_equal(
      base.read('generator', name).astype(value.dtype), value
    ):
      raise BarError(
        f'{base.path} is no longer the model that {tuned.path.parent} started '
        f'from: {name} differs. Restore the base model.'
      )
  if base.config.tokenizer and (
    base.get_tokenizer_fingerprint() != tuned.get_tokenizer_fingerprint()
  ):
    raise BarError(
      f'{tuned.path} has another tokenizer than its base model {base.path}, '
      'and an adapter file cannot hold one.'
    )
  return arrays


def _match_classes(base: models.Model, tuned: models.Model) -> list[int | None]:
  """Returns the base label of each tuned class, or None for a new class."""
  unused: dict[str, list[int]] = {}
  for label, name in enumerate(base.class_names):
    unused.setdefault(name, []).append(label)  # Names may repeat, as `crane`.
  return [
    unused[x].pop(0) if unused.get(x) else None for x in tuned.class_names
  ]


def _get_config_changes(
  base: models.Model, tuned: models.Model
) -> dict[str, Any]:
  def get_changes(old: Any, new: Any, names: Sequence[str]) -> dict[str, Any]:
    values = schema.to_dict(new)
    return {x: values[x] for x in names if getattr(new, x) != getattr(old, x)}

  sampling_fields = list(schema.to_dict(tuned.sampling))
  return {
    'generator': get_changes(
      base.generator, tuned.generator, _CONDITIONING_FIELDS
    ),
    'sampling': get_changes(base.sampling, tuned.sampling, sampling_fields),
    **get_changes(base, tuned, ['distilled_guidance_scale']),
  }
