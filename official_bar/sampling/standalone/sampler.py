"""Samples images from a BAR export, with only its runtime, NumPy and Pillow.

    python sample.py --classes 0 1 2 --seed 7 --output images

Axes: B images, C classes in a blend, N tokens of K bits, M rows. A row is one
sequence of the backbone. An image has a row for each of its classes and, with
classifier-free guidance, an unconditional one. They all sample the same token.
"""

import argparse
import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

MASKED = 2  # The value of a bit that has not been sampled yet.
_GAMMA = np.uint64(0x9E3779B97F4A7C15)  # The increment of SplitMix64.


class DecodingState(NamedTuple):
  """What a logits processor knows about the batch that is being sampled.

  Attributes:
    indices: [B] the index of each image in its job.
    step: The number of tokens sampled so far.
    round_index: The unmasking round of the current token, from 0.
    cells: [B] the raster index of the current token.
    tokens: [B, N, K] the bits so far, in raster order; the rest is `MASKED`.
  """

  indices: np.ndarray
  step: int
  round_index: int
  cells: np.ndarray
  tokens: np.ndarray


# Maps guidance scales [B, 1] and progress [N], in [0, 1), to weights [B, N].
GuidanceSchedule = Callable[[np.ndarray, np.ndarray], np.ndarray]
# Maps the guided logits [B, K, 2] of one round to new ones.
LogitsProcessor = Callable[[np.ndarray, DecodingState], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Request:
  """The images to sample.

  Attributes:
    labels: [B, C] class labels. The label `num_classes` means no class.
    class_weights: [B, C] the weights of a blend. Each row sums to 1.
    seeds: [B].
    indices: [B]. A seed and an index determine the noise of an image.
    guidance_scales: [B].
    temperatures: [B].
    tokens_allocation: The number of bits that each round unmasks.
    orders: [B, N] the raster index of each token; None is raster order.
    known_bits: [B, cells, bits] the bits to keep; `MASKED` ones are sampled.
    text_embeddings: [B, text_width] the prompts; zeros mean no prompt.
    negative_text_embeddings: Likewise, for the unconditional rows.
    guidance_schedule: Replaces `compute_guidance`.
    logits_processor: Called in each round.
  """

  labels: np.ndarray
  class_weights: np.ndarray
  seeds: np.ndarray
  indices: np.ndarray
  guidance_scales: np.ndarray
  temperatures: np.ndarray
  tokens_allocation: tuple[int, ...]
  orders: np.ndarray | None = None
  known_bits: np.ndarray | None = None
  text_embeddings: np.ndarray | None = None
  negative_text_embeddings: np.ndarray | None = None
  guidance_schedule: GuidanceSchedule | None = None
  logits_processor: LogitsProcessor | None = None


class Runner(Protocol):
  """Calls the signatures of an export.

  Attributes:
    metadata: The content of `export.json`.
    xp: The array module of the signatures' outputs: NumPy or `jax.numpy`.
    has_static_shapes: Whether a batch must be padded to `get_batch_size`.
  """

  metadata: dict[str, Any]
  xp: Any
  has_static_shapes: bool

  def get_batch_size(self, signature: str, row_count: int) -> int:
    """Returns how many rows to pass to `signature` at once, of `row_count`."""

  def call(self, signature: str, **inputs: Any) -> dict[str, Any]:
    """Returns the outputs of `signature`."""

  def init_kv_cache(self, prefixes: Any, indices: np.ndarray) -> Any:
    """Returns a KV cache whose row i starts with `prefixes[indices[i]]`."""

  def step(self, kv_cache: Any, **inputs: Any) -> Any:
    """Calls `step`, updates `kv_cache` in place, and returns the conditions."""

  def jit(self, function: Callable, *static_arguments: Any) -> Callable:
    """Binds the first arguments of a function of arrays, and compiles it."""


def compute_guidance(scales: Any, progress: Any, style_width: int) -> Any:
  """Returns a weight that rises from 1 to `scales` as `progress` nears 1.

  The rise keeps the first tokens diverse. A model with style vectors gets its
  diversity from those, so its weight is constant.
  """
  if style_width:
    progress = 0 * progress + 1
  # max(scales - 1, 0), in operators that the tensors of any library have.
  return 1 + (scales - 1 + abs(scales - 1)) / 2 * progress


def compute_mask_ratios(tokens_allocation: Sequence[int]) -> np.ndarray:
  """Returns float32 [rounds]: the fraction of bits masked before each round."""
  unmasked = np.cumsum([0, *tokens_allocation[:-1]]) / sum(tokens_allocation)
  return (1 - unmasked).astype(np.float32)


def compute_round_schedule(
  tokens_allocation: Sequence[int],
) -> tuple[np.ndarray, np.ndarray]:
  """Returns each round's number of bits, and its factor on the temperature."""
  # The last round unmasks all that is left, however a near tie was ranked.
  bit_counts = [*tokens_allocation[:-1], sum(tokens_allocation)]
  factors = 1 - np.arange(len(bit_counts)) / len(bit_counts)
  return np.array(bit_counts, np.int32), factors.astype(np.float32)


def _mix_bits(x: Any) -> Any:
  x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
  x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
  return x ^ (x >> np.uint64(31))


def _create_streams(seeds: Any, indices: Any, *names: str) -> np.ndarray:
  """Returns uint64 [B]: the SplitMix64 state of each image's named stream."""
  state = np.zeros(len(indices), np.uint64)
  hashes = [zlib.crc32(name.encode()) for name in (*names, 'uniform')]
  for data in seeds, indices, *hashes:
    state = _mix_bits(state + (np.array(data, np.uint64, ndmin=1) + 1) * _GAMMA)
  return state


def _sample_uniform(xp: Any, count: int, states: Any) -> Any:
  """Returns float32 [B, count] in (0, 1): the next values of each stream."""
  counters = states[:, None] + xp.arange(1, count + 1, dtype='uint64') * _GAMMA
  mantissas = (_mix_bits(counters) >> np.uint64(41)).astype('float32')
  return (mantissas + 0.5) / 2**23


def _sample_noise(xp: Any, token_bits: int, states: Any) -> Any:
  """Returns the Gumbel noise [B, K, 3] of one round."""
  uniform = _sample_uniform(xp, 3 * token_bits, states)
  return -xp.log(-xp.log(uniform.reshape(-1, token_bits, 3)))


def sample_orders(seeds: Any, indices: Any, num_tokens: int) -> np.ndarray:
  """Returns int32 [B, N]: a random order of the tokens for each image."""
  states = _create_streams(seeds, indices, 'order')
  by_score = np.argsort(-_sample_uniform(np, num_tokens, states), kind='stable')
  return np.argsort(by_score).astype(np.int32)


def sample_styles(seeds: Any, indices: Any, width: int) -> np.ndarray:
  """Returns standard normal float32 [B, width], by the Box-Muller transform."""
  radii, angles = (
    _sample_uniform(np, width, _create_streams(seeds, indices, 'style', name))
    for name in ('radius', 'angle')
  )
  return np.sqrt(-2 * np.log(radii)) * np.cos(2 * math.pi * angles)


def to_tokens(bits: np.ndarray, patch_size: int) -> np.ndarray:
  """Maps bits [B, cells, bits] to int32 tokens [B, N, K] in raster order."""
  count, cells, cell_bits = bits.shape
  size = math.isqrt(cells) // patch_size
  grid = bits.reshape(count, size, patch_size, size, patch_size * cell_bits)
  shape = count, size**2, patch_size**2 * cell_bits
  return grid.swapaxes(2, 3).reshape(shape).astype(np.int32)


def to_bits(tokens: np.ndarray, patch_size: int) -> np.ndarray:
  """Inverts `to_tokens`, and returns uint8."""
  count, num_tokens, token_bits = tokens.shape
  size = math.isqrt(num_tokens)
  grid = tokens.reshape(count, size, size, patch_size, token_bits // patch_size)
  shape = count, num_tokens * patch_size**2, token_bits // patch_size**2
  return grid.swapaxes(2, 3).reshape(shape).astype(np.uint8)


class Rows(NamedTuple):
  """The rows of a request: B for each class of a blend, then B for guidance.

  Attributes:
    labels: [M] int32.
    text_embeddings: [M, text_width].
    styles: [M, style_width]; zeros mean no style.
    guidance_weights: [B, N], or None if there are no unconditional rows.
  """

  labels: np.ndarray
  text_embeddings: np.ndarray
  styles: np.ndarray
  guidance_weights: np.ndarray | None

  def get_conditions(self, rows: Any) -> dict[str, np.ndarray]:
    """Returns the inputs of `prefill` and `modulate` that describe `rows`."""
    names = 'labels', 'text_embeddings', 'styles'
    return {name: getattr(self, name)[rows] for name in names}


def build_rows(request: Request, metadata: dict[str, Any]) -> Rows:
  """Returns the rows of `request`, for a model that `metadata` describes."""
  (count, blend_size), num_tokens = request.labels.shape, metadata['num_tokens']
  zeros = np.zeros([count, metadata['text_width']], np.float32)
  text, negative_text = (
    zeros if x is None else np.asarray(x, np.float32)
    for x in (request.text_embeddings, request.negative_text_embeddings)
  )
  labels, texts = list(request.labels.T), [text] * blend_size
  style_width = metadata.get('style_width', 0)  # Older exports lack the key.
  schedule = request.guidance_schedule or functools.partial(
    compute_guidance, style_width=style_width
  )
  weights = schedule(
    np.asarray(request.guidance_scales, np.float32)[:, None],
    np.arange(num_tokens, dtype=np.float32) / num_tokens,
  )
  weights = np.broadcast_to(weights, [count, num_tokens]).astype(np.float32)
  has_class = np.any(request.labels < metadata['num_classes'], 1)
  is_conditional = has_class | np.any(text != negative_text, 1)
  if is_guided := np.any(weights[is_conditional] != 1):
    labels.append(np.full(count, metadata['num_classes']))
    texts.append(negative_text)
  styles = sample_styles(request.seeds, request.indices, style_width)
  # A random style would contradict a prompt or known bits.
  styles[text.any(1)] = 0
  if request.known_bits is not None:
    styles[np.any(request.known_bits != MASKED, (1, 2))] = 0
  has_class = np.concatenate(labels)[:, None] < metadata['num_classes']
  return Rows(
    np.concatenate(labels).astype(np.int32),
    np.concatenate(texts),
    np.where(has_class, np.tile(styles, (len(labels), 1)), 0),
    weights if is_guided else None,
  )


def find_distinct(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
  """Returns the first index of each distinct row, and each row's group."""
  groups: dict[bytes, int] = {}
  rows = np.column_stack(columns)
  ids = [groups.setdefault(row.tobytes(), len(groups)) for row in rows]
  return np.unique(ids, return_index=True)[1], np.array(ids, np.int32)


def map_rows(runner: Runner, signature: str, **inputs: Any) -> dict[str, Any]:
  """Calls `signature` on any number of rows, one batch at a time."""
  count = len(next(iter(inputs.values())))
  size, batches = runner.get_batch_size(signature, count), []
  for start in range(0, count, size):
    stop = (
      start + size if runner.has_static_shapes else min(start + size, count)
    )
    rows = np.arange(start, stop) % count
    batch = {name: x[rows] for name, x in inputs.items() if x.size}
    batches.append(runner.call(signature, **batch))
  return {
    name: runner.xp.concatenate([batch[name] for batch in batches])[:count]
    for name in batches[0]
  }


class _Decoder:
  """Samples one batch. Its arrays have M rows, padding included."""

  def __init__(self, runner: Runner, request: Request):
    self.runner, self.request = runner, request
    self.metadata = metadata = runner.metadata
    rows = build_rows(request, metadata)
    count, blend_size = request.labels.shape
    num_tokens, self.token_bits = metadata['num_tokens'], metadata['token_bits']
    size = runner.get_batch_size('step', len(rows.labels))
    padded = np.arange(size, dtype=np.int32) % len(rows.labels)
    self.images = images = padded % count
    self.rows, self.padded_rows = rows, padded

    raster = np.tile(np.arange(num_tokens), (count, 1))
    orders = raster if request.orders is None else request.orders
    self.orders = orders[images].astype(np.int32)
    self.known_tokens = np.full(
      [count, num_tokens, self.token_bits], MASKED, np.int32
    )
    if request.known_bits is not None:
      self.known_tokens = to_tokens(request.known_bits, metadata['patch_size'])
    self.tokens: list[Any] = []

    self.streams = _create_streams(request.seeds, request.indices, 'sampling')
    self.sample_noise = runner.jit(_sample_noise, runner.xp, self.token_bits)
    class_rows = images[:, None] + count * np.arange(blend_size, dtype=np.int32)
    class_weights = request.class_weights[images].astype(np.float32)
    padding = (0, 0), (0, metadata.get('blend_size', blend_size) - blend_size)
    self.guidance_weights = np.ones([size, num_tokens], np.float32)
    negative_rows = images
    if rows.guidance_weights is not None:
      self.guidance_weights = rows.guidance_weights[images]
      negative_rows = images + count * blend_size
    self.constants = self._to_device(
      class_rows=np.pad(class_rows, padding),
      class_weights=np.pad(class_weights, padding),
      negative_rows=negative_rows,
      logit_bias=np.zeros([size, self.token_bits, 2], np.float32),
    )
    allocation = request.tokens_allocation
    self.mask_ratios = compute_mask_ratios(allocation)
    temperatures = request.temperatures[images].astype(np.float32)
    self.rounds = [
      self._to_device(temperature=temperatures * factor, bit_count=count[None])
      for count, factor in zip(*compute_round_schedule(allocation), strict=True)
    ]
    self.all_masked = runner.xp.full([size, self.token_bits], MASKED, 'int32')

  def _to_device(self, **arrays: np.ndarray) -> dict[str, Any]:
    return {name: self.runner.xp.asarray(x) for name, x in arrays.items()}

  def decode(self) -> np.ndarray:
    """Returns the tokens [B, N, K] in raster order."""
    runner, metadata = self.runner, self.metadata
    cells = np.pad(self.orders, [(0, 0), (1, 0)], constant_values=-1)
    # Rows with equal conditioning share their prefix and their modulations.
    columns = self.rows.get_conditions(self.padded_rows).values()
    first, groups = find_distinct(*columns, cells[:, 1])
    prefill = map_rows(
      runner,
      'prefill',
      **self.rows.get_conditions(self.padded_rows[first]),
      first_cells=cells[first, 1],
    )
    kv_cache = runner.init_kv_cache(prefill.pop('prefix'), groups)
    class_token = prefill['class_token'].take(groups, 0)
    first, groups = find_distinct(*columns)
    groups, token = runner.xp.asarray(groups), self.all_masked
    modulations: list[Any] = []
    for step in range(metadata['num_tokens']):
      position = metadata['num_class_tokens'] + step
      modulations = modulations or list(
        map_rows(
          runner,
          'modulate',
          **self.rows.get_conditions(self.padded_rows[first]),
          positions=np.full(len(first), position, np.int32),
        )['modulations'].swapaxes(0, 1)
      )
      conditions = runner.step(
        kv_cache,
        class_token=class_token,
        previous_token=token,
        cells=cells[:, step : step + 2],
        modulations=modulations.pop(0).take(groups, 0),
        position=np.array([position], np.int32),
      )
      token = self._sample_token(conditions, step)
      self.tokens.append(token)
    return self._collect_tokens(self.tokens)

  def _sample_token(self, conditions: Any, step: int) -> Any:
    """Returns one token [M, K], with the known bits in place."""
    runner, bits = self.runner, self.all_masked
    known = self.known_tokens[self.images, self.orders[:, step]]
    if np.all(known != MASKED):
      return known
    weight = runner.xp.asarray(self.guidance_weights[:, step])
    modulations: list[Any] = []
    for index, round_inputs in enumerate(self.rounds):
      if not modulations:
        ratios = np.resize(
          self.mask_ratios[index:], self.metadata['num_rounds']
        )
        outputs = runner.call(
          'modulate_head', conditions=conditions, mask_ratios=ratios
        )
        modulations = list(outputs['modulations'])
      offset = (step * len(self.rounds) + index) * self.token_bits * 3
      streams = self.streams + np.full(1, offset, np.uint64) * _GAMMA
      inputs = {
        'bits': bits,
        'modulations': modulations.pop(0),
        'noise': self.sample_noise(streams[self.images]),
        'guidance_weight': weight,
        **round_inputs,
        **self.constants,
      }
      if self.request.logits_processor:
        inputs['logit_bias'] = self._compute_logit_bias(inputs, step, index)
      bits = runner.call('unmask', **inputs)['new_bits']
    if self.request.known_bits is None:
      return bits
    return runner.xp.where(known == MASKED, bits, known)

  def _compute_logit_bias(
    self, inputs: dict[str, Any], step: int, round_index: int
  ) -> np.ndarray:
    """Returns what the logits processor adds to the logits of one round."""
    request, count = self.request, len(self.known_tokens)
    assert request.logits_processor is not None
    logits = np.asarray(self.runner.call('unmask', **inputs)['logits'])[:count]
    tokens = self._collect_tokens([*self.tokens, inputs['bits']])
    cells = self.orders[:count, step]
    state = DecodingState(request.indices, step, round_index, cells, tokens)
    processed = request.logits_processor(logits.copy(), state)
    return np.asarray(processed - logits, np.float32)[self.images]

  def _collect_tokens(self, sampled: list[Any]) -> np.ndarray:
    """Returns [B, N, K] in raster order, for the first tokens of each order."""
    count, tokens = (
      len(self.known_tokens),
      np.full_like(self.known_tokens, MASKED),
    )
    for step, token in enumerate(sampled):
      cells = self.orders[:count, step]
      tokens[np.arange(count), cells] = np.asarray(token)[:count]
    return np.where(self.known_tokens == MASKED, tokens, self.known_tokens)


def sample_bits(runner: Runner, request: Request) -> np.ndarray:
  """Returns uint8 bits [B, cells, bits]. The rows must fit in one `step`."""
  tokens = _Decoder(runner, request).decode()
  return to_bits(tokens, runner.metadata['patch_size'])


def main() -> None:
  import runner as runner_module  # type: ignore[import-not-found]
  from PIL import Image

  runner = runner_module.Runner(Path(__file__).parent)
  metadata, names = runner.metadata, runner.metadata['class_names']
  parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
  add = parser.add_argument
  add('--classes', nargs='+', default=['0'], help='a name or label per image')
  add('--seed', type=int, default=0)
  add('--guidance_scale', type=float, default=metadata['guidance_scale'])
  add('--temperature', type=float, default=metadata['temperature'])
  add('--output', type=Path, required=True, help='a new directory')
  if metadata['text_width']:
    add('--text_embedding', type=np.load, help='a .npy file with one embedding')
  args = parser.parse_args()
  labels = {name: i for i, name in enumerate(names)}
  labels = {str(i): i for i in range(len(names) + 1)} | labels
  if unknown := set(args.classes) - labels.keys():
    parser.error(
      f'--classes has {min(unknown)!r}; see class_names in export.json'
    )
  if not all(
    0 <= x < 2**63 for x in (args.seed, args.guidance_scale, args.temperature)
  ):
    parser.error('--seed, --guidance_scale and --temperature must be 0 or more')
  if args.output.exists():
    parser.error(f'--output must be a new directory, but {args.output} exists')
  args.output.mkdir(parents=True)
  text = getattr(args, 'text_embedding', None)
  for index, name in enumerate(args.classes):
    request = Request(
      labels=np.array([[labels[name]]]),
      class_weights=np.ones([1, 1]),
      seeds=np.array([args.seed]),
      indices=np.array([index]),
      guidance_scales=np.array([args.guidance_scale]),
      temperatures=np.array([args.temperature]),
      tokens_allocation=metadata['tokens_allocation'],
      text_embeddings=None if text is None else text.reshape(1, -1),
    )
    bits = sample_bits(runner, request)
    [image] = np.asarray(map_rows(runner, 'decode', bits=bits)['images'])
    Image.fromarray(image).save(args.output / f'{index:04d}.png')


if __name__ == '__main__':
  main()
