"""Interpolation between two classes, two prompts or two images."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from official_bar.data import images
from official_bar.inference import inpainting, prompt_encoding, validation
from official_bar.sampling.standalone import sampler
from official_bar.utils.errors import BarError

if TYPE_CHECKING:
  from official_bar.inference import model as model_lib

KINDS = ('class', 'prompt', 'image')
MAX_FRAMES = 1024


def interpolate(
  model: 'model_lib.Model',
  ends: Sequence[Any],
  num_frames: int,
  seed: int,
  kind: str | None,
  label: validation.Label,
  **options: Any,
) -> np.ndarray:
  """Implements `Model.interpolate` between the two `ends`."""
  validation.check_positive_integers(num_frames=num_frames)
  if num_frames not in range(2, MAX_FRAMES + 1):
    raise BarError(f'num_frames must be 2 to {MAX_FRAMES}, not {num_frames}.')
  kinds = [kind or _infer_kind(model, end) for end in ends]
  if kinds[0] != kinds[1] or kinds[0] not in KINDS:
    raise BarError(
      f'first and second must be of one kind, among {", ".join(KINDS)}; got '
      f'{" and ".join(map(repr, kinds))}. Pass kind to choose.'
    )
  fractions = np.linspace(0, 1, num_frames)
  labels = [label] * num_frames
  options = {'indices': [0] * num_frames} | options
  if kinds[0] == 'class':
    if label is not None:
      raise BarError(f'label must be None between two classes, not {label!r}.')
    labels = _blend_classes(model, ends, fractions)
  elif kinds[0] == 'prompt':
    if options.get('prompts') is not None:
      raise BarError('prompts must be None between two prompts.')
    options['prompts'] = _blend_prompts(model, ends, fractions)
  else:
    options['given'] = _mix_images(model, ends, fractions, seed)
  return model.sample(labels, seed, **options)


def _infer_kind(model: 'model_lib.Model', end: Any) -> str:
  if isinstance(end, np.ndarray | Image.Image | os.PathLike):
    return 'image'
  if not isinstance(end, str):
    return 'class'
  names = map(validation.normalize_class_name, model.class_names)
  if validation.normalize_class_name(end) in names:
    return 'class'
  if images.get_extension(end) in images.EXTENSIONS:
    return 'image'
  return 'prompt' if model.has_text else 'class'


def _blend_classes(
  model: 'model_lib.Model', ends: Sequence[Any], fractions: np.ndarray
) -> list[validation.Label]:
  """Returns a blend of both classes' logits for each frame."""
  labels = [validation.normalize_label(x, model.class_names) for x in ends]
  first, second = (x if isinstance(x, dict) else {x: 1} for x in labels)
  classes = list(first | second)
  start, stop = (
    np.array([blend.get(x, 0) for x in classes]) / sum(blend.values())
    for blend in (first, second)
  )
  return [
    dict(zip(classes, (1 - fraction) * start + fraction * stop, strict=True))
    for fraction in fractions
  ]


def _blend_prompts(
  model: 'model_lib.Model', ends: Sequence[Any], fractions: np.ndarray
) -> np.ndarray:
  """Returns unit embeddings [frames, text_width] between those of `ends`."""
  embeddings = prompt_encoding.encode_prompts(model.generator_config, 2, ends)
  if embeddings is None or not embeddings.any(1).all():
    raise BarError(f'Neither prompt may be blank; got {list(ends)}.')
  blends = np.stack([1 - fractions, fractions], 1) @ embeddings
  return blends / np.linalg.norm(blends, axis=1, keepdims=True)


def _mix_images(
  model: 'model_lib.Model',
  ends: Sequence[Any],
  fractions: np.ndarray,
  seed: int,
) -> np.ndarray:
  """Returns the known bits [frames, cells, bits] between two images.

  In random order, the bits in which the images differ leave the first image's
  values, are sampled by the generator, and take the second's. The middle frame
  samples all of them.
  """
  first, second = model.encode([*map(inpainting.to_pil_image, ends)])
  rng = np.random.default_rng(validation.parse_seed(seed))
  thresholds = rng.random(first.shape)
  fractions = fractions[:, None, None]
  known_bits = np.where(thresholds < fractions, second, first)
  margins = np.minimum(fractions, 1 - fractions)
  is_sampled = (np.abs(thresholds - fractions) < margins) & (first != second)
  return np.where(is_sampled, sampler.MASKED, known_bits)
