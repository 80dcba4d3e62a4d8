import multiprocessing
import threading
import tracemalloc

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import official_bar
from official_bar import BarError, data
from official_bar.evaluation import adm_npz
from official_bar.inference import model as model_lib
from official_bar.utils import outputs
from tests import fixtures


class StubModel(model_lib.Model):
  """Fills each image with its index and label, and records the calls."""

  image_size = 64  # So that the pixels far exceed any I/O buffer.

  def __init__(self, model, devices=1, fail_at=None, **options):
    super().__init__(model.directory, **options)
    self.devices, self.fail_at, self.calls = devices, fail_at, []

  def get_replicas(self):
    return [self] * self.devices

  def sample(self, labels, indices, **_):
    if len(self.calls) == self.fail_at:
      raise KeyboardInterrupt
    self.calls.append((threading.get_ident(), list(labels)))
    images = np.zeros((len(labels), 64, 64, 3), np.uint8)
    images[..., 0] = indices[:, None, None]
    images[..., 1] = np.reshape(labels, [-1, 1, 1])
    return images


def write_npz(model, path, count=10, **options):
  options = {'batch_size': 4, **options}
  adm_npz.write_samples(model, path, np.arange(count) % 3, **options)


def read_images(path, limit=None):
  source = adm_npz.Reader(path).select_images(limit)
  return np.concatenate(list(data.iterate_images(source, None, 7)))


def test_file_holds_the_samples_of_the_model(model, tmp_path):
  write_npz(model, tmp_path / 'a.npz', seed=3, temperature=1.5)
  labels = np.arange(10) % 3
  with np.load(tmp_path / 'a.npz') as file:
    np.testing.assert_array_equal(file['arr_1'], labels)
    np.testing.assert_array_equal(
      file['arr_0'], model.sample(labels, 3, temperature=1.5, batch_size=4)
    )
  assert adm_npz.Reader(tmp_path / 'a.npz').notes['sampling'] == {
    'seed': 3,
    'batch_size': 4,
    'guidance_scale': model.sampling.guidance_scale,
    'temperature': 1.5,
    'tokens_allocation': [1, 1, 2, 2],
  }
  assert [path.name for path in tmp_path.iterdir()] == ['a.npz']


@hypothesis.given(st.integers(1, 40), st.integers(1, 50), st.integers(1, 3))
def test_order_is_independent_of_batch_size_and_devices(
  model, tmp_path_factory, count, batch_size, devices
):
  path, stub = (
    tmp_path_factory.mktemp('a') / 'a.npz',
    StubModel(model, devices),
  )
  write_npz(stub, path, count, batch_size=batch_size)
  images = read_images(path)
  assert images[:, 0, 0, :2].tolist() == [[i, i % 3] for i in range(count)]
  threads, batches = zip(*stub.calls, strict=True)
  assert len(set(threads)) == min(devices, len(batches))
  assert sum(len(set(batch)) for batch in batches) <= len(batches) + 2


def test_memory_does_not_grow_with_the_images(model, tmp_path):
  tracemalloc.start()
  write_npz(StubModel(model), tmp_path / 'a.npz', 3000, batch_size=20)
  for _ in data.iterate_images(
    adm_npz.Reader(tmp_path / 'a.npz').source, None, 20
  ):
    pass
  peak = tracemalloc.get_traced_memory()[1]
  tracemalloc.stop()
  assert peak < (tmp_path / 'a.npz').stat().st_size / 4


def interrupt_sampling(model, path):
  with pytest.raises(KeyboardInterrupt):
    write_npz(StubModel(model, fail_at=2), path)
  assert not path.exists()


def test_resume_samples_only_the_remaining_images(model, tmp_path):
  write_npz(StubModel(model), tmp_path / 'uninterrupted.npz')
  interrupt_sampling(model, tmp_path / 'a.npz')
  with (tmp_path / 'a.npz.unfinished' / 'pixels').open('ab') as file:
    file.write(bytes(1000))  # A batch that a crash truncated.
  stub = StubModel(model)
  write_npz(stub, tmp_path / 'a.npz')
  assert len(stub.calls) == 1
  uninterrupted = (tmp_path / 'uninterrupted.npz').read_bytes()
  assert (tmp_path / 'a.npz').read_bytes() == uninterrupted


def sample_then_hang(model_directory, path, has_sampled):
  model, batches = official_bar.load(model_directory), iter(range(2))
  sample = model.sample

  def sample_twice(*args, **options):
    if next(batches, None) is None:
      has_sampled.set()
      threading.Event().wait()
    return sample(*args, **options)

  model.sample = sample_twice
  write_npz(model, path)


@pytest.mark.slow
def test_killed_process_resumes_to_the_same_file(model, tmp_path):
  context, path = multiprocessing.get_context('spawn'), tmp_path / 'a.npz'
  has_sampled = context.Event()
  process = context.Process(
    target=sample_then_hang, args=(model.directory.path, path, has_sampled)
  )
  process.start()
  try:
    assert has_sampled.wait(300)
  finally:
    process.kill()
    process.join()
  assert (tmp_path / 'a.npz.unfinished' / 'pixels').stat().st_size
  write_npz(model, path)
  write_npz(model, tmp_path / 'uninterrupted.npz')
  assert path.read_bytes() == (tmp_path / 'uninterrupted.npz').read_bytes()


@pytest.mark.parametrize(
  ('change', 'changed_key'),
  [
    ({'seed': 1}, 'seed'),
    ({'count': 11}, 'num_images'),
    ({'guidance_scale': 9, 'overwrite': True}, 'guidance_scale'),
    ({}, 'weights'),
  ],
)
def test_resume_rejects_changed_settings(model, tmp_path, change, changed_key):
  interrupt_sampling(model, tmp_path / 'a.npz')
  pixels = tmp_path / 'a.npz.unfinished' / 'pixels'
  before = pixels.read_bytes()
  if changed_key == 'weights':
    model = official_bar.load(fixtures.write_model(tmp_path / 'other', seed=1))
  with pytest.raises(BarError, match=f'had other {changed_key}'):
    write_npz(StubModel(model), tmp_path / 'a.npz', **change)
  assert pixels.read_bytes() == before


@pytest.mark.parametrize('was_int8', [False, True])
def test_resume_rejects_another_kv_cache(model, tmp_path, was_int8):
  first = StubModel(model, fail_at=1, int8_kv_cache=was_int8)
  with pytest.raises(KeyboardInterrupt):
    write_npz(first, tmp_path / 'a.npz')

  with pytest.raises(BarError, match='had other int8_kv_cache'):
    write_npz(StubModel(model, int8_kv_cache=not was_int8), tmp_path / 'a.npz')


def test_job_without_samples_leaves_no_files(model, tmp_path):
  with pytest.raises(KeyboardInterrupt):
    write_npz(StubModel(model, fail_at=0), tmp_path / 'a.npz')
  assert not list(tmp_path.iterdir())


def test_existing_or_locked_output_is_not_replaced(model, tmp_path):
  path = tmp_path / 'a.npz'
  path.write_text('mine')
  with pytest.raises(BarError, match='already exists'):
    write_npz(StubModel(model), path)
  with (
    outputs.lock_output(path, is_directory=False, overwrite=True),
    pytest.raises(BarError, match='Another job'),
  ):
    write_npz(StubModel(model), path, overwrite=True)
  assert path.read_text() == 'mine'
  write_npz(StubModel(model), path, overwrite=True)
  assert len(read_images(path)) == 10


@pytest.mark.parametrize('save', [np.savez, np.savez_compressed])
def test_numpy_files_are_read_in_order(images, tmp_path, save):
  save(tmp_path / 'a.npz', images, mu=np.zeros(4), sigma=np.eye(4))

  np.testing.assert_array_equal(read_images(tmp_path / 'a.npz'), images)


@pytest.mark.parametrize(
  'corrupt', [lambda x: x[:9000], lambda x: x[:9000] + bytes(9) + x[9009:]]
)
def test_corrupt_file_is_rejected(images, tmp_path, corrupt):
  path = tmp_path / 'a.npz'
  np.savez(path, images)
  path.write_bytes(corrupt(path.read_bytes()))
  with pytest.raises(BarError, match='corrupt'):
    read_images(path)


@pytest.mark.parametrize('has_labels', [True, False])
def test_subset_of_a_sorted_file_covers_its_classes(tmp_path, has_labels):
  labels = np.arange(400) // 100
  images = np.tile(labels.astype(np.uint8)[:, None, None, None], (1, 8, 8, 3))
  np.savez_compressed(tmp_path / 'a.npz', images, *[labels] * has_labels)

  counts = np.bincount(read_images(tmp_path / 'a.npz', 80)[:, 0, 0, 0])

  assert counts.sum() == 80
  assert min(counts) >= (20 if has_labels else 10) and len(counts) == 4
