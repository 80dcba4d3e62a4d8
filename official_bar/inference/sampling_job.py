"""Samples many images, class by class, on all the local devices."""

import collections
import contextlib
import logging
from collections.abc import Callable, Generator, Sequence
from concurrent import futures
from typing import Any

import numpy as np

from official_bar.inference import image_metadata, prompt_encoding, validation
from official_bar.inference import model as model_lib
from official_bar.utils.errors import BarError

_log = logging.getLogger(__name__)


def cycle_labels(
  model: model_lib.Model, count: int, classes: Sequence[int | str] | None = None
) -> np.ndarray:
  """Returns `count` labels that cycle through `classes`; by default, all."""
  all_classes = range(len(model.class_names))
  return np.resize(model.parse_labels(classes or all_classes), count)


class SamplingJob:
  """One image for each label. Image i has the noise of (seed, i).

  Attributes:
    labels: [N] the class of each image, or the first class of its blend.
    order: [N] the image indices in sampling order. It is by class, because the
      images of one class share their prefix within a batch.
    batch_size: The size of every batch but the last.
    settings: The keywords of `Model.sample` that all images share, with the
      defaults filled in.
    recorded_settings: For reports and resuming: `settings`, and
      `int8_kv_cache` if the model has it.
  """

  def __init__(
    self,
    model: model_lib.Model,
    labels: validation.Labels,
    seed: int = 0,
    batch_size: int | None = None,
    guidance_scale: float | None = None,
    temperature: float | None = None,
    tokens_allocation: Sequence[int] | None = None,
    prompts: prompt_encoding.Prompts = None,
    negative_prompts: prompt_encoding.Prompts = None,
  ):
    """Validates the arguments, which are those of `Model.sample_bits`."""
    config = model.generator_config
    classes, _ = validation.parse_blends(labels, model.class_names)
    count, blend_size = classes.shape
    if not count:
      raise BarError('There are no labels. Request at least one image.')
    self.labels = classes[:, 0].astype(np.int64)
    self.order = np.argsort(self.labels, kind='stable')
    seed = validation.parse_seed(seed)
    sampling = validation.override_sampling_config(
      model.sampling, guidance_scale, temperature, tokens_allocation
    )
    allocation = list(sampling.get_allocation(config.token_bits))
    self._columns = {'labels': validation.to_label_list(labels)}
    for name, texts in (
      ('prompts', prompts),
      ('negative_prompts', negative_prompts),
    ):
      if any(
        parsed := prompt_encoding.parse_prompts(config, count, texts, name)
      ):
        self._columns[name] = parsed
    if 'negative_prompts' in self._columns:
      prompt_encoding.check_guidance([sampling.guidance_scale])
    # Last, since it opens the runtime, which may take seconds to import.
    self.batch_size = model.select_batch_size(count, batch_size, blend_size)
    self.settings: dict[str, Any] = {
      'seed': seed,
      'batch_size': self.batch_size,
      'guidance_scale': float(sampling.guidance_scale),
      'temperature': float(sampling.temperature),
      'tokens_allocation': allocation,
    }
    self.recorded_settings = dict(self.settings)
    if model.runtime.plan.int8_kv_cache:
      self.recorded_settings['int8_kv_cache'] = True

  def describe_image(
    self, model: model_lib.Model, index: int, method: str, **arguments: Any
  ) -> image_metadata.ImageMetadata:
    """Returns the metadata of image `index`, made by `method` of `model`."""
    values = {name: column[index] for name, column in self._columns.items()}
    return image_metadata.describe_image(
      model,
      method,
      label=values['labels'],
      index=index,
      prompt=values.get('prompts'),
      negative_prompt=values.get('negative_prompts'),
      **{k: v for k, v in self.settings.items() if k != 'batch_size'},
      **arguments,
    )

  def iterate_batches(
    self,
    replicas: Sequence[model_lib.Model],
    start: int = 0,
    generate: Callable[..., Any] = lambda model, **kw: model.sample(**kw),
  ) -> Generator[np.ndarray, None, None]:
    """Yields batches of uint8 images [B, H, W, C].

    Args:
      replicas: A model on each device. They take the batches in turn.
      start: The number of images of `order` to skip.
      generate: Takes a model and the keywords of `Model.sample`.
    """
    _log.info(
      'Sampling in batches of %d on %s.', self.batch_size, replicas[0].device
    )
    pending: collections.deque[futures.Future] = collections.deque()
    with contextlib.ExitStack() as stack:
      executors = [futures.ThreadPoolExecutor(1) for _ in replicas]
      for executor in executors:
        stack.callback(executor.shutdown, cancel_futures=True)
      offsets = range(start, len(self.order), self.batch_size)
      for batch_index, offset in enumerate(offsets):
        replica = batch_index % len(replicas)
        indices = self.order[offset : offset + self.batch_size]
        arguments = self.settings | {'indices': indices}
        for name, column in self._columns.items():
          arguments[name] = [column[index] for index in indices]
        pending.append(
          executors[replica].submit(generate, replicas[replica], **arguments)
        )
        # Keeps every device busy while the caller works, with bounded memory.
        if len(pending) > len(replicas):
          yield pending.popleft().result()
      while pending:
        yield pending.popleft().result()
