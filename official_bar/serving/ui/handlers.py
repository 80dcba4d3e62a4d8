"""What each action on the page does.

A handler yields updates, which map the names of components in `page.py` to new
values. The name `status` stands for the status line of the action's own tab.
"""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import pydantic
from PIL import Image

from official_bar.serving import routes
from official_bar.serving.loaded_model import (
  GeneratedImage,
  LoadedModel,
  SampleRequest,
)
from official_bar.serving.service import InferenceService, InputImage
from official_bar.serving.ui import file_store, jobs, masks, panels
from official_bar.utils import image_io
from official_bar.utils.errors import BarError

_VARIATION_COUNT = 4
_CPU_CHUNK_SIZE = 8  # The images between two updates of the gallery.
_PREVIEW_SIZE = 1024

Updates = AsyncIterator[dict[str, Any]]
Form = dict[str, Any]


class PageState(pydantic.BaseModel):
  """What `getPageState` in page.js sends with every action.

  The files are IDs in the `FileStore`.
  """

  click_number: int
  selected_file: str | None = None
  uploaded_file: str | None = None
  upload_error: str | None = None
  editor_file: str | None = None
  editor_preview: str | None = None
  edited_file: str | None = None
  strokes: list[masks.Stroke] = []


class Handlers:
  """The jobs of the Generate, Edit and Interpolate tabs."""

  def __init__(self, service: InferenceService, store: file_store.FileStore):
    self._service = service
    self._store = store

  async def generate_images(
    self, job: jobs.Job, state: PageState, form: Form
  ) -> Updates:
    loaded = self._service.loaded
    requests = _build_requests(loaded, form)
    sample = functools.partial(self._service.sample, loaded)
    async for update in self._fill_gallery(job, loaded, requests, sample):
      if 'files' in update:
        update['gallery'] = panels.render_gallery(update.pop('files'))
        update['variations'] = ''
      yield update

  async def vary_selected(
    self, job: jobs.Job, state: PageState, form: Form
  ) -> Updates:
    """Varies the selected image, with its class and the form's settings."""
    loaded, original = self._service.loaded, self._get_selected(state)
    image = original.open_image()
    strength = _require_value(form.pop('strength'), 'Strength')
    form |= {'classes': original.classes, 'count': _VARIATION_COUNT + 1}
    # The original's own seed would repeat most of its tokens.
    requests = [
      request
      for request in _build_requests(loaded, form)
      if request.seed != original.seed
    ][:_VARIATION_COUNT]

    async def vary(chunk: Sequence[SampleRequest]) -> list[GeneratedImage]:
      return await self._service.vary(loaded, chunk, image, strength)

    title = f'Variations of {original.caption}'
    async for update in self._fill_gallery(job, loaded, requests, vary):
      if 'files' in update:
        update['variations'] = panels.render_gallery(update.pop('files'), title)
      yield update

  async def edit_selected(
    self, job: jobs.Job, state: PageState, form: Form
  ) -> Updates:
    selected = self._get_selected(state)
    yield {
      'tabs': 'edit',
      'edit.classes': next(iter(selected.classes), ''),
      'edit.prompt': selected.prompt or '',
    }
    async for update in self._open_in_editor(job, selected):
      yield update

  async def edit_upload(
    self, job: jobs.Job, state: PageState, form: Form
  ) -> Updates:
    if not state.uploaded_file:
      raise BarError(state.upload_error or 'The upload failed.')
    upload = self._store.get_file(state.uploaded_file)
    async for update in self._open_in_editor(job, upload):
      yield update

  async def edit_result(
    self, job: jobs.Job, state: PageState, form: Form
  ) -> Updates:
    if not state.edited_file:
      raise BarError('There is no result yet. Press Regenerate first.')
    result = self._store.get_file(state.edited_file)
    async for update in self._open_in_editor(job, result):
      yield update

  async def regenerate_area(
    self, job: jobs.Job, state: PageState, form: Form
  ) -> Updates:
    if not (state.editor_file and state.editor_preview):
      raise BarError('Upload an image, or send one here from Generate.')
    if not state.strokes:
      raise BarError('Paint over the area to regenerate.')
    loaded = self._service.loaded
    form['classes'] = [] if form['classes'] in (None, '') else [form['classes']]
    requests = _build_requests(loaded, form)
    original = self._store.get_file(state.editor_file)
    before = self._store.get_file(state.editor_preview)
    image = original.open_image()
    mask_name = f'{PurePath(original.filename).stem}_mask.png'

    def encode_mask(decoded: Image.Image) -> bytes:
      mask = masks.draw_mask(state.strokes, decoded.size)
      return image_io.encode_png(np.asarray(mask))

    async def inpaint() -> tuple[bytes, GeneratedImage, GeneratedImage]:
      mask_png = await self._service.process_image(image, encode_mask)
      mask = InputImage.from_bytes(mask_png, mask_name)
      [result] = await self._service.inpaint(loaded, requests, image, mask)
      preview, _ = await self._make_preview(
        InputImage.from_bytes(result.data, result.filename)
      )
      return mask_png, result, preview

    yield {'status': 'Regenerating…'}
    mask_png, result, preview = await job.run_step(inpaint)
    after, stored = map(self._store.add_file, (preview, result))
    downloads = {
      'Save result': stored,
      'Save mask': self._store.add_file(GeneratedImage(mask_png, mask_name)),
      'Save original': original,
    }
    figures = panels.render_figures({'Before': before, 'After': after})
    yield {
      'edit_result': figures + panels.render_details(stored, downloads),
      'status': f'Regenerated: {result.caption}.',
    }

  async def interpolate_frames(
    self, job: jobs.Job, state: PageState, form: Form
  ) -> Updates:
    loaded, kind = self._service.loaded, form['kind']
    if kind == 'image':
      if not (state.selected_file and state.editor_file):
        raise BarError('Select an image in Generate, and open one in Edit.')
      file_ids = state.selected_file, state.editor_file
      endpoints = [self._store.get_file(x).open_image() for x in file_ids]
    else:
      endpoints = [
        _require_value(form[f'{end}_{kind}'], f'The {end} {kind}')
        for end in ('first', 'second')
      ]
    options = {x: form[x] for x in routes.SamplingOptions.model_fields}
    [request] = _build_requests(loaded, options)
    frame_count = _require_value(form['num_frames'], 'Frames')

    yield {'status': f'Interpolating {frame_count} frames…'}
    animation = await job.run_step(
      lambda: self._service.render_animation(
        loaded, kind, endpoints, frame_count, request
      )
    )
    stored = self._store.add_file(animation)
    yield {
      'animation': panels.render_figures({stored.caption: stored})
      + panels.render_details(stored, {'Save GIF': stored}),
      'status': f'Interpolated {frame_count} frames.',
    }

  async def _fill_gallery(
    self,
    job: jobs.Job,
    loaded: LoadedModel,
    requests: list[SampleRequest],
    generate: Callable[[list[SampleRequest]], Awaitable[list[GeneratedImage]]],
  ) -> Updates:
    """Yields the progress, and under `files` the results so far."""
    is_accelerator = loaded.model.device.is_accelerator
    chunk_size = loaded.max_batch_size if is_accelerator else _CPU_CHUNK_SIZE
    files: list[file_store.StoredFile] = []
    total = f'{len(requests)} image{"s" * (len(requests) > 1)}'
    for start in range(0, len(requests), chunk_size):
      job.stop_message = f'Stopped after {start} of {total}.'
      yield {'status': f'Generating: {start} of {total}…'}
      chunk = requests[start : start + chunk_size]
      results = await job.run_step(functools.partial(generate, chunk))
      files += map(self._store.add_file, results)
      yield {'files': files}
    yield {'status': f'Generated {total}.'}

  async def _open_in_editor(
    self, job: jobs.Job, file: file_store.StoredFile
  ) -> Updates:
    image = file.open_image()
    preview, size = await job.run_step(lambda: self._make_preview(image))
    yield {
      'canvas': panels.render_canvas(file, self._store.add_file(preview), size),
      'edit_result': panels.EMPTY_EDIT_RESULT,
      'reconstruction': '',
      'status': 'Reconstructing…',
    }
    reconstruction = await job.run_step(
      lambda: self._service.reconstruct(self._service.loaded, image)
    )
    stored = self._store.add_file(reconstruction)
    yield {
      'reconstruction': panels.render_figures(
        {"The tokenizer's reconstruction": stored}
      ),
      'status': f'Opened {file.filename} for editing.',
    }

  async def _make_preview(
    self, image: InputImage
  ) -> tuple[GeneratedImage, tuple[int, int]]:
    """Returns a PNG that any browser shows, and the upright image's size."""

    def encode_thumbnail(
      decoded: Image.Image,
    ) -> tuple[GeneratedImage, tuple[int, int]]:
      size = decoded.size
      decoded.thumbnail((_PREVIEW_SIZE, _PREVIEW_SIZE))
      png = image_io.encode_png(np.asarray(decoded))
      return GeneratedImage(png, 'preview.png'), size

    return await self._service.process_image(image, encode_thumbnail)

  def _get_selected(self, state: PageState) -> file_store.StoredFile:
    if not state.selected_file:
      raise BarError('Generate some images first, and select one.')
    return self._store.get_file(state.selected_file)


def _build_requests(loaded: LoadedModel, form: Form) -> list[SampleRequest]:
  for name in form.keys() & {'count', 'seed'}:
    _require_value(form[name], name.capitalize())
  return loaded.build_requests(**routes.SampleBody(**form).model_dump())


def _require_value(value: Any, label: str) -> Any:
  if value is None or not str(value).strip():
    raise BarError(f'{label} is empty. Enter a value.')
  return value
