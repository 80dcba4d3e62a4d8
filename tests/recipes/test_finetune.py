import subprocess
import sys

import numpy as np
import pytest
from official.core import task_factory

import official_bar
from official_bar.cli.main import main
from official_bar.configs import presets, settings
from official_bar.configs.parsing import schema
from official_bar.recipes import finetune
from official_bar.utils import hardware
from official_bar.weights import model_directory
from tests import fixtures
from tests.recipes import simulation
from tests.training import runs


def test_train_blocks_freezes_the_other_blocks(model_path, tmp_path):
  names = ['crème brûlée', '${x}']
  data, output = runs.write_images(tmp_path / 'data', names), tmp_path / 'tuned'
  command = [
    'finetune',
    f'--model={model_path}',
    f'--data={data}',
    f'--output={output}',
    '--train_blocks=1',
    '--drop_classes',
    '--no-check_tokenizer',
    'trainer.train_steps=8',
    'trainer.preview_interval=null',
    'trainer.validation_interval=null',
  ]

  assert main(command) == 0

  model, base_model = (
    official_bar.load(output),
    model_directory.ModelDirectory(model_path),
  )
  assert model.class_names == sorted(names)
  slots = [
    name for name in runs.read_state(output) if name.startswith('optimizers/')
  ]
  for block, is_trained in enumerate([False, True]):
    name = f'backbone/block_{block}/attention/qkv/kernel'
    old, new = (
      base_model.read('generator', name),
      model.directory.read('generator', name),
    )
    assert np.array_equal(old, new) != is_trained
    assert any(slot.endswith(name) for slot in slots) == is_trained


def test_cache_of_another_tokenizer_is_rejected(
  generator, images, tmp_path, capsys
):
  other, cache = (
    fixtures.write_model(tmp_path / 'other', seed=1),
    tmp_path / 'cache',
  )
  assert (
    main(
      ['tokenize', f'--model={other}', f'--data={images}', f'--output={cache}']
    )
    == 0
  )

  runs.train(
    tmp_path / 'run',
    *generator,
    f'task.train_data.input_path={cache}',
    status=1,
  )

  assert 'tokenizer' in capsys.readouterr().err.splitlines()[-1]


def test_token_cache_trains_like_the_images(
  generator, finished, images, model_path, tmp_path
):
  cache = tmp_path / 'cache'
  assert (
    main(
      [
        'tokenize',
        f'--model={model_path}',
        f'--data={images}',
        f'--output={cache}',
      ]
    )
    == 0
  )

  runs.train(
    tmp_path / 'run',
    *generator,
    runs.EMA,
    f'task.train_data.input_path={cache}',
  )

  runs.assert_states_equal(
    runs.read_state(tmp_path / 'run'), runs.read_state(finished)
  )


@pytest.mark.slow
def test_finetune_runs_on_several_devices(model_path, images, tmp_path):
  # In a new process, where TensorFlow has not initialized its devices.
  command = [sys.executable, '-m', 'official_bar', 'finetune', '--steps=1']
  command += [f'--model={model_path}', f'--data={images}']
  command += [f'--output={tmp_path / "tuned"}', 'trainer.preview_interval=null']
  command += ['runtime.num_cpus=2', 'runtime.enable_xla=false']
  command += ['--no-check_tokenizer']

  result = subprocess.run(command, capture_output=True, text=True, check=False)

  assert result.returncode == 0, result.stderr
  log = (tmp_path / 'tuned' / 'logs' / 'train-0.log').read_text()
  assert '32 = 2 devices' in log


def test_poor_reconstructions_stop_finetuning(
  model_path, images, tmp_path, capsys
):
  command = ['finetune', f'--model={model_path}', f'--data={images}']

  assert main([*command, f'--output={tmp_path / "tuned"}']) == 1

  error = capsys.readouterr().err.splitlines()[-1]
  assert 'of the luma' in error and f'bar fit --data={images}' in error
  assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
  ('memory', 'name', 'rank'),
  [(23e9, 'bar_l', 16), (80e9, 'bar_l', None)],
)
def test_lora_is_chosen_where_full_training_underuses_the_gpu(
  memory, name, rank
):
  values = {
    'task.model': schema.to_dict(presets.GENERATORS[name][0]),
    'task.init_checkpoint': name,
  }
  config = settings.resolve('bar_finetune', recipe=values)
  device = hardware.Device('GPU', memory, has_bfloat16=True)

  assert finetune.select_rank(config, device) == rank


def test_finetuned_student_learns_guided_logits(trainer, images, tmp_path):
  student = fixtures.write_model(tmp_path / 'student')
  values = {'distilled_guidance_scale': 4.0, 'sampling': {'guidance_scale': 1}}
  model_directory.write_config(
    student, schema.replace(model_directory.read_config(student), values)
  )
  official_bar.finetune(
    student, images, tmp_path / 'run', steps=1, check_tokenizer=False
  )
  task = task_factory.get_task(trainer.config.task)
  model = fixtures.randomize_weights(task.build_model())
  inputs = simulation.make_generator_inputs(labels=[1, 3])
  null = model(inputs | {'labels': np.int32([3, 3])})
  conditional = model(inputs)
  weights = np.linspace(1, 4, 17, dtype='f')[:-1, None, None]

  actual = task.example_losses(inputs, null + weights * (conditional - null))

  # The guided logits have the loss that the unguided ones would have had.
  expected = super(type(task), task).example_losses(inputs, conditional)
  np.testing.assert_allclose(actual.total, expected.total, rtol=1e-5)
  assert task.model_config.distilled_guidance_scale == 4
