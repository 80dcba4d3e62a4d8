"""The model directory: `config.yaml` and a weight file for each part.

Opening one does not import TensorFlow. Only building a network does.
"""

import contextlib
import functools
import hashlib
import logging
import math
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import safetensors
import safetensors.numpy

from official_bar.configs import models
from official_bar.configs.parsing import schema
from official_bar.utils import files, format_version, hub
from official_bar.utils.errors import BarError
from official_bar.weights import fingerprints, variable_io

if TYPE_CHECKING:
  from official_bar.modeling import generator, tokenizer
  from official_bar.weights import provenance as provenance_lib

_log = logging.getLogger(__name__)

FORMAT_VERSION = 2
CONFIG_FILENAME = 'config.yaml'
PROVENANCE_FILENAME = 'origin.json'
RUN_SUBDIR = 'model'  # The model directory inside a run's `model_dir`.
PARTS = ('generator', 'tokenizer')
_WEIGHT_SUFFIXES = {
  'tensorflow': '.safetensors',
  'litert': '.tflite',
  'stablehlo': '.npz',
}
# The config as training last exported it, which tells the user's edits apart.
_EXPORTED_CONFIG_FILENAME = '.exported_config.yaml'


def get_weights_path(directory: Path, part: str) -> Path:
  return directory / f'{part}.safetensors'


def get_litert_path(directory: Path, part: str) -> Path:
  return directory / f'{part}.tflite'


def list_weight_files(directory: Path, config: models.Model) -> dict[str, Path]:
  """Returns the weight file of each part that `config` has."""
  suffix = _WEIGHT_SUFFIXES[config.runtime]
  return {x: directory / f'{x}{suffix}' for x in PARTS if getattr(config, x)}


def find_model_directory(path: files.PathLike) -> Path | None:
  """Returns the model directory at `path` or inside the run there, if any."""
  path = files.expand_path(path)
  candidates = path / RUN_SUBDIR, path
  return next((p for p in candidates if (p / CONFIG_FILENAME).is_file()), None)


def write_safetensors(
  path: Path,
  arrays: Mapping[str, np.ndarray],
  metadata: dict[str, str] | None = None,
) -> None:
  """Writes `arrays` and the header's `metadata` to `path` atomically."""
  # safetensors stores an array's buffer as it is, and ignores its strides.
  arrays = {name: np.ascontiguousarray(x) for name, x in arrays.items()}
  with files.write_atomically(path) as staged:
    staged.touch()
    default_mode = staged.stat().st_mode  # safetensors would set 0600.
    try:
      safetensors.numpy.save_file(arrays, staged, metadata)
      staged.chmod(default_mode)
    except safetensors.SafetensorError as error:
      raise OSError(f'Cannot write to {path.parent}: {error}') from error


def write_weights(
  directory: Path, part: str, values: Mapping[str, np.ndarray]
) -> None:
  """Writes the arrays `values` of one `part` into `directory` atomically."""
  write_safetensors(get_weights_path(directory, part), values)


def write_config(
  directory: Path, config: models.Model, filename: str = CONFIG_FILENAME
) -> None:
  """Writes `config`. Call it last: a directory with a config is complete."""
  config = schema.replace(config, {'format_version': FORMAT_VERSION})
  with files.write_atomically(directory / filename) as path:
    path.write_text(schema.to_yaml(config), encoding='utf-8')


def read_config(
  directory: Path, filename: str = CONFIG_FILENAME
) -> models.Model:
  """Returns the validated config of the model in `directory`."""
  path = directory / filename
  hub.check_not_lfs_pointer(path)
  stored = schema.read_yaml(path)
  format_version.check_version(
    stored.get('format_version'), FORMAT_VERSION, path
  )
  try:
    return schema.build(models.Model, stored)
  except BarError as error:
    raise BarError(f'{path}: {error}') from error


def update_config(directory: Path, config: models.Model) -> None:
  """Is `write_config`, but keeps the class names and sampling that users edit.

  The file, with its comments, is left untouched unless a value must change.

  Args:
    directory: A model directory that training exports to, new or existing.
    config: The config of the run.
  """
  current, merged = None, config
  if (directory / CONFIG_FILENAME).exists():
    try:
      current = read_config(directory)
      merged = _keep_edits(current, _read_exported(directory) or config, config)
    except BarError as error:  # A typo must neither be lost nor end the run.
      _log.warning('%s was not updated: %s', CONFIG_FILENAME, error)
      return
  if current is None or _differ(merged, current):
    write_config(directory, merged)
  exported = _read_exported(directory)
  if exported is None or _differ(exported, config):
    write_config(directory, config, _EXPORTED_CONFIG_FILENAME)


def _read_exported(directory: Path) -> models.Model | None:
  with contextlib.suppress(OSError, BarError):
    return read_config(directory, _EXPORTED_CONFIG_FILENAME)
  return None


def _differ(first: models.Model, second: models.Model) -> bool:
  ignored = {'format_version': None}
  return schema.to_dict(first) | ignored != schema.to_dict(second) | ignored


def _keep_edits(
  current: models.Model, exported: models.Model, config: models.Model
) -> models.Model:
  """Returns `config` with the edits that turned `exported` into `current`."""
  exported_sampling = schema.to_dict(exported.sampling)
  sampling = {
    key: value
    for key, value in schema.to_dict(current.sampling).items()
    if value != exported_sampling.get(key)
  }
  has_same_classes = list(exported.class_names) == list(config.class_names)
  class_names = (current if has_same_classes else config).class_names
  return schema.replace(
    config, {'sampling': sampling, 'class_names': list(class_names)}
  )


def open_safetensors(path: Path) -> safetensors.safe_open:
  """Opens a safetensors file, or raises a `BarError` that names the cause."""
  try:
    # A memory-mapped file would stay resident beside the weights read from it.
    return safetensors.safe_open(path, 'numpy', backend='pread')
  except (safetensors.SafetensorError, OSError) as error:
    hub.check_not_lfs_pointer(path)
    raise BarError(
      f'{path} is missing, truncated or corrupt ({error}). Copy it again.'
    ) from error


class ModelDirectory:
  """A snapshot of a model directory. Networks are read on demand.

  The files stay open, so a live run that replaces them changes neither the
  weights nor the fingerprints of this object.

  Attributes:
    path: The directory.
    config: Its validated config.
    adapters: The LoRA files that are applied to the weights, with their scales.
  """

  adapters: tuple[tuple[Path, float], ...] = ()

  def __init__(self, path: files.PathLike):
    """Opens the model directory at `path`, or the one inside that run."""
    directory = find_model_directory(path)
    if directory is None:
      raise BarError(
        f'{path} is not a model: it has no {CONFIG_FILENAME}. Pass a model '
        'directory or a run that has saved a checkpoint. `bar convert` reads '
        '.bin files, and --adapter takes LoRA files.'
      )
    self.path = directory
    self.config = read_config(directory)
    self._files: dict[str, BinaryIO] = {}
    self._readers: dict[str, safetensors.safe_open] = {}
    for part, file_path in list_weight_files(directory, self.config).items():
      self._open_part(part, file_path)
    self._provenance_json = b''
    with contextlib.suppress(FileNotFoundError):
      self._provenance_json = (directory / PROVENANCE_FILENAME).read_bytes()

  def _open_part(self, part: str, path: Path) -> None:
    if not path.is_file():
      raise BarError(
        f'{path} is missing, and {CONFIG_FILENAME} has a {part} for runtime '
        f'{self.config.runtime}. Copy it again.'
      )
    hub.check_not_lfs_pointer(path)
    file = self._files[part] = path.open('rb')
    weakref.finalize(self, file.close)
    if self.config.runtime == 'tensorflow':
      self._readers[part] = open_safetensors(path)
    if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
      self._open_part(part, path)  # A run replaced it between the two opens.

  @functools.cached_property
  def provenance(self) -> 'provenance_lib.Provenance':
    from official_bar.weights import provenance  # pydantic is slow to import.

    return provenance.parse_provenance(self._provenance_json)

  @property
  def step(self) -> int | None:
    """The training step of the weights, if it is recorded."""
    return self.provenance.step

  @property
  def generator_config(self) -> models.Generator:
    if self.config.generator is None:
      raise BarError(f'{self.path} holds only a tokenizer, not a generator.')
    return self.config.generator

  @property
  def tokenizer_config(self) -> models.Tokenizer:
    if self.config.tokenizer is None:
      raise BarError(
        f'{self.path} holds no tokenizer. Convert the generator together with '
        'its tokenizer.'
      )
    return self.config.tokenizer

  def _get_reader(self, part: str) -> safetensors.safe_open:
    if self.config.runtime != 'tensorflow':
      raise BarError(
        f'{self.path} is a {self.config.runtime} export, and this needs the '
        'original weights. Use the model that it was exported from.'
      )
    if part not in self._readers:
      raise BarError(f'{self.path} holds no {part}.')
    return self._readers[part]

  def get_shapes(self, part: str, prefix: str = '') -> variable_io.Shapes:
    """Returns the shapes of `part`'s arrays whose names start with `prefix`."""
    reader = self._get_reader(part)
    names = [name for name in reader.offset_keys() if name.startswith(prefix)]
    return {name: reader.get_slice(name).get_shape() for name in names}

  def count_parameters(self, part: str, prefix: str = '') -> int:
    """Returns the total size of `get_shapes`; 0 if there is no such part."""
    shapes = self.get_shapes(part, prefix) if getattr(self.config, part) else {}
    return sum(map(math.prod, shapes.values()))

  def read(self, part: str, name: str) -> np.ndarray:
    """Returns the float32 array `name` of `part`, checked to be finite."""
    reader = self._get_reader(part)
    if (dtype := reader.get_slice(name).get_dtype()) != 'F32':
      raise BarError(f'{name} in {self.path} must be float32, not {dtype}.')
    return variable_io.check_finite(reader.get_tensor(name), name, self.path)

  def copy_weights(self, part: str, output_directory: Path) -> None:
    """Copies the file of `part`, as it was opened, to `output_directory`."""
    # One array or chunk at a time, since a run may have filled the memory.
    for name in self.get_shapes(part):
      self.read(part, name)  # Rejects values that are not finite.
    with (
      files.write_atomically(get_weights_path(output_directory, part)) as path,
      path.open('wb') as copy,
    ):
      copy.writelines(fingerprints.iterate_chunks(self._files[part]))

  def load_generator(
    self, dtype: str = 'float32', quantized: bool = True
  ) -> 'generator.Generator':
    """Builds the generator. See `network_loader.load_network`."""
    from official_bar.weights import network_loader

    return network_loader.load_network(self, 'generator', dtype, quantized)

  def load_encoder(self) -> 'tokenizer.Encoder':
    """Builds the tokenizer's encoder, in float32."""
    from official_bar.weights import network_loader

    return network_loader.load_network(self, 'encoder')

  def load_decoder(
    self, dtype: str = 'float32', quantized: bool = True
  ) -> 'tokenizer.Decoder':
    """Builds the tokenizer's decoder. See `network_loader.load_network`."""
    from official_bar.weights import network_loader

    return network_loader.load_network(self, 'decoder', dtype, quantized)

  def get_fingerprint(self, config: models.Model | None = None) -> str:
    """Returns the SHA-256 of the config and of all the weights.

    Args:
      config: Replaces the directory's config in the hash.
    """
    header = fingerprints.serialize_config(config or self.config)
    return fingerprints.hash_files(header, list(self._files.values()))

  def get_weights_fingerprint(self, *parts: str) -> str:
    """Returns the SHA-256 of the weight files of `parts`; by default, all."""
    selected = [f for x, f in self._files.items() if x in (parts or PARTS)]
    return fingerprints.hash_files(b'', selected)

  def get_tokenizer_fingerprint(self) -> str:
    """Returns a hash of all that determines the tokens: not of the decoder."""
    config, encoder = self.tokenizer_config, self.tokenizer_config.encoder
    options = config.image_size, encoder.num_heads, encoder.activation
    digest = hashlib.sha256(repr((*options, encoder.epsilon)).encode())
    digest.update(config.encoder_class.encode())
    for site, value in config.resolve_quantization().items():
      if site.stack == 'encoder' and (value.weights or value.inputs):
        digest.update(f'{tuple(site)}{value}'.encode())
    for name in sorted(self.get_shapes('tokenizer', 'encoder')):
      digest.update(self.read('tokenizer', name).data)
    return digest.hexdigest()
