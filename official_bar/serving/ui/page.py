"""Connects the components to their handlers, and mounts the page."""

import collections
import functools
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path, PurePath
from typing import Any

import fastapi
import gradio as gr
import pydantic

from official_bar.serving import routes
from official_bar.serving.loaded_model import GeneratedImage
from official_bar.serving.service import InferenceService, InputImage
from official_bar.serving.ui import file_store, handlers, jobs, layout, panels
from official_bar.serving.ui.handlers import Form, PageState, Updates
from official_bar.utils.errors import BarError

_MAX_QUEUED_EVENTS = 64
_MAX_PAGE_COUNT = 1000
_MAX_FILENAME_LENGTH = 200
_EVENT_OPTIONS: dict[str, Any] = {
  'api_visibility': 'private',
  # Gradio's own validation and progress would cover the earlier results.
  'preprocess': False,
  'show_progress': 'hidden',
  # By default, a click is dropped while the same button's job runs.
  'trigger_mode': 'multiple',
}
_DISABLED_FEATURES = (
  'enable_monitoring',
  'mcp_server',
  'pwa',
  'run_history',
  'ssr_mode',
)

_log = logging.getLogger(__name__)

# Takes the page's jobs, what the browser sent as its state, and the form.
_Action = Callable[[jobs.JobQueue, Any, Form], Updates]


def mount_page(
  app: fastapi.FastAPI, service: InferenceService, directory: Path
) -> None:
  """Adds the web UI to `app`.

  Args:
    app: The application, which must have all its other routes already.
    service: What the page calls.
    directory: An empty directory for results and uploads.
  """
  store = file_store.FileStore(directory)
  app.include_router(_build_file_router(store))
  options: dict[str, Any] = dict.fromkeys(_DISABLED_FEATURES, False)
  gr.mount_gradio_app(
    app,
    _Page(service, store).blocks,
    '/',
    footer_links=[],
    css=Path(__file__).with_name('page.css').read_text('utf-8'),
    js=Path(__file__).with_name('page.js').read_text('utf-8'),
    **options,
  )


def _build_file_router(store: file_store.FileStore) -> fastapi.APIRouter:
  router = fastapi.APIRouter(include_in_schema=False)

  @router.post('/ui/upload')
  async def upload_file(request: fastapi.Request, filename: str) -> Any:
    name = PurePath(filename).name[-_MAX_FILENAME_LENGTH:]
    image = InputImage.from_bytes(await request.body(), name)
    return {'file': store.add_file(GeneratedImage(image.data, name)).file_id}

  @router.get(f'/{file_store.URL_PREFIX}/{{file_id}}')
  async def download_file(file_id: str) -> fastapi.Response:
    stored = store.get_file(file_id)
    is_gif = stored.filename.endswith('.gif')
    return fastapi.responses.FileResponse(
      stored.path,
      media_type='image/gif' if is_gif else 'image/png',
      headers={'X-Content-Type-Options': 'nosniff'},
    )

  return router


class _Page:
  """The Gradio application.

  Attributes:
    blocks: What Gradio mounts.
  """

  def __init__(self, service: InferenceService, store: file_store.FileStore):
    self._service = service
    self._job_queues = collections.OrderedDict[str | None, jobs.JobQueue]()
    with gr.Blocks(title='BAR', analytics_enabled=False) as self.blocks:
      self._components = layout.build_components(len(service.loaded.adapters))
      self._connect_jobs(handlers.Handlers(service, store))
      self._connect_controls()
    self.blocks.queue(
      api_open=False,
      max_size=_MAX_QUEUED_EVENTS,
      default_concurrency_limit=None,
    )

  def _connect_jobs(self, actions: handlers.Handlers) -> None:
    components = self._components
    fields = 'classes', 'prompt', 'negative_prompt', *layout.SAMPLING_FIELDS
    interpolation_fields = (
      *('kind', 'first_class', 'second_class', 'first_prompt', 'second_prompt'),
      *('num_frames', *layout.SAMPLING_FIELDS),
    )
    for button, handler, tab, names in (
      (
        'generate.start',
        actions.generate_images,
        'generate',
        [*fields, 'count'],
      ),
      ('vary', actions.vary_selected, 'generate', [*fields, 'strength']),
      ('send', actions.edit_selected, 'generate', []),
      ('edit.start', actions.regenerate_area, 'edit', fields),
      ('edit_again', actions.edit_result, 'edit', []),
      (
        'interpolate.start',
        actions.interpolate_frames,
        'interpolate',
        interpolation_fields,
      ),
    ):
      action = functools.partial(_run_job, handler)
      inputs = [f'{tab}.{name}' for name in names]
      self._connect_event(components[button].click, action, tab, inputs)
    action = functools.partial(_run_job, actions.edit_upload)
    self._connect_event(components['toolbar'].upload, action, 'edit')

  def _connect_controls(self) -> None:
    components = self._components
    for tab in 'generate', 'edit', 'interpolate':
      # It bypasses Gradio's queue, which may be full of the jobs to stop.
      components[f'{tab}.stop'].click(
        self._stop_jobs,
        components['page_state'],
        components[f'{tab}.status'],
        js=_build_input_script(0),
        queue=False,
        **_EVENT_OPTIONS,
      )
    self._connect_event(
      components['interpolate.kind'].change,
      _show_endpoint_fields,
      'interpolate',
      ['interpolate.kind'],
    )
    scales = [name for name in components if name.startswith('model.scale_')]
    page_load = self._connect_event(
      self.blocks.load, self._show_model, 'model', ['generate.classes']
    )
    page_load.then(None, js='() => { document.body.dataset.ready = true; }')
    self._connect_event(
      components['model.start'].click,
      self._reload_model,
      'model',
      ['generate.classes', *scales],
    )

  def _connect_event(
    self, event: Callable, action: _Action, tab: str, inputs: Sequence[str] = ()
  ) -> Any:
    """Makes `event` run `action`, and report errors in the status of `tab`."""

    async def handle_event(
      request: gr.Request, state: Any, *values: Any
    ) -> AsyncIterator[dict[Any, Any]]:
      names = [name.partition('.')[2] for name in inputs]
      form = dict(zip(names, values, strict=True))
      shown_tab = tab
      try:
        async for update in action(self._get_job_queue(request), state, form):
          shown_tab = update.get('tabs', shown_tab)
          yield self._convert_update(update, shown_tab)
      except Exception as error:
        status = panels.render_status(_describe_error(error), is_error=True)
        yield {self._components[f'{shown_tab}.status']: status}
      # Gradio sends the last update again, when the next job may have started.
      yield gr.skip()

    return event(
      handle_event,
      [self._components[name] for name in ('page_state', *inputs)],
      list(self._components.values()),
      js=_build_input_script(len(inputs)),
      **_EVENT_OPTIONS,
    )

  def _convert_update(self, update: dict[str, Any], tab: str) -> dict[Any, Any]:
    converted = {}
    for name, value in update.items():
      name = f'{tab}.status' if name == 'status' else name
      if name.endswith('.status'):
        value = panels.render_status(value)
      elif name == 'tabs':
        value = gr.update(selected=value)
      converted[self._components[name]] = value
    return converted

  def _get_job_queue(self, request: gr.Request) -> jobs.JobQueue:
    queue = self._job_queues.pop(request.session_hash, None) or jobs.JobQueue()
    self._job_queues[request.session_hash] = queue
    if len(self._job_queues) > _MAX_PAGE_COUNT:
      self._job_queues.popitem(last=False)
    return queue

  async def _stop_jobs(self, request: gr.Request, state: Any) -> Any:
    queue = self._get_job_queue(request)
    queue.stop_jobs(PageState.model_validate(state).click_number)
    if queue.is_busy:  # The job reports how far it came.
      return gr.skip()
    return panels.render_status(queue.stop_message or 'No job is running.')

  async def _show_model(
    self, queue: jobs.JobQueue, state: Any, form: Form
  ) -> Updates:
    yield layout.get_model_updates(self._service.loaded, form['classes'] or [])

  async def _reload_model(
    self, queue: jobs.JobQueue, state: Any, form: Form
  ) -> Updates:
    scales = [value for name, value in form.items() if name != 'classes']
    body = routes.ReloadBody(adapter_scales=scales)
    yield {'status': 'Loading…'}
    await self._service.reload(body.adapter_scales)
    yield layout.get_model_updates(self._service.loaded, form['classes'] or [])


async def _run_job(
  handler: Callable[[jobs.Job, PageState, Form], Updates],
  queue: jobs.JobQueue,
  raw_state: Any,
  form: Form,
) -> Updates:
  """Runs `handler` after the page's earlier jobs."""
  state = PageState.model_validate(raw_state)
  if queue.is_busy:
    yield {'status': 'Waiting for the previous job…'}
  async with queue.start_job(state.click_number) as job:
    # The user may have had no time to read how the previous job ended.
    suffix = queue.stop_message and f' Previous job: {queue.stop_message}'
    queue.stop_message = ''
    try:
      async for update in handler(job, state, form):
        if 'status' in update:
          update['status'] += suffix
        yield update
    except jobs.JobStoppedError:
      queue.stop_message = job.stop_message
      yield {'status': job.stop_message}


async def _show_endpoint_fields(
  queue: jobs.JobQueue, state: Any, form: Form
) -> Updates:
  yield {
    f'interpolate.{end}_{kind}': gr.update(visible=kind == form['kind'])
    for end in ('first', 'second')
    for kind in ('class', 'prompt')
  }


def _build_input_script(field_count: int) -> str:
  """Returns JavaScript that replaces an event's first input by the state."""
  return (
    '(_, ...values) => '
    f'[window.getPageState?.(), ...values.slice(0, {field_count})]'
  )


def _describe_error(error: Exception) -> str:
  if isinstance(error, BarError):
    return str(error)
  if isinstance(error, pydantic.ValidationError):
    return routes.format_validation_error(error)
  _log.error('An action on the page failed.', exc_info=error)
  return f'The server failed ({type(error).__name__}). Its log has the details.'
