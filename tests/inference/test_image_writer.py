"""`bar sample` and `bar inpaint`, and the library calls behind them."""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import official_bar
from official_bar import BarError
from official_bar.cli.main import main
from official_bar.inference import image_metadata, image_writer
from official_bar.utils import image_io

IMAGES = np.random.default_rng(0).integers(256, size=(2, 20, 30, 4), dtype='u1')


@pytest.fixture(autouse=True)
def _input_files(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  Image.fromarray(IMAGES[0]).save('a.png')
  Image.fromarray(IMAGES[1]).save('b.png')
  Image.fromarray(np.tri(20, 30, dtype=bool)).save('mask.png')


@pytest.fixture
def run_command(text_model, monkeypatch):
  """Runs a command on the shared model, so that it is not traced again."""
  monkeypatch.setattr(official_bar, 'load', lambda *_, **__: text_model)
  monkeypatch.setattr(text_model, 'for_job', lambda _: text_model)
  return lambda command: main([*shlex.split(command), '--model=unused'])


@pytest.mark.parametrize(
  ('command', 'inputs', 'call'),
  [
    ('sample --no_class', (), lambda m: m.sample([None])),
    (
      'sample --classes=1,2 --blend=1,3 --seed=4',
      (),
      lambda m: m.sample([{1: 1, 2: 3}], 4),
    ),
    (
      'sample --prompt="a cat" --negative_prompt=blurry --temperature=0.1',
      (),
      lambda m: m.sample(
        prompts='a cat', negative_prompts='blurry', temperature=0.1
      ),
    ),
    (
      'sample --classes=1 --image=a.png --strength=0.3',
      ['a.png'],
      lambda m: m.vary('a.png', [1], strength=0.3),
    ),
    (
      'inpaint --classes=dog --prompt=fur --image=a.png --mask=mask.png',
      ['a.png', 'mask.png'],
      lambda m: m.inpaint('a.png', 'mask.png', ['dog'], prompts='fur'),
    ),
    (
      'inpaint --no_class --image=a.png --left=4',
      ['a.png'],
      lambda m: m.extend('a.png', [None], left=4),
    ),
  ],
)
def test_command_equals_its_call_and_its_metadata(
  text_model, run_command, command, inputs, call
):
  assert run_command(f'{command} --output=out.png') == 0

  image, metadata = (
    Image.open('out.png'),
    image_metadata.read_metadata('out.png'),
  )
  assert image.mode == 'RGBA'
  np.testing.assert_array_equal([image], call(text_model))
  repeated = getattr(text_model, metadata.method)(*inputs, **metadata.arguments)
  np.testing.assert_array_equal([image], repeated)
  assert metadata.model_fingerprint == text_model.fingerprint()


def test_sheet_command_equals_its_call(text_model, run_command):
  options = '--prompt=fur --guidance_scale=1,2,4 --temperature=1,2'

  assert run_command(f'sample {options} --output=out.png') == 0

  expected = text_model.sheet(None, [1, 2, 4], [1, 2], prompts='fur')
  np.testing.assert_array_equal(Image.open('out.png'), expected)


@pytest.mark.parametrize(
  ('options', 'ends', 'arguments'),
  [
    ('--classes=cat,dog --prompt=fur', ['cat', 'dog'], {'prompts': 'fur'}),
    ('--prompt=cat --prompt=dog', ['cat', 'dog'], {'kind': 'prompt'}),
    (
      '--image=a.png --image=b.png --classes=1',
      ['a.png', 'b.png'],
      {'label': 1},
    ),
  ],
)
def test_gif_command_equals_its_call(
  text_model, run_command, options, ends, arguments
):
  assert run_command(f'sample {options} --num_frames=3 --output=out.gif') == 0

  frames = text_model.interpolate(*ends, 3, **arguments)
  assert Path('out.gif').read_bytes() == image_io.encode_gif(frames)


@pytest.mark.parametrize(
  ('options', 'message'),
  [
    ('--output=out.gif', 'interpolates between two'),
    ('--classes=0,1 --num_images=2 --output=out.gif', '--num_images has no'),
    ('--num_frames=4 --output=out.png', '--num_frames has no effect'),
    ('--prompt=fur --output=out.npz', '--prompt has no effect'),
    ('--prompt= --output=out', 'must not be empty'),
    ('--image=a.png --image=b.png --output=out', 'only for'),
    ('--temperature=1,2 --output=out.png', 'one class'),
    ('--image=a.png --output=a.png --overwrite', 'input'),
  ],
)
def test_conflicting_options_are_rejected(
  run_command, options, message, capsys
):
  assert run_command(f'sample {options}') == 1

  assert message in capsys.readouterr().err and not list(Path().glob('out*'))


def test_python_writes_directories_and_grids(text_model):
  labels, options = [2, None, 0], {'prompts': ['', 'a/b: c', ''], 'seed': 7}
  expected = text_model.sample(labels, **options)

  for output in 'out', 'grid.png':
    image_writer.write_samples(text_model, output, labels, **options)

  paths = sorted(Path('out').iterdir())
  assert [x.stem[5:] for x in paths] == ['0_sea_lion', '1_a_b_c', '2_cat']
  np.testing.assert_array_equal([Image.open(x) for x in paths], expected)
  metadata = image_metadata.read_metadata(paths[2])
  assert metadata.filename == 'cat_seed7_0002.png'
  for arguments, images in (
    (metadata.arguments, expected[2:]),
    (image_metadata.read_metadata('grid.png').arguments, expected),
  ):
    np.testing.assert_allclose(
      np.int32(text_model.sample(**arguments)), images, atol=1
    )
  with pytest.raises(BarError, match='not a PNG file with valid'):
    image_metadata.read_metadata('a.png')


def test_invalid_arguments_are_reported_before_any_framework_is_imported(
  model_path,
):
  commands = [
    'sample --classes=cow',
    'sample --temperature=-1',
    'sample --prompt=fur',
    'sample --image=missing.png',
    'sample --adapter=missing.safetensors',
    'sample --classes=0,1 --tokens_allocation=1 --output=out.gif',
    'inpaint --classes=0 --image=a.png --mask=missing.png',
    'classify --data=missing --output=out.csv',
  ]
  script = f"""
import sys
from official_bar.cli.main import main
for name, *options in map(str.split, {commands}):
  assert main([name, '--model={model_path}', '--output=out', *options]) == 1
  assert not {{'tensorflow', 'ai_edge_litert'}} & sys.modules.keys(), options
"""

  result = subprocess.run(
    [sys.executable, '-c', script], capture_output=True, text=True
  )

  assert result.returncode == 0, result.stderr
  assert len(result.stderr.splitlines()) == len(commands)
