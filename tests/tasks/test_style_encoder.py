"""Style vectors in training."""

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import official_bar
from official_bar.export import adapter
from official_bar.modeling import random
from official_bar.tasks import style_encoder
from official_bar.weights import model_directory
from tests import fixtures
from tests.training import runs

MATRIX = 'backbone/input/conditioning/style'
BASIS = f'{MATRIX}_basis'
SHORT_RUN = [
  'task.train_data.global_batch_size=4',
  'trainer.preview_interval=null',
  'runtime.enable_xla=false',
]


def read_array(path, name):
  return model_directory.ModelDirectory(path).read('generator', name)


@hypothesis.given(st.integers(1, 12), st.integers(1, 8), st.integers(1, 6))
def test_basis_spans_the_principal_axes_at_any_rank(count, size, width):
  rng = np.random.default_rng([count, size])
  features = np.float32(rng.normal(size=[count, size]) * 0.6 ** np.arange(size))

  basis = style_encoder.compute_basis(features, width)

  centered = features - features.mean(0)
  values = np.linalg.svd(centered, compute_uv=False)[: min(width, count - 1)]
  values = values[values > 1e-3 * values[:1]]
  expected = np.pad(values / values.sum(), (0, width - len(values)))
  projections = centered @ basis
  np.testing.assert_allclose(
    projections.T @ projections / count, np.diag(expected), atol=5e-3
  )


def test_styles_identify_an_image_and_are_whitened_in_each_class():
  rng = np.random.default_rng(0)
  # The last of the three classes has no example.
  labels, model = (
    np.arange(4000) % 2,
    fixtures.make_tiny_generator(style_width=3),
  )
  templates = rng.random([2, 4, 16, 6]) < 0.5
  variants = rng.integers(4, size=4000)
  bits = np.uint8(
    templates[labels, variants] ^ (rng.random([4000, 16, 6]) < 0.05)
  )
  encoder = style_encoder.StyleEncoder(model, bits, labels, noise=0.3)
  encoder.initialize_basis()

  styles, other_styles, unseen_styles = (
    encoder.encode(
      bits, classes, random.make_keys(seed, tf.range(4000))
    ).numpy()
    for seed, classes in enumerate([labels, labels, 0 * labels + 2])
  )

  variance = style_encoder.STANDARD_DEVIATION**2
  for rows in styles[labels == 0], styles[labels == 1], unseen_styles:
    np.testing.assert_allclose(rows.mean(0), 0, atol=0.07)
    np.testing.assert_allclose(np.cov(rows.T) / variance, np.eye(3), atol=0.1)
  assert 0.5 < np.mean(styles * other_styles) / variance < 0.98


def test_run_with_styles_resumes_exactly_and_evaluates(generator, tmp_path):
  arguments = [*generator, 'task.model.style_width=4']
  straight, resumed = tmp_path / 'straight', tmp_path / 'resumed'
  runs.train(straight, *arguments, mode='train_and_eval')

  runs.train(resumed, *arguments, 'trainer.early_stop_steps=3')
  runs.train(resumed, *arguments)
  runs.train(resumed, *arguments, mode='eval')

  runs.assert_states_equal(runs.read_state(straight), runs.read_state(resumed))
  expected, actual = (runs.read_evaluations(x)[-1] for x in (straight, resumed))
  assert actual['loss'] == expected['loss']
  assert read_array(resumed, MATRIX).all() and read_array(resumed, BASIS).any()


def test_corrupt_images_are_reported(generator, tmp_path, capsys):
  images = runs.write_images(tmp_path / 'data', count=2)
  for path in images.glob('*/*.png'):
    path.write_bytes(path.read_bytes()[:200])
  arguments = 'task.model.style_width=4', f'task.train_data.input_path={images}'

  runs.train(tmp_path / 'run', *generator, *arguments, status=1)

  assert 'Too many examples are unusable' in capsys.readouterr().err


@pytest.mark.slow
def test_accumulation_replicas_and_xla_give_the_same_update(
  generator, tmp_path
):
  arguments = [*generator, 'task.model.style_width=4', 'trainer.train_steps=3']
  runs.train(tmp_path / 'plain', *arguments)

  process = runs.start_process(
    tmp_path / 'split',
    *arguments,
    'runtime.num_cpus=2',
    'runtime.enable_xla=true',
    'trainer.per_device_batch_size=2',
  )

  status, stderr = runs.wait_for_exit(process)
  assert status == 0, stderr
  expected, actual = (
    read_array(tmp_path / name, MATRIX) for name in ('plain', 'split')
  )
  np.testing.assert_allclose(actual, expected, atol=1e-4)
  assert np.abs(expected).mean() > 1e-3


def test_finetuning_keeps_the_basis_and_gives_an_adapter(tmp_path):
  base = fixtures.write_model(tmp_path / 'base', style_width=3, num_layers=1)

  tuned = official_bar.finetune(
    base,
    runs.write_images(tmp_path / 'data', ['fox']),
    tmp_path / 'run',
    steps=3,
    rank=2,
    check_tokenizer=False,
    settings=SHORT_RUN,
  )
  adapter.export_adapter(tmp_path / 'run', tmp_path / 'file')

  for name, is_equal in {BASIS: True, MATRIX: False}.items():
    arrays = read_array(base, name), tuned.directory.read('generator', name)
    assert np.array_equal(*arrays) == is_equal
  adapted = official_bar.load(base, adapters=tmp_path / 'file')
  np.testing.assert_array_equal(
    adapted.sample_bits(['fox', 'cat']), tuned.sample_bits(['fox', 'cat'])
  )


def test_student_of_an_unguided_teacher_starts_without_loss(tmp_path):
  base = fixtures.write_model(tmp_path / 'base', style_width=3, num_layers=1)
  config = model_directory.ModelDirectory(base).config
  model_directory.write_config(
    base, config.replace(sampling={'guidance_scale': 1.0 + 1e-6})
  )

  official_bar.distill(
    base,
    tmp_path / 'run',
    settings=[
      *SHORT_RUN,
      'task.num_samples=8',
      'trainer.train_steps=40',
      'trainer.early_stop_steps=1',  # Its learning rate is 0.
    ],
  )

  assert runs.read_evaluations(tmp_path / 'run')[-1]['loss'] < 1e-6
