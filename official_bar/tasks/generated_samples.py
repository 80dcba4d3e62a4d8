"""A model's samples as tokens to train on, cached in the run directory."""

import functools
import gc
from pathlib import Path

import numpy as np

from official_bar.data.sources import scan_report, source
from official_bar.inference import model as model_lib
from official_bar.utils import outputs, progress
from official_bar.weights import model_directory

SUBDIRECTORY = 'own_samples'
_SHARD_SIZE = 512  # Bounds the batch, and the work that an interruption loses.


def generate_cached_samples(
  base_model: model_directory.ModelDirectory,
  labels: np.ndarray,
  seed: int,
  run_directory: str | None,
  guidance_scale: float | None = None,
) -> np.ndarray:
  """Returns uint8 bits [n, cells, bits], sampled or read from the cache.

  Args:
    base_model: The model to sample from.
    labels: The class of each sample, [n].
    seed: Sample i has the noise of (seed, i).
    run_directory: Holds the cache. None caches nothing.
    guidance_scale: None is the model's default.
  """
  packed = _generate_packed_bits(
    model_lib.Model(base_model), labels, seed, run_directory, guidance_scale
  )
  gc.collect()  # Frees the sampler's weights before training allocates its own.
  config = base_model.generator_config
  shape = len(labels), config.grid_size**2, config.bits
  return np.unpackbits(packed, 1, shape[1] * shape[2]).reshape(shape)


def _generate_packed_bits(
  model: model_lib.Model,
  labels: np.ndarray,
  seed: int,
  run_directory: str | None,
  guidance_scale: float | None,
) -> np.ndarray:
  # The fingerprint covers the weights and the default sampling config.
  cache_key = f'{model.fingerprint()} {seed} {guidance_scale}'.encode()
  batch_size = model.select_batch_size(min(len(labels), _SHARD_SIZE))

  def sample_shard(indices: np.ndarray) -> np.ndarray:
    bits = model.sample_bits(
      labels[indices],
      seed,
      indices=indices,
      batch_size=batch_size,
      guidance_scale=guidance_scale,
    )
    return np.packbits(bits.reshape(len(indices), -1), 1)

  def write_shard(indices: np.ndarray, path: Path) -> None:
    np.save(path, sample_shard(indices))

  def load_shard(indices: np.ndarray) -> np.ndarray:
    if not run_directory:
      return sample_shard(indices)
    name = source.compute_digest(cache_key, indices, labels[indices])
    path = Path(run_directory, SUBDIRECTORY, f'{name}.npy')
    write = functools.partial(write_shard, indices)
    return np.load(outputs.get_or_create_cached(path, write, Path.exists))

  shards = []
  with progress.ProgressBar('Sampling the base model', len(labels)) as bar:
    for start in range(0, len(labels), _SHARD_SIZE):
      indices = np.arange(start, min(start + _SHARD_SIZE, len(labels)))
      shards.append(load_shard(indices))
      bar.update(len(indices))
  return np.concatenate(shards)


def build_source(
  base_model: model_directory.ModelDirectory,
  bits: np.ndarray,
  labels: np.ndarray,
) -> source.Source:
  """Returns samples as a token source, in which flipping has no effect.

  Args:
    base_model: The model that generated them.
    bits: uint8 [n, cells, bits].
    labels: [n].
  """
  store = source.ExampleStore(
    labels=labels,
    class_names=list(base_model.config.class_names),
    read=lambda row: bits[[row, row]],
    name='sample {}'.format,
    digest=source.compute_digest(bits, labels),
    report=scan_report.ScanReport(),
    tokens=source.TokenFormat(
      bits.shape[1], bits.shape[2], True, base_model.get_tokenizer_fingerprint()
    ),
    threaded=False,
  )
  return source.Source.from_store("the base model's samples", store)
