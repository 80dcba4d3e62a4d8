"""HTML for the panels that show images. Every text is escaped here."""

import base64
import html
from collections.abc import Sequence

from official_bar.serving import guard
from official_bar.serving.ui.file_store import StoredFile

_PLACEHOLDER = '<p class="placeholder">{}</p>'
EMPTY_GALLERY = _PLACEHOLDER.format('Press Generate to see images here.')
EMPTY_CANVAS = _PLACEHOLDER.format(
  'Upload, drop or paste an image, or send one here from Generate.'
)
EMPTY_EDIT_RESULT = _PLACEHOLDER.format('The result appears here.')
EMPTY_ANIMATION = _PLACEHOLDER.format('Press Interpolate to see a GIF here.')
EDITOR_TOOLBAR = f"""
<div class="toolbar">
  <button id="upload-button" type="button">Upload an image</button>
  <input id="upload" type="file" hidden data-limit="{guard.MAX_BODY_BYTES}">
  <button id="undo" type="button">Undo</button>
  <button id="clear" type="button">Clear</button>
  <label>
    Brush <input id="brush" type="range" min="1" max="40" value="12">
  </label>
</div>
"""


def escape_text(text: str) -> str:
  """Returns `text` for HTML, even if it came from a name that is not UTF-8."""
  return html.escape(to_valid_unicode(text))


def to_valid_unicode(text: str) -> str:
  return text.encode('utf-8', 'backslashreplace').decode()


def render_status(message: str, is_error: bool = False) -> str:
  role = 'alert' if is_error else 'status'
  return f'<p class="message" role="{role}">{escape_text(message)}</p>'


def render_gallery(files: Sequence[StoredFile], title: str = '') -> str:
  """Returns selectable images. CSS shows the details of the selected one."""
  tiles = [
    f'<label class="tile"><input type="radio" name="result" '
    f'value="{file.file_id}">{_render_image(file, file.caption)}'
    f'<span>{escape_text(file.caption)}</span></label>'
    f'<div class="details">{render_details(file, {"Save image": file})}</div>'
    for file in files
  ]
  heading = f'<h3>{escape_text(title)}</h3>' if title else ''
  return f'{heading}<div class="tiles">{"".join(tiles)}</div>'


def render_figures(files: dict[str, StoredFile]) -> str:
  """Returns images side by side; the keys of `files` are their captions."""
  figures = [
    f'<figure>{_render_image(file, caption)}'
    f'<figcaption>{escape_text(caption)}</figcaption></figure>'
    for caption, file in files.items()
  ]
  return f'<div class="figures">{"".join(figures)}</div>'


def render_details(result: StoredFile, downloads: dict[str, StoredFile]) -> str:
  """Returns the command for `result`, and a link for each of `downloads`."""
  links = [
    f'<a href="{file.url}" download="{escape_text(file.filename)}">{text}</a>'
    for text, file in downloads.items()
  ]
  return (
    f'<div class="toolbar" data-file="{result.file_id}">{"".join(links)}</div>'
    '<p class="hint">The command that reproduces it:</p>'
    f'<code class="command">{escape_text(result.command)}</code>'
  )


def render_canvas(
  file: StoredFile, preview: StoredFile, size: tuple[int, int]
) -> str:
  """Returns `preview` under an SVG whose unit is the image's longer side."""
  width, height = (side / max(size) for side in size)
  return (
    f'<div class="canvas" style="--aspect: {width / height:.5f}">'
    f'{_render_image(preview, "The image to edit")}'
    f'<svg id="strokes" data-file="{file.file_id}" '
    f'data-preview="{preview.file_id}" viewBox="0 0 {width} {height}"></svg>'
    f'</div><p class="hint">{escape_text(file.filename)}, '
    f'{size[0]}×{size[1]} px. Paint over the area to regenerate.</p>'
  )


def render_sample_grid(png: bytes | None) -> str:
  if not png:
    return ''
  url = f'data:image/png;base64,{base64.b64encode(png).decode()}'
  return f'<img class="sample-grid" src="{url}" alt="Samples of the model">'


def _render_image(file: StoredFile, description: str) -> str:
  return f'<img src="{file.url}" alt="{escape_text(description)}">'
