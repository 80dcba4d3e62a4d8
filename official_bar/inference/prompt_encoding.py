"""Converts the prompts of a call to the sentence embeddings that it needs."""

import reprlib
from collections.abc import Sequence

import numpy as np

from official_bar.configs import models
from official_bar.inference import validation
from official_bar.utils.errors import BarError

Prompts = str | Sequence[str | None] | np.ndarray | None


def parse_prompts(
  config: models.Generator, count: int, prompts: Prompts, name: str
) -> list[str]:
  """Returns one string for each image, which is empty for no prompt.

  Args:
    config: The generator's. Without text conditioning, it rejects a prompt.
    count: The number of images.
    prompts: One string or None for all images, or one for each.
    name: The parameter to name in an error.
  """
  # An object array, since NumPy would pad every string to the longest.
  array = np.array(prompts, object)
  if not all(isinstance(item, str | None) for item in array.flat):
    raise BarError(f'{name} must be strings, not {reprlib.repr(prompts)}.')
  items = validation.broadcast_per_image(
    array if array.ndim else array.item(), count, name
  )
  texts = [(item or '').strip() for item in items]
  if any(texts):
    _check_has_text(config, name)
  return texts


def encode_prompts(
  config: models.Generator, count: int, prompts: Prompts, name: str = 'prompts'
) -> np.ndarray | None:
  """Returns float32 [count, text_width], or None if no image has a prompt.

  The arguments are those of `parse_prompts`. A float array passes through.
  """
  if isinstance(prompts, np.ndarray) and prompts.dtype.kind == 'f':
    _check_has_text(config, name)
    expected = count, config.text_width
    if prompts.shape != expected or not np.isfinite(prompts).all():
      raise BarError(
        f'Embeddings in {name} must be finite and of shape {list(expected)}; '
        f'got {list(prompts.shape)}.'
      )
    return prompts.astype(np.float32)
  texts = parse_prompts(config, count, prompts, name)
  if not any(texts):
    return None
  from official_bar.data import text_encoder

  return text_encoder.load_encoder(config.text_encoder).encode(texts)


def check_guidance(guidance_scales: Sequence[float] | np.ndarray) -> None:
  """Raises unless some of the images that have a negative prompt are guided."""
  if len(guidance_scales) and max(guidance_scales) <= 1:
    raise BarError(
      'A negative prompt acts through classifier-free guidance, so it needs a '
      f'guidance_scale above 1, not {max(guidance_scales):g}.'
    )


def _check_has_text(config: models.Generator, name: str) -> None:
  if not config.text_encoder:
    raise BarError(
      f'This model has no text conditioning, so it cannot take {name}. Use its '
      'classes, or fine-tune it on captions.'
    )
