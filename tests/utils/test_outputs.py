import errno
import os
import shutil
import threading
from concurrent import futures
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from official_bar import BarError
from official_bar.utils import image_io, outputs

OUTPUT = Path('out')


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
  (tmp_path / 'cwd').mkdir()
  monkeypatch.chdir(tmp_path / 'cwd')


def list_tree():
  return sorted(map(str, Path().rglob('*')))


def write_file(path, text='user'):
  Path(path).parent.mkdir(parents=True, exist_ok=True)
  Path(path).write_text(text)


def write_output_directory(path=OUTPUT):
  with outputs.create_output(path, is_directory=True) as staged:
    for name in 'a', 'b', 'c/d':
      write_file(staged / name, 'job')


def write_images(names, overwrite=True, inputs=()):
  with image_io.create_image_directory(OUTPUT, overwrite, inputs) as save:
    for name in names:
      save(name, np.zeros((2, 2, 3), np.uint8))


@pytest.mark.parametrize('exists', [False, True])
def test_create_output_recovers_from_a_crash_at_any_rename(exists, monkeypatch):
  if exists:
    OUTPUT.mkdir()
  snapshots, replace = [], os.replace

  def snapshot_and_replace(*args):
    snapshots.append(shutil.copytree('.', f'../{len(snapshots)}'))
    return replace(*args)

  with monkeypatch.context() as patch:
    patch.setattr(os, 'replace', snapshot_and_replace)
    write_output_directory()
  expected = ['out', 'out/a', 'out/b', 'out/c', 'out/c/d']

  assert list_tree() == expected and snapshots
  for snapshot in snapshots:
    os.chdir(snapshot)
    try:
      write_output_directory()
    except BarError as error:
      assert 'already exists' in str(error)
    assert list_tree() == expected


def test_create_output_rejects_a_concurrent_job():
  with outputs.create_output(OUTPUT, is_directory=True) as staged:
    write_file(staged / 'first')
    for _ in range(2):
      with pytest.raises(BarError, match='Another job'):
        write_output_directory()
      OUTPUT.mkdir(exist_ok=True)

  assert list_tree() == ['out', 'out/first']


def test_create_output_keeps_a_file_that_appears_during_the_job():
  with (
    pytest.raises(BarError, match='already exists'),
    outputs.create_output(OUTPUT, is_directory=False) as staged,
  ):
    write_file(staged, 'job')
    write_file(OUTPUT)

  assert list_tree() == ['out'] and OUTPUT.read_text() == 'user'


@pytest.mark.parametrize('path', ['old.png', 'a/b/new.png'])
@pytest.mark.parametrize('error_type', [OSError, RuntimeError])
def test_create_output_changes_nothing_on_a_full_disk(path, error_type):
  write_file('old.png')

  with (
    pytest.raises(BarError, match=f'Cannot write {path}: No space'),
    outputs.create_output(
      Path(path), is_directory=False, overwrite=True
    ) as staged,
  ):
    write_file(staged, 'partial')
    raise error_type(errno.ENOSPC, os.strerror(errno.ENOSPC))

  assert list_tree() == ['old.png'] and Path('old.png').read_text() == 'user'


@pytest.mark.parametrize('name', ['.', '../link'])
def test_create_output_fills_an_existing_directory_in_place(name):
  Path('../link').symlink_to('cwd')
  write_file('.gitkeep')

  write_output_directory(Path(name))

  assert list_tree() == ['.gitkeep', 'a', 'b', 'c', 'c/d']


@pytest.mark.parametrize(
  ('path', 'is_directory', 'message'),
  [
    ('file', True, 'not a directory'),
    ('file/a.png', False, 'not a directory'),
    ('directory', False, 'not a file'),
    ('dangling_link', True, 'not a directory'),
    ('gs://bucket/a', True, 'local or mounted'),
  ],
)
def test_check_output_rejects_the_wrong_file_type(path, is_directory, message):
  write_file('file')
  os.mkdir('directory')
  os.symlink('moved', 'dangling_link')
  expected = list_tree()

  with pytest.raises(BarError, match=message):
    outputs.check_output(Path(path), is_directory=is_directory, overwrite=True)

  assert list_tree() == expected


@pytest.fixture
def inputs(monkeypatch):
  """A directory and a file, with links to them and out of them."""
  monkeypatch.setenv('HOME', os.getcwd())
  for path in 'model/weights', 'mask.png', 'other.png':
    write_file(path)
  os.symlink('model', 'model_link')
  os.symlink('mask.png', 'symbolic.png')
  os.link('mask.png', 'hard.png')
  os.symlink('../other.png', 'model/outward.png')
  return ['~/model_link/', './mask.png', None, 'hf://owner/name']


@pytest.mark.parametrize(
  'path',
  [
    'mask.png',
    'symbolic.png',
    'hard.png',
    'model/new.png',
    'model/a/b/new.png',
    'model/outward.png',
    'model_link/new.png',
    '~/model/new.png',
    'absent/../model/new.png',
    '../cwd/model/weights',
  ],
)
def test_check_output_rejects_any_spelling_of_a_path_in_an_input(path, inputs):
  expected = list_tree()

  with pytest.raises(BarError, match='is an input'):
    outputs.check_output(
      Path(path), is_directory=False, overwrite=True, inputs=inputs
    )

  assert list_tree() == expected


@pytest.mark.parametrize('path', ['model2/a', 'model/../a', 'model.png'])
def test_create_output_accepts_a_path_beside_an_input(path, inputs):
  with outputs.create_output(
    Path(path), is_directory=False, inputs=inputs
  ) as staged:
    write_file(staged, 'job')

  assert Path(path).read_text() == 'job'


def test_overwrite_replaces_only_the_images_of_the_earlier_output():
  write_images(['a.png', 'é猫.png'], overwrite=False)
  write_file('out/notes.txt')
  with pytest.raises(BarError, match='give --overwrite'):
    write_images(['c.png'], overwrite=False)
  with pytest.raises(BarError, match='is an input'):
    write_images(['c.png'], inputs=['out/a.png'])

  write_images(['c.png'])

  assert list_tree() == ['out', 'out/c.png', 'out/notes.txt']
  shutil.copy('out/c.png', 'out/renamed.png')
  with pytest.raises(BarError, match=r'renamed\.png'):
    write_images(['renamed.png'])


def test_resumable_directory_needs_a_marker_or_no_conflicting_file():
  write_file('out/notes.txt')
  for names in [], ['*.txt']:
    with (
      pytest.raises(BarError, match=r'mix with notes\.txt'),
      outputs.lock_resumable_directory(OUTPUT, 'a run', ['mark'], names=names),
    ):
      pass
  assert list_tree() == ['out', 'out/notes.txt']

  with outputs.lock_resumable_directory(OUTPUT, 'a run', ['mark'], names=['a']):
    write_file('out/mark')
  with outputs.lock_resumable_directory(OUTPUT, 'a run', ['mark']):
    write_file('out/more')


def test_get_or_create_cached_writes_once_for_concurrent_callers():
  calls, barrier = [], threading.Barrier(3)

  def write(staged):
    calls.append(staged)
    write_file(staged, 'job')

  def read_cached(_):
    barrier.wait(timeout=60)
    return outputs.get_or_create_cached(OUTPUT, write, Path.exists).read_text()

  with futures.ThreadPoolExecutor(3) as pool:
    assert list(pool.map(read_cached, range(3))) == ['job'] * 3
  assert len(calls) == 1 and list_tree() == ['out']


def test_detect_output_kind_recognizes_only_this_packages_directories():
  write_images(['a.png'])
  write_file('run/starts.jsonl')
  write_file('cache/token_cache.json')
  write_file('cats/logs/train-0.log')
  Image.new('RGB', (2, 2)).save('cats/a.png')

  names = 'out', 'run', 'cache', 'cats', 'absent'
  kinds = list(map(outputs.detect_output_kind, names))

  assert kinds == ['images', 'run', 'tokens', None, None]
