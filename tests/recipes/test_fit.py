import gc
import json
import shutil

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st
from official.core import task_factory
from PIL import Image

import official_bar
from official_bar import data
from official_bar.cli.main import main
from official_bar.data import loader
from official_bar.recipes import fit_report, time_budget
from official_bar.utils import hardware
from tests import fixtures
from tests.data import layouts
from tests.recipes import simulation
from tests.training import runs

OPTIONS = ['--minutes=0.01', *simulation.TINY_FIT]


def run_fit(data, output, *arguments):
  return main(
    ['fit', f'--data={data}', f'--output={output}', *OPTIONS, *arguments]
  )


def count_live_variables():
  gc.collect()
  return sum(issubclass(type(x), tf.Variable) for x in gc.get_objects())


def read_plan(output):
  return json.loads((output / 'plan.json').read_text())


@pytest.fixture(scope='module')
def icons(tmp_path_factory):
  """White squares on a transparent background, in two classes."""
  root = tmp_path_factory.mktemp('icons')
  for label, name in enumerate(['large', 'small']):
    (root / name).mkdir()
    for index in range(6):
      pixels = np.zeros([16, 16, 4], np.uint8)
      pixels[index : index + 10 - 5 * label, 3 : 13 - 5 * label] = 255
      Image.fromarray(pixels).save(root / name / f'{index}.png')
  return root


@pytest.fixture(scope='module')
def fitted(icons, tmp_path_factory):
  """A timed fit that was interrupted before its last step, and then moved."""
  output = tmp_path_factory.mktemp('fit')
  on_step_end = time_budget.TimeBudgetCallback.on_step_end

  def interrupt(self, run):
    on_step_end(self, run)
    generator = read_plan(output)['stages']['generator']
    last_step = generator['settings']['trainer']['train_steps']
    if not generator['is_timed'] and run.step == last_step - 1:
      raise KeyboardInterrupt

  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(time_budget.TimeBudgetCallback, 'on_step_end', interrupt)
    assert run_fit(icons, output) == 130
  moved = shutil.move(output, output.with_name('moved fit'))
  assert run_fit(icons, moved) == 0
  return moved


def test_fit_writes_an_rgba_model_and_a_report(fitted):
  model, text = official_bar.load(fitted), (fitted / 'report.txt').read_text()

  assert model.class_names == ['large', 'small']
  assert model.config.generator.bits == 6
  assert model.config.tokenizer.channels == 4
  assert model.config.generator.augmentation_width
  assert ' dB' in text and f"bar sample --model='{fitted}'" in text
  for name in 'samples', 'nearest', 'reconstructions':
    assert name in text and Image.open(fitted / f'{name}.png').width > 16
  [preview] = (fitted / 'previews').glob('samples-*.png')
  assert Image.open(preview).size == Image.open(fitted / 'samples.png').size


def test_repeated_fit_changes_no_file(fitted, icons):
  expected = simulation.read_files(fitted)

  assert run_fit(icons, fitted) == 0

  assert simulation.read_files(fitted) == expected


def test_interrupted_timed_fit_equals_its_plan_run_at_once(
  fitted, icons, tmp_path, monkeypatch, capsys
):
  monkeypatch.setattr(fit_report, 'write_report', lambda *_: None)
  shutil.copy(fitted / 'plan.json', tmp_path)
  (tmp_path / 'report.txt').touch()
  variable_count = count_live_variables()

  assert run_fit(icons, tmp_path) == 0

  assert count_live_variables() <= variable_count
  assert read_plan(tmp_path)['stages'] == read_plan(fitted)['stages']
  runs.assert_states_equal(runs.read_state(tmp_path), runs.read_state(fitted))
  lines = capsys.readouterr().err.splitlines()
  assert sum('2 classes' in line for line in lines) == 1


@pytest.mark.slow
def test_longer_fit_continues_and_keeps_edits(fitted, icons, tmp_path):
  run = shutil.copytree(fitted, tmp_path / 'run')
  card = run / 'model' / 'README.md'
  card.write_text(f'{card.read_text()}\nThe icons are under CC0.\n')

  assert run_fit(icons, run, '--minutes=0.5') == 0

  before, after = (official_bar.load(x).directory for x in (fitted, run))
  for old, new in zip(
    before.provenance.records, after.provenance.records, strict=True
  ):
    assert new.steps > old.steps
  tokenizer = official_bar.load(run / 'tokenizer').directory
  assert (
    before.get_tokenizer_fingerprint()
    != after.get_tokenizer_fingerprint()
    == tokenizer.get_tokenizer_fingerprint()
  )
  assert 'under CC0' in card.read_text()
  assert (run / 'report.txt').read_text() != (fitted / 'report.txt').read_text()


@pytest.mark.slow
def test_init_starts_both_stages_from_another_fit(fitted, images, tmp_path):
  # The first step of a warm-up has a learning rate of 0.
  settings = ['trainer.train_steps=25', 'trainer.early_stop_steps=1']

  model = official_bar.fit(images, tmp_path, init=fitted, settings=settings)

  assert model.class_names == sorted(fixtures.CLASS_NAMES)
  for part, name in [
    ('generator', 'head/logits/kernel'),
    ('tokenizer', 'decoder/to_patches/kernel'),
  ]:
    np.testing.assert_array_equal(
      model.directory.read(part, name),
      official_bar.load(fitted).directory.read(part, name),
    )


def test_background_gives_an_rgb_model(trainer, icons, tmp_path):
  assert run_fit(icons, tmp_path, '--background=black') == 0

  task = trainer.configs['tokenizer'].task
  assert task.model.channels == 3
  source = data.open_source(task.train_data.input_path)
  assert next(data.iterate_images(source, 16, 1))[0, 0, 0].tolist() == [0, 0, 0]


def test_captions_apply_to_the_generator_alone(trainer, icons, tmp_path):
  assert run_fit(icons, tmp_path, '--filename_captions') == 0

  tokenizer, generator = (x.task.train_data for x in trainer.configs.values())
  assert generator.captions and not tokenizer.captions
  assert data.open_source(generator.input_path, needs_captions=True).captions


@pytest.mark.parametrize('is_photograph', [True, False])
def test_fit_on_a_gpu_recommends_finetuning_for_photographs(
  trainer, tmp_path, monkeypatch, caplog, is_photograph
):
  monkeypatch.setattr(hardware, 'get_device', lambda: fixtures.H100)
  pixels = np.random.default_rng(0).integers(256, size=[4, 8, 8, 3], dtype='u1')
  if not is_photograph:
    pixels[:, :6] = 255
  images = pixels.repeat(16, 1).repeat(16, 2)
  if is_photograph:
    images = [Image.fromarray(x).resize((128, 128)) for x in pixels]

  official_bar.fit(list(images), tmp_path, settings=['trainer.train_steps=1'])

  assert ('bar finetune --model=bar_b' in caplog.text) == is_photograph


@pytest.mark.parametrize(
  ('argument', 'message'),
  [
    ('--minutes=nan', 'minutes is nan'),
    ('--image_size=30', 'multiple of 4'),
    ('task.model.widht=8', "'width'"),
    ('generator.task.model.bits=5', 'tokenizer.task.model.bits'),
    ('task.tokenizer=other', 'bar fit sets task.tokenizer'),
  ],
)
def test_invalid_argument_is_rejected_before_any_work(
  images, tmp_path, argument, message, capsys
):
  assert run_fit(images, tmp_path / 'new', argument) == 1

  assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def read_training_images(config):
  """Reads every image as the stage would, which fills the image cache."""
  task = task_factory.get_task(config.task)
  for source in task.train_source, task.validation_source:
    if source and not source.has_tokens:
      list(loader.iterate_labeled_images(source, 16, 64))


def encode_image_id(_, images):
  """Stands in for the encoder: an image's bits are its ID."""
  ids = np.array([layouts.identify_image(image) for image in images])
  bits = ids[:, None, None] >> np.arange(16)[:, None] & 1
  return bits.astype(np.uint8).repeat(6, 2)


@hypothesis.settings(max_examples=15)
@hypothesis.given(layouts.dataset_layouts(), st.booleans())
def test_every_token_row_has_its_own_image_and_label(
  simulate_training, model_path, tmp_path_factory, layout, is_fit
):
  spec = layout.write(tmp_path_factory.mktemp('data'))
  output = tmp_path_factory.mktemp('run')
  settings = ['trainer.train_steps=1', 'task.train_data.random_flip=false']

  with (
    simulate_training(writes_tokens=True) as trainer,
    pytest.MonkeyPatch.context() as patch,
  ):
    patch.setattr(official_bar.Model, 'encode', encode_image_id)
    trainer.on_start = read_training_images
    if is_fit:
      settings += simulation.TINY_FIT
      official_bar.fit(spec, output, image_size=16, settings=settings)
    else:
      options = {'drop_classes': True, 'check_tokenizer': False}
      official_bar.finetune(
        model_path, spec, output, settings=settings, **options
      )

  tokens = data.open_source(trainer.config.task.train_data.input_path)
  actual = {
    int(tokens.store.read(row)[0, :, 0] @ (1 << np.arange(16))): (
      tokens.class_names[label]
    )
    for row, label in zip(tokens.rows, tokens.labels, strict=True)
  }
  assert actual == layout.labels and len(tokens) == len(actual)
