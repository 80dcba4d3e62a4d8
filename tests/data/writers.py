"""Writes the same few images in every format, and reads them back."""

import io
import json
import tarfile

import numpy as np
import tensorflow as tf
from PIL import Image

from official_bar import data

CLASS_NAMES = ['cat', 'dog', 'sea lion']
IMAGE_SIZE = 8
CROP = data.Crop(IMAGE_SIZE)


def encode_image(image, format='PNG', **options):
  if isinstance(image, np.ndarray):
    image = Image.fromarray(image)
  file = io.BytesIO()
  image.save(file, format, **options)
  return file.getvalue()


def make_examples(count=30, seed=0):
  """Returns (PNG, label) pairs of mixed sizes, sorted by label."""
  rng = np.random.default_rng(seed)
  shapes = [(*rng.integers(5, 40, 2), 3) for _ in range(count)]
  return [
    (
      encode_image(rng.integers(0, 256, shape, np.uint8)),
      i * len(CLASS_NAMES) // count,
    )
    for i, shape in enumerate(shapes)
  ]


def write_file(path, content):
  path.parent.mkdir(parents=True, exist_ok=True)
  path.write_bytes(content)
  return str(path)


def write_class_directories(path, pairs):
  for i, (png, label) in enumerate(pairs):
    write_file(path / CLASS_NAMES[label] / f'{i:04d}.png', png)
  return str(path)


def write_files(directory, contents):
  """Writes each string, bytes or pixel array of `contents` to its path."""
  for name, content in contents.items():
    if isinstance(content, np.ndarray):
      content = encode_image(content)
    is_text = isinstance(content, str)
    write_file(directory / name, content.encode() if is_text else content)
  return str(directory)


def encode_tar(members, format=tarfile.PAX_FORMAT):
  file = io.BytesIO()
  with tarfile.open(fileobj=file, mode='w', format=format) as archive:
    for name, content in members:
      info = tarfile.TarInfo(name)
      info.size, info.mtime = len(content), 0.5  # As WebDataset: a PAX header.
      archive.addfile(info, io.BytesIO(content))
  return file.getvalue()


def write_tar(path, pairs, suffix='png'):
  members = []
  for i, (png, label) in enumerate(pairs):
    members += [(f'{i:04d}.cls', b'%d' % label), (f'{i:04d}.{suffix}', png)]
  return write_file(path, encode_tar(members))


def write_tfrecord(path, pairs, first_label=1, names=CLASS_NAMES):
  path.parent.mkdir(parents=True, exist_ok=True)
  with tf.io.TFRecordWriter(str(path)) as writer:
    for png, label in pairs:
      example = tf.train.Example()
      feature = example.features.feature
      feature['image/encoded'].bytes_list.value.append(png)
      feature['image/class/label'].int64_list.value.append(label + first_label)
      if names:
        feature['image/class/synset'].bytes_list.value.append(
          names[label].encode()
        )
      writer.write(example.SerializeToString())
  return str(path)


def write_tfds(path, shard_size=16, **splits):
  """Writes with TFDS, but without a builder, which would use the network."""
  import tensorflow_datasets as tfds

  features = tfds.features.FeaturesDict(
    {
      'image': tfds.features.Image(),
      'label': tfds.features.ClassLabel(names=CLASS_NAMES),
    }
  )
  version = path / '1.0.0'
  version.mkdir(parents=True)
  identity = tfds.core.DatasetIdentity(
    'pets', tfds.core.Version('1.0.0'), str(version), 'pets'
  )
  info = tfds.core.DatasetInfo(builder=identity, features=features)
  writer = tfds.core.SequentialWriter(info, max_examples_per_shard=shard_size)
  writer.initialize_splits(list(splits))
  writer.add_examples(
    {
      split: [{'image': io.BytesIO(png), 'label': n} for png, n in pairs]
      for split, pairs in splits.items()
    }
  )
  writer.close_all()
  return str(path)


def encode_tokens(images):
  """A fake tokenizer: 64 cells of 3 bits, which a flip changes."""
  return (images > 127).reshape(len(images), -1, 3).astype(np.uint8)


def write_npz_tree(path, images, labels):
  for i, (image, label) in enumerate(zip(images, labels, strict=True)):
    plain, flipped = encode_tokens(np.stack([image, image[:, ::-1]])).astype(
      bool
    )
    file = io.BytesIO()
    np.savez_compressed(file, tokens=plain.ravel(), tokens_flip=flipped.ravel())
    write_file(
      path / 'train' / CLASS_NAMES[label] / f'{i:04d}.npz', file.getvalue()
    )
  write_file(path / 'pretokenization_debug.png', encode_image(images[0]))
  write_file(path / 'metadata.json', json.dumps({'token_size': 3}).encode())
  return str(path)


def write_cache(spec, path, needs_captions=False, **changes):
  options = {
    'encode': encode_tokens,
    'image_size': IMAGE_SIZE,
    'fingerprint': 'one',
    'batch_size': 8,
  }
  source = data.open_source(spec, 'train', needs_captions=needs_captions)
  data.write_token_cache(source, path, **options | changes)
  return str(path)


def concatenate_batches(dataset):
  with data.reraise_input_errors():
    batches = list(dataset.as_numpy_iterator())
  return {key: np.concatenate([b[key] for b in batches]) for key in batches[0]}


def read_all_examples(source, crop=CROP):
  """Returns the valid examples of a `Source` or of a source spec."""
  if isinstance(source, str):
    source = data.open_source(source)
  examples = concatenate_batches(
    data.build_evaluation_dataset(source, crop, batch_size=16)
  )
  return {key: value[examples['weight'] > 0] for key, value in examples.items()}


def read_training_examples(source, steps, crop=CROP, start_step=0, **options):
  options = {'seed': 1, 'global_batch_size': 8} | options
  options['start_step'] = lambda: start_step
  return concatenate_batches(
    data.build_training_dataset(source, crop, **options).take(steps)
  )
