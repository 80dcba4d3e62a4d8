"""LoRA files: their format, and their application to a base model.

A file is safetensors. It holds the variables that a LoRA run trained or added,
under their usual paths, and an `AdapterHeader` as JSON in its metadata.
"""

import dataclasses
import hashlib
import json
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from official_bar.configs import models
from official_bar.configs.parsing import schema
from official_bar.utils import files, format_version
from official_bar.utils.errors import BarError
from official_bar.weights import model_directory, provenance, variable_io

FORMAT_VERSION = 1
CLASS_TABLE = 'backbone/input/classes'
_METADATA_KEY = 'official_bar.adapter'
_DOWN_SUFFIX, _UP_SUFFIX = '/adapter/down', '/adapter/up'


class AdapterHeader(pydantic.BaseModel):
  """The metadata of a LoRA file.

  Attributes:
    format_version: Of the file.
    base_fingerprint: The SHA-256 of the base model's generator.safetensors.
    class_names: The name of each class vector. The null class comes last, and
      has no name.
    base_labels: The base model's label of each class, or None for a new one.
    config_changes: The nested config values that differ from the base model's.
    constants: The added variables that a scale must not change.
    history: The fine-tuning run and its license terms.
  """

  format_version: int = FORMAT_VERSION
  base_fingerprint: str
  class_names: list[str]
  base_labels: list[int | None]
  config_changes: dict[str, Any]
  constants: list[str]
  history: provenance.Provenance


@dataclasses.dataclass(frozen=True)
class _Adapter:
  path: Path
  scale: float
  header: AdapterHeader
  arrays: dict[str, np.ndarray]


def write_adapter(
  path: Path, header: AdapterHeader, arrays: Mapping[str, np.ndarray]
) -> None:
  """Writes the LoRA file of `header` and the float32 `arrays` to `path`."""
  metadata = {_METADATA_KEY: json.dumps(header.model_dump())}
  model_directory.write_safetensors(path, arrays, metadata)


def _read_adapter(path: Path, scale: float) -> _Adapter:
  if not path.is_file():
    raise BarError(f'There is no adapter file at {path}.')
  reader = model_directory.open_safetensors(path)
  try:
    fields = dict(json.loads((reader.metadata() or {})[_METADATA_KEY]))
    format_version.check_version(
      fields.get('format_version'), FORMAT_VERSION, path
    )
    header = AdapterHeader.model_validate(fields)
    arrays = {
      name: np.asarray(reader.get_tensor(name), np.float32)
      for name in reader.offset_keys()
    }
  except BarError:
    raise
  except (KeyError, TypeError, ValueError) as error:
    raise BarError(
      f'{path} is not a LoRA file that `bar export --format=adapter` wrote.'
    ) from error
  for name, array in arrays.items():
    variable_io.check_finite(array, name, path)
  return _Adapter(path, scale, header, arrays)


def _parse_adapters(value: Any) -> list[tuple[Path, float]]:
  """Returns (path, scale) pairs for the `adapters` argument of `load`."""

  def is_pair(item: Any) -> bool:
    is_sequence = isinstance(item, list | tuple) and len(item) == 2
    return is_sequence and isinstance(item[1], numbers.Real)

  if isinstance(value, Mapping):
    value = list(value.items())
  elif is_pair(value) or not isinstance(value, list | tuple):
    value = [value]
  pairs = [item if is_pair(item) else (item, 1) for item in value]
  for path, scale in pairs:
    if not isinstance(path, str | os.PathLike) or not math.isfinite(scale):
      raise BarError(
        'Each of adapters must be a path, or a path and a finite scale; got '
        f'{path!r} with scale {scale}.'
      )
  return [(files.expand_path(path), float(scale)) for path, scale in pairs]


def apply_adapters(
  base: model_directory.ModelDirectory, adapters: Any
) -> model_directory.ModelDirectory:
  """Returns `base` with LoRA files in place of its own. See `load`."""
  if isinstance(base, AdaptedModelDirectory):
    base = base._base
  loaded = [_read_adapter(*pair) for pair in _parse_adapters(adapters)]
  return AdaptedModelDirectory(base, loaded) if loaded else base


class AdaptedModelDirectory(model_directory.ModelDirectory):
  """A base model whose generator is merged with LoRA files as it is read.

  Every variable is the base value plus each file's change times its scale. The
  base value of a new class is the null class, as at the start of fine-tuning.
  """

  def __init__(
    self, base: model_directory.ModelDirectory, adapters: Sequence[_Adapter]
  ):
    """Shares the open files of `base`, and validates `adapters` against it."""
    vars(self).update(vars(base))
    self._base, self._adapters = base, adapters
    self.adapters = tuple((x.path, x.scale) for x in adapters)
    self._shapes = dict(base.get_shapes('generator'))
    self._base_names = set(self._shapes)
    self.config, self.provenance = base.config, base.provenance
    self._constants: dict[str, np.ndarray] = {}
    self._new_class_names: list[str] = []
    fingerprint = base.get_weights_fingerprint('generator')
    for adapter in adapters:
      if adapter.header.base_fingerprint != fingerprint:
        raise BarError(
          f'{adapter.path} was trained on another base model. It expects the '
          f'generator with SHA-256 {adapter.header.base_fingerprint[:12]}, and '
          f'that of {base.path} has {fingerprint[:12]}.'
        )
      self._add_variables(adapter)
      self.config = schema.replace(self.config, adapter.header.config_changes)
      self.provenance += adapter.header.history
    names = [*base.config.class_names, *self._new_class_names]
    self.config = schema.replace(
      self.config,
      {'class_names': names, 'generator': {'num_classes': len(names)}},
    )
    self._shapes[CLASS_TABLE] = [len(names) + 1, self.generator_config.width]

  def _add_variables(self, adapter: _Adapter) -> None:
    """Checks the shapes of `adapter`, and records what it adds to the base."""
    header, base_config = adapter.header, self._base.generator_config
    actual = {name: list(x.shape) for name, x in adapter.arrays.items()}
    expected = {CLASS_TABLE: [len(header.class_names) + 1, base_config.width]}
    for name in actual.keys() - {CLASS_TABLE}:
      layer = name.removesuffix(_DOWN_SUFFIX).removesuffix(_UP_SUFFIX)
      if layer == name:
        expected[name] = list(self._shapes.setdefault(name, actual[name]))
      elif kernel_shape := self._shapes.get(f'{layer}/kernel'):
        rank = actual.get(layer + _UP_SUFFIX, [])[:1]
        expected[layer + _DOWN_SUFFIX] = [kernel_shape[0], *rank]
        expected[layer + _UP_SUFFIX] = [*rank, kernel_shape[1]]
    variable_io.check_shapes(expected, actual, adapter.path)
    valid_labels = {None, *range(base_config.num_classes or 0)}
    if len(header.base_labels) != len(header.class_names) or not (
      valid_labels.issuperset(header.base_labels)
    ):
      raise BarError(f'{adapter.path} is corrupt: its base_labels are invalid.')

    for name, label in zip(header.class_names, header.base_labels, strict=True):
      if label is None and name not in self._new_class_names:
        self._new_class_names.append(name)
    for name in actual.keys() & header.constants:
      value = adapter.arrays[name]
      if not np.array_equal(self._constants.setdefault(name, value), value):
        raise BarError(
          f'{adapter.path} and an earlier adapter each add text conditioning, '
          'with different caption statistics. Apply only one of them.'
        )

  def get_shapes(self, part: str, prefix: str = '') -> variable_io.Shapes:
    if part != 'generator':
      return super().get_shapes(part, prefix)
    return {k: v for k, v in self._shapes.items() if k.startswith(prefix)}

  def read(self, part: str, name: str) -> np.ndarray:
    if part != 'generator':
      return super().read(part, name)
    if name in self._constants:
      return self._constants[name]
    if name == CLASS_TABLE:
      return self._merge_class_table()
    base = np.zeros(self._shapes[name], np.float32)
    if name in self._base_names:
      base = super().read(part, name)
    merged, layer = base, name.removesuffix('/kernel')
    for adapter in self._adapters:
      if name in adapter.arrays:
        merged = _add_change(merged, base, adapter.arrays[name], adapter.scale)
      elif layer + _UP_SUFFIX in adapter.arrays:
        down = adapter.scale * adapter.arrays[layer + _DOWN_SUFFIX]
        merged = merged + down @ adapter.arrays[layer + _UP_SUFFIX]
    return merged

  def _merge_class_table(self) -> np.ndarray:
    base = super().read('generator', CLASS_TABLE)
    old_count, new_names = len(base) - 1, self._new_class_names
    base = np.pad(base, [(0, len(new_names)), (0, 0)], 'edge')
    merged = base.copy()
    for adapter in self._adapters:
      header = adapter.header
      rows = [
        old_count + new_names.index(name) if label is None else label
        for name, label in zip(
          header.class_names, header.base_labels, strict=True
        )
      ] + [-1]
      merged[rows] = _add_change(
        merged[rows], base[rows], adapter.arrays[CLASS_TABLE], adapter.scale
      )
    return merged

  def get_fingerprint(self, config: models.Model | None = None) -> str:
    return self._hash_with_adapters(super().get_fingerprint(config))

  def get_weights_fingerprint(self, *parts: str) -> str:
    fingerprint = super().get_weights_fingerprint(*parts)
    is_unchanged = parts and 'generator' not in parts
    return (
      fingerprint if is_unchanged else self._hash_with_adapters(fingerprint)
    )

  def _hash_with_adapters(self, base_fingerprint: str) -> str:
    digest = hashlib.sha256(base_fingerprint.encode())
    for adapter in self._adapters:
      digest.update(ascii((adapter.scale, adapter.header)).encode())
      for name in sorted(adapter.arrays):
        digest.update(name.encode() + adapter.arrays[name].tobytes())
    return digest.hexdigest()


def _add_change(
  merged: np.ndarray, base: np.ndarray, tuned: np.ndarray, scale: float
) -> np.ndarray:
  """Returns `merged + scale * (tuned - base)`; exactly `tuned` for one file."""
  return merged - scale * base + scale * tuned
