import pytest

from tests.training import runs


@pytest.fixture(scope='session')
def images(tmp_path_factory):
  return runs.write_images(tmp_path_factory.mktemp('images'))


@pytest.fixture(scope='session')
def generator(images, model_path):
  """The arguments of a tiny generator run, from randomized weights."""
  from tests import fixtures

  start = fixtures.write_model(
    images.with_name('start'), num_layers=1, num_class_tokens=1
  )
  return [
    *runs.get_generator_arguments(images, model_path),
    f'task.init_checkpoint={start}',
  ]


@pytest.fixture(scope='session')
def tokenizer(images):
  return runs.get_tokenizer_arguments(images)


@pytest.fixture(scope='session')
def finished(generator, tmp_path_factory):
  """An uninterrupted run of 6 steps with EMA, saved at every second step."""
  return runs.train(
    tmp_path_factory.mktemp('finished'),
    *generator,
    runs.EMA,
    'trainer.checkpoint_interval=2',
    mode='train_and_eval',
  )
