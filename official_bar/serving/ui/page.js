// Paints strokes, uploads files, and gives each action the state that only the
// browser has.

const SVG_NAMESPACE = 'http://www.w3.org/2000/svg';
const find = (selector) => document.querySelector(selector);
let clickNumber = 0;
let activeStroke = null;
let lastUpload = {};

// Mirrors `PageState` in handlers.py.
window.getPageState = () => ({
  click_number: ++clickNumber,
  uploaded_file: lastUpload.file,
  upload_error: lastUpload.error,
  selected_file: find('input[name=result]:checked')?.value,
  editor_file: find('#strokes')?.dataset.file,
  editor_preview: find('#strokes')?.dataset.preview,
  edited_file: find('#edit-result [data-file]')?.dataset.file,
  strokes: [...document.querySelectorAll('#strokes polyline')].map((line) => ({
    width: Number(line.getAttribute('stroke-width')),
    points: [...line.points].map(({x, y}) => [+x.toFixed(4), +y.toFixed(4)]),
  })),
});

function appendPoint(event) {
  const canvas = activeStroke.ownerSVGElement;
  const {x, y} = new DOMPoint(event.clientX, event.clientY).matrixTransform(
    canvas.getScreenCTM().inverse(),
  );
  const clamp = (value) => Math.min(Math.max(value, -1), 2);
  const point = Object.assign(canvas.createSVGPoint(), {x: clamp(x), y: clamp(y)});
  activeStroke.points.appendItem(point);
}

document.addEventListener('pointerdown', (event) => {
  const canvas = event.target.closest('#strokes');
  if (!canvas || event.button) return;
  activeStroke = document.createElementNS(SVG_NAMESPACE, 'polyline');
  activeStroke.setAttribute('stroke-width', find('#brush').value / 100);
  canvas.append(activeStroke);
  canvas.setPointerCapture(event.pointerId);
  // SVG draws a dot only for a line of two equal points.
  appendPoint(event);
  appendPoint(event);
});
document.addEventListener('pointermove', (event) => {
  if (activeStroke?.isConnected) appendPoint(event);
});
for (const type of ['pointerup', 'pointercancel']) {
  document.addEventListener(type, () => (activeStroke = null));
}

async function uploadFile(file) {
  if (!file) return;
  const button = find('#upload-button');
  const label = button.textContent;
  const limit = Number(find('#upload').dataset.limit);
  Object.assign(button, {textContent: 'Uploading…', disabled: true});
  try {
    if (file.size > limit) {
      throw new Error(`the limit is ${limit / 2 ** 20} MB`);
    }
    const url = `ui/upload?filename=${encodeURIComponent(file.name)}`;
    lastUpload = await (await fetch(url, {method: 'POST', body: file})).json();
  } catch (error) {
    lastUpload = {error: `Cannot upload ${file.name}: ${error.message}.`};
  }
  Object.assign(button, {textContent: label, disabled: false});
  document.dispatchEvent(new Event('upload-finished'));
}

const TOOLBAR_ACTIONS = {
  'upload-button': () => find('#upload').click(),
  undo: () => find('#strokes')?.lastElementChild?.remove(),
  clear: () => find('#strokes')?.replaceChildren(),
};
document.addEventListener('click', ({target}) => TOOLBAR_ACTIONS[target.id]?.());
document.addEventListener('change', async ({target}) => {
  if (target.id !== 'upload') return;
  await uploadFile(target.files[0]);
  target.value = ''; // So that the same file can be chosen again.
});

const isEditorVisible = () => Boolean(find('#canvas')?.offsetParent);
document.addEventListener('paste', (event) => {
  if (isEditorVisible()) uploadFile(event.clipboardData.files[0]);
});
document.addEventListener('dragover', (event) => {
  if (isEditorVisible()) event.preventDefault();
});
document.addEventListener('drop', (event) => {
  if (!isEditorVisible()) return;
  event.preventDefault();
  uploadFile(event.dataTransfer.files[0]);
});
