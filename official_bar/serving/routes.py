"""The HTTP API: JSON requests and responses, with images in base64."""

import base64
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import anyio
import fastapi
import pydantic

from official_bar.serving import guard
from official_bar.serving.loaded_model import GeneratedImage, SampleRequest
from official_bar.serving.service import InferenceService, InputImage
from official_bar.utils import image_io
from official_bar.utils.errors import BarError

_DATA_URL_PREFIX = re.compile(r'^data:[^,]{0,200},')


def _reject_boolean(value: Any) -> Any:
  if isinstance(value, bool):
    raise ValueError(f'expected a number, and got {str(value).lower()}')
  return value


Integer = Annotated[int, pydantic.BeforeValidator(_reject_boolean)]
Number = Annotated[
  pydantic.FiniteFloat, pydantic.BeforeValidator(_reject_boolean)
]
NameOrLabel = pydantic.StrictInt | str
ImageFile = Annotated[
  str, pydantic.Field(description='An image file in base64, or a data URL.')
]


class SamplingOptions(pydantic.BaseModel, extra='forbid'):
  """The guidance scale and temperature default to the model's."""

  seed: Integer = 0
  guidance_scale: Number | None = None
  temperature: Number | None = None


class SampleBody(SamplingOptions):
  """The images cycle through `classes`, and image i has the seed plus i."""

  classes: list[NameOrLabel] = []
  count: Integer | None = None
  prompt: str | None = None
  negative_prompt: str | None = None


class ImageBody(pydantic.BaseModel, extra='forbid'):
  image: ImageFile


class VaryBody(SampleBody, ImageBody):
  """`strength` is the fraction of the image's tokens that are regenerated."""

  strength: Number = 0.5


class InpaintBody(SampleBody, ImageBody):
  """With no `mask`, the transparent part of the image is regenerated."""

  mask: ImageFile | None = None


class InterpolateBody(SamplingOptions):
  """`first` and `second` are classes, prompts or image files, by `kind`."""

  first: NameOrLabel
  second: NameOrLabel
  kind: Literal['class', 'prompt', 'image'] = 'class'
  num_frames: Integer = 16


class ReloadBody(pydantic.BaseModel, extra='forbid'):
  """`adapter_scales` has one value for each `--adapter`, in order."""

  adapter_scales: list[Number] | None = None


class ImagesResponse(pydantic.BaseModel):
  """PNG files in base64."""

  images: list[str]


class AdapterInfo(pydantic.BaseModel):
  name: str
  scale: float


class ModelResponse(pydantic.BaseModel):
  """The loaded weights, and their default settings."""

  class_names: list[str]
  image_size: int
  channels: int
  guidance_scale: float
  temperature: float
  has_text: bool
  has_encoder: bool
  adapters: list[AdapterInfo]
  step: int | None
  fingerprint: str


class ErrorResponse(pydantic.BaseModel):
  error: str


def build_router(service: InferenceService) -> fastapi.APIRouter:
  """Returns the routes under `/api`, which call `service`."""
  router = fastapi.APIRouter(
    prefix='/api', responses={'4XX': {'model': ErrorResponse}}
  )

  def build_requests(body: SamplingOptions) -> list[SampleRequest]:
    options = body.model_dump(include=set(SampleBody.model_fields))
    return service.loaded.build_requests(**options)

  @router.get('/model', response_model=ModelResponse)
  async def describe_model() -> fastapi.Response:
    model, adapters = service.loaded.model, service.loaded.adapters
    response = ModelResponse(
      class_names=model.class_names,
      image_size=model.image_size,
      channels=model.channels,
      guidance_scale=model.sampling.guidance_scale,
      temperature=model.sampling.temperature,
      has_text=model.has_text,
      has_encoder=model.has_encoder,
      adapters=[AdapterInfo(name=x.name, scale=scale) for x, scale in adapters],
      step=model.directory.step,
      fingerprint=model.fingerprint(),
    )
    return guard.AsciiJsonResponse(response.model_dump())

  @router.post('/reload', response_model=ModelResponse)
  async def reload_model(body: ReloadBody | None = None) -> fastapi.Response:
    await service.reload(body.adapter_scales if body else None)
    return await describe_model()

  @router.post('/draw')
  async def sample_images(body: SampleBody) -> ImagesResponse:
    results = await service.sample(service.loaded, build_requests(body))
    return _build_response(results)

  @router.post('/vary')
  async def vary_image(body: VaryBody) -> ImagesResponse:
    image = _parse_image(body.image, 'image')
    results = await service.vary(
      service.loaded, build_requests(body), image, body.strength
    )
    return _build_response(results)

  @router.post('/inpaint')
  async def inpaint_image(body: InpaintBody) -> ImagesResponse:
    image = _parse_image(body.image, 'image')
    mask = None if body.mask is None else _parse_image(body.mask, 'mask')
    results = await service.inpaint(
      service.loaded, build_requests(body), image, mask
    )
    return _build_response(results)

  @router.post('/reconstruct')
  async def reconstruct_image(body: ImageBody) -> ImagesResponse:
    image = _parse_image(body.image, 'image')
    return _build_response([await service.reconstruct(service.loaded, image)])

  @router.post('/interpolate')
  async def interpolate_frames(body: InterpolateBody) -> ImagesResponse:
    endpoints: list[Any] = [body.first, body.second]
    if body.kind != 'class':
      endpoints = [str(endpoint) for endpoint in endpoints]
    if body.kind == 'image':
      endpoints = [_parse_image(endpoint, 'image') for endpoint in endpoints]
    [request] = build_requests(body)
    frames = await service.interpolate(
      service.loaded, body.kind, endpoints, body.num_frames, request
    )
    files = await anyio.to_thread.run_sync(
      lambda: [image_io.encode_png(frame) for frame in frames]
    )
    return ImagesResponse(images=[_encode_base64(file) for file in files])

  # Without this, the web UI's own routes would answer.
  @router.api_route(
    '/{name:path}', methods=['GET', 'POST'], include_in_schema=False
  )
  async def reject_unknown_route(request: fastapi.Request, name: str) -> None:
    raise fastapi.HTTPException(
      404,
      f'There is no route {request.method} /api/{name}. See /api/openapi.json.',
    )

  return router


def format_validation_error(error: Any) -> str:
  """Returns one line for the first problem of a pydantic or FastAPI error."""
  problem = error.errors()[0]
  if problem['type'] == 'json_invalid' or problem['loc'] in ((), ('body',)):
    return (
      'The body must be a JSON object, sent with Content-Type: '
      'application/json.'
    )
  field = next(part for part in problem['loc'] if part != 'body')
  return f'{field}: {problem["msg"].removeprefix("Value error, ")}.'


def _parse_image(text: str, name: str) -> InputImage:
  try:
    data = base64.b64decode(_DATA_URL_PREFIX.sub('', text))
  except ValueError as error:
    raise BarError(f'{name} must be in base64 ({error}).') from None
  return InputImage.from_bytes(data, f'the {name}')


def _encode_base64(data: bytes) -> str:
  return base64.b64encode(data).decode()


def _build_response(results: Iterable[GeneratedImage]) -> ImagesResponse:
  return ImagesResponse(images=[_encode_base64(x.data) for x in results])
