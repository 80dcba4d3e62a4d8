"""Checks the commands, config overrides and links in the docs."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from official_bar.cli import main
from official_bar.configs import settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / 'README.md', *sorted(ROOT.glob('docs/*.md'))]


def iterate_commands():
  for page in PAGES:
    text = page.read_text().replace('\\\n', ' ')
    text = text.replace('python train.py', 'bar train')
    for line in re.findall(r'^ *bar (\w+ .*)', text, re.MULTILINE):
      yield shlex.split(line, comments=True)


def get_anchors(page):
  titles = re.findall(r'^#+ (.*)', page.read_text(), re.MULTILINE)
  return {re.sub(r'[^\w -]', '', t.lower()).replace(' ', '-') for t in titles}


@pytest.mark.parametrize(
  'command', list(iterate_commands()), ids=lambda c: c[0]
)
def test_documented_command_parses(command):
  name, *rest = command

  args = main.build_parser(name).parse_intermixed_args(rest)

  if name in ('train', 'finetune'):
    experiment = getattr(args, 'experiment', None) or 'bar_b'
    if getattr(args, 'user_modules', None):
      assert all((ROOT / path).exists() for path in args.user_modules)
      return
    config = settings.resolve(experiment, overrides=args.overrides)
    assert config != settings.resolve(experiment) or not args.overrides


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
  links = re.findall(r'\]\((?!https:)([^)#\s]*)#?([\w-]*)\)', page.read_text())

  for file, anchor in links:
    target = page.parent / file if file else page
    assert target.exists(), file
    assert not anchor or anchor in get_anchors(target), anchor


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.name)
def test_cited_source_paths_exist(page):
  paths = re.findall(r'`((?!official/)\w+/[\w/]+\.py)\b', page.read_text())

  for path in paths:
    assert (ROOT / path).exists() or (ROOT / 'official_bar' / path).exists()


@pytest.mark.slow
def test_model_garden_programs_run(tmp_path):
  text = (ROOT / 'docs' / 'extending.md').read_text()
  program = ''.join(re.findall(r'```python\n(.*?)```', text, re.DOTALL))
  program += 'print(bar_s().task.model.num_layers, logs["psnr"] > 15)'

  output = subprocess.check_output(
    [sys.executable, '-c', program], cwd=tmp_path, text=True
  )

  assert output.endswith('12 True\n')


def test_quickstart_notebook_runs(tmp_path, monkeypatch, capsys):
  monkeypatch.chdir(tmp_path)
  notebook = json.loads((ROOT / 'examples' / 'quickstart.ipynb').read_text())
  cells = [''.join(c['source']) for c in notebook['cells'] if 'outputs' in c]
  overrides = "settings=['trainer.train_steps=2', 'trainer.validation_steps=1']"
  program = '\n'.join(cells[:-1]).replace(
    'minutes=4', f'minutes=4, {overrides}'
  )

  exec(program.replace('count = 200', 'count = 10'), {})
  assert main.main(shlex.split(cells[-1].removeprefix('!bar'))) == 0

  assert 'kid_dinov2' in capsys.readouterr().out
  assert (tmp_path / 'mine' / 'model' / 'samples.png').exists()
  assert (tmp_path / 'mine_int8' / 'samples.png').exists()
