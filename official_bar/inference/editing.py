"""Inpainting and variations, which resample some tokens of an input image."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from official_bar.inference import inpainting, validation
from official_bar.sampling.standalone import sampler
from official_bar.utils.errors import BarError

if TYPE_CHECKING:
  from official_bar.inference import model as model_lib


def inpaint(
  model: 'model_lib.Model',
  images: Any,
  masks: Any,
  labels: validation.Labels,
  seed: Any,
  order: str,
  **options: Any,
) -> np.ndarray | list[np.ndarray]:
  """Implements `Model.inpaint`, which documents the arguments."""
  if not isinstance(order, str) or order not in ('kept_first', 'raster'):
    raise BarError(f"order must be 'kept_first' or 'raster', not {order!r}.")
  config = model.generator_config
  inputs = inpainting.prepare_inputs(
    images, masks, model.directory.tokenizer_config, len(labels)
  )
  bits = model.encode(np.stack([item.square for item in inputs]))
  holes = np.stack([item.hole for item in inputs])
  is_masked = inpainting.get_masked_tokens(holes, config)
  known_bits, orders = inpainting.build_inpainting_inputs(
    is_masked, bits, config
  )
  rows = np.arange(len(labels)) % len(inputs)
  squares = model.sample(
    labels,
    seed,
    order=orders[rows] if order == 'kept_first' else 'raster',
    given=known_bits[rows],
    **options,
  )
  results = [inputs[row].paste(x) for row, x in zip(rows, squares, strict=True)]
  if len({image.shape for image in results}) > 1:
    return results
  return np.stack(results) if results else squares


def vary(
  model: 'model_lib.Model',
  image: Any,
  labels: validation.Labels,
  seed: Any,
  strength: float,
  **options: Any,
) -> np.ndarray:
  """Implements `Model.vary`, which documents the arguments."""
  config, count = model.generator_config, len(labels)
  strength = validation.parse_strength(strength)
  ranks = sampler.sample_orders(
    validation.parse_seeds(seed, count),
    validation.parse_indices(options.get('indices'), count),
    config.num_tokens,
  )
  is_masked = ranks < math.ceil(strength * config.num_tokens)
  bits = model.encode(inpainting.to_pil_image(image)).repeat(count, 0)
  known_bits, orders = inpainting.build_inpainting_inputs(
    is_masked, bits, config
  )
  return model.sample(labels, seed, given=known_bits, order=orders, **options)
