"""The authors' released models, with their published sampling configs."""

from typing import Any, NamedTuple

from official_bar.configs import models

REPOSITORY = 'FAR-Amazon/BAR-collections'

# Each tokenizer's file in the repository. The last is misspelled there.
TOKENIZERS = {
  'bar_fsq_16bits': 'tokenizer/bar_fsq_16bits.bin',
  'bar_fsq_16bits_ft': 'tokenizer/bar_fsq_16bits_ft.bin',
  'bar_fsq_10bits_res512': 'tokenizer/bar_sfq_10bits_res512.bin',
}


class Preset(NamedTuple):
  """A generator, with the sampling config and tokenizer of its scores."""

  generator: models.Generator
  sampling: models.Sampling
  tokenizer: str


def _build_preset(
  tokenizer: str,
  guidance_scale: float,
  temperature: float,
  tokens_allocation: list[int],
  **generator_config: Any,
) -> Preset:
  sampling = models.Sampling(
    guidance_scale=guidance_scale,
    temperature=temperature,
    tokens_allocation=tokens_allocation,
  )
  return Preset(models.Generator(**generator_config), sampling, tokenizer)


_BASE = {'width': 768, 'num_layers': 24, 'num_heads': 12}
_LARGE = {
  'width': 1280,
  'num_layers': 32,
  'num_heads': 16,
  'dropout': 0.2,
  'attention_dropout': 0.2,
}

GENERATORS = {
  'bar_b': _build_preset('bar_fsq_16bits_ft', 5.0, 2.5, [2, 2, 5, 7], **_BASE),
  'bar_b_patch2': _build_preset(
    'bar_fsq_16bits', 5.5, 2.0, [16] * 4, patch_size=2, **_BASE
  ),
  'bar_b_patch4': _build_preset(
    'bar_fsq_16bits', 9.6, 1.4, [64] * 4, patch_size=4, **_BASE
  ),
  'bar_l': _build_preset('bar_fsq_16bits_ft', 5.3, 3.0, [2, 2, 5, 7], **_LARGE),
  'bar_l_res512': _build_preset(
    'bar_fsq_10bits_res512',
    4.2,
    2.8,
    [2, 2, 2, 4],
    grid_size=32,
    bits=10,
    **_LARGE,
  ),
}
