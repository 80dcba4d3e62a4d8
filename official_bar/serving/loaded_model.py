"""One version of the served weights, and everything that describes it."""

import contextlib
import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from official_bar.inference import batch_size as batch_size_lib
from official_bar.inference import (
  image_metadata,
  inpainting,
  prompt_encoding,
  validation,
)
from official_bar.inference import model as model_lib
from official_bar.utils import files, image_io
from official_bar.utils.errors import BarError
from official_bar.weights import model_card

MAX_IMAGE_COUNT = 64
MAX_TEXT_LENGTH = 1000

# Each LoRA file with its scale.
Adapters = Sequence[tuple[Path, float]]


@dataclasses.dataclass(frozen=True)
class SampleRequest:
  """One image. It has the noise of a call that samples it alone."""

  label: int | None
  seed: int
  guidance_scale: float
  temperature: float
  prompt: str | None = None
  negative_prompt: str | None = None


@dataclasses.dataclass(frozen=True)
class GeneratedImage:
  """An encoded result, with what is needed to save and reproduce it.

  Attributes:
    data: A PNG or GIF file.
    filename: A name for that file.
    caption: Its class, prompt and seed.
    command: The shell command that reproduces it, if there is one.
    classes: Its class by `get_class_key`, if it has one.
    prompt: Its prompt, if it has one.
    seed: Its seed, if it was sampled.
  """

  data: bytes
  filename: str
  caption: str = ''
  command: str = ''
  classes: Sequence[int | str] = ()
  prompt: str | None = None
  seed: int | None = None


class LoadedModel:
  """A model that is ready to sample.

  A request keeps the instance that validated it, so a concurrent reload cannot
  pair its labels with other weights.

  Attributes:
    model: The weights.
    adapters: The LoRA adapters that are applied to them.
    spec: The value of `--model` that names these weights, even after their run
      has trained further.
    max_batch_size: The maximum number of images that are sampled at once.
    model_card_text: The model card's body, in Markdown.
    sample_grid: The model card's PNG, if it has one.
  """

  def __init__(self, spec: str, adapters: Adapters):
    """Loads the model `spec` with `adapters`, and compiles it."""
    self.model = model = model_lib.load(
      spec, adapters=adapters or None
    ).for_job(0)
    directory = model.directory
    self.adapters = adapters
    # An adapter checks the fingerprint of its base by itself.
    self.spec = spec if adapters else _pin_checkpoint(spec, directory.step)
    self.model_card_text = model_card.format_body(
      model.config, directory.provenance
    )
    self.sample_grid: bytes | None = None
    with contextlib.suppress(OSError):
      self.sample_grid = (
        directory.path / model_card.GRID_FILENAME
      ).read_bytes()
    self.max_batch_size = min(model.default_batch_size, MAX_IMAGE_COUNT)
    model.fingerprint()  # It is cached, so no request waits for the hash.
    model.warm_up(self.max_batch_size)
    if model.has_text:
      prompt_encoding.encode_prompts(model.generator_config, 1, 'warm-up')

  def build_requests(
    self,
    classes: Sequence[int | str] = (),
    count: int | None = None,
    seed: int = 0,
    guidance_scale: float | None = None,
    temperature: float | None = None,
    prompt: str | None = None,
    negative_prompt: str | None = None,
  ) -> list[SampleRequest]:
    """Returns validated requests, so that none can fail a shared batch.

    Args:
      classes: Names or labels, which the images cycle through. If it is empty,
        they have no class.
      count: The number of images; by default, one for each class.
      seed: Image i has the seed `seed + i`.
      guidance_scale: As for `Model.sample`.
      temperature: As for `Model.sample`.
      prompt: The text that conditions every image.
      negative_prompt: The text that guidance steers away from.
    """
    validation.check_positive_integers(count=count)
    count = count or len(classes) or 1
    if (largest := max(count, len(classes))) > MAX_IMAGE_COUNT:
      raise BarError(
        f'count must be at most {MAX_IMAGE_COUNT} images; got {largest}.'
      )
    for name in classes:
      _check_text_length('A class name', name)
    labels = self.model.parse_labels(classes).tolist() or [None]
    sampling = validation.override_sampling_config(
      self.model.sampling, guidance_scale, temperature, None
    )
    prompt = self.parse_prompt('prompt', prompt)
    if negative_prompt := self.parse_prompt('negative_prompt', negative_prompt):
      prompt_encoding.check_guidance([sampling.guidance_scale])
    first_seed = validation.parse_seed(seed)
    return [
      SampleRequest(
        labels[index % len(labels)],
        validation.parse_seed(first_seed + index),
        sampling.guidance_scale,
        sampling.temperature,
        prompt,
        negative_prompt,
      )
      for index in range(count)
    ]

  def parse_prompt(self, name: str, text: str | None) -> str | None:
    """Returns the value `text` of the parameter `name`, or None if blank."""
    _check_text_length(name, text)
    config = self.model.generator_config
    return prompt_encoding.parse_prompts(config, 1, text, name)[0] or None

  def sample_batch(self, requests: list[SampleRequest]) -> np.ndarray:
    return self.model.sample(**self.get_batch_arguments(requests))

  def inpaint_batch(
    self, items: list[tuple[SampleRequest, inpainting.InpaintingInput]]
  ) -> Any:
    """Returns the regenerated square of each input."""
    requests, inputs = zip(*items, strict=True)
    return self.model.inpaint(
      [x.square for x in inputs],
      [x.hole for x in inputs],
      **self.get_batch_arguments(requests),
    )

  def reconstruct_batch(self, squares: list[np.ndarray]) -> np.ndarray:
    return self.model.decode(self.model.encode(np.stack(squares)))

  def get_batch_arguments(
    self, requests: Sequence[SampleRequest]
  ) -> dict[str, Any]:
    """Returns the keywords of `Model.sample` for one batch."""
    return {
      'labels': [request.label for request in requests],
      'seed': [request.seed for request in requests],
      'guidance_scale': [request.guidance_scale for request in requests],
      'temperature': [request.temperature for request in requests],
      'prompts': [request.prompt for request in requests],
      'negative_prompts': [request.negative_prompt for request in requests],
      'indices': [0] * len(requests),
      'batch_size': self.select_batch_size(len(requests)),
    }

  def select_batch_size(self, count: int) -> int:
    """Returns one of the sizes that were compiled, for `count` images."""
    return min(batch_size_lib.get_bucket_size(count), self.max_batch_size)

  def encode_result(
    self,
    pixels: np.ndarray,
    request: SampleRequest,
    method: str = 'sample',
    input_files: Mapping[str, str] | None = None,
    **options: Any,
  ) -> GeneratedImage:
    """Returns `pixels` as a PNG whose metadata reproduces it.

    Args:
      pixels: uint8 [H, W, C].
      request: The settings that gave them.
      method: `sample`, `vary` or `inpaint`.
      input_files: The file names of the method's image and mask, by flag.
      **options: The method's further arguments.
    """
    settings = dataclasses.asdict(request)
    metadata = image_metadata.describe_image(
      self.model, method=method, index=0, **settings, **options
    )
    input_files = input_files or {}
    stem = metadata.filename.removesuffix('.png')
    stem += f'_{method}' if input_files else ''
    if f'{stem}.png' in input_files.values():  # Saving must keep the input.
      stem += '_2'
    labels = [] if request.label is None else [request.label]
    classes = [self.get_class_key(label) for label in labels]
    subjects = [self.model.config.class_names[label] for label in labels]
    subjects += [request.prompt] if request.prompt else []
    flags = {**input_files, **options, **settings}
    del flags['label']
    command = self._format_command(
      'inpaint' if method == 'inpaint' else 'sample',
      f'--classes={classes[0]}' if classes else '--no_class',
      **flags,
      output='again.png',
    )
    return GeneratedImage(
      image_io.encode_png(pixels, metadata.to_text()),
      f'{stem}.png',
      f'{", ".join(subjects) or "no class"}, seed {request.seed}',
      command,
      classes,
      request.prompt,
      request.seed,
    )

  def encode_animation(
    self,
    frames: np.ndarray,
    kind: str,
    endpoints: Sequence[str],
    request: SampleRequest,
  ) -> GeneratedImage:
    """Returns the `frames` of an interpolation as a GIF.

    Args:
      frames: uint8 [T, S, S, C].
      kind: `class`, `prompt` or `image`.
      endpoints: The two classes, prompts or file names.
      request: The seed, guidance scale and temperature.
    """
    flag = 'classes' if kind == 'class' else kind
    command = self._format_command(
      'sample',
      *(f'--{flag}={endpoint}' for endpoint in endpoints),
      num_frames=len(frames),
      seed=request.seed,
      guidance_scale=request.guidance_scale,
      temperature=request.temperature,
      output='again.gif',
    )
    name = ' to '.join(endpoints)
    return GeneratedImage(
      image_io.encode_gif(frames),
      f'{image_metadata.sanitize_name(name)}_seed{request.seed}.gif',
      f'{name}, seed {request.seed}',
      command,
    )

  def _format_command(self, command: str, *flags: str, **values: Any) -> str:
    """Returns `bar COMMAND` on these weights; `values` of None are left out."""
    return shlex.join(
      [
        *('bar', command, f'--model={self.spec}'),
        *(f'--adapter={path}:{scale:g}' for path, scale in self.adapters),
        *flags,
        *(f'--{name}={x}' for name, x in values.items() if x is not None),
      ]
    )

  def get_class_key(self, label: int) -> int | str:
    """Returns the name of a class, or `label` if that name would not serve."""
    names = self.model.config.class_names
    name = names[label]
    return name if name.isprintable() and names.count(name) == 1 else label


def _pin_checkpoint(spec: str, step: int | None) -> str:
  """Returns `RUN/ckpt-STEP` for a run, whose other names move as it trains."""
  path = Path(spec)
  for run_directory in path, path.parent:
    checkpoint = run_directory / f'ckpt-{step}'
    is_run_name = run_directory is path or path.name in ('best', 'model')
    if is_run_name and files.expand_path(f'{checkpoint}.index').exists():
      return str(checkpoint)
  return spec


def _check_text_length(name: str, value: object) -> None:
  if isinstance(value, str) and len(value) > MAX_TEXT_LENGTH:
    raise BarError(
      f'{name} must have at most {MAX_TEXT_LENGTH} characters; got '
      f'{len(value)}.'
    )
