"""The components of the page, by name, and their values for a loaded model."""

from typing import Any

import gradio as gr

from official_bar.serving.loaded_model import LoadedModel
from official_bar.serving.ui import panels

SAMPLING_FIELDS = 'seed', 'guidance_scale', 'temperature'
_FORM_TABS = 'generate', 'edit', 'interpolate'
_DEFAULT_CLASS_COUNT = 4
_SELECT_FIRST_RESULT = """
watch('value', () => {
  const inputs = [...document.getElementsByName('result')];
  if (inputs.length && !inputs.some((x) => x.checked)) inputs[0].checked = true;
});
"""
_SCROLL_TO_ERROR = """
watch('value', () => {
  element.querySelector('[role=alert]')?.scrollIntoView({block: 'nearest'});
});
"""
_FORWARD_UPLOAD_EVENT = """
document.addEventListener('upload-finished', () => trigger('upload'));
"""

Components = dict[str, Any]


def build_components(adapter_count: int) -> Components:
  """Creates the components inside the current `gr.Blocks`."""
  components: Components = {'page_state': gr.Textbox(visible=False)}
  with gr.Tabs() as components['tabs']:
    with gr.Tab('Generate', id='generate'), gr.Row():
      components |= _build_generate_tab()
    with gr.Tab('Edit', id='edit'), gr.Row():
      components |= _build_edit_tab()
    with gr.Tab('Interpolate', id='interpolate'), gr.Row():
      components |= _build_interpolate_tab()
    with gr.Tab('Model', id='model'):
      components |= _build_model_tab(adapter_count)
  return components


def get_model_updates(
  loaded: LoadedModel, selected_classes: list[Any]
) -> dict[str, Any]:
  """Returns everything on the page that depends on the weights.

  Args:
    loaded: The weights.
    selected_classes: The classes in the Generate tab. They stay selected if
      `loaded` has them.
  """
  model = loaded.model
  # The values are names, since the labels may change while a page is open.
  keys = [loaded.get_class_key(x) for x in range(len(model.class_names))]
  titles = map(panels.to_valid_unicode, model.class_names)
  choices = list(zip(titles, keys, strict=True))
  default_keys = [] if model.has_text else keys[:_DEFAULT_CLASS_COUNT]
  selected_keys = [key for key in selected_classes if key in keys]
  updates: dict[str, Any] = {
    'generate.classes': gr.update(
      choices=choices, value=selected_keys or default_keys
    ),
    'edit.classes': gr.update(
      choices=[('No class', ''), *choices], value=next(iter(default_keys), '')
    ),
    'interpolate.first_class': gr.update(choices=choices, value=keys[0]),
    'interpolate.second_class': gr.update(choices=choices, value=keys[-1]),
  }
  for tab in _FORM_TABS:
    for name, maximum in ('guidance_scale', 15), ('temperature', 5):
      value = getattr(model.sampling, name)
      updates[f'{tab}.{name}'] = gr.update(
        value=value, maximum=max(maximum, value)
      )
  for tab in 'generate', 'edit':
    for name in 'prompt', 'negative_prompt':
      text = {} if model.has_text else {'value': ''}
      updates[f'{tab}.{name}'] = gr.update(visible=model.has_text, **text)
  kinds = [('Classes', 'class')]
  kinds += [('Prompts', 'prompt')] if model.has_text else []
  kinds += [('Images', 'image')] if model.has_encoder else []
  updates['interpolate.kind'] = gr.update(choices=kinds, value='class')
  for index, (path, scale) in enumerate(loaded.adapters):
    label = f'Scale of the adapter {panels.to_valid_unicode(path.name)}'
    updates[f'model.scale_{index}'] = gr.update(value=scale, label=label)
  adapters = [f'{path.name}:{scale:g}' for path, scale in loaded.adapters]
  weights = ' with '.join([loaded.spec, *adapters])
  return updates | {
    'sample_grid': panels.render_sample_grid(loaded.sample_grid),
    'model_card': panels.to_valid_unicode(loaded.model_card_text),
    'model.status': f'The loaded weights are {weights}.',
  }


def _build_generate_tab() -> Components:
  components: Components = {}
  with gr.Column(scale=1, min_width=280):
    components |= _build_prompt_fields('generate')
    components['generate.classes'] = gr.Dropdown(
      multiselect=True,
      label='Classes',
      info='Type to search. Leave it empty for no class.',
    )
    components['generate.count'] = gr.Number(8, label='Count')
    components |= _build_sampling_fields('generate')
  with gr.Column(scale=2, min_width=280):
    components |= _build_job_controls('generate', 'Generate')
    components['gallery'] = _build_panel(
      'gallery', panels.EMPTY_GALLERY, _SELECT_FIRST_RESULT
    )
    with gr.Row(elem_id='selection-actions'):
      components['generate.strength'] = gr.Slider(
        0, 1, 0.5, step=0.05, label='Variation strength', min_width=240, scale=2
      )
      components['vary'] = gr.Button('Vary selected', min_width=130)
      components['send'] = gr.Button('Edit selected', min_width=130)
    components['variations'] = _build_panel(
      'variations', script=_SELECT_FIRST_RESULT
    )
  return components


def _build_edit_tab() -> Components:
  components: Components = {}
  with gr.Column(min_width=280):
    components['toolbar'] = _build_panel(
      'editor-toolbar', panels.EDITOR_TOOLBAR, _FORWARD_UPLOAD_EVENT
    )
    components['canvas'] = _build_panel('canvas', panels.EMPTY_CANVAS)
    components |= _build_prompt_fields('edit')
    components['edit.classes'] = gr.Dropdown(label='Class')
    components |= _build_sampling_fields('edit')
  with gr.Column(min_width=280):
    components |= _build_job_controls('edit', 'Regenerate')
    components['edit_result'] = _build_panel(
      'edit-result', panels.EMPTY_EDIT_RESULT
    )
    components['edit_again'] = gr.Button('Edit the result')
    components['reconstruction'] = _build_panel('reconstruction')
  return components


def _build_interpolate_tab() -> Components:
  components: Components = {}
  with gr.Column(scale=1, min_width=280):
    components['interpolate.kind'] = gr.Radio(
      label='Interpolate between',
      info='Images are the one selected in Generate and the one open in Edit.',
    )
    for end in 'first', 'second':
      components[f'interpolate.{end}_class'] = gr.Dropdown(
        label=f'{end.capitalize()} class'
      )
      components[f'interpolate.{end}_prompt'] = gr.Textbox(
        label=f'{end.capitalize()} prompt', visible=False
      )
    components['interpolate.num_frames'] = gr.Number(16, label='Frames')
    components |= _build_sampling_fields('interpolate')
  with gr.Column(scale=2, min_width=280):
    components |= _build_job_controls('interpolate', 'Interpolate')
    components['animation'] = _build_panel('animation', panels.EMPTY_ANIMATION)
  return components


def _build_model_tab(adapter_count: int) -> Components:
  components: Components = {
    f'model.scale_{index}': gr.Number(step=0.1)
    for index in range(adapter_count)
  }
  label = 'Apply the scales' if adapter_count else 'Load the newest weights'
  components['model.start'] = gr.Button(label)
  components['model.status'] = _build_panel('model-status')
  components['sample_grid'] = _build_panel('sample-grid')
  components['model_card'] = gr.Markdown(
    latex_delimiters=[], elem_id='model-card'
  )
  return components


def _build_prompt_fields(tab: str) -> Components:
  return {
    f'{tab}.prompt': gr.Textbox(label='Prompt', visible=False),
    f'{tab}.negative_prompt': gr.Textbox(
      label='Negative prompt', visible=False
    ),
  }


def _build_sampling_fields(tab: str) -> Components:
  return {
    f'{tab}.seed': gr.Number(0, label='Seed'),
    f'{tab}.guidance_scale': gr.Slider(
      0, 15, step=0.1, label='Guidance scale', buttons=[]
    ),
    f'{tab}.temperature': gr.Slider(
      0, 5, step=0.1, label='Temperature', buttons=[]
    ),
  }


def _build_job_controls(tab: str, label: str) -> Components:
  with gr.Row():
    start = gr.Button(label, variant='primary', min_width=90)
    stop = gr.Button('Stop', min_width=90)
  return {
    f'{tab}.start': start,
    f'{tab}.stop': stop,
    f'{tab}.status': _build_panel(
      f'{tab}-status', panels.render_status(''), _SCROLL_TO_ERROR
    ),
  }


def _build_panel(name: str, value: str = '', script: str = '') -> gr.HTML:
  return gr.HTML(
    value,
    js_on_load=script,
    apply_default_css=False,
    elem_id=name,
    elem_classes='panel',
  )
