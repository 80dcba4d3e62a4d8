"""Whether a command repeats, extends or contradicts the job in a directory."""

import json
import shutil

import pytest

import official_bar
from official_bar import BarError
from official_bar.utils import hardware
from tests import fixtures
from tests.recipes import simulation
from tests.training import runs

STEPS = 'trainer.train_steps=4'
RECIPES = 'fit', 'finetune', 'distill'


@pytest.fixture
def run_job(trainer, images, model_path, tmp_path, monkeypatch):
  """Runs a recipe on copies named `data` and `base`, into `run`."""
  monkeypatch.chdir(tmp_path)
  shutil.copytree(images, 'data')
  shutil.copytree(model_path, 'base')

  def run(recipe, *settings, model='base', data='data', output='run', **more):
    if recipe == 'fit':
      settings = [*simulation.TINY_FIT, *settings]
      official_bar.fit(data, output, settings=settings, **more)
    elif recipe == 'finetune':
      official_bar.finetune(
        model, data, output, check_tokenizer=False, settings=settings, **more
      )
    else:
      official_bar.distill(model, output, data=data, settings=settings, **more)

  return run


@pytest.mark.parametrize('recipe', RECIPES)
def test_finished_job_changes_no_file_under_any_path(run_job, tmp_path, recipe):
  run_job(recipe, STEPS, 'task.seed=42')
  shutil.move('base', 'moved base')
  shutil.move('data', 'moved data')
  shutil.move('run', 'moved run')
  expected = simulation.read_files(tmp_path)

  # The seed was the default, and the interval is no part of the job.
  run_job(
    recipe,
    STEPS,
    'trainer.summary_interval=7',
    model='./moved base/',
    data=tmp_path / 'moved data',
    output='moved run',
  )

  assert simulation.read_files(tmp_path) == expected


@pytest.mark.parametrize('recipe', RECIPES)
def test_another_job_is_rejected(run_job, tmp_path, recipe):
  flip = 'task.train_data.random_flip=false'
  run_job(recipe, STEPS, flip)
  expected = simulation.read_files(tmp_path / 'run')
  other_data = runs.write_images(tmp_path / 'other', count=8)
  renamed = runs.write_images(tmp_path / 'renamed', ['cat', 'dog', 'seal'])

  for settings, options, message in [
    ([flip], {}, 'trainer.train_steps=4, which is not set now'),
    ([STEPS], {}, 'random_flip=False, which is not set now'),
    ([STEPS, flip, 'task.seed=1'], {}, 'task.seed is 1, but .* with 42'),
    (['trainer.train_steps=3', flip], {}, 'train_steps is 3, but .* with 4'),
    ([STEPS, flip], {'data': other_data}, '`data` has changed'),
    ([STEPS, flip], {'data': renamed}, '`class names` has changed'),
    ([STEPS, flip, 'task.tokenizer=x'], {}, 'sets task.tokenizer'),
  ]:
    with pytest.raises(BarError, match=message):
      run_job(recipe, *settings, **options)
  with pytest.raises(BarError, match=f'is a run of bar {recipe}'):
    run_job(RECIPES[RECIPES.index(recipe) - 1], STEPS, flip)

  assert simulation.read_files(tmp_path / 'run') == expected


@pytest.mark.parametrize(
  ('recipe', 'options'),
  [('finetune', {}), ('distill', {}), ('fit', {'init': 'base'})],
)
def test_replaced_base_model_is_rejected(run_job, tmp_path, recipe, options):
  run_job(recipe, STEPS, **options)
  fixtures.write_model(tmp_path / 'base', seed=1)

  with pytest.raises(BarError, match=r'`(model|init)` has changed'):
    run_job(recipe, STEPS, **options)


@pytest.mark.parametrize(
  ('options', 'message'),
  [
    ({'minutes': 0.5}, 'minutes is 0.5, but it was planned with 1'),
    ({'image_size': 32}, 'image_size is 32, but it was planned with 16'),
    ({'init': 'base'}, '`init` has changed'),
  ],
)
def test_fit_rejects_changed_arguments_on_resume(run_job, options, message):
  run_job('fit', minutes=1)

  with pytest.raises(BarError, match=message):
    run_job('fit', **options)


@pytest.mark.parametrize('recipe', RECIPES)
def test_more_steps_extend_a_finished_job(run_job, trainer, recipe):
  run_job(recipe, STEPS)

  run_job(recipe, 'trainer.train_steps=10')

  assert trainer.starts[-1][:3] == ('generator', 4, 10)


def test_job_without_a_checkpoint_is_planned_again(run_job, trainer):
  def fail(config):
    raise BarError('Out of memory.')

  trainer.on_start = fail
  with pytest.raises(BarError):
    run_job('finetune', STEPS, 'task.train_data.global_batch_size=512')
  trainer.on_start = lambda config: None

  run_job('finetune', STEPS)

  assert trainer.config.task.train_data.global_batch_size == 32


def test_unfinished_job_takes_a_lower_learning_rate(run_job, trainer):
  lower = 'trainer.optimizer_config.learning_rate.base_rate=1e-5'
  trainer.interrupt_at = 'generator', 2
  with pytest.raises(KeyboardInterrupt):
    run_job('finetune', STEPS)

  run_job('finetune', STEPS, lower)

  assert trainer.config.trainer.optimizer_config.learning_rate.base_rate == 1e-5
  with pytest.raises(BarError, match='base_rate=1e-05, which is not set now'):
    run_job('finetune', STEPS)


def test_fit_extended_by_bar_train_gets_only_a_new_report(
  run_job, trainer, tmp_path
):
  run_job('fit', STEPS)
  (tmp_path / 'run' / 'ckpt-9.index').touch()
  fixtures.write_model(tmp_path / 'run' / 'model', seed=9)
  trainer.step = 9

  run_job('fit', STEPS)

  assert len(trainer.starts) == 2
  assert (tmp_path / 'run' / 'report.txt').read_text() == 'step 9'


def test_plan_with_train_steps_ignores_the_measured_speed(
  run_job, tmp_path, monkeypatch
):
  plans = []
  for name, flops in ('slow', 1e9), ('fast', 1e13):
    monkeypatch.setattr(hardware, 'measure_flops', lambda flops=flops: flops)
    run_job('fit', STEPS, output=name)
    plans.append(json.loads((tmp_path / name / 'plan.json').read_text()))

  assert plans[0]['stages'] == plans[1]['stages']


@pytest.mark.parametrize(
  ('recipe', 'output'),
  [('fit', 'data/run'), ('finetune', 'base/run'), ('distill', 'base')],
)
def test_output_in_an_input_is_rejected(run_job, tmp_path, recipe, output):
  expected = simulation.read_files(tmp_path)

  with pytest.raises(BarError, match='input'):
    run_job(recipe, STEPS, output=output)

  assert simulation.read_files(tmp_path) == expected
