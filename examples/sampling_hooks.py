"""A guidance schedule and a logits processor, which work on every runtime.

python examples/sampling_hooks.py demo hooks.png
"""

import sys

import numpy as np
from PIL import Image

import official_bar
from official_bar.sampling.standalone.sampler import DecodingState


def guide_in_interval(scales: np.ndarray, progress: np.ndarray) -> np.ndarray:
  """Guides at the full scale, but only in the middle half of the tokens.

  Args:
    scales: [B, 1] the `guidance_scale` of each image.
    progress: [N] the fraction of the tokens before each one.
  """
  return np.where((progress >= 0.25) & (progress < 0.75), scales, 1.0)


def truncate_logits(logits: np.ndarray, state: DecodingState) -> np.ndarray:
  """Forbids a bit's value if it is under half as likely: min-p sampling.

  Args:
    logits: [B, K, 2] for the values 0 and 1 of each bit of the current token.
    state: The step, the round and the tokens so far.
  """
  if state.step == 0:  # The first token stays free, for diversity.
    return logits
  threshold = logits.max(-1, keepdims=True) + np.log(0.5)
  return np.where(logits < threshold, -np.inf, logits)


def main(model_path: str, output_path: str) -> None:
  """Writes a row of samples without hooks, and then a row with each hook."""
  model = official_bar.load(model_path, xla=False)
  labels = model.class_names[:8]
  rows = [
    model.sample(labels),
    model.sample(labels, guidance_schedule=guide_in_interval),
    model.sample(labels, logits_processor=truncate_logits),
  ]
  Image.fromarray(np.vstack([np.hstack(row) for row in rows])).save(output_path)


if __name__ == '__main__':
  main(*sys.argv[1:])
