import subprocess
import sys

import numpy as np
from PIL import Image

from official_bar import data
from official_bar.cli.main import main
from tests.data import writers as w

PAIRS = w.make_examples(45)


def test_inspect_prints_summary_without_tensorflow(tmp_path):
  w.write_class_directories(tmp_path / 'data/pets', PAIRS)
  w.write_file(tmp_path / 'data/notes.md', b'')
  script = """
import sys
from official_bar.cli.main import main
sys.exit(main(['inspect', 'data']) or 'tensorflow' in sys.modules)
"""
  stdout = subprocess.check_output(
    [sys.executable, '-c', script], cwd=tmp_path, text=True
  )
  assert stdout.splitlines() == [
    'data: class directories, inside pets/.',
    '  45 images in 3 classes: cat (15), dog (15), sea lion (15).',
    '  Splits: 43 for training, and 2 held out as a fixed slice.',
    '  Duplicates: 0.',
    '  Transparent images: 0.',
    '  Skipped files that are not images of a known kind (1): notes.md.',
  ]


def test_sheet_has_one_row_for_each_class(tmp_path):
  spec = w.write_class_directories(tmp_path / 'data', [PAIRS[0], PAIRS[-1]])
  command = ['inspect', spec, '--image_size=96']
  assert main([*command, f'--sheet={tmp_path}/sheet.png']) == 0

  sheet = np.asarray(Image.open(tmp_path / 'sheet.png'))
  crops = next(data.iterate_images(data.open_source(spec), 96, 2))
  np.testing.assert_equal([sheet[16:112, :96], sheet[-96:, :96]], crops)
  assert main([*command, f'--sheet={tmp_path}/sheet.png']) == 1
  assert main([*command, f'--sheet={spec}/cat/0000.png', '--overwrite']) == 1


def test_inspect_counts_duplicate_transparent_and_unreadable(tmp_path, capsys):
  files = {
    'cat/copy.png': PAIRS[0][0],
    'dog/copy.png': PAIRS[1][0],
    'dog/clear.png': np.full((4, 4, 4), 9, np.uint8),
    'dog/opaque.png': np.full((4, 4, 4), 255, np.uint8),
    'dog/empty.png': b'',
  }
  w.write_class_directories(tmp_path / 'data', PAIRS)
  spec = w.write_files(tmp_path / 'data', files)

  assert main(['inspect', spec]) == 0

  stdout = capsys.readouterr().out
  assert 'Duplicates: 2 (1 in another class), such as' in stdout
  assert 'Transparent images: 1.' in stdout
  assert f'Unreadable images: 1, such as {spec}/dog/empty.png' in stdout
  assert main(['inspect', spec, '--no-read_images']) == 0
  assert 'Duplicates' not in capsys.readouterr().out
