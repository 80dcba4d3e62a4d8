"""The PNG metadata and the file name that identify a generated image."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from PIL import Image

from official_bar.inference import validation
from official_bar.utils import files
from official_bar.utils.errors import BarError

if TYPE_CHECKING:
  from official_bar.inference import model as model_lib

PNG_KEYWORD = 'official_bar.parameters'
_PER_IMAGE_ARGUMENTS = ('labels', 'indices', 'prompts', 'negative_prompts')
_MAX_NAME_LENGTH = 50  # At 4 bytes each, within the usual limit of 255.


@dataclasses.dataclass(frozen=True)
class ImageMetadata:
  """The call that generates an image again. It contains no local path.

  Attributes:
    method: The method of `Model`, such as `sample`.
    arguments: Its keyword arguments, except for an input image or mask.
    name: The image's class and prompt, for captions and file names.
    model_fingerprint: `Model.fingerprint` of the model, with its adapters.
    adapters: The scale of each applied LoRA file, by file name.
    dtype: The dtype that the generator ran in.
    int8_kv_cache: Whether its KV cache was quantized.
  """

  method: str
  arguments: dict[str, Any]
  name: str
  model_fingerprint: str
  adapters: dict[str, float]
  dtype: str | None
  int8_kv_cache: bool = False

  @property
  def filename(self) -> str:
    """A portable file name with the class, the seed and the index."""
    seed, [index, *_] = self.arguments['seed'], self.arguments['indices']
    return f'{sanitize_name(self.name)}_seed{seed}_{index:04d}.png'

  def to_text(self) -> dict[str, str]:
    """Returns the PNG text chunk. A blend is a list of [label, weight]."""
    labels = [
      list(label.items()) if isinstance(label, Mapping) else label
      for label in self.arguments['labels']
    ]
    fields = vars(self) | {'arguments': self.arguments | {'labels': labels}}
    return {PNG_KEYWORD: json.dumps(fields)}


def sanitize_name(name: str) -> str:
  """Returns `name` as a part of a file name: letters, digits and `_` only."""
  return re.sub(r'\W+', '_', name)[:_MAX_NAME_LENGTH]


def describe_image(
  model: 'model_lib.Model',
  method: str = 'sample',
  *,
  label: validation.Label,
  seed: int,
  index: int = 0,
  prompt: str | None = None,
  negative_prompt: str | None = None,
  guidance_scale: float | None = None,
  temperature: float | None = None,
  tokens_allocation: Sequence[int] | None = None,
  **extra_arguments: Any,
) -> ImageMetadata:
  """Returns the metadata of one image, with the model's defaults filled in.

  Args:
    model: The model that generated it.
    method: The method that was called.
    label: Its class, blend or None.
    seed: The seed of the call.
    index: Its index in the call.
    prompt: Its prompt, if any.
    negative_prompt: Its negative prompt, if any.
    guidance_scale: As in `Model.sample_bits`.
    temperature: Likewise.
    tokens_allocation: Likewise.
    **extra_arguments: Other JSON-serializable arguments, such as `strength`.
  """
  class_names = model.config.class_names
  label = validation.normalize_label(label, class_names)
  classes = label if isinstance(label, Mapping) else [label]
  names = ['no class' if x is None else class_names[x] for x in classes]
  if prompt:
    names = [prompt] if label is None else [f'{" + ".join(names)}: {prompt}']
  defaults = model.sampling
  if guidance_scale is None:
    guidance_scale = defaults.guidance_scale
  if temperature is None:
    temperature = defaults.temperature
  if tokens_allocation is None:
    token_bits = model.generator_config.token_bits
    tokens_allocation = defaults.get_allocation(token_bits)
  arguments = {
    'labels': [label],
    'seed': int(seed),
    'indices': [int(index)],
    'guidance_scale': float(guidance_scale),
    'temperature': float(temperature),
    'tokens_allocation': [int(count) for count in tokens_allocation],
    **extra_arguments,
  }
  if model.has_text:
    arguments |= {'prompts': [prompt], 'negative_prompts': [negative_prompt]}
  adapters = {path.name: scale for path, scale in model.directory.adapters}
  return ImageMetadata(
    method,
    arguments,
    ' + '.join(names),
    model.fingerprint(),
    adapters,
    model.runtime.plan.dtype,
    model.runtime.plan.int8_kv_cache,
  )


def merge_metadata(items: Sequence[ImageMetadata]) -> ImageMetadata:
  """Returns the one call that generates all `items`, the tiles of a grid."""
  arguments = items[0].arguments | {
    key: [value for item in items for value in item.arguments[key]]
    for key in _PER_IMAGE_ARGUMENTS
    if key in items[0].arguments
  }
  return dataclasses.replace(items[0], arguments=arguments)


def read_metadata(path: files.PathLike) -> ImageMetadata:
  """Returns the metadata of the PNG file at `path`."""
  try:
    with Image.open(files.expand_path(path), formats=['PNG']) as image:
      metadata = ImageMetadata(**json.loads(image.info[PNG_KEYWORD]))
    metadata.arguments['labels'] = [
      dict(label) if isinstance(label, list) else label
      for label in metadata.arguments['labels']
    ]
  except (OSError, KeyError, TypeError, ValueError) as error:
    raise BarError(
      f'{path} is not a PNG file with valid {PNG_KEYWORD} metadata ({error}).'
    ) from error
  return metadata
