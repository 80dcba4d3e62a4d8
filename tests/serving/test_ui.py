"""The web UI, in Chromium. Each test waits for the page's final state."""

import contextlib
import io
import re
import shlex
import shutil
import urllib.parse
from pathlib import Path

import numpy as np
import pytest
import requests
from PIL import ExifTags, Image
from playwright import sync_api
from playwright.sync_api import expect

from official_bar.cli.main import main
from official_bar.inference import image_metadata
from official_bar.serving import guard
from official_bar.serving.ui import file_store
from tests.serving import conftest
from tests.serving.conftest import CLASS_NAMES, run_server

CHROMIUM = shutil.which('chromium')
DISABLED_FEATURES = 'background-networking', 'component-update', 'sync', 'quic'
pytestmark = pytest.mark.skipif(not CHROMIUM, reason='needs chromium on PATH')
slow = pytest.mark.slow
expect.set_options(timeout=1000 * conftest.TIMEOUT_SECONDS)


@pytest.fixture(scope='module')
def browser():
  arguments = [f'--disable-{name}' for name in (*DISABLED_FEATURES, 'gpu')]
  with sync_api.sync_playwright() as driver:
    yield driver.chromium.launch(executable_path=CHROMIUM, args=arguments)


@contextlib.contextmanager
def open_page(browser, url, width=1280):
  """Yields a loaded page, which may not contact any other host."""
  outside_urls = []

  def block_request(route):
    outside_urls.append(route.request.url)
    route.abort()

  with browser.new_context(viewport={'width': width, 'height': 900}) as context:
    page = context.new_page()
    page.route(re.compile(f'^(?!{re.escape(url)})'), block_request)
    page.goto(url)
    wait_for_model(page)
    yield page
    assert not outside_urls
    assert page.title() == 'BAR'  # No class name ran as a script.


@pytest.fixture
def page(browser, server):
  with open_page(browser, server.url) as page:
    yield page


def wait_for_model(page):
  expect(page.locator('body[data-ready]')).to_be_attached()


def press_button(page, name):
  page.get_by_role('button', name=name, exact=True).click()


def open_tab(page, name):
  page.get_by_role('tab', name=name).click()


def fill_field(page, label, value):
  field = page.get_by_label(label, exact=True).locator('visible=true')
  field.fill(str(value))


def expect_status(page, tab, text):
  expect(page.locator(f'#{tab}-status .message')).to_contain_text(text)


def generate_images(page, count):
  fill_field(page, 'Count', count)
  press_button(page, 'Generate')
  expect_status(page, 'generate', f'Generated {count} image')


def read_pixels(element, attribute='src'):
  url = urllib.parse.urljoin(element.page.url, element.get_attribute(attribute))
  return np.asarray(Image.open(io.BytesIO(requests.get(url).content)))


def save_file(page, link, directory):
  """Clicks the visible `link`, and returns the path of its download."""
  with page.expect_download() as download:
    page.get_by_role('link', name=link).click()
  path = directory / download.value.suggested_filename
  download.value.save_as(path)
  return path


def run_shown_command(page, output='again.png'):
  command = page.locator('.command:visible').inner_text()
  assert main([*shlex.split(command)[1:], '--overwrite']) == 0
  return np.int32(Image.open(output))


def upload_file(page, path):
  open_tab(page, 'Edit')
  page.locator('#upload').set_input_files(path)


def upload_image(page, path, pixels, **options):
  Image.fromarray(pixels).save(path, **options)
  upload_file(page, path)
  expect_status(page, 'edit', f'Opened {path.name}')


def paint_stroke(page, y=0.5):
  """Paints from 30% to 70% of the width, at the fraction `y` of the height."""
  canvas = page.locator('#strokes')
  canvas.scroll_into_view_if_needed()
  box = canvas.bounding_box()
  top = box['y'] + y * box['height']
  page.mouse.move(box['x'] + 0.3 * box['width'], top)
  page.mouse.down()
  page.mouse.move(box['x'] + 0.7 * box['width'], top, steps=3)
  page.mouse.up()


def regenerate_area(page):
  """Returns the result and the mask."""
  press_button(page, 'Regenerate')
  expect_status(page, 'edit', 'Regenerated')
  return [
    read_pixels(page.get_by_role('link', name=name), 'href')
    for name in ('Save result', 'Save mask')
  ]


def make_noise(height, width, channels=3):
  rng = np.random.default_rng(0)
  return rng.integers(256, size=(height, width, channels), dtype='u1')


def test_generate_save_vary_and_reject_invalid_input(
  page, tmp_path, monkeypatch
):
  monkeypatch.chdir(tmp_path)
  tiles = page.locator('#gallery .tile')
  generate_images(page, 3)
  expect(tiles.nth(1)).to_have_text(f'{CLASS_NAMES[1]}, seed 1')

  tiles.nth(2).click()
  expect(tiles.nth(2)).not_to_have_css('border-color', 'rgba(0, 0, 0, 0)')
  expect(tiles.nth(0)).to_have_css('border-color', 'rgba(0, 0, 0, 0)')
  saved = save_file(page, 'Save image', tmp_path)
  assert re.fullmatch(r'it_s_odd_+seed2_0000\.png', saved.name)
  assert image_metadata.read_metadata(saved).arguments['seed'] == 2
  np.testing.assert_allclose(run_shown_command(page), Image.open(saved), 0, 1)

  fill_field(page, 'Seed', 40)
  fill_field(page, 'number input for Temperature', 0.7)
  press_button(page, 'Vary selected')
  expect(page.locator('#variations .tile')).to_have_count(4)
  expect(tiles).to_have_count(3)
  page.locator('#variations .tile').first.click()
  expect(page.locator('.command:visible')).to_contain_text('--seed=40')
  expect(page.locator('.command:visible')).to_contain_text('--temperature=0.7')
  variation = read_pixels(page.locator('#variations img').first)
  np.testing.assert_allclose(run_shown_command(page), variation, 0, 1)

  for label, value, message in (
    ('Count', 65, 'at most 64 images'),
    ('Count', 1.5, 'count: Input should be a valid integer'),
    ('Count', 1, 'Generated 1 image'),
    ('Seed', '', 'Seed is empty'),
    ('Seed', -1, 'seed must be'),
  ):
    fill_field(page, label, value)
    press_button(page, 'Generate')
    expect_status(page, 'generate', message)
    expect(tiles.first).to_be_visible()
    expect(page.get_by_text('Error', exact=True)).to_have_count(0)


def test_small_upload_is_edited_twice_at_its_own_size(
  page, tmp_path, monkeypatch
):
  monkeypatch.chdir(tmp_path)
  image = make_noise(20, 30)
  upload_image(page, tmp_path / 'mine.png', image)
  paint_stroke(page)
  paint_stroke(page, y=0.1)
  press_button(page, 'Undo')

  result, mask = regenerate_area(page)

  assert mask[10, 10:20].all() and not mask[:6].any()
  assert ((result != image).any(-1) == (mask > 0)).all()
  save_file(page, 'Save mask', tmp_path)
  np.testing.assert_allclose(run_shown_command(page), result, 0, 1)

  press_button(page, 'Edit the result')
  expect_status(page, 'edit', 'Opened cat_seed0')
  expect(page.locator('#edit-result img, #strokes polyline')).to_have_count(0)
  press_button(page, 'Undo')  # There is no stroke, and the image must stay.
  paint_stroke(page, y=0.1)
  second_result, mask = regenerate_area(page)
  assert ((second_result != result).any(-1) == (mask > 0)).all()


def test_stopped_job_reports_progress_and_next_job_runs(page, gate):
  fill_field(page, 'Count', 64)
  press_button(page, 'Generate')
  gate.release(1)
  expect_status(page, 'generate', 'Generating: 8 of 64')
  gate.wait_for_batches(2)
  fill_field(page, 'Count', 3)

  press_button(page, 'Stop')
  press_button(page, 'Generate')
  expect_status(page, 'generate', 'Generating: 0 of 3')
  gate.release()

  expect_status(page, 'generate', 'Generated 3 images')
  expect(page.locator('#gallery .tile')).to_have_count(3)
  expect_status(page, 'generate', 'Stopped after 8 of 64')
  assert gate.batch_sizes == [8, 8, 3]


@slow
def test_stop_right_after_an_edit_is_honored(page, gate, tmp_path):
  upload_image(page, tmp_path / 'mine.png', make_noise(20, 30))
  paint_stroke(page)

  page.evaluate("""() => {
    const buttons = [...document.querySelectorAll('button')];
    for (const name of ['Regenerate', 'Stop']) {
      buttons.find((x) => x.offsetParent && x.innerText === name).click();
    }
  }""")

  expect_status(page, 'edit', 'Stopped.')
  expect(page.locator('#edit-result img')).to_have_count(0)


@slow
def test_vary_waits_for_the_running_job(page, gate):
  fill_field(page, 'Count', 16)
  press_button(page, 'Generate')
  gate.release(1)
  page.locator('#gallery .tile').nth(3).click()

  press_button(page, 'Vary selected')
  expect_status(page, 'generate', 'Waiting for the previous job')
  gate.release()

  expect_status(page, 'generate', 'Generated 4 images')
  expect(page.locator('#variations h3')).to_have_text(
    'Variations of cat, seed 3'
  )
  expect(page.locator('#gallery .tile')).to_have_count(16)
  expect(page.locator('#gallery input').nth(3)).to_be_checked()
  assert gate.batch_sizes == [8, 8, 4]


@slow
def test_uploads_of_any_format_give_the_image_or_the_cause(page, tmp_path):
  image = make_noise(32, 48)
  for name in 'photo.heic', 'scan.tiff':
    upload_image(page, tmp_path / name, image)
    expect(page.locator('#canvas')).to_contain_text(f'{name}, 48×32 px')
    expect(page.locator('#canvas img')).to_have_js_property('naturalWidth', 48)
  exif = Image.Exif()
  exif[ExifTags.Base.Orientation] = 6
  upload_image(page, tmp_path / 'rotated.jpg', image, exif=exif)
  expect(page.locator('#canvas')).to_contain_text('32×48 px')

  (tmp_path / 'notes.txt').write_text('Not an image.')
  Image.fromarray(image).save(tmp_path / 'whole.png')
  (tmp_path / 'cut.png').write_bytes(
    (tmp_path / 'whole.png').read_bytes()[:999]
  )
  Image.new('1', (9000, 6000)).save(tmp_path / 'wide.png')
  with (tmp_path / 'huge.png').open('wb') as file:
    file.truncate(guard.MAX_BODY_BYTES + 1)
  for name, message in {
    'notes.txt': 'Cannot read notes.txt',
    'cut.png': 'Cannot read cut.png',
    'wide.png': '9000×6000 pixels, and the limit',
    'huge.png': 'the limit is 64 MB',
  }.items():
    upload_file(page, tmp_path / name)
    expect_status(page, 'edit', message)
    expect(page.locator('#canvas')).to_contain_text('rotated.jpg')


@slow
@pytest.mark.parametrize(
  ('name', 'block_count', 'block_size'),
  [('blocky.png', (128, 128), 4), ('photo.jpg', (40, 60), 100)],
)
def test_edit_returns_the_size_of_the_upload(
  page, tmp_path, name, block_count, block_size
):
  image = make_noise(*block_count).repeat(block_size, 0).repeat(block_size, 1)
  posts = []
  page.on('request', lambda x: x.method == 'POST' and posts.append(x.url))
  upload_image(page, tmp_path / name, image)
  paint_stroke(page)

  result, _ = regenerate_area(page)

  assert result.shape == image.shape
  assert len(posts) == 3  # The upload, opening it, and the edit.


@slow
def test_new_image_clears_the_panels_of_the_previous_one(page, tmp_path):
  upload_image(page, tmp_path / 'first.png', make_noise(20, 30))
  paint_stroke(page)
  regenerate_area(page)
  first_reconstruction = read_pixels(page.locator('#reconstruction img'))
  open_tab(page, 'Generate')
  generate_images(page, 2)
  page.locator('#gallery .tile').nth(1).click()
  selected = read_pixels(page.locator('#gallery img').nth(1))

  press_button(page, 'Edit selected')

  expect(page.locator('#canvas')).to_contain_text('seed1')
  expect_status(page, 'edit', 'Opened')
  expect(page.get_by_label('Class', exact=True)).to_have_value(CLASS_NAMES[1])
  expect(page.locator('#edit-result img, #strokes polyline')).to_have_count(0)
  assert (read_pixels(page.locator('#canvas img')) == selected).all()
  reconstruction = read_pixels(page.locator('#reconstruction img'))
  assert (reconstruction != first_reconstruction).any()


@slow
def test_page_reconnects_after_network_loss_and_restart(browser, served_path):
  with contextlib.ExitStack() as first_run:
    server = first_run.enter_context(run_server(served_path))
    with open_page(browser, server.url) as page:
      page.context.set_offline(True)
      press_button(page, 'Generate')
      expect(page.get_by_text('Attempting reconnection')).to_be_visible()
      with page.expect_event('load'):
        page.context.set_offline(False)
      wait_for_model(page)
      generate_images(page, 1)

      first_run.close()
      press_button(page, 'Generate')
      expect(page.get_by_text('Attempting reconnection')).to_be_visible()
      port = urllib.parse.urlsplit(server.url).port
      with contextlib.ExitStack() as second_run:
        with page.expect_event('load'):
          second_run.enter_context(run_server(served_path, port=port))
        wait_for_model(page)
        generate_images(page, 2)


@slow
def test_page_shows_the_loaded_weights_and_no_others(browser, tmp_path):
  path = conftest.write_named_model(tmp_path, ['ant', 'bee', 'cow'])
  guidance = 'number input for Guidance scale'
  with run_server(path) as server, open_page(browser, server.url) as page:
    conftest.write_named_model(
      path, ['eel', 'cow', 'ant'], sampling={'guidance_scale': 7.0}
    )
    with open_page(browser, server.url) as other_page:
      open_tab(other_page, 'Model')
      expect(other_page.locator('#model-card')).to_contain_text('ant, bee, cow')
      press_button(other_page, 'Load the newest weights')
      expect(other_page.locator('#model-card')).to_contain_text('eel, cow, ant')
      open_tab(other_page, 'Generate')
      expect(other_page.get_by_label(guidance).first).to_have_value('7')
      generate_images(other_page, 2)
      expect(other_page.locator('#gallery .tile')).to_have_text(
        ['ant, seed 0', 'cow, seed 1']
      )

    press_button(page, 'Generate')  # It still lists the earlier classes.
    expect_status(page, 'generate', "'bee'")
    page.reload()
    wait_for_model(page)
    expect(page.get_by_label(guidance).first).to_have_value('7')
    generate_images(page, 1)
    expect(page.locator('#gallery .tile')).to_have_text('eel, seed 0')


@slow
def test_deleted_file_gives_a_message(page, monkeypatch, tmp_path):
  monkeypatch.setattr(file_store, 'MAX_FILE_COUNT', 2)
  generate_images(page, 3)

  press_button(page, 'Vary selected')

  expect_status(page, 'generate', 'no longer has this image')


@slow
def test_nothing_is_covered_or_out_of_reach_at_390_px(browser, server):
  find_unreachable = """() => [...document.querySelectorAll(
    'button, a, input:not([type=radio]), .tile img, .tile span, #strokes, code'
  )].filter((element) => {
    const options = {visibilityProperty: true, opacityProperty: true};
    if (!element.checkVisibility(options)) return false;
    if (element.closest('[aria-hidden=true], footer')) return false;
    element.scrollIntoView({block: 'center'});
    const {left, right, top, bottom} = element.getBoundingClientRect();
    const center = [(left + right) / 2, (top + bottom) / 2];
    const hit = document.elementFromPoint(...center);
    return left < 0 || right > 390 || !element.contains(hit);
  }).map((element) => element.outerHTML.slice(0, 200))"""
  with open_page(browser, server.url, width=390) as page:
    generate_images(page, 3)
    press_button(page, 'Vary selected')
    expect_status(page, 'generate', 'Generated 4 images')
    assert page.evaluate(find_unreachable) == []
    press_button(page, 'Edit selected')
    expect_status(page, 'edit', 'Opened')
    paint_stroke(page)
    regenerate_area(page)
    assert page.evaluate(find_unreachable) == []
    for tab in 'Interpolate', 'Model':
      open_tab(page, tab)
      expect(page.locator(f'#{tab.lower()}-status')).to_be_visible()
      assert page.evaluate(find_unreachable) == []


@slow
def test_interpolation_gives_a_gif_and_its_command(page, tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  open_tab(page, 'Interpolate')
  fill_field(page, 'Frames', 3)

  press_button(page, 'Interpolate')

  expect_status(page, 'interpolate', 'Interpolated 3 frames')
  saved = save_file(page, 'Save GIF', tmp_path)
  run_shown_command(page, 'again.gif')
  assert Image.open(saved).n_frames == 3
  assert saved.read_bytes() == (tmp_path / 'again.gif').read_bytes()

  page.get_by_role('radio', name='Images').check()
  press_button(page, 'Interpolate')
  expect_status(page, 'interpolate', 'Select an image in Generate')
  open_tab(page, 'Generate')
  expect(page.get_by_label('Prompt', exact=True)).to_have_count(0)
  generate_images(page, 1)
  upload_image(page, tmp_path / 'mine.png', make_noise(20, 30))
  open_tab(page, 'Interpolate')
  press_button(page, 'Interpolate')
  expect(page.locator('#animation')).to_contain_text('to mine.png')


@slow
def test_prompts_and_transparency_reach_every_tab(
  browser,
  text_model_path,
  tmp_path,
  monkeypatch,
):
  monkeypatch.chdir(tmp_path)
  with (
    run_server(text_model_path) as server,
    open_page(browser, server.url) as page,
  ):
    fill_field(page, 'Prompt', 'a "red" <b>fox</b>')
    fill_field(page, 'Negative prompt', '-blurry')
    generate_images(page, 1)
    expect(page.locator('.tile')).to_have_text('a "red" <b>fox</b>, seed 0')
    sample = read_pixels(page.locator('#gallery img'))
    assert sample.shape == (16, 16, 4) and sample[..., 3].min() < 255
    np.testing.assert_allclose(run_shown_command(page), sample, 0, 1)

    press_button(page, 'Edit selected')
    expect_status(page, 'edit', 'Opened')
    paint_stroke(page)
    result, mask = regenerate_area(page)
    assert (result == sample)[mask == 0].all() and (result != sample).any()
    expect(page.locator('.command:visible')).to_contain_text('--prompt=a "red"')

    open_tab(page, 'Interpolate')
    page.get_by_role('radio', name='Prompts').check()
    fill_field(page, 'First prompt', 'a cat')
    press_button(page, 'Interpolate')
    expect_status(page, 'interpolate', 'The second prompt is empty')
    fill_field(page, 'Second prompt', 'a dog')
    press_button(page, 'Interpolate')
    expect(page.locator('#animation')).to_contain_text('a cat to a dog')


@slow
def test_adapter_scale_is_applied_from_the_page(browser, tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  stored = Path(__file__).parents[1] / 'stored/v1_extended'
  shutil.copytree(stored / 'fit/model', 'base')
  shutil.copytree(stored / 'finetune', 'run')
  assert (
    main(['export', '--model=run', '--format=adapter', '--output=fox']) == 0
  )
  with (
    run_server('base', adapters=[(Path('fox'), 1.0)]) as server,
    open_page(browser, server.url) as page,
  ):
    open_tab(page, 'Model')
    fill_field(page, 'Scale of the adapter fox', 0.25)

    press_button(page, 'Apply the scales')

    expect_status(page, 'model', 'base with fox:0.25')
    open_tab(page, 'Generate')
    generate_images(page, 3)
    page.locator('.tile', has_text='fox').click()
    expect(page.locator('.command:visible')).to_contain_text(
      '--adapter=fox:0.25'
    )
    sample = read_pixels(page.locator('#gallery img').nth(2))
    np.testing.assert_allclose(run_shown_command(page), sample, 0, 1)
