import gc
import subprocess
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from official_bar import BarError, data
from official_bar.training import distribution
from tests.data import writers as w

PAIRS = w.make_examples(24)
RANDOM = data.Crop(w.IMAGE_SIZE, 12, random_crop=True, random_flip=True)


@pytest.fixture(scope='module')
def source(tmp_path_factory):
  return data.open_source(
    w.write_tar(tmp_path_factory.mktemp('one') / 'a.tar', PAIRS)
  )


def test_each_epoch_is_a_new_permutation(source):
  expected = w.read_all_examples(source)
  index = {image.tobytes(): i for i, image in enumerate(expected['image'])}
  actual = w.read_training_examples(source, 2, global_batch_size=36)
  order = np.array([index[image.tobytes()] for image in actual['image']])

  np.testing.assert_equal(actual['label'], expected['label'][order])
  np.testing.assert_equal(actual['position'], np.arange(72))
  epochs = order.reshape(3, 24).tolist()
  assert all(sorted(epoch) == list(range(24)) for epoch in epochs)
  assert epochs[0] != epochs[1] != epochs[2]
  assert (
    w.read_training_examples(source, 9, seed=2)['label'] != actual['label']
  ).any()


def test_example_depends_only_on_position(source):
  late_step = 10**12  # No earlier step is generated.
  expected = w.read_training_examples(source, 10, RANDOM, start_step=late_step)
  resumed = w.read_training_examples(
    source, 5, RANDOM, start_step=late_step + 5, num_workers=1
  )
  np.testing.assert_equal(resumed, {k: v[40:] for k, v in expected.items()})
  halves = w.read_training_examples(
    source, 20, RANDOM, start_step=2 * late_step, global_batch_size=4
  )
  np.testing.assert_equal(halves, expected)


def test_one_shard_feeds_two_workers_of_two_replicas(source):
  expected = w.read_training_examples(source, 3, RANDOM, start_step=2)
  for worker in range(2):
    context = tf.distribute.InputContext(2, worker, 4)
    actual = w.read_training_examples(
      source, 6, RANDOM, start_step=2, input_context=context
    )
    worker_indices = np.arange(24).reshape(3, 2, 4)[:, worker].ravel()
    np.testing.assert_equal(
      actual, {k: v[worker_indices] for k, v in expected.items()}
    )


def test_replicas_get_static_contiguous_slices(source):
  strategy = distribution.get_mirrored_strategy('CPU:0', 'CPU:1')
  dataset = strategy.distribute_datasets_from_function(
    lambda context: data.build_training_dataset(
      source,
      w.CROP,
      seed=0,
      global_batch_size=6,
      start_step=lambda: 1,
      input_context=context,
    )
  )
  batch = next(iter(dataset))
  np.testing.assert_equal(
    np.array(batch['position'].values), [[6, 7, 8], [9, 10, 11]]
  )
  spec = data.build_evaluation_dataset(
    source, w.CROP, batch_size=5
  ).element_spec
  assert spec['image'] == tf.TensorSpec([5, 8, 8, 3], tf.uint8)
  assert spec['weight'] == tf.TensorSpec([5], tf.float32)


def test_random_crops_and_flips_cover_all_offsets(tmp_path):
  ramp = np.tile(np.arange(11, dtype=np.uint8), (8, 1))
  w.write_file(tmp_path / 'a.png', w.encode_image(ramp))
  source = data.open_source(str(tmp_path))
  crop = data.Crop(8, random_crop=True, random_flip=True)
  first_pixels = w.read_training_examples(
    source, 1, crop, global_batch_size=400
  )['image'][:, 0, 0, 0]
  values, counts = np.unique(first_pixels, return_counts=True)
  assert values.tolist() == [0, 1, 2, 3, 7, 8, 9, 10]
  assert counts.min() > 25
  assert w.read_all_examples(source, crop)['image'][0, 0, 0, 0] == 2


def test_evaluation_counts_each_example_once(source):
  actual = [
    w.concatenate_batches(
      data.build_evaluation_dataset(
        source,
        w.CROP,
        batch_size=5,
        input_context=tf.distribute.InputContext(2, worker, 4),
      )
    )
    for worker in range(2)
  ]
  assert [len(part['label']) for part in actual] == [20, 20]
  positions = np.concatenate([p['position'][p['weight'] == 1] for p in actual])
  assert sorted(positions) == list(range(24))


def test_corrupt_image_is_logged_once_and_replaced(tmp_path, caplog):
  spec = w.write_class_directories(tmp_path, PAIRS)
  clean = w.read_training_examples(data.open_source(spec), 6)
  w.write_file(tmp_path / 'dog/0010.png', PAIRS[10][0][:60])

  actual = w.read_training_examples(data.open_source(spec), 6)

  assert caplog.text.count('dog/0010.png') == 1
  changed = np.flatnonzero((actual['image'] != clean['image']).any((1, 2, 3)))
  assert len(changed) == 2
  following = changed // 24 * 24 + (changed + 1) % 24
  for key in ('image', 'label'):
    np.testing.assert_equal(actual[key][changed], clean[key][following])
  assert 10 not in w.read_all_examples(spec)['position']
  assert sum(map(len, data.iterate_images(data.open_source(spec), 8, 5))) == 23


@pytest.mark.parametrize(('count', 'message'), [(24, 'Too many'), (1, 'Every')])
def test_too_many_corrupt_images_raise_one_line_error(tmp_path, count, message):
  source = data.open_source(
    w.write_class_directories(tmp_path / 'é\'"', [(b'no', 0)] * count)
  )
  batches = iter(
    data.build_training_dataset(source, w.CROP, seed=0, global_batch_size=8)
  )
  step = tf.function(lambda it: next(it)['label'], autograph=False)
  with (
    pytest.raises(BarError, match=f'^{message}') as error,
    data.reraise_input_errors(),
  ):
    step(batches)
  assert '\n' not in str(error.value)
  assert source.spec in str(error.value)


def test_unrelated_op_errors_are_not_replaced():
  with (
    pytest.raises(tf.errors.InvalidArgumentError),
    data.reraise_input_errors(),
  ):
    tf.reshape([1, 2], [3])


def test_image_limit_is_stratified(source):
  actual = np.concatenate(list(data.iterate_images(source, 8, 4, limit=6)))
  expected = w.read_all_examples(source)
  labels = dict(
    zip(map(bytes, expected['image']), expected['label'], strict=True)
  )
  assert [labels[bytes(image)] for image in actual] == [0, 0, 1, 1, 2, 2]
  native_batch = next(data.iterate_images(data.open_source('demo'), None, 3))
  assert native_batch.shape == (3, 28, 28, 3)


def test_process_exits_cleanly_while_prefetching(source):
  script = f"""
from official_bar import data
source = data.open_source({source.spec!r})
batches = iter(
  data.build_training_dataset(
    source, data.Crop(128), seed=0, global_batch_size=512
  )
)
next(batches)
"""
  result = subprocess.run(
    [sys.executable, '-c', script], capture_output=True, text=True, timeout=60
  )
  assert result.returncode == 0
  assert 'Traceback' not in result.stderr


def test_balance_repeats_rare_classes(tmp_path):
  for name, count in ('common', 36), ('rare', 4), ('single', 1):
    (tmp_path / name).mkdir()
    for i in range(count):
      Image.new('RGB', (8, 8), (i, count, 0)).save(tmp_path / name / f'{i}.png')

  source = data.open_source(str(tmp_path))
  labels = w.read_training_examples(source, 1, global_batch_size=52, balance=4)[
    'label'
  ]

  assert np.bincount(labels).tolist() == [36, 12, 4]


def test_random_shift_covers_all_offsets(tmp_path):
  pixels = np.zeros((8, 8, 3), np.uint8)
  pixels[4, 4] = 255
  Image.fromarray(pixels).save(tmp_path / 'dot.png')
  crop = data.Crop(8, random_shift=1)

  actual = w.read_training_examples(data.open_source(str(tmp_path)), 12, crop)[
    'image'
  ]

  offsets = {tuple(x[1:]) for x in np.argwhere(actual[..., 0])}
  assert offsets == {(y, x) for y in (3, 4, 5) for x in (3, 4, 5)}
  assert actual.sum() == 96 * pixels.sum()


def test_padding_keeps_whole_image(tmp_path):
  wide = np.zeros((4, 8, 3), np.uint8)
  wide[:, :2] = 200
  Image.fromarray(wide).save(tmp_path / 'wide.png')
  cropped, padded = (
    data.open_source(f'{tmp_path}{x}') for x in ('', '::square=pad')
  )

  [[image]] = data.iterate_images(padded, None, 1)

  np.testing.assert_array_equal(image[2:6], wide)
  assert (image[:2] == 255).all() and (image[6:] == 255).all()
  assert data.compute_content_hash(cropped) != data.compute_content_hash(padded)


def test_cached_images_are_identical_and_not_reread(source):
  crop = data.Crop(w.IMAGE_SIZE, random_flip=True, random_shift=1)
  expected = w.read_training_examples(source, 6, crop)

  with data.reuse_sources():
    w.read_all_examples(data.open_source(source.spec, needs_labels=False))
    reopened = data.open_source(source.spec)
    with mock.patch.object(reopened.store, 'read', side_effect=AssertionError):
      actual = w.read_training_examples(reopened, 6, crop)

  np.testing.assert_equal(actual, expected)
  assert not reopened.store.image_cache


def test_augmentation_label_describes_the_image(tmp_path):
  pixels = np.zeros((9, 9, 3), np.uint8)
  pixels[4, 4, 0] = pixels[4, 5, 1] = 255  # Green is to the right of red.
  source = data.open_source(w.write_files(tmp_path, {'dot.png': pixels}))
  crop = data.Crop(9, random_flip=True, random_shift=2)

  batch = w.read_training_examples(source, 1, crop, global_batch_size=400)

  red, green = (np.argwhere(batch['image'][..., c]) for c in range(2))
  is_flipped = green[:, 2] < red[:, 2]
  expected = np.column_stack([is_flipped, (red[:, [2, 1]] - 4) / 2])
  np.testing.assert_equal(batch['augmentation'], expected)
  assert len(np.unique(expected, axis=0)) == 50
  assert not w.read_all_examples(source, crop)['augmentation'].any()


def test_row_features_follow_their_examples(source):
  def get_features(indices):
    return {'feature': np.eye(3, dtype=np.float32)[source.labels[indices]]}

  training = w.read_training_examples(source, 4, row_features=get_features)
  evaluation = w.concatenate_batches(
    data.build_evaluation_dataset(
      source, w.CROP, batch_size=16, row_features=get_features
    )
  )

  np.testing.assert_equal(training['feature'].argmax(1), training['label'])
  np.testing.assert_equal(evaluation['feature'].argmax(1), evaluation['label'])
  np.testing.assert_equal(evaluation['feature'].sum(1), evaluation['weight'])


@pytest.mark.parametrize('is_distributed', [False, True])
def test_source_lives_exactly_as_long_as_its_iterator(source, is_distributed):
  def build_dataset(context=None):
    reopened = data.open_source(source.spec)
    references.append(weakref.ref(reopened.store))
    return data.build_training_dataset(
      reopened, w.CROP, seed=0, global_batch_size=8, input_context=context
    )

  references = []
  if is_distributed:
    strategy = distribution.get_mirrored_strategy('CPU:0', 'CPU:1')
    iterator = iter(strategy.distribute_datasets_from_function(build_dataset))
  else:
    iterator = iter(build_dataset())
  gc.collect()
  for _ in range(12):  # More than are prefetched.
    next(iterator)
  del iterator
  gc.collect()

  assert [reference() for reference in references] == [None]
