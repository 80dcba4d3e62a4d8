"""The sentence embeddings of a source's captions, computed once for a run."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from official_bar.data import text_encoder
from official_bar.data.sources import source
from official_bar.utils import outputs, progress

SUBDIR = 'caption_embeddings'
_SHARD_SIZE = (
  4096  # Distinct captions; also the most that an interruption loses.
)


class CaptionEmbeddings:
  """Maps example indices to the embeddings of their captions."""

  def __init__(
    self, captions: Sequence[str], encoder_name: str, run_directory: str | None
  ):
    """Embeds each distinct caption.

    Args:
      captions: One for each example. An empty one gives zeros.
      encoder_name: The model's `text_encoder`.
      run_directory: Where more than one shard of embeddings is cached and
        memory-mapped. With None, all of them stay in memory.
    """
    rows: dict[str, int] = {}
    self._rows = np.array([rows.setdefault(c, len(rows)) for c in captions])
    distinct = list(rows)
    self._encoder_name = encoder_name
    self._cache_directory = None
    if run_directory and len(distinct) > _SHARD_SIZE:
      self._cache_directory = Path(run_directory, SUBDIR)
    self._shards = []
    with progress.ProgressBar('Embedding captions', len(distinct)) as bar:
      for start in range(0, len(distinct), _SHARD_SIZE):
        shard = self._load_shard(distinct[start : start + _SHARD_SIZE])
        self._shards.append(shard)
        bar.update(len(shard))

  def _load_shard(self, captions: list[str]) -> np.ndarray:
    def encode() -> np.ndarray:
      return text_encoder.load_encoder(self._encoder_name).encode(captions)

    if self._cache_directory is None:
      return encode()
    key = json.dumps([self._encoder_name, captions]).encode()
    path = outputs.get_or_create_cached(
      self._cache_directory / f'{source.compute_digest(key)}.npy',
      lambda staged_path: np.save(staged_path, encode()),
      Path.exists,
    )
    return np.load(path, mmap_mode='r')

  def get_rows(self, indices: np.ndarray) -> np.ndarray:
    """Returns float32 [n, text_width] for example `indices` [n]."""
    shards, offsets = np.divmod(self._rows[indices], _SHARD_SIZE)
    embeddings = np.empty([len(shards), self._shards[0].shape[1]], np.float32)
    for i, (shard, offset) in enumerate(zip(shards, offsets, strict=True)):
      embeddings[i] = self._shards[shard][offset]
    return embeddings
