"""Matching, initializing and replaying the classes of a base model."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from official.core import task_factory

import official_bar
from official_bar import BarError
from official_bar.configs import models
from official_bar.modeling import generator
from official_bar.tasks import base, generated_samples, replay, warm_start
from official_bar.weights import model_directory, variable_io
from tests import fixtures
from tests.recipes import simulation
from tests.training import runs

NUMBERS = ['0', '1', '2']


@pytest.fixture(scope='module')
def base_model(model_path):
  return model_directory.ModelDirectory(model_path)


def make_source(base_model, class_names, class_count=3):
  """Returns one example of each class. `class_names` may be None."""
  source = generated_samples.build_source(
    base_model, np.zeros([class_count, 16, 6], 'u1'), np.arange(class_count)
  )
  store = dataclasses.replace(source.store, class_names=class_names)
  return source.from_store('data', store)


@pytest.mark.parametrize('count', [1, 1500])
def test_any_class_count_keeps_the_null_class(base_model, count):
  names = ['dog', *map(str, range(count - 1))]
  model = generator.Generator(fixtures.make_generator_config(num_classes=count))

  warm_start.load_generator_weights(model, names, base_model)

  old = base_model.read('generator', 'backbone/input/classes')
  new = model.backbone.classes
  np.testing.assert_array_equal(new[-1], old[-1])
  np.testing.assert_array_equal(new[0], old[fixtures.CLASS_NAMES.index('dog')])
  assert len(np.unique(new, axis=0)) == count + 1
  np.testing.assert_array_equal(
    model.head.logits.kernel, base_model.read('generator', 'head/logits/kernel')
  )


@pytest.mark.parametrize(
  ('old', 'new', 'rows', 'dropped'),
  [
    (['cat', 'Sea lion', 'dog'], ['sea_lion', 'x'], [1, -1], 'cat, dog'),
    (['cat', 'dog'], ['0', '1'], [0, 1], None),
    (['0', '2', '1'], ['0', '1', '2'], [0, 2, 1], None),
    (['a', 'A'], ['A', 'a', 'b'], [1, 0, -1], None),
    (['x'] * 1000, [f'n{i:08d}' for i in range(1000)], range(1000), None),
  ],
)
def test_class_embeddings_follow_their_names(
  tmp_path, caplog, old, new, rows, dropped
):
  before = fixtures.make_tiny_generator(num_classes=len(old))
  model_directory.write_weights(
    tmp_path, 'generator', variable_io.get_variable_arrays(before)
  )
  model_directory.write_config(
    tmp_path, models.Model(class_names=old, generator=before.config)
  )
  config = fixtures.make_generator_config(num_classes=len(new))
  after = generator.Generator(config)

  warm_start.load_generator_weights(
    after, new, model_directory.ModelDirectory(tmp_path)
  )

  embeddings = [x.backbone.classes.numpy()[:-1] for x in (after, before)]
  is_equal = (embeddings[0][:, None] == embeddings[1]).all(-1)
  actual_rows = np.where(is_equal.any(1), is_equal.argmax(1), -1)
  assert actual_rows.tolist() == list(rows)
  assert f': {dropped}.' in caplog.text if dropped else not caplog.text


@pytest.mark.parametrize(
  ('class_names', 'mode', 'labels'),
  [
    (NUMBERS, 'auto', [3, 4, 5]),
    (NUMBERS, 'index', [0, 1, 2]),
    (None, 'name', [3, 4, 5]),
    (None, 'index', [0, 1, 2]),
  ],
)
def test_numbered_classes_replace_named_ones_only_on_request(
  base_model, class_names, mode, labels
):
  source = make_source(base_model, class_names)

  actual = warm_start.match_classes(fixtures.CLASS_NAMES, source, mode)

  assert actual == (fixtures.CLASS_NAMES + NUMBERS * (3 in labels), labels)


def test_labels_without_names_are_ambiguous(base_model):
  source = make_source(base_model, None)

  with pytest.raises(BarError, match=r'match_classes=index .*classes=name'):
    warm_start.match_classes(fixtures.CLASS_NAMES, source)


def test_listed_class_without_examples_is_missing():
  missing = replay.find_missing_classes(3, np.array([1, 1, 3]), [2, 1, 0, 3])

  assert missing.tolist() == [0, 2]


def test_too_few_steps_to_replay_every_class_are_rejected(
  trainer, model_path, tmp_path
):
  official_bar.finetune(
    model_path,
    runs.write_images(tmp_path / 'data', ['fox']),
    tmp_path / 'run',
    steps=2,
    check_tokenizer=False,
    settings=['task.train_data.global_batch_size=2'],
  )

  with pytest.raises(BarError, match=r'lacks 3 classes.* at least 3 steps'):
    replay.build_replay(task_factory.get_task(trainer.config.task))


def test_replay_takes_its_fraction_and_every_class_in_turn(base_model):
  def make_bits(labels):
    return np.tile(np.uint8(labels)[:, None, None], [1, 4, 2])

  labels = np.arange(3, dtype='i')
  config = fixtures.make_generator_config(style_width=1, augmentation_width=1)
  styles = np.float32(labels)[:, None]
  samples = replay.Replay(
    base_model, config, make_bits(labels), labels, styles, 0.25
  )
  batch = {
    'label': np.full(24, 3, 'i'),
    'position': np.arange(24),
    'conditioning': np.full([24, 2], 3, 'f'),
  }

  mixed = samples.mix_batch(batch | {'bits': make_bits(batch['label'])})

  assert np.bincount(mixed['label']).tolist() == [2, 2, 2, 18]
  np.testing.assert_array_equal(mixed['bits'], make_bits(mixed['label']))
  np.testing.assert_array_equal(mixed['is_replayed'], mixed['label'] < 3)
  styles, augmentations = mixed['conditioning'].numpy().T
  np.testing.assert_array_equal(styles, mixed['label'])
  np.testing.assert_array_equal(augmentations == 0, mixed['is_replayed'])


def test_finetuning_weights_all_classes_equally_in_the_null_class(
  trainer, model_path, tmp_path, monkeypatch
):
  images = runs.write_images(tmp_path / 'data', ['fox'])
  official_bar.finetune(
    model_path, images, tmp_path / 'run', check_tokenizer=False
  )
  monkeypatch.setattr(
    generated_samples,
    'generate_cached_samples',
    lambda _, labels, *__, **___: np.zeros([len(labels), 16, 6], np.uint8),
  )
  task = task_factory.get_task(trainer.config.task)
  batch = task.replay.mix_batch(
    {
      'label': np.full(12, 3, 'i'),
      'position': np.arange(12),
      'bits': np.zeros([12, 16, 6], np.uint8),
    }
  )

  rates = task.get_label_dropout(batch)

  # Each of the three replayed classes has two examples, and the new class six.
  np.testing.assert_allclose(
    np.bincount(batch['label'], rates), [0.2] * 4, 1e-6
  )


def test_replay_loss_is_zero_only_at_the_base_logits(base_model):
  arrays = np.zeros([1, 16, 6]), np.zeros(1), np.zeros([1, 0])
  samples = replay.Replay(base_model, base_model.generator_config, *arrays, 0.5)
  samples.load_teacher('float32')
  # The tuned model has a fourth class, so its null label is 4.
  inputs = simulation.make_generator_inputs(labels=[1, 4, 1, 3])
  logits = base_model.load_generator()(inputs | {'labels': [1, 3, 2, 3]})
  is_replayed = tf.constant([True, True, True, False])

  losses = samples.replace_losses(
    base.mean(tf.fill([4], 7.0)), inputs, logits, is_replayed
  ).total.numpy()

  assert losses[:2] == pytest.approx(0, abs=1e-7)
  assert losses[2] > 1e-5 and losses[3] == 7
