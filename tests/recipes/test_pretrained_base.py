import shutil

import numpy as np
import pytest
from PIL import Image

import official_bar
from official_bar import BarError, data
from official_bar.cli.main import main
from official_bar.evaluation import pixel_similarity
from official_bar.recipes import fit_report, pretrained_base
from official_bar.utils import hardware


@pytest.fixture(scope='module')
def clothes():
  """uint8 [24, 28, 28, 3], of a kind that the base has not learned from."""
  return next(data.iterate_images(data.open_source('demo'), 28, 24, 24))


def list_initial_models(trainer):
  return [config.task.init_checkpoint for config in trainer.configs.values()]


def test_fit_starts_from_the_base(clothes, tmp_path, monkeypatch, caplog):
  monkeypatch.setattr(fit_report, 'write_report', lambda *_: None)
  images = {'a': clothes[:12], 'b': clothes[12:]}
  # The first step of a warm-up has a learning rate of 0.
  settings = ['trainer.train_steps=25', 'trainer.early_stop_steps=1']

  model = official_bar.fit(images, tmp_path, settings=settings)

  base = official_bar.load(pretrained_base.PATH).directory
  np.testing.assert_array_equal(
    model.directory.read('generator', 'head/logits/kernel'),
    base.read('generator', 'head/logits/kernel'),
  )
  reconstructions = model.decode(model.encode(clothes))
  assert pixel_similarity.compute_psnr(clothes, reconstructions) > 24
  assert model.config.tokenizer.deblocking > 0  # The untuned base has a grid.
  assert model.class_names == ['a', 'b'] and 'drops' not in caplog.text
  assert set(base.provenance.terms) < set(model.directory.provenance.terms)


@pytest.mark.parametrize(
  ('options', 'expected'),
  [
    ({}, True),
    ({'image_size': 32, 'settings': ['task.model.dropout=0.2']}, True),
    ({'settings': ['task.model.style_width=0']}, True),
    ({'settings': ['tokenizer.task.model.deblocking=0']}, True),
    ({'pretrained': False}, False),
    ({'image_size': 16}, False),
    ({'image_size': 64}, False),
    ({'settings': ['task.model.num_layers=2']}, False),
    ({'settings': ['tokenizer.task.model={bits: 8}']}, False),
  ],
)
def test_options_decide_whether_the_base_is_used(
  trainer, clothes, tmp_path, options, expected
):
  official_bar.fit(clothes, tmp_path, minutes=0.2, **options)

  assert [bool(x) for x in list_initial_models(trainer)] == [expected] * 2


def test_budget_for_a_larger_model_starts_from_random_weights(
  trainer, tmp_path, monkeypatch
):
  monkeypatch.setattr(hardware, 'measure_flops', lambda: 1e14)

  official_bar.fit('demo', tmp_path, minutes=0.2)

  assert list_initial_models(trainer) == ['', '']
  assert trainer.config.task.model.width > 80


def test_poorly_reconstructed_images_start_from_random_weights(
  trainer, clothes, tmp_path
):
  official_bar.fit(clothes // 10 + 100, tmp_path, minutes=0.2)

  assert list_initial_models(trainer) == ['', '']


def test_base_leaves_more_time_to_the_generator(trainer, clothes, tmp_path):
  for name, pretrained in {'base': True, 'random': False}.items():
    official_bar.fit(clothes, tmp_path / name, minutes=2, pretrained=pretrained)

  with_base, without_base = trainer.starts[:2], trainer.starts[2:]
  assert with_base[0][2] < without_base[0][2] * 0.7
  assert with_base[1][2] > without_base[1][2]


def test_moved_fit_continues_from_its_own_copy(trainer, clothes, tmp_path):
  trainer.interrupt_at = 'tokenizer', 3
  with pytest.raises(KeyboardInterrupt):
    official_bar.fit(clothes, tmp_path / 'first', minutes=1)
  moved = shutil.move(tmp_path / 'first', tmp_path / 'moved')

  official_bar.fit(clothes, moved, minutes=2)

  [path] = set(list_initial_models(trainer))
  assert path == str(moved / 'pretrained_base')
  assert official_bar.load(path).image_size == 28
  with pytest.raises(BarError, match='`pretrained` has changed'):
    official_bar.fit(clothes, moved, minutes=2, pretrained=False)


def test_many_epochs_lower_the_guidance_scale(trainer, clothes, tmp_path):
  scales = []
  for steps in 10, 100:
    settings = [f'trainer.train_steps={steps}']
    official_bar.fit(clothes, tmp_path / str(steps), settings=settings)
    scales.append(trainer.config.task.sampling.guidance_scale)

  assert scales[0] > scales[1] > 1


def test_fit_without_styles_gets_stronger_guidance(trainer, clothes, tmp_path):
  scales = []
  for width in 0, 8:
    settings = ['trainer.train_steps=10', f'task.model.style_width={width}']
    official_bar.fit(clothes, tmp_path / str(width), settings=settings)
    assert trainer.config.task.model.style_width == width
    scales.append(trainer.config.task.sampling.guidance_scale)

  assert scales[0] > scales[1]


@pytest.mark.parametrize(
  ('options', 'has_bit_noise', 'has_styles'),
  [
    ({}, True, True),
    ({'captions': 'filenames'}, True, False),
    ({'pretrained': False}, False, False),
  ],
)
def test_base_brings_bit_noise_and_styles(
  trainer, clothes, tmp_path, options, has_bit_noise, has_styles
):
  (images := tmp_path / 'data').mkdir()
  for index, image in enumerate(clothes):
    Image.fromarray(image).save(images / f'coat_{index}.png')

  official_bar.fit(images, tmp_path / 'run', minutes=0.2, **options)

  tokenizer, generator = (config.task for config in trainer.configs.values())
  assert bool(tokenizer.bit_noise) == has_bit_noise
  assert bool(generator.model.style_width) == has_styles


def test_command_has_the_option(trainer, tmp_path):
  arguments = '--data=demo', f'--output={tmp_path}', '--minutes=0.2'

  assert main(['fit', *arguments, '--no-pretrained']) == 0

  assert list_initial_models(trainer) == ['', '']


@pytest.mark.slow
def test_base_learns_captions_and_transparency_then_continues(
  clothes, tmp_path
):
  for index, image in enumerate(clothes):
    path = tmp_path / 'data' / f'{["red", "blue"][index % 2]}_{index}.png'
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(np.dstack([image, 255 * image.any(-1)]).astype('u1')).save(
      path
    )

  def fit(minutes):
    return official_bar.fit(
      path.parent, tmp_path / 'run', minutes=minutes, captions='filenames'
    )

  first_step, model = fit(0.1).directory.step, fit(0.5)

  assert model.directory.step > first_step
  assert 'Open Clip Art' in model.directory.provenance.terms[0]
  red, blue = model.sample(prompts=['red', 'blue'], indices=[0, 0])
  assert red.shape == (28, 28, 4) and not np.array_equal(red, blue)
