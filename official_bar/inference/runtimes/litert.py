"""Runs a LiteRT export, or the cached conversion of a model, on the CPU."""

import functools
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from official_bar.inference import execution_plan
from official_bar.inference.runtimes import base, litert_cache
from official_bar.sampling.standalone import litert_runner, sampler
from official_bar.utils import hardware
from official_bar.utils.errors import BarError
from official_bar.weights import model_directory

_NETWORK_NAMES = {'encode': 'encoder', 'decode': 'decoder'}


class Runner(litert_runner.Runner):
  """Opens each network at its first use, through a function of its name."""

  def __init__(
    self,
    metadata: dict[str, Any],
    open_network: Callable[[str], litert_runner.Network],
  ):
    self.metadata, self._open_network = metadata, open_network

  def get_network(self, signature: str) -> litert_runner.Network:
    return self._open_network(_NETWORK_NAMES.get(signature, 'generator'))


class LiteRtRuntime(base.Runtime):
  """Threads take turns, since each call uses every core already."""

  def __init__(
    self,
    directory: model_directory.ModelDirectory,
    plan: execution_plan.ExecutionPlan,
  ):
    super().__init__(directory, plan, hardware.get_cpu_device())
    self._lock = threading.Lock()
    config = directory.config
    self._is_export = config.runtime == 'litert'
    metadata = base.build_metadata(directory.generator_config, config.sampling)
    if not self._is_export:
      open_conversion = functools.partial(
        litert_cache.open_conversion, directory
      )
      self._runner = Runner(metadata, functools.cache(open_conversion))
      return

    open_part = functools.cache(
      functools.partial(litert_cache.open_exported_part, directory)
    )

    def open_network(name: str) -> litert_runner.Network:
      return open_part('generator' if name == 'generator' else 'tokenizer')

    if config.format_version == 1:
      from official_bar.inference.runtimes import litert_v1

      self.has_encoder = False
      self._runner = litert_v1.Runner(metadata, open_network)
    else:
      metadata = _read_metadata(directory.path / base.METADATA_FILENAME)
      self._runner = Runner(metadata, open_network)

  @property
  def weight_bytes(self) -> int:
    if self._is_export:
      paths = self.directory.path.glob('*.tflite')
      return sum(path.stat().st_size for path in paths)
    return 4 * sum(map(self.directory.count_parameters, model_directory.PARTS))

  def sample_batch(self, request: sampler.Request) -> np.ndarray:
    with self._lock:
      return sampler.sample_bits(self._runner, request)

  def encode_batch(self, images: np.ndarray) -> np.ndarray:
    if not self.has_encoder:
      raise BarError(
        f'{self.directory.path} is an int8 export of format version 1, which '
        'has no encoder. Export its source model again.'
      )
    with self._lock:
      return sampler.map_rows(self._runner, 'encode', images=images)['bits']

  def decode_batch(self, bits: np.ndarray) -> np.ndarray:
    with self._lock:
      return sampler.map_rows(self._runner, 'decode', bits=bits)['images']


def _read_metadata(path: Path) -> dict[str, Any]:
  try:
    return json.loads(path.read_bytes())
  except (OSError, ValueError) as error:
    raise base.build_corrupt_file_error(path) from error
