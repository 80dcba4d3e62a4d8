"""Resolves a `--model`: a directory, a checkpoint, or a model to download.

Converting and exporting need TensorFlow, so those modules are imported lazily.
"""

import contextlib
import json
import logging
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from official_bar.configs import models, presets
from official_bar.configs.parsing import schema
from official_bar.utils import files, hub, outputs
from official_bar.utils.errors import BarError, format_list, format_suggestion
from official_bar.weights import model_directory

if TYPE_CHECKING:
  from official_bar.weights import provenance as provenance_lib

_log = logging.getLogger(__name__)

RELEASED_NAMES = (*presets.GENERATORS, *presets.TOKENIZERS)
# Any ImageNet classifier's config lists the class names in the usual order.
CLASS_NAMES_REPOSITORY = 'google/vit-base-patch16-224'
_RELEASED_PREFIX, _HUB_PREFIX = 'hf:', 'hf://'
_EXPORT_FILENAMES = ('export.json', 'programs.zip')  # Never the scripts.
_CHECKPOINT_NAME = re.compile(r'best|ckpt-(\d+)(\.index|\.data-\d+-of-\d+)?')


def _get_released_name(spec: files.PathLike) -> str | None:
  name = spec.removeprefix(_RELEASED_PREFIX) if isinstance(spec, str) else None
  return name if name in RELEASED_NAMES else None


def is_checkpoint_path(path: Path) -> bool:
  """Returns whether `path` has the form `RUN/ckpt-STEP` or `RUN/best`."""
  run_model = path.parent / model_directory.RUN_SUBDIR
  return bool(
    _CHECKPOINT_NAME.fullmatch(path.name)
    and model_directory.find_model_directory(run_model)
    and not path.is_dir()
  )


def is_model(spec: files.PathLike) -> bool:
  """Returns whether `spec` names a model, without downloading anything."""
  return bool(
    _get_released_name(spec)
    or str(spec).startswith(_HUB_PREFIX)
    or model_directory.find_model_directory(spec)
    or is_checkpoint_path(files.expand_path(spec))
  )


def open_model(
  spec: files.PathLike, tokenizer_only: bool = False
) -> model_directory.ModelDirectory:
  """Opens a model.

  Args:
    spec: A value of `--model`. `./bar_l` is a directory and `hf:bar_l` is the
      released model. So is plain `bar_l`, unless that directory exists too.
    tokenizer_only: Whether to skip the download of a released generator.
  """
  if spec in RELEASED_NAMES and os.path.isdir(spec):
    raise BarError(
      f'{spec} is both a local directory and a released model. Write ./{spec} '
      f'for the directory, or {_RELEASED_PREFIX}{spec} for the released model.'
    )
  path = files.expand_path(spec)
  if name := _get_released_name(spec):
    if tokenizer_only and name in presets.GENERATORS:
      name = presets.GENERATORS[name].tokenizer
    path = _fetch_released_model(name)
  elif str(spec).startswith(_HUB_PREFIX):
    path = _fetch_hub_model(str(spec))
  elif is_checkpoint_path(path):
    from official_bar.weights import checkpoint_export

    path = checkpoint_export.export_checkpoint(path)
  elif not os.fspath(spec) or not path.exists():
    hint = format_suggestion(str(spec), RELEASED_NAMES)
    hint = hint or f' Released: {format_list(RELEASED_NAMES)}.'
    raise BarError(f'There is no model at {os.fspath(spec)!r}.{hint}')
  return model_directory.ModelDirectory(path)


def get_tokenizer_config(spec: str) -> models.Tokenizer:
  """Returns the tokenizer config of `spec`. It downloads no released model."""
  if not (name := _get_released_name(spec)) or os.path.isdir(spec):
    return open_model(spec, tokenizer_only=True).tokenizer_config
  if name.endswith('res512'):
    return models.Tokenizer(image_size=512, bits=10)
  return models.Tokenizer()


def get_provenance(
  spec: str, part: str | None = None
) -> 'provenance_lib.Provenance':
  """Returns the history that a model derived from `spec` inherits.

  Args:
    spec: A value of `--model`.
    part: `generator` or `tokenizer`, if only that network is used.
  """
  from official_bar.weights import provenance

  if name := _get_released_name(spec):
    return _build_released_provenance(name).select_part(part)
  if not is_model(spec):  # A resumed run does not need its initial model.
    return provenance.UNKNOWN
  history = open_model(spec).provenance.select_part(part)
  if spec.startswith(_HUB_PREFIX):
    name = spec.removeprefix(_HUB_PREFIX).partition('@')[0]
    history += provenance.Provenance(
      records=[provenance.Record(action='download', detail=name)],
      terms=[f'The license of {name} on Hugging Face applies.'],
    )
  return history


def _build_released_provenance(name: str) -> 'provenance_lib.Provenance':
  from official_bar.weights import provenance

  names = {'tokenizer': name}
  if name in presets.GENERATORS:
    names = {'tokenizer': presets.GENERATORS[name].tokenizer, 'generator': name}
  records = [
    {
      'action': 'download',
      'part': part,
      'detail': f"the authors' {part} {name} in {presets.REPOSITORY}",
    }
    for part, name in names.items()
  ]
  return provenance.Provenance.model_validate(
    {'records': records, 'terms': provenance.RELEASED_TERMS}
  )


def _fetch_hub_model(spec: str) -> Path:
  """Returns the directory of `hf://OWNER/NAME[@REVISION]` in the Hub cache."""
  from official_bar.weights import model_card

  if not (match := re.fullmatch(r'hf://([\w.-]+/[\w.-]+)/?(?:@(.+))?', spec)):
    raise BarError(
      f'Write {spec} as hf://OWNER/NAME or hf://OWNER/NAME@REVISION.'
    )
  repository, revision = match.groups()
  directory = hub.download_file(
    repository, model_directory.CONFIG_FILENAME, revision
  ).parent
  commit = directory.name  # Pinned, so a concurrent push cannot mix versions.
  config = model_directory.read_config(directory)
  for path in model_directory.list_weight_files(directory, config).values():
    hub.download_file(repository, path.name, commit)
  optional = [model_directory.PROVENANCE_FILENAME, model_card.GRID_FILENAME]
  if config.runtime != 'tensorflow':
    optional += _EXPORT_FILENAMES
  for name in optional:
    with contextlib.suppress(hub.MissingFileError):
      hub.download_file(repository, name, commit)
  return directory


def _fetch_released_model(name: str) -> Path:
  """Returns the cached model directory of the released model `name`."""
  path = files.get_cache_directory() / 'models' / name

  def write_model(staged: Path) -> None:
    from official_bar.weights import model_card

    _log.info('Fetching %s and converting it into %s.', name, path)
    if name in presets.TOKENIZERS:
      _convert_released_tokenizer(name, staged)
    else:
      _convert_released_generator(name, staged)
    model_card.write_model_card(staged, _build_released_provenance(name))

  return outputs.get_or_create_cached(
    path, write_model, lambda x: bool(model_directory.find_model_directory(x))
  )


def _convert_released_tokenizer(name: str, output_directory: Path) -> None:
  from official_bar.weights import convert, state_dict_reader

  state_dict = state_dict_reader.open_state_dict(
    hub.download_file(presets.REPOSITORY, presets.TOKENIZERS[name])
  )
  config = models.Model(tokenizer=convert.infer_tokenizer_config(state_dict))
  convert.write_model(output_directory, config, None, state_dict)


def _convert_released_generator(name: str, output_directory: Path) -> None:
  from official_bar.weights import convert, state_dict_reader

  generator, sampling, tokenizer_name = presets.GENERATORS[name]
  tokenizer = model_directory.ModelDirectory(
    _fetch_released_model(tokenizer_name)
  )
  class_names = fetch_imagenet_class_names()
  values = {
    'class_names': class_names,
    'generator': schema.to_dict(generator) | {'num_classes': len(class_names)},
    'tokenizer': schema.to_dict(tokenizer.tokenizer_config),
    'sampling': schema.to_dict(sampling),
  }
  state_dict = state_dict_reader.open_state_dict(
    hub.download_file(presets.REPOSITORY, f'generator/{name}.bin')
  )
  config = schema.build(models.Model, values)
  convert.write_model(output_directory, config, state_dict, None)
  tokenizer.copy_weights('tokenizer', output_directory)


def fetch_imagenet_class_names() -> list[str]:
  """Returns the first synonym of each of ImageNet's classes."""
  config = hub.download_file(CLASS_NAMES_REPOSITORY, 'config.json')
  labels = json.loads(config.read_bytes())['id2label']
  return [labels[str(i)].split(',')[0] for i in range(len(labels))]
