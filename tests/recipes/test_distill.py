import numpy as np
import pytest
from official.core import task_factory

import official_bar
from official_bar import BarError
from official_bar.cli.main import main
from official_bar.configs import settings
from official_bar.recipes import distill
from official_bar.training import launch
from official_bar.weights import model_directory
from tests import fixtures
from tests.recipes import simulation
from tests.training import runs

OVERRIDES = ['runtime.enable_xla=false', 'trainer.preview_interval=null']


def make_task(teacher, *overrides):
  config = settings.resolve(
    'bar_distill',
    overrides=[f'task.init_checkpoint={teacher}', *OVERRIDES, *overrides],
    derive_defaults=launch.derive_model_defaults,
  )
  return task_factory.get_task(config.task)


def test_student_learns_from_the_teachers_samples(model_path, tmp_path):
  command = ['distill', f'--model={model_path}', f'--output={tmp_path}']
  command += [*OVERRIDES, 'task.num_samples=64', 'trainer.train_steps=40']

  assert main([*command, 'trainer.validation_interval=2']) == 0

  student, losses = official_bar.load(tmp_path), runs.read_evaluations(tmp_path)
  assert student.class_names == fixtures.CLASS_NAMES
  assert student.sampling.guidance_scale == 1
  assert student.sampling.tokens_allocation == [2, 4]
  assert student.config.distilled_guidance_scale == 3
  assert losses[-1]['loss'] < 0.8 * losses[0]['loss']
  assert student.directory.provenance.is_distilled


@pytest.mark.slow
def test_lora_student_on_data_resumes_exactly(model_path, tmp_path):
  options = {
    'data': runs.write_images(tmp_path / 'data', ['dog']),
    'rank': 2,
    'settings': [*OVERRIDES, 'trainer.train_steps=4'],
  }

  def interrupt(description, step, _):
    if (description, step) == ('Training', 2):
      raise TimeoutError

  with pytest.raises(TimeoutError):
    official_bar.distill(
      model_path, tmp_path / 'resumed', progress=interrupt, **options
    )
  for name in 'resumed', 'uninterrupted':
    student = official_bar.distill(model_path, tmp_path / name, **options)

  assert student.class_names == fixtures.CLASS_NAMES
  assert list((tmp_path / 'resumed' / 'own_samples').glob('*.npy'))
  runs.assert_states_equal(
    runs.read_state(tmp_path / 'resumed'),
    runs.read_state(tmp_path / 'uninterrupted'),
  )


def test_target_is_the_guided_distribution(model_path, images):
  task = make_task(
    model_path,
    f'task.train_data.input_path={images}',
    'runtime.mixed_precision_dtype=float32',
  )
  task.build_model()
  teacher = model_directory.ModelDirectory(model_path).load_generator()
  inputs = simulation.make_generator_inputs(labels=[1])
  conditional = teacher(inputs)
  null = teacher(inputs | {'labels': np.int32([3])})
  weights = np.linspace(1, 3, 17, dtype='f')[:-1, None, None]

  guided_loss, unguided_loss = (
    float(task.example_losses(inputs, logits).total[0])
    for logits in (null + weights * (conditional - null), conditional)
  )

  assert guided_loss == pytest.approx(0, abs=1e-6) and unguided_loss > 1e-4


@pytest.mark.parametrize(
  ('class_names', 'overrides', 'message'),
  [
    (['cat', 'cow'], [], 'teacher has no class cow'),
    (['cat'], ['task.replay=0'], 'data lacks: dog, sea lion'),
    (['cat'], ['task.train_data.captions=true'], 'teacher takes no prompts'),
    ([], ['task.num_samples=2'], 'each of the 3 classes'),
  ],
)
def test_unlearnable_request_is_rejected(
  model_path, tmp_path, class_names, overrides, message
):
  if class_names:
    data = runs.write_images(tmp_path, class_names)
    overrides = [*overrides, f'task.train_data.input_path={data}']

  with pytest.raises(BarError, match=message):
    make_task(model_path, *overrides).check_inputs()


def test_time_budget_must_cover_every_class(trainer, tmp_path, monkeypatch):
  teacher = fixtures.write_model(tmp_path / 'teacher')
  config = model_directory.read_config(teacher)
  model_directory.write_config(
    teacher,
    config.replace(
      class_names=[f'class {index}' for index in range(100)],
      generator={'num_classes': 100},
    ),
  )
  monkeypatch.setattr(distill, '_measure_sampling_rate', lambda *_: 1.0)

  with pytest.raises(BarError, match='needs --minutes=9'):
    official_bar.distill(teacher, tmp_path / 'run', minutes=5)
  trainer.seconds_per_step = 1000
  official_bar.distill(teacher, tmp_path / 'run', minutes=9)

  assert trainer.config.task.num_samples == 100
  assert trainer.step * 32 >= 100
