"""Images stored as arrays: NumPy, IDX, CIFAR, HDF5, Arrow, and in memory."""

import gzip
import io
import json
import os
import pickle
import struct

import h5py
import numpy as np
import pyarrow
import pytest
from PIL import Image

from official_bar import BarError, data
from official_bar.data import in_memory
from tests.data import writers as w

RGB = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
GRAY = RGB[:, :28, :28, 0]
GRAY_AS_RGB = GRAY[..., None].repeat(3, -1)
PLANAR = RGB.transpose(0, 3, 1, 2)
LABELS = np.arange(12) % 2
PETS = ['cat', 'dog']
NUMBERS = ['0', '1']
PET_LABELS = np.array(PETS)[LABELS]


def encode_npy(array):
  np.save(buffer := io.BytesIO(), array)
  return buffer.getvalue()


def encode_npz(*arrays, save=np.savez, **named_arrays):
  save(buffer := io.BytesIO(), *arrays, **named_arrays)
  return buffer.getvalue()


def encode_idx(array):
  header = struct.pack(f'>HBB{array.ndim}I', 0, 8, array.ndim, *array.shape)
  return header + array.astype(np.uint8).tobytes()


def encode_hdf5(arrays):
  with h5py.File(buffer := io.BytesIO(), 'w') as file:
    for name, array in arrays.items():
      file.create_dataset(name, data=array, compression='gzip')
  return buffer.getvalue()


def encode_arrow():
  features = {'label': {'names': PETS, '_type': 'ClassLabel'}}
  table = pyarrow.table(
    {
      'image': [{'bytes': w.encode_image(x), 'path': 'x.png'} for x in RGB],
      'label': LABELS,
    },
    metadata={'huggingface': json.dumps({'info': {'features': features}})},
  )
  with pyarrow.ipc.new_stream(buffer := io.BytesIO(), table.schema) as writer:
    writer.write_table(table, max_chunksize=5)
  return buffer.getvalue()


def make_cifar(protocol, rows=slice(None), name='data_batch_1'):
  batch = {
    b'data': PLANAR.reshape(12, -1)[rows],
    b'labels': LABELS[rows].tolist(),
    b'filenames': [b'a.png'] * len(LABELS[rows]),
  }
  metadata = {b'label_names': [b'cat', b'dog'], b'num_vis': 3072}
  return {
    name: pickle.dumps(batch, protocol),
    'batches.meta': pickle.dumps(metadata, protocol),
  }


def make_idx(split, rows=slice(None)):
  return {
    f'{split}-images-idx3-ubyte.gz': gzip.compress(encode_idx(GRAY[rows])),
    f'{split}-labels-idx1-ubyte.gz': gzip.compress(encode_idx(LABELS[rows])),
  }


def read_examples(source):
  """Returns the sorted (pixel bytes, class name) pairs of `source`."""
  pixels = np.concatenate(list(data.iterate_images(source, None, 16)))
  names = [source.class_names[label] for label in source.labels]
  return sorted(zip(map(bytes, pixels), names, strict=True))


def list_expected(pixels, class_names, rows=slice(None)):
  names = [class_names[label] for label in LABELS[rows]]
  return sorted(zip(map(bytes, pixels[rows].copy()), names, strict=True))


CIFAR_RECORDS = np.column_stack([LABELS, PLANAR.reshape(12, -1)]).astype('u1')
CIFAR_100 = {
  'train': pickle.dumps(
    {
      'data': PLANAR.reshape(12, -1),
      'fine_labels': [*range(12)],
      'coarse_labels': LABELS.tolist(),
    }
  ),
  'meta': pickle.dumps(
    {'fine_label_names': [*'abcdefghijkl'], 'coarse_label_names': PETS}
  ),
}
NPY_PAIR = {'x.npy': encode_npy(RGB), 'y.npy': encode_npy(LABELS)}
# The files, what follows their directory in the spec, the pixels, the classes.
DATASETS = {
  'ADM': ({'a.npz': encode_npz(RGB, LABELS)}, '/a.npz', RGB, NUMBERS),
  'compressed gray': (
    {
      'a.npz': encode_npz(
        images=GRAY, labels=PET_LABELS, save=np.savez_compressed
      )
    },
    '',
    GRAY_AS_RGB,
    PETS,
  ),
  'single channel, column of labels': (
    {'a.npz': encode_npz(x=GRAY[..., None], y=LABELS[:, None], classes=PETS)},
    '',
    GRAY_AS_RGB,
    PETS,
  ),
  'channels first, one-hot': (
    {'a.npz': encode_npz(X=PLANAR, Y=np.eye(2)[LABELS])},
    '',
    RGB,
    NUMBERS,
  ),
  'masks': (
    {'a.npz': encode_npz(images=RGB, masks=GRAY, labels=LABELS)},
    '',
    RGB,
    NUMBERS,
  ),
  'chosen arrays': (
    {'a.npz': encode_npz(lr=GRAY, hr=RGB, pet=PET_LABELS, age=LABELS)},
    '::image=hr::label=pet',
    RGB,
    PETS,
  ),
  'unit floats': ({'a.npz': encode_npz(RGB / 255, LABELS)}, '', RGB, NUMBERS),
  'signed floats': (
    {'a.npz': encode_npz(RGB / 127.5 - 1, LABELS)},
    '',
    RGB,
    NUMBERS,
  ),
  'int64': ({'a.npz': encode_npz(RGB.astype(int), LABELS)}, '', RGB, NUMBERS),
  'Fortran order': (
    {'a.npz': encode_npz(np.asfortranarray(RGB), LABELS)},
    '',
    RGB,
    NUMBERS,
  ),
  'npy pair': (NPY_PAIR | {'preview.png': RGB[0]}, '', RGB, NUMBERS),
  'npy file of a pair': (NPY_PAIR, '/x.npy', RGB, NUMBERS),
  'npz pair': (
    {'images.npz': encode_npz(RGB), 'labels.npz': encode_npz(LABELS)},
    '',
    RGB,
    NUMBERS,
  ),
  'HDF5 pair': (
    {
      'a_x.h5': encode_hdf5({'x': RGB}),
      'a_y.h5': encode_hdf5({'y': LABELS.reshape(12, 1, 1, 1)}),
    },
    '',
    RGB,
    NUMBERS,
  ),
  'npy chunks': (
    {
      f'{name}_{i}.npy': encode_npy(array[6 * i : 6 * i + 6][::step])
      for i, step in enumerate([1, -1])
      for name, array in [('images', RGB), ('labels', LABELS)]
    },
    '',
    RGB,
    NUMBERS,
  ),
  'flat file for each class': (
    {f'{PETS[i]}.npy': encode_npy(GRAY[i::2].reshape(6, -1)) for i in range(2)},
    '',
    GRAY_AS_RGB,
    PETS,
  ),
  'file for each image': (
    {f'{PET_LABELS[i]}/{i}.npy': encode_npy(GRAY[i] / 255) for i in range(12)},
    '',
    GRAY_AS_RGB,
    PETS,
  ),
  'npz for each image': (
    {f'{PET_LABELS[i]}/{i}.npz': encode_npz(RGB[i]) for i in range(12)},
    '',
    RGB,
    PETS,
  ),
  'IDX beside its extracted copy': (
    make_idx('train') | {'train-images-idx3-ubyte': encode_idx(GRAY)},
    '',
    GRAY_AS_RGB,
    NUMBERS,
  ),
  'IDX file': (
    make_idx('train') | make_idx('t10k', slice(4)),
    '/train-images-idx3-ubyte.gz',
    GRAY_AS_RGB,
    NUMBERS,
  ),
  'CIFAR, protocol 2': (make_cifar(2), '', RGB, PETS),
  'CIFAR, protocol 5': (make_cifar(5), '/data_batch_1', RGB, PETS),
  'CIFAR archive': (
    {'c.tar.gz': gzip.compress(w.encode_tar(make_cifar(3).items()))},
    '/c.tar.gz',
    RGB,
    PETS,
  ),
  'CIFAR binary': (
    {
      'data_batch_1.bin': CIFAR_RECORDS.tobytes(),
      'batches.meta.txt': 'cat\ndog\n\n',
    },
    '',
    RGB,
    PETS,
  ),
  'CIFAR-100, coarse': (CIFAR_100, '::label=coarse_labels', RGB, PETS),
  'HDF5': (
    {'a.h5': encode_hdf5({'images': RGB, 'labels': PET_LABELS.astype('S')})},
    '/a.h5',
    RGB,
    PETS,
  ),
  'HDF5 group for each class': (
    {'a.h5': encode_hdf5({f'{PET_LABELS[i]}/{i}': RGB[i] for i in range(12)})},
    '',
    RGB,
    PETS,
  ),
  'Arrow': (
    {
      'data-00000-of-00001.arrow': encode_arrow(),
      'cache-8fa3.arrow': encode_arrow(),
      'state.json': '{}',
    },
    '',
    RGB,
    PETS,
  ),
}


@pytest.mark.parametrize('name', DATASETS)
def test_array_files_give_their_images_and_classes(tmp_path, name):
  files, suffix, pixels, class_names = DATASETS[name]
  source = data.open_source(w.write_files(tmp_path / 'data', files) + suffix)
  assert read_examples(source) == list_expected(pixels, class_names)
  assert source.store.held_out is None


def test_cifar_100_uses_fine_labels_by_default(tmp_path):
  source = data.open_source(w.write_files(tmp_path / 'data', CIFAR_100))
  assert source.class_names == [*'abcdefghijkl']


TRAIN, TEST = slice(8), slice(8, 12)
KERAS_ARRAYS = {
  'x_train': GRAY[TRAIN],
  'y_train': LABELS[TRAIN],
  'x_test': GRAY[TEST],
  'y_test': LABELS[TEST],
}
SPLIT_DATASETS = {
  'npz': {'a.npz': encode_npz(**KERAS_ARRAYS)},
  'npy': {f'{key}.npy': encode_npy(x) for key, x in KERAS_ARRAYS.items()},
  'HDF5 groups': {
    'a.h5': encode_hdf5(
      {f'{key[2:]}/{key[0]}': x for key, x in KERAS_ARRAYS.items()}
    )
  },
  'IDX': make_idx('train', TRAIN) | make_idx('t10k', TEST),
  'CIFAR': make_cifar(3, TRAIN) | make_cifar(3, TEST, 'test_batch'),
}


@pytest.mark.parametrize('name', SPLIT_DATASETS)
def test_array_names_give_the_splits(tmp_path, name):
  spec = w.write_files(tmp_path / 'data', SPLIT_DATASETS[name])
  train, validation = data.open_splits(spec)
  expected = (RGB, PETS) if name == 'CIFAR' else (GRAY_AS_RGB, NUMBERS)
  assert read_examples(train) == list_expected(*expected, TRAIN)
  validation = validation.take(np.argsort(validation.rows))
  assert read_examples(validation) == list_expected(*expected, TEST)


@pytest.mark.parametrize(
  ('files', 'message'),
  [
    ({'a.npz': encode_npz(lr=GRAY, hr=RGB)}, 'Any of lr, hr could be'),
    ({'a.npz': encode_npz(RGB, LABELS[:5])}, 'one label for each image'),
    ({'a.npz': encode_npz(RGB, PET_LABELS.astype(object))}, 'pickled objects'),
    ({'a.npz': encode_npz(mu=LABELS)}, r'shape of images.*mu in a.npz'),
    ({'a.npy': encode_npy(RGB / 32 - 4)}, 'range from -4'),
    ({'a.npy': encode_npy(PLANAR[0])}, 'one RGB image or three gray'),
    ({'a.npy': encode_npy(RGB)[:-9]}, 'truncated'),
    ({'a.h5': b'text'}, 'HDF5'),
    (make_idx('digits-train') | make_idx('letters-train'), 'several data sets'),
  ],
)
def test_invalid_arrays_error_names_cause(tmp_path, files, message):
  with pytest.raises(BarError, match=message):
    data.open_source(w.write_files(tmp_path / 'data', files))


def test_pickle_that_calls_a_function_is_rejected_unexecuted(tmp_path):
  class MakesDirectory:
    def __reduce__(self):
      return os.mkdir, (str(tmp_path / 'made'),)

  files = {'data_batch_1': pickle.dumps({'data': MakesDirectory()})}
  with pytest.raises(BarError, match='only NumPy arrays are loaded'):
    data.open_source(w.write_files(tmp_path / 'data', files))
  assert not (tmp_path / 'made').exists()


def test_latents_beside_images_are_skipped(tmp_path):
  files = {f'{i}.png': RGB[i] for i in range(2)}
  files['latents.npy'] = encode_npy(np.zeros((99, 4, 8, 8), np.float32))
  assert len(data.open_source(w.write_files(tmp_path / 'data', files))) == 2


def open_materialized(images):
  return data.open_source(in_memory.materialize_source(images))


@pytest.mark.parametrize(
  'open_images', [in_memory.open_images, open_materialized]
)
@pytest.mark.parametrize(
  'images',
  [
    GRAY,
    GRAY[..., None],
    GRAY[:, None],
    list(GRAY[..., None]),
    [Image.fromarray(x) for x in GRAY],
  ],
  ids=range(5),
)
def test_gray_images_in_memory_are_read(open_images, images):
  source = open_images({'cat': images[::2], 'dog': images[1::2]})
  assert read_examples(source) == list_expected(GRAY_AS_RGB, PETS)


def test_class_names_in_memory_are_literal():
  source = open_materialized({'NaN': RGB[0], 'a|b': RGB[1]})
  assert read_examples(source) == list_expected(RGB, ['NaN', 'a|b'], slice(2))


@pytest.mark.parametrize(
  ('images', 'message'),
  [
    ({'cat': RGB, 'dog': []}, "class 'dog' is empty"),
    (['missing.png'], 'missing.png, which is not an existing file'),
    (RGB / 255, r'float64 array \[32, 32, 3\]'),
  ],
)
def test_invalid_images_in_memory_error_names_cause(images, message):
  with pytest.raises(BarError, match=message):
    in_memory.materialize_source(images)


def test_cache_of_images_in_memory_is_bounded(monkeypatch):
  monkeypatch.setattr(in_memory, '_MAX_CACHE_BYTES', RGB.nbytes)
  first, second = map(in_memory.materialize_source, [RGB, RGB[::-1]])
  assert not os.path.exists(first)
  assert len(data.open_source(second)) == 12
