"""The operations of the API and the web UI, within their memory limits."""

import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, TypeVar

import anyio
import numpy as np
from PIL import Image

from official_bar.data import images
from official_bar.data.sources import source
from official_bar.inference import inpainting, validation
from official_bar.serving import dynamic_batcher, loaded_model, monitoring
from official_bar.serving.loaded_model import (
  GeneratedImage,
  LoadedModel,
  SampleRequest,
)
from official_bar.utils import image_io
from official_bar.utils.errors import BarError

MAX_QUEUED_IMAGES = 512
MAX_IMAGE_PIXELS = 8192 * 6144
MAX_RESULT_PIXELS = 8192 * 8192
# Requests share this many decoded pixels. A larger request runs alone.
_SHARED_PIXELS = 4096 * 4096
_PIXELS_PER_PERMIT = 256 * 256

T = TypeVar('T')


@dataclasses.dataclass(frozen=True)
class InputImage:
  """An image file whose header has been validated, but not its pixels."""

  data: bytes
  filename: str
  size: tuple[int, int]

  @classmethod
  def from_bytes(cls, data: bytes, filename: str) -> 'InputImage':
    """Reads the header of `data`. `filename` names it in errors."""
    with _convert_decoding_errors(filename):
      width, height = images.open_header(data).size
    if width * height > MAX_IMAGE_PIXELS:
      raise BarError(
        f'{filename} has {width}×{height} pixels, and the limit is '
        f'{MAX_IMAGE_PIXELS:,}.'
      )
    return cls(data, filename, (width, height))

  @property
  def pixel_count(self) -> int:
    return self.size[0] * self.size[1]

  def decode(self) -> Image.Image:
    """Returns the upright image, in RGB or RGBA."""
    with _convert_decoding_errors(self.filename):
      return images.decode_image(self.data)


class PixelBudget:
  """Makes requests wait, in order, until there is memory to decode them."""

  def __init__(self) -> None:
    self._permit_count = _SHARED_PIXELS // _PIXELS_PER_PERMIT
    self._permits = anyio.Semaphore(self._permit_count)
    # Two requests that each held some of their permits could deadlock.
    self._acquisition_lock = anyio.Lock()

  @contextlib.asynccontextmanager
  async def reserve_pixels(self, pixel_count: int) -> AsyncIterator[None]:
    count = min(pixel_count // _PIXELS_PER_PERMIT, self._permit_count)
    async with contextlib.AsyncExitStack() as stack:
      if count:
        async with self._acquisition_lock:
          for _ in range(count):
            await stack.enter_async_context(self._permits)
      yield


class InferenceService:
  """A model that concurrent requests share. Each method can be cancelled.

  Attributes:
    loaded: The weights that were loaded last.
    metrics: The server's Prometheus collectors.
  """

  def __init__(self, spec: str, adapters: loaded_model.Adapters = ()):
    """Loads `spec` with `adapters`, as `official_bar.load` does."""
    self._spec = spec
    self.loaded = LoadedModel(spec, adapters)
    self.metrics = monitoring.Metrics()
    self._batcher = dynamic_batcher.DynamicBatcher(
      self.loaded.max_batch_size,
      MAX_QUEUED_IMAGES,
      self.metrics.batch_size.observe,
    )
    self.metrics.queued_images.set_function(self._batcher.get_queue_size)
    self._pixel_budget = PixelBudget()
    self._reload_lock = anyio.Lock()

  async def reload(self, adapter_scales: Sequence[float] | None = None) -> None:
    """Loads the newest weights, with one scale for each adapter if given."""
    async with self._reload_lock:
      adapters = self.loaded.adapters
      if adapter_scales is not None:
        if len(adapter_scales) != len(adapters):
          raise BarError(
            f'adapter_scales must have {len(adapters)} values, one for each '
            f'adapter; got {len(adapter_scales)}.'
          )
        paths = [path for path, _ in adapters]
        adapters = list(zip(paths, adapter_scales, strict=True))
      self.loaded = await _run_in_thread(LoadedModel, self._spec, adapters)

  async def sample(
    self, loaded: LoadedModel, requests: Sequence[SampleRequest]
  ) -> list[GeneratedImage]:
    """Returns an image for each of `requests`, which `loaded` has built."""
    pixels = await self._batcher.run(loaded.sample_batch, requests)
    return await _map_in_thread(loaded.encode_result, pixels, requests)

  async def vary(
    self,
    loaded: LoadedModel,
    requests: Sequence[SampleRequest],
    image: InputImage,
    strength: float,
  ) -> list[GeneratedImage]:
    """Returns variations of `image`, as `Model.vary` does."""
    square = await self._read_square(loaded, image)

    def vary_batch(batch: list[SampleRequest]) -> np.ndarray:
      arguments = loaded.get_batch_arguments(batch)
      return loaded.model.vary(square, strength=strength, **arguments)

    encode = functools.partial(
      loaded.encode_result,
      method='vary',
      input_files={'image': image.filename},
      strength=strength,
    )
    pixels = await self._batcher.run(vary_batch, requests)
    return await _map_in_thread(encode, pixels, requests)

  async def inpaint(
    self,
    loaded: LoadedModel,
    requests: Sequence[SampleRequest],
    image: InputImage,
    mask: InputImage | None,
  ) -> list[GeneratedImage]:
    """Returns `image` with `mask` regenerated, as `Model.inpaint` does."""
    result_pixels = image.pixel_count * len(requests)
    if result_pixels > MAX_RESULT_PIXELS:
      raise BarError(
        f'The results would have {result_pixels:,} pixels, and the limit is '
        f'{MAX_RESULT_PIXELS:,}. Request fewer images at once.'
      )
    input_files = {'image': image.filename}
    if mask:
      input_files['mask'] = mask.filename

    def decode_inputs() -> inpainting.InpaintingInput:
      return inpainting.InpaintingInput(
        image.decode(),
        mask and mask.decode(),
        loaded.model.image_size,
        loaded.model.channels,
      )

    def paste_and_encode(
      square: np.ndarray, request: SampleRequest
    ) -> GeneratedImage:
      pixels = inputs.paste(square)
      return loaded.encode_result(pixels, request, 'inpaint', input_files)

    mask_pixels = mask.pixel_count if mask else 0
    async with self._pixel_budget.reserve_pixels(result_pixels + mask_pixels):
      inputs = await _run_in_thread(decode_inputs)
      items = [(request, inputs) for request in requests]
      squares = await self._batcher.run(loaded.inpaint_batch, items)
      return await _map_in_thread(paste_and_encode, squares, requests)

  async def reconstruct(
    self, loaded: LoadedModel, image: InputImage
  ) -> GeneratedImage:
    """Returns the central square of `image`, encoded and decoded."""
    square = await self._read_square(loaded, image)
    [pixels] = await self._batcher.run(loaded.reconstruct_batch, [square])
    data = await _run_in_thread(image_io.encode_png, pixels)
    return GeneratedImage(data, 'reconstruction.png')

  async def interpolate(
    self,
    loaded: LoadedModel,
    kind: str,
    endpoints: Sequence[Any],
    frame_count: int,
    request: SampleRequest,
  ) -> np.ndarray:
    """Returns uint8 frames [T, S, S, C], as `Model.interpolate` does.

    Args:
      loaded: The weights to use.
      kind: `class`, `prompt` or `image`.
      endpoints: Two classes, prompts or `InputImage`s.
      frame_count: The number of frames, T.
      request: The seed, guidance scale and temperature.
    """
    if frame_count not in range(2, loaded_model.MAX_IMAGE_COUNT + 1):
      raise BarError(
        'num_frames must be an integer from 2 to '
        f'{loaded_model.MAX_IMAGE_COUNT}; got {frame_count}.'
      )
    if kind == 'image':
      endpoints = [await self._read_square(loaded, x) for x in endpoints]
    elif kind == 'prompt':
      endpoints = [loaded.parse_prompt('prompt', x) for x in endpoints]
    else:
      endpoints = [x.label for x in loaded.build_requests(endpoints)]

    first, second = endpoints

    def interpolate_once(_: list[None]) -> list[np.ndarray]:
      frames = loaded.model.interpolate(
        first,
        second,
        frame_count,
        request.seed,
        kind=kind,
        guidance_scale=request.guidance_scale,
        temperature=request.temperature,
        batch_size=loaded.select_batch_size(frame_count),
      )
      return [frames]

    [frames] = await self._batcher.run(interpolate_once, [None])
    return frames

  async def render_animation(
    self,
    loaded: LoadedModel,
    kind: str,
    endpoints: Sequence[Any],
    frame_count: int,
    request: SampleRequest,
  ) -> GeneratedImage:
    """Returns the frames of `interpolate` as a GIF."""
    frames = await self.interpolate(
      loaded, kind, endpoints, frame_count, request
    )
    names = [x.filename if kind == 'image' else str(x) for x in endpoints]
    return await _run_in_thread(
      loaded.encode_animation, frames, kind, names, request
    )

  async def process_image(
    self, image: InputImage, function: Callable[[Image.Image], T]
  ) -> T:
    """Returns `function` of the decoded `image`, once there is memory."""
    async with self._pixel_budget.reserve_pixels(image.pixel_count):
      return await _run_in_thread(lambda: function(image.decode()))

  async def _read_square(
    self, loaded: LoadedModel, image: InputImage
  ) -> np.ndarray:
    size, channels = loaded.model.image_size, loaded.model.channels
    return await self.process_image(
      image, lambda decoded: validation.parse_images(decoded, size, channels)[0]
    )


@contextlib.contextmanager
def _convert_decoding_errors(filename: str) -> Iterator[None]:
  try:
    yield
  except source.CorruptExampleError as error:
    raise BarError(f'Cannot read {filename}: {error}.') from None


async def _run_in_thread(function: Callable[..., T], *arguments: Any) -> T:
  """Cancellation waits for `function`, so its memory stays accounted for."""
  return await anyio.to_thread.run_sync(function, *arguments)


async def _map_in_thread(function: Callable[..., T], *columns: Any) -> list[T]:
  return await _run_in_thread(lambda: list(map(function, *columns)))
