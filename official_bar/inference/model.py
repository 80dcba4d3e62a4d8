"""`official_bar.load` and the `Model` that it returns: NumPy in, NumPy out.

This module imports no framework. The runtime does, when it is first used.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from official_bar.configs import models
from official_bar.inference import batch_size as batch_size_lib
from official_bar.inference import (
  execution_plan,
  prompt_encoding,
  runtimes,
  validation,
)
from official_bar.inference.validation import Label, Labels
from official_bar.sampling.standalone import sampler
from official_bar.utils import files, hardware, image_io
from official_bar.utils.errors import BarError
from official_bar.weights import model_directory, model_resolver

if TYPE_CHECKING:
  from official_bar.inference import likelihood
  from official_bar.inference.runtimes import base

ORDERS = ('raster', 'random')
_MAX_SHEET_IMAGES = 1024
Seeds = int | Sequence[int] | np.ndarray
SamplingValue = float | Sequence[float] | np.ndarray | None


def load(
  path: files.PathLike,
  xla: bool | None = None,
  dtype: str | None = None,
  adapters: Any = None,
  int8_kv_cache: bool = False,
) -> 'Model':
  """Opens a model. Its networks are read when they are first needed.

  Args:
    path: A model directory, an export, a run, `RUN/best`, `RUN/ckpt-STEP`,
      `hf://OWNER/NAME`, or the name of a released model.
    xla: Whether XLA compiles the sampler. None chooses by device and size.
    dtype: The dtype of the matrix multiplications in sampling and decoding:
      `float32`, `bfloat16` or `float16`. None chooses by device.
    adapters: LoRA files to apply: a path, a (path, scale) pair, a list of
      either, or a mapping from paths to scales.
    int8_kv_cache: Whether to quantize the KV cache. That halves its memory
      traffic on a GPU, and changes the samples.
  """
  directory = _apply_adapters(model_resolver.open_model(path), adapters)
  return Model(directory, xla=xla, dtype=dtype, int8_kv_cache=int8_kv_cache)


def _apply_adapters(
  directory: model_directory.ModelDirectory, adapters: Any
) -> model_directory.ModelDirectory:
  if adapters is None:
    return directory
  from official_bar.weights import adapter_file

  return adapter_file.apply_adapters(directory, adapters)


class Model:
  """A generator and its tokenizer. Images are uint8, with straight alpha.

  Attributes:
    directory: The source of the weights.
    config: The architecture, class names and default sampling config.
  """

  def __init__(
    self,
    directory: model_directory.ModelDirectory,
    config: models.Model | None = None,
    runtime: 'base.Runtime | None' = None,
    *,
    xla: bool | None = None,
    dtype: str | None = None,
    int8_kv_cache: bool = False,
    device_name: str | None = None,
    num_images: int | None = None,
  ):
    """Wraps an open model directory. Users call `load` instead.

    Args:
      directory: The model directory.
      config: Replaces its config, for a `runtime` with a live network.
      runtime: Replaces the runtime that would be selected for `directory`.
      xla: As in `load`.
      dtype: As in `load`.
      int8_kv_cache: As in `load`.
      device_name: The device to run on, instead of the default one.
      num_images: The size of the process's only job. See `open_runtime`.
    """
    self.directory, self.config = directory, config or directory.config
    execution_plan.check_options(directory.config, xla, dtype, int8_kv_cache)
    self._options: dict[str, Any] = {
      'xla': xla,
      'dtype': dtype,
      'int8_kv_cache': int8_kv_cache,
      'device_name': device_name,
      'num_images': num_images,
    }
    self._external_runtime = runtime
    self._replicas: dict[str, Model] = {}

  @functools.cached_property
  def runtime(self) -> 'base.Runtime':
    return self._external_runtime or runtimes.open_runtime(
      self.directory, **self._options
    )

  @property
  def class_names(self) -> list[str]:
    return list(self.config.class_names)

  @property
  def generator_config(self) -> models.Generator:
    return self.config.generator or self.directory.generator_config

  @property
  def sampling(self) -> models.Sampling:
    return self.config.sampling

  @property
  def image_size(self) -> int:
    return self.directory.tokenizer_config.image_size

  @property
  def channels(self) -> int:
    """4 for an RGBA model, and otherwise 3."""
    return self.directory.tokenizer_config.channels

  @property
  def has_text(self) -> bool:
    """Whether the model takes prompts."""
    return bool(self.config.generator and self.config.generator.text_encoder)

  @property
  def has_encoder(self) -> bool:
    """Whether the model can encode, and so inpaint and vary, images."""
    return self.runtime.has_encoder

  @property
  def device(self) -> hardware.Device:
    return self.runtime.device

  @functools.cached_property
  def default_batch_size(self) -> int:
    """The largest batch that is sampled at once by default."""
    return batch_size_lib.select_sampling_batch_size(
      self.generator_config, self.runtime
    )

  @property
  def tokenizer_batch_size(self) -> int:
    """The largest batch that is encoded or decoded at once by default."""
    return batch_size_lib.select_tokenizer_batch_size(
      self.directory.tokenizer_config, self.runtime
    )

  def select_batch_size(
    self, count: int, requested: int | None = None, blend_size: int = 1
  ) -> int:
    """Returns the batch size for a job. The default minimizes padding.

    Args:
      count: The number of images.
      requested: The caller's batch size, if any.
      blend_size: The classes of each image. Each takes a row of the batch, as
        classifier-free guidance does.
    """
    validation.check_positive_integers(batch_size=requested)
    if requested:
      return min(int(requested), count)
    max_size = 2 * self.default_batch_size // (1 + blend_size) or 1
    return math.ceil(count / math.ceil(count / max_size))

  def parse_labels(self, classes: Labels) -> np.ndarray:
    """Returns int32 labels for a list of class numbers or names."""
    _ = self.generator_config  # Raises for a tokenizer alone.
    return validation.parse_labels(classes, self.class_names)

  def sample(
    self, labels: Labels | None = None, seed: Seeds = 0, **options: Any
  ) -> np.ndarray:
    """Returns images [B, S, S, channels]. `sample_bits` has the arguments."""
    _ = self.image_size  # Raises before the work if there is no tokenizer.
    return self.decode(self.sample_bits(labels, seed, **options))

  def sample_bits(
    self,
    labels: Labels | None = None,
    seed: Seeds = 0,
    *,
    prompts: prompt_encoding.Prompts = None,
    negative_prompts: prompt_encoding.Prompts = None,
    guidance_scale: SamplingValue = None,
    temperature: SamplingValue = None,
    tokens_allocation: Sequence[int] | None = None,
    batch_size: int | None = None,
    indices: Sequence[int] | np.ndarray | None = None,
    order: str | np.ndarray = 'raster',
    given: np.ndarray | None = None,
    guidance_schedule: sampler.GuidanceSchedule | None = None,
    logits_processor: sampler.LogitsProcessor | None = None,
  ) -> np.ndarray:
    """Returns uint8 bits [B, cells, bits].

    The arguments from `seed` to `temperature` are one value for all images, or
    a list with one for each.

    Args:
      labels: [B] class numbers or names. None is no class, and a mapping from
        classes to weights is a blend. It may be omitted with `prompts`.
      seed: With an image's index, it determines that image's noise.
      prompts: The text to follow, or its embeddings [B, text_width].
      negative_prompts: The text that guidance steers away from.
      guidance_scale: The final classifier-free guidance weight; 1 or less
        disables guidance. None is the model's value, here and in the next two.
      temperature: The scale of the sampling noise; 0 is greedy.
      tokens_allocation: The bits that each round unmasks.
      batch_size: The images sampled at once. XLA compiles once for each size.
      indices: [B] the index of each image; by default, 0 to B - 1.
      order: `raster`, `random`, or [B, N] permutations of the tokens.
      given: [B, cells, bits] the bits to keep, with 2 for those to sample.
      guidance_schedule: Maps scales [B, 1] and progress [N] to weights [B, N].
      logits_processor: Maps each round's logits [B, K, 2] and a
        `DecodingState` to new logits.
    """
    config = self.generator_config
    labels = self._resolve_labels(labels, prompts)
    classes, class_weights = validation.parse_blends(labels, self.class_names)
    count = len(classes)
    seeds = validation.parse_seeds(seed, count)
    indices = validation.parse_indices(indices, count)
    scales = validation.parse_sampling_values(
      self.sampling, 'guidance_scale', guidance_scale, count
    )
    allocation = validation.override_sampling_config(
      self.sampling, None, None, tokens_allocation
    ).get_allocation(config.token_bits)
    orders = None
    if not isinstance(order, str) or order not in ORDERS:
      orders = validation.parse_orders(order, count, config.num_tokens)
    elif order == 'random':
      orders = sampler.sample_orders(seeds, indices, config.num_tokens)
    known_bits = None
    if given is not None:
      known_bits = validation.parse_bits(given, config, count, sampler.MASKED)
    text = prompt_encoding.encode_prompts(config, count, prompts)
    negative_text = prompt_encoding.encode_prompts(
      config, count, negative_prompts, 'negative_prompts'
    )
    if negative_text is not None and not guidance_schedule:
      prompt_encoding.check_guidance(scales[negative_text.any(1)])
    request = sampler.Request(
      labels=classes,
      class_weights=class_weights,
      seeds=seeds,
      indices=indices,
      guidance_scales=scales,
      temperatures=validation.parse_sampling_values(
        self.sampling, 'temperature', temperature, count
      ),
      tokens_allocation=allocation,
      orders=orders,
      known_bits=known_bits,
      text_embeddings=text,
      negative_text_embeddings=negative_text,
      guidance_schedule=guidance_schedule,
      logits_processor=logits_processor,
    )
    validation.check_positive_integers(batch_size=batch_size)
    # A requested size is kept for a short job too, so that it reuses a program.
    batch_size = batch_size or self.select_batch_size(
      count or 1, blend_size=classes.shape[1]
    )
    return self.runtime.sample(request, int(batch_size))

  def inpaint(
    self,
    images: Any,
    masks: Any,
    labels: Labels | None = None,
    seed: Seeds = 0,
    *,
    order: str = 'kept_first',
    **options: Any,
  ) -> np.ndarray | list[np.ndarray]:
    """Returns images [B, H, W, C], regenerated where `masks` is set.

    Each keeps its size and alpha. Images of different shapes come as a list.

    Args:
      images: One for all labels, or one for each: uint8 [H, W] or [H, W, C], a
        PIL image or a path.
      masks: Likewise. An array [H, W] is nonzero where pixels are replaced.
        None replaces the transparent pixels of the image.
      labels: As in `sample_bits`.
      seed: As in `sample_bits`.
      order: `kept_first` conditions on every unmasked token. `raster`
        conditions only on those that come earlier.
      **options: As in `sample_bits`.
    """
    from official_bar.inference import editing

    labels = self._resolve_labels(labels, options.get('prompts'))
    return editing.inpaint(self, images, masks, labels, seed, order, **options)

  def extend(
    self,
    image: Any,
    labels: Labels | None = None,
    seed: Seeds = 0,
    **options: Any,
  ) -> Any:
    """Returns `image`, outpainted past its edges, once for each label.

    Args:
      image: An array, a PIL image or a path.
      labels: As in `sample_bits`.
      seed: As in `sample_bits`.
      **options: Some of `top`, `bottom`, `left` and `right`, in pixels, and the
        options of `inpaint`.
    """
    from official_bar.inference import inpainting

    margins = {x: options.pop(x) for x in inpainting.SIDES if x in options}
    padded, mask = inpainting.pad_for_outpainting(image, **margins)
    return self.inpaint(padded, mask, labels, seed, **options)

  def vary(
    self,
    image: Any,
    labels: Labels | None = None,
    seed: Seeds = 0,
    strength: float = 0.5,
    **options: Any,
  ) -> np.ndarray:
    """Returns variations [B, S, S, channels] of the central square of `image`.

    Args:
      image: An array, a PIL image or a path.
      labels: As in `sample_bits`.
      seed: As in `sample_bits`.
      strength: The fraction of the tokens that is resampled, chosen at random.
      **options: As in `sample_bits`.
    """
    from official_bar.inference import editing

    labels = self._resolve_labels(labels, options.get('prompts'))
    return editing.vary(self, image, labels, seed, strength, **options)

  def interpolate(
    self,
    first: Any,
    second: Any,
    num_frames: int = 16,
    seed: int = 0,
    *,
    kind: str | None = None,
    label: Label = None,
    **options: Any,
  ) -> np.ndarray:
    """Returns frames [num_frames, S, S, channels] from `first` to `second`.

    Args:
      first: A class, a prompt, or an image: an array, a PIL image or a path.
      second: Another of the same kind.
      num_frames: The number of frames, with both ends.
      seed: Determines the noise, which all frames share.
      kind: `class`, `prompt` or `image`. By default a string is a class if it
        names one, else an image if it has an image suffix, else a prompt.
      label: The class of every frame, between two prompts or images.
      **options: As in `sample_bits`.
    """
    from official_bar.inference import interpolation

    return interpolation.interpolate(
      self, (first, second), num_frames, seed, kind, label, **options
    )

  def sheet(
    self,
    label: Label,
    guidance_scales: Sequence[float],
    temperatures: Sequence[float],
    seed: int = 0,
    **options: Any,
  ) -> np.ndarray:
    """Returns a captioned grid of one image's noise under several settings.

    Args:
      label: The class, blend or None of every tile.
      guidance_scales: One for each column.
      temperatures: One for each row.
      seed: Determines the noise.
      **options: As in `sample_bits`.
    """
    count = len(temperatures) * len(guidance_scales)
    if not 0 < count <= _MAX_SHEET_IMAGES:
      raise BarError(f'A sheet has 1 to {_MAX_SHEET_IMAGES} images: {count}.')
    points = list(itertools.product(temperatures, guidance_scales))
    images = self.sample(
      [label] * count,
      seed,
      temperature=[temperature for temperature, _ in points],
      guidance_scale=[scale for _, scale in points],
      indices=[0] * count,
      **options,
    )
    captions = [f'g {scale:g}, t {temp:g}' for temp, scale in points]
    return image_io.make_grid(images, len(guidance_scales), captions)

  def encode(self, images: Any, batch_size: int | None = None) -> np.ndarray:
    """Returns uint8 bits [B, cells, bits].

    Args:
      images: uint8 [B, S, S] or [B, S, S, C], or PIL images or paths, which are
        cropped. An RGB model composites transparent images.
      batch_size: The images encoded at once.
    """
    images = validation.parse_images(images, self.image_size, self.channels)
    size = validation.parse_batch_size(batch_size, self.tokenizer_batch_size)
    return self.runtime.encode(images, size)

  def decode(
    self, bits: np.ndarray, batch_size: int | None = None
  ) -> np.ndarray:
    """Returns images [B, S, S, channels] for `bits` [B, cells, bits]."""
    bits = validation.parse_bits(bits, self.directory.tokenizer_config)
    size = validation.parse_batch_size(batch_size, self.tokenizer_batch_size)
    return self.runtime.decode(bits, size)

  @functools.cached_property
  def likelihood(self) -> 'likelihood.LikelihoodModel':
    """The generator's teacher-forced pass, which needs TensorFlow."""
    self.directory.get_shapes('generator')  # Raises for an export.
    from official_bar.inference import likelihood

    return likelihood.LikelihoodModel(self)

  def log_prob(
    self,
    images: Any,
    classes: Any = None,
    *,
    prompts: prompt_encoding.Prompts = None,
  ) -> np.ndarray:
    """Returns [B]: the exact log-likelihood of each image's tokens, in nats.

    Args:
      images: As in `encode`.
      classes: One class for all images, or one for each. None is no class.
      prompts: As in `sample_bits`.
    """
    return self.likelihood.compute_log_prob(images, classes, prompts)

  def classify(self, images: Any, classes: Labels | None = None) -> list[str]:
    """Returns the name of the most likely class of each image.

    Args:
      images: As in `encode`.
      classes: The candidates; by default, all. The time is proportional.
    """
    labels = self.likelihood.classify(images, classes).labels
    return [self.config.class_names[label] for label in labels]

  def warm_up(self, batch_size: int | None = None) -> None:
    """Loads the networks, and compiles them for batches up to `batch_size`."""
    sizes = [1]
    if self.runtime.plan.uses_xla:
      max_size = batch_size or self.default_batch_size
      sizes = self.runtime.list_batch_sizes(max_size)
    for size in sizes:
      self.sample([0] * size, batch_size=size)

  def get_replicas(self, devices: Sequence[str] | None = None) -> list['Model']:
    """Returns a model on each of `devices`; by default, on each GPU."""
    devices = devices or self.runtime.list_replica_devices()
    if len(devices) < 2 or self._external_runtime:
      return [self]
    for name in set(devices) - self._replicas.keys():
      self._replicas[name] = self.with_options(device_name=name)
    return [self._replicas[name] for name in devices]

  def for_job(self, num_images: int) -> 'Model':
    """Returns this model, planned for a process that samples `num_images`."""
    return self.with_options(num_images=num_images)

  def with_options(self, adapters: Any = None, **changes: Any) -> 'Model':
    """Returns a copy with other `adapters` or constructor keywords."""
    directory = _apply_adapters(self.directory, adapters)
    return Model(directory, **self._options | changes)

  def fingerprint(self) -> str:
    """Returns the SHA-256 of the config and weights, as they were opened."""
    return self._fingerprint

  @functools.cached_property
  def _fingerprint(self) -> str:
    return self.directory.get_fingerprint(self.config)

  def _resolve_labels(
    self, labels: Labels | None, prompts: prompt_encoding.Prompts
  ) -> Labels:
    """Returns `labels` or, without them, no class for each of `prompts`."""
    _ = self.generator_config  # Raises for a tokenizer alone.
    if labels is not None:
      return validation.to_label_list(labels)
    if prompts is None:
      raise BarError('Pass labels, such as [0] or ["cat"], or prompts.')
    return [None] * len(np.atleast_1d(np.array(prompts, object)))
