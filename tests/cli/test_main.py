import json
import subprocess
import sys

import pytest

from official_bar.cli import inspect, main
from official_bar.utils import user_modules


@pytest.fixture
def plugin(tmp_path, monkeypatch):
  """A user's file, which this process forgets after the test."""
  monkeypatch.setattr(sys, 'path', list(sys.path))
  monkeypatch.setattr(user_modules, '_imported_files', [])
  monkeypatch.chdir(tmp_path)
  for name in 'plugin', 'json':
    (tmp_path / f'{name}.py').write_text('VALUE = 3')
  yield tmp_path / 'plugin.py'
  sys.modules.pop('plugin', None)


@pytest.mark.parametrize('name', main.COMMANDS)
def test_every_command_takes_import(name):
  assert '--import FILE.py' in main.build_parser(name).format_help()


@pytest.mark.parametrize('spelling', ['plugin.py', './plugin.py', 'plugin'])
def test_import_precedes_the_command(plugin, spelling, monkeypatch):
  values = []
  monkeypatch.setattr(
    inspect, 'run', lambda _: values.append(sys.modules['plugin'].VALUE)
  )

  assert main.main(['inspect', 'data', f'--import={spelling}']) == 0

  assert values == [3] and user_modules.list_imported() == [plugin]


@pytest.mark.parametrize(
  ('name', 'message'),
  [
    ('absent.py', 'does not exist'),
    ('absent', "No module named 'absent'"),
    ('json.py', 'Rename json.py'),
    ('', 'must be a .py file or a module'),
    ('../plugin', 'must be a .py file or a module'),
  ],
)
def test_import_reports_an_invalid_name(plugin, name, message, capsys):
  assert main.main(['inspect', 'data', f'--import={name}']) == 1

  assert message in capsys.readouterr().err


def test_parsers_configs_and_syntax_errors_import_no_heavy_library():
  script = """
import json, sys
from official_bar.cli import main
from official_bar.configs import models, presets
from official_bar.configs.parsing import schema
from official_bar.utils import hardware
for name in main.COMMANDS:
  main.build_parser(name)
schema.build(models.Model, {'tokenizer': {'quantization': {'prec': '8'}}})
hardware.get_cpu_device()
assert main.main(['train', '--experiment=bar_b', 'task.seed', '=3']) == 1
print(json.dumps(list(sys.modules)))
"""
  output = subprocess.check_output([sys.executable, '-c', script], timeout=300)

  heavy = {'tensorflow', 'official', 'pydantic', 'omegaconf'}
  assert not heavy & set(json.loads(output))


def test_unknown_option_suggests_only_real_options(capsys):
  for option in '--referense', '--model':  # The help text mentions --model.
    with pytest.raises(SystemExit):
      main.main(['evaluate', '--samples=a', '--reference=b', f'{option}=c'])

  misspelled, foreign = capsys.readouterr().err.splitlines()
  assert "Did you mean '--reference'?" in misspelled
  assert "Did you mean '--model'?" not in foreign
