import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import official_bar
from official_bar.cli import options
from official_bar.cli.main import main
from official_bar.configs.parsing import schema
from official_bar.weights import model_directory
from tests import fixtures

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _enter_empty_directory(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)


def run_python(*arguments):
  return subprocess.run(
    [sys.executable, *arguments], capture_output=True, text=True
  )


def test_help_needs_no_tensorflow():
  result = run_python(
    '-c',
    "import sys; sys.modules['tensorflow'] = None\n"
    'from official_bar.cli.main import main\n'
    "main(['--help']), main(['sample', '--help'])",
  )

  assert result.returncode == 0
  assert 'finetune' in result.stdout and '--num_images' in result.stdout


def test_train_script_names_the_missing_data():
  result = run_python(
    ROOT / 'train.py', '--experiment=bar_l', '--mode=train_and_eval'
  )

  assert result.returncode == 1 and not list(Path().iterdir())
  [line] = result.stderr.splitlines()
  assert 'task.train_data.input_path' in line


def test_every_output_holds_the_same_images(model_path):
  command = 'sample', f'--model={model_path}', '--num_images=5', '--seed=2'

  result = run_python('-m', 'official_bar', *command, '--output=images')
  assert main([*command, '--output=a.npz', '--batch_size=2']) == 0
  assert main([*command, '--output=grid.png']) == 0

  [line] = result.stderr.splitlines()
  assert result.returncode == 0 and line.startswith('Sampling in batches of 5')
  expected = official_bar.load(model_path).sample([0, 1, 2, 0, 1], seed=2)
  files = sorted(Path('images').iterdir())
  assert files[2].name == '000002_sea_lion.png'
  for images in [Image.open(file) for file in files], np.load('a.npz')['arr_0']:
    np.testing.assert_allclose(np.int32(images), expected, rtol=0, atol=1)
  assert Image.open('grid.png').width > 5 * 16


def test_class_names_stay_inside_the_output(tmp_path):
  path = fixtures.write_model(tmp_path / 'model')
  names = {'class_names': ['../up', '$(x) é', 'a/b']}
  model_directory.write_config(
    path, schema.replace(model_directory.ModelDirectory(path).config, names)
  )

  assert main(['sample', '--model=model', '--output=out']) == 0

  written = sorted(str(file) for file in Path().rglob('*.png'))
  assert written == [
    'out/000000__up.png',
    'out/000001__x_é.png',
    'out/000002_a_b.png',
  ]


def test_classes_are_chosen_by_any_name(tmp_path):
  path = fixtures.write_model(tmp_path / 'model')
  names = {'class_names': ['2', 'Coat, long', '[cafe\u0301]']}
  model_directory.write_config(
    path, schema.replace(model_directory.ModelDirectory(path).config, names)
  )
  texts = ['[café]', '2,coat,long,1', '[Coat, long, 0]']

  model = official_bar.load(path)
  labels = model.parse_labels(options.split_class_arguments(model, texts))

  assert labels.tolist() == [2, 0, 1, 1, 1, 0]


def test_mistyped_option_suggests_the_nearest(capsys):
  with pytest.raises(SystemExit):
    main(['sample', '--model=a', '--output=b', '--num-images=2'])
  assert "Did you mean '--num_images'" in capsys.readouterr().err


def test_finetune_leaves_another_run_unchanged(model_path, capsys):
  shutil.copytree(ROOT / 'tests/stored/v1/run', 'run')
  before = sorted(Path().rglob('*'))

  status = main(
    ['finetune', f'--model={model_path}', '--data=demo', '--output=run']
  )

  assert status == 1 and 'holds a run' in capsys.readouterr().err
  assert sorted(Path().rglob('*')) == before


@pytest.mark.parametrize(
  ('command', 'message'),
  [
    ('smaple', "Did you mean 'sample'"),
    ('sample --model=nowhere --output=a', 'no model at'),
    ('sample --model=. --output=a', 'is not a model'),
    ('sample --model=taken.png --output=a', 'is not a model'),
    ('sample --model=MODEL --classes=cow --output=a', "no class 'cow'"),
    ('sample --model=MODEL --output=taken.png', 'already exists'),
    ('sample --model=MODEL --output=a.jpg', 'directory or a .png'),
    ('sample --model=MODEL --temperature=-1 --output=a', 'temperature'),
    (
      'inpaint --model=MODEL --image=taken.png --mask=b --classes=0 --output=a',
      'taken.png',
    ),
    ('finetune --model=MODEL --data=nowhere --output=a', 'nowhere'),
    ('convert --generator=a.bin --output=a', '--config'),
    ('convert --tokenizer=a.bin --output=a', 'a.bin'),
    ('export --model=MODEL --format=litert --no_xla --output=a', 'saved_model'),
    ('demo --output=.', 'already exists'),
    ('sample --model=MODEL --temperature=1e40 --output=a', 'at most'),
    ('export --model=MODEL --output=a[1]', 'glob patterns'),
    ('finetune --model=MODEL --data=demo --output=a[1]', 'glob patterns'),
    ('finetune --model=MODEL --data=demo --output=.', 'not a run'),
    ('convert --tokenizer=~no_such_user/a.bin --output=a', 'a.bin'),
    ('train --experiment=bar_demo --model_dir=. runtime.num_gpus=99', '99'),
    ('train --experiment=bar_demo --model_dir=a runtime.num_gpus=99', '99'),
  ],
)
def test_invalid_command_prints_one_line(command, message, model_path, capsys):
  Path('taken.png').write_text('mine')

  assert main(command.replace('MODEL', str(model_path)).split()) == 1

  [line] = capsys.readouterr().err.splitlines()
  assert line.startswith('error: ') and message in line
  assert [path.name for path in Path().iterdir()] == ['taken.png']
  assert Path('taken.png').read_text() == 'mine'
