import os

import pytest

from official_bar.utils import files


@pytest.fixture
def cache(tmp_path):
  """Entries of 10 bytes, from `a`, the oldest, to `d`. `b` is a directory."""
  (tmp_path / 'b').mkdir()
  for name in '.lock', 'a', 'b/nested', 'c', 'd':
    (tmp_path / name).write_bytes(bytes(10))
  for age, name in enumerate(['.lock', 'a', 'b', 'c', 'd']):
    os.utime(tmp_path / name, (age, age))
  return tmp_path


@pytest.mark.parametrize(
  ('limits', 'in_use', 'expected'),
  [
    ({}, None, 'abcd'),
    ({'max_count': 2}, None, 'cd'),
    ({'max_bytes': 30}, None, 'bcd'),
    ({'max_bytes': 29}, None, 'cd'),
    ({'max_bytes': 1}, None, 'd'),
    ({'max_count': 2}, 'a', 'ad'),
    ({'max_bytes': 1}, 'b', 'b'),
  ],
)
def test_evict_oldest_keeps_the_newest_entries(cache, limits, in_use, expected):
  files.evict_oldest(cache, **limits, in_use=in_use and cache / in_use)

  assert sorted(os.listdir(cache)) == ['.lock', *expected]


def test_evict_oldest_does_not_follow_links(cache, tmp_path_factory):
  outside = tmp_path_factory.mktemp('outside')
  (outside / 'file').touch()
  (cache / 'link').symlink_to(outside)

  files.evict_oldest(cache, max_count=1, in_use=cache / 'a')

  assert sorted(os.listdir(cache)) == ['.lock', 'a']
  assert (outside / 'file').exists()


def test_is_ignored_name_matches_hidden_and_system_files():
  names = ['.DS_Store', '__MACOSX', 'Thumbs.db', 'thumbs', 'a.png']

  assert list(filter(files.is_ignored_name, names)) == names[:3]
