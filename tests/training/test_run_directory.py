"""Finished, moved and resumed runs, and what they must not overwrite."""

import json
import shutil
import weakref
from pathlib import Path

import pytest
import tensorflow as tf

import official_bar
from official_bar.tasks import base
from official_bar.utils.errors import BarError
from official_bar.weights import checkpoints
from tests import fixtures
from tests.training import linear_task, runs

BEST_SUBDIR = 'trainer.best_checkpoint_export_subdir'


@pytest.fixture
def linear_run(images, tmp_path):
  linear_task.train(tmp_path / 'run', images)
  return tmp_path / 'run'


@pytest.fixture
def run_copy(finished, tmp_path):
  return shutil.copytree(finished, tmp_path / 'copy')


def get_init_checkpoint(generator):
  return Path(generator[-1].partition('=')[2])


def repeat_run(run, generator, *arguments, **options):
  """Repeats the command of the `finished` fixture."""
  arguments = runs.EMA, 'trainer.checkpoint_interval=2', *arguments
  runs.train(run, *generator, *arguments, mode='train_and_eval', **options)


def test_finished_run_changes_no_file(generator, run_copy, images, tmp_path):
  expected = runs.snapshot_files(run_copy)
  moved_images = shutil.copytree(images, tmp_path / 'images')
  moved_start = shutil.copytree(get_init_checkpoint(generator), tmp_path / 'a')

  repeat_run(run_copy, generator)
  repeat_run(run_copy, generator, 'trainer.early_stop_steps=3')
  repeat_run(
    run_copy,
    generator,
    f'task.train_data.input_path={moved_images}/',
    f'task.init_checkpoint={moved_start}/../a/',
  )

  assert runs.snapshot_files(run_copy) == expected


def test_finished_run_rejects_other_init_weights(
  generator, run_copy, tmp_path, capsys
):
  other = fixtures.write_model(
    tmp_path / 'other', seed=1, num_layers=1, num_class_tokens=1
  )

  repeat_run(run_copy, generator, f'task.init_checkpoint={other}', status=1)

  assert 'init_checkpoint is another model' in capsys.readouterr().err


def test_moved_run_extends_from_its_params_and_keeps_edits(
  generator, run_copy, model_path, tmp_path
):
  """Its tokenizer is inside it, as in a fit, and its initial model is gone."""
  shutil.copytree(model_path, run_copy / 'tokenizer')
  params = run_copy / 'params.yaml'
  params.write_text(
    params.read_text().replace(str(model_path), str(run_copy / 'tokenizer'))
  )
  with (run_copy / 'model/README.md').open('a') as file:
    file.write('\nThe images are under CC BY 4.0.\n')
  config = run_copy / 'model/config.yaml'
  config.write_text(config.read_text().replace('sea lion', 'seal'))
  records = official_bar.load(run_copy).directory.provenance.records
  moved = run_copy.rename(tmp_path / 'moved')

  runs.train(
    moved, f'--config_file={moved}/params.yaml', 'trainer.train_steps=7'
  )

  model = official_bar.load(moved)
  assert 'seal' in model.class_names
  assert 'CC BY 4.0' in (moved / 'model/README.md').read_text()
  *parents, last = model.directory.provenance.records
  assert (parents, last.steps) == (records[:-1], 7)


def test_best_export_of_eval_job_records_its_step(generator, run_copy):
  runs.train(run_copy, *generator, f'{BEST_SUBDIR}=best', mode='eval')

  assert official_bar.load(run_copy / 'best').directory.step == 6


@pytest.mark.parametrize('lost', ['model', 'validation', 'last_output'])
def test_finished_run_rewrites_lost_outputs(images, linear_run, lost):
  metrics_path = linear_run / 'validation/metrics.jsonl'
  if lost == 'model':
    shutil.rmtree(linear_run / 'model')
  elif lost == 'validation':  # As a full disk would leave it.
    metrics_path.write_bytes(metrics_path.read_bytes()[:-9])
  else:  # As a kill between the checkpoint and the export would leave it.
    (linear_run / 'model/kernel.npy').unlink()
    (linear_run / '.unfinished').touch()

  assert not linear_task.train(linear_run, images).was_finished

  assert (linear_run / 'model/kernel.npy').exists()
  assert [x['step'] for x in checkpoints.read_evaluations(linear_run)] == [6]
  assert linear_task.train(linear_run, images).was_finished


@pytest.mark.parametrize(
  'subdir', ['../other', '/other', '.', 'logs', 'model/a', 'notes', 'link']
)
def test_best_export_cannot_overwrite_other_files(
  generator, run_copy, subdir, capsys
):
  (run_copy / 'notes').mkdir()
  (run_copy / 'notes/README.md').write_text('Notes.')
  (run_copy / 'link').symlink_to(get_init_checkpoint(generator))

  repeat_run(run_copy, generator, f'{BEST_SUBDIR}={subdir}', status=1)

  stderr = capsys.readouterr().err
  assert 'best_checkpoint_export_subdir' in stderr or 'is an input' in stderr


def test_model_dir_inside_data_is_rejected(images):
  with pytest.raises(BarError, match='is an input'):
    linear_task.train(images / 'run', images)

  assert not (images / 'run').exists()


def test_checkpoint_without_newer_config_fields_resumes(
  generator, run_copy, monkeypatch, capsys
):
  read_json = json.loads

  def drop_fields(text, **options):
    value = read_json(text, **options)
    if isinstance(value, dict) and 'facts' in value:
      del value['settings']['task']['model']['patch_size']
      del value['facts']['the tokenizer'], value['init_fingerprint']
    return value

  monkeypatch.setattr(json, 'loads', drop_fields)

  repeat_run(run_copy, generator)

  assert 'Changed since' not in capsys.readouterr().err


@pytest.mark.parametrize(
  'error',
  [
    tf.errors.ResourceExhaustedError(None, None, 'OOM'),
    tf.errors.UnavailableError(None, None, 'The file server is down.'),
  ],
)
def test_environment_error_does_not_mark_checkpoint_corrupt(
  run_copy, error, monkeypatch
):
  def raise_error(*_):
    raise error

  store = checkpoints.CheckpointStore(run_copy, 3)

  with pytest.raises(type(error)):
    store.read_newest(raise_error)
  monkeypatch.setattr(tf.train, 'load_checkpoint', raise_error)
  with pytest.raises(BarError, match='Cannot read'):
    store.read_newest(lambda checkpoint: checkpoint)

  assert store.list_steps() == [2, 4, 6]


def test_transient_read_error_is_retried(run_copy, monkeypatch):
  errors = [tf.errors.DataLossError(None, None, 'Unable to open table file')]
  load_checkpoint = tf.train.load_checkpoint

  def load_after_errors(prefix):
    if errors:
      raise errors.pop()
    return load_checkpoint(prefix)

  monkeypatch.setattr(tf.train, 'load_checkpoint', load_after_errors)
  store = checkpoints.CheckpointStore(run_copy, 3)

  assert store.read_newest(lambda checkpoint: checkpoint.step) == 6


@pytest.mark.parametrize(
  ('task_name', 'arguments', 'status'),
  [
    ('generator', ['trainer.preview_interval=6', 'task.remat=true'], 0),
    ('tokenizer', [], 0),
    (
      'tokenizer',
      [f'{BEST_SUBDIR}=a', 'trainer.best_checkpoint_eval_metric=x'],
      1,
    ),
  ],
)
def test_run_frees_model_and_optimizer(
  task_name, arguments, status, request, tmp_path, monkeypatch
):
  references, create_train_step = [], base.Task.create_train_step

  def create_and_track(task, model, **options):
    step = create_train_step(task, model, **options)
    # A graph can keep a variable's memory through its handle alone.
    variables = [*model.weights, *step.get_state().values()]
    copies = tf.distribute.get_strategy().experimental_local_results(variables)
    handles = [variable.handle for variable in tf.nest.flatten(copies)]
    references.extend(map(weakref.ref, [task, model, *handles]))
    return step

  monkeypatch.setattr(base.Task, 'create_train_step', create_and_track)
  arguments = *request.getfixturevalue(task_name), *arguments

  runs.train(tmp_path, *arguments, mode='train_and_eval', status=status)

  assert references and all(reference() is None for reference in references)


def test_checkpoint_replaced_while_reading_is_not_corrupt(run_copy, caplog):
  """As when `continuous_eval` reads beside a training job."""
  store = checkpoints.CheckpointStore(run_copy, 3)

  def read_step(checkpoint):
    for path in run_copy.glob('ckpt-6.*'):
      path.unlink()
    return checkpoints.CheckpointReader(checkpoint.prefix).step

  assert store.read_newest(read_step) == 4
  assert 'corrupt' not in caplog.text
