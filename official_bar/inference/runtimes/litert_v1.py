"""Runs an int8 export of format version 1, which lacks the sampling logic."""

from typing import Any

import numpy as np

from official_bar import sampling
from official_bar.inference.runtimes import litert
from official_bar.sampling import signatures
from official_bar.sampling.standalone import litert_runner


class Runner(litert.Runner):
  """Builds today's signatures from the stored ones, and from TensorFlow ops."""

  def _call_stored(self, signature: str, **inputs: Any) -> np.ndarray:
    return super().call(signature, **inputs)['result']

  def get_batch_size(self, signature: str, row_count: int) -> int:
    if signature in ('prefill', 'decode'):  # Their batch size is fixed.
      return 1
    return super().get_batch_size(signature, row_count)

  def call(self, signature: str, **inputs: Any) -> dict[str, Any]:
    return getattr(self, f'_{signature}')(**inputs)

  def _prefill(self, labels: Any, first_cells: Any) -> dict[str, Any]:
    prefix = self._call_stored('prefix', labels=labels, first_cells=first_cells)
    # The stored `step` embeds the class token itself, from the label.
    return {'prefix': prefix, 'class_token': labels}

  def _modulate(self, labels: Any, positions: Any) -> dict[str, Any]:
    size = sampling.MAX_CHUNK_SIZE
    slots = positions[:, None] + np.arange(size, dtype=np.int32)
    modulations = self._call_stored(
      'modulations',
      labels=labels.repeat(size),
      slots=np.minimum(slots, self._get_sequence_length() - 1).ravel(),
    )
    return {'modulations': modulations.reshape(len(labels), size, -1)}

  def _modulate_head(self, conditions: Any, mask_ratios: Any) -> dict[str, Any]:
    rounds = [
      conditions + self._call_stored('embed_ratios', ratios=ratio)
      for ratio in mask_ratios[:, None]
    ]
    modulations = self._call_stored(
      'head_modulations', conditions=np.concatenate(rounds)
    )
    return {'modulations': np.split(modulations, len(rounds))}

  def _unmask(self, bits: Any, modulations: Any, **inputs: Any) -> Any:
    logits = self._call_stored('logits', bits=bits, modulations=modulations)
    outputs = signatures.unmask_rows(bits, logits, **inputs)
    return {name: tensor.numpy() for name, tensor in outputs.items()}

  def _decode(self, bits: Any) -> dict[str, Any]:
    return {'images': self._call_stored('decode', bits=bits)}

  def _get_sequence_length(self) -> int:
    return self.metadata['num_class_tokens'] + self.metadata['num_tokens']

  def init_kv_cache(self, prefixes: Any, indices: np.ndarray) -> Any:
    _, num_tensors, num_heads, prefix_length, head_size = prefixes.shape
    shape = len(indices), num_heads, self._get_sequence_length(), head_size
    kv_cache = {}
    for i in range(num_tensors):
      cache = kv_cache[f'cache_{i}'] = litert_runner.allocate(shape)
      cache[:, :, :prefix_length] = prefixes[indices, i]
    return kv_cache

  def step(self, kv_cache: Any, **inputs: Any) -> Any:
    stored_inputs = {
      'slot': inputs['position'],
      'labels': inputs['class_token'],
      'previous': inputs['previous_token'],
      'cells': inputs['cells'],
      'modulations': inputs['modulations'],
    }
    outputs = self.get_network('step').call('step', stored_inputs, kv_cache)
    for i, cache in enumerate(kv_cache.values()):
      cache[:, :, inputs['position'][0]] = outputs['new'][:, :, i]
    return outputs['result']
