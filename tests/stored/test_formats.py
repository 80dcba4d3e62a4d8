"""What an earlier release stored must open and resume. Never rewrite a sample.

Each directory has an `expected.npz` with the results of the release that wrote
it. Logs and TensorBoard events were removed, and `starts.jsonl` was emptied.

- `v1/` (0.1.0): `run` has 2 of its 4 steps on the token cache `tokens`, and
  `int8` is its export.
- `v1_extended/` (0.2.0, version 1 with added keys): `fit` and the LoRA run
  `finetune` have 2 of their 4 generator steps, and were written in another
  directory. `int8`, `scores.json` and the base of `finetune` are `fit/model`.
- `v2/` (0.3.0): likewise, but `fit` is RGBA and `finetune` adds text. The
  exports (without their scripts), the LoRA file and the PNG are of `finetune`.
  `tokens` is a token cache of version 2, with shifts.
- `v2_extended/` (0.5.0): `styles` is a model directory with style vectors.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import official_bar
from official_bar import data
from official_bar.inference import image_metadata
from tests.export import exports
from tests.training import runs

KERNEL = 'head/logits/kernel'
STACK = '{width: 8, num_layers: 1, num_heads: 2, mlp_width: 8}'
FIT_SETTINGS = [
  'trainer.train_steps=4',
  'task.train_data.global_batch_size=4',
  'task.model.width=8',
  'task.model.num_layers=1',
  'task.model.head={width: 8, num_layers: 1}',
  'tokenizer.task.model.patch_size=4',
  'tokenizer.task.model.bits=6',
  f'tokenizer.task.model.encoder={STACK}',
  f'tokenizer.task.model.decoder={STACK}',
]
FINETUNE_SETTINGS = [
  'task.train_data.global_batch_size=4',
  'trainer.preview_interval=null',
  'trainer.validation_interval=4',
]


@pytest.fixture
def enter_sample(tmp_path, monkeypatch):
  """Changes into a copy of a sample, and returns its expected arrays."""

  def enter(version):
    source = Path(__file__).parent / version
    monkeypatch.chdir(shutil.copytree(source, tmp_path / version))
    if Path('fit').exists():
      shutil.copytree('fit/model', 'base')
    return np.load('expected.npz')

  return enter


@pytest.mark.parametrize(
  ('version', 'name', 'classes'),
  [
    ('v1', 'run', ['sea lion', 'cat']),
    ('v1', 'int8', ['sea lion', 'cat']),
    ('v1_extended', 'finetune', ['dog', 'cat']),
    ('v1_extended', 'int8', ['dog', 'cat']),
    ('v2', 'finetune', ['dog', 'cat']),
    ('v2', 'int8', ['dog', 'cat']),
    ('v2', 'stablehlo', ['dog', 'cat']),
    ('v2_extended', 'styles', ['sea lion', 'cat']),
  ],
)
def test_model_gives_its_stored_samples(enter_sample, version, name, classes):
  expected = enter_sample(version)
  model = official_bar.load(name, xla=name == 'stablehlo')

  bits = model.sample_bits(classes, seed=1)

  # Other kernels may round a near tie the other way.
  assert np.mean(bits == expected[f'{name}_bits']) > 0.9
  images = model.decode(expected[f'{name}_bits'])
  assert np.abs(np.int32(images) - expected[f'{name}_images']).mean() < 1
  if version != 'v1':
    assert model.fingerprint() == expected[f'{name}_fingerprint']


def test_stored_scores_still_identify_their_model(enter_sample):
  enter_sample('v1_extended')
  [result] = json.loads(Path('scores.json').read_text())['results']

  fingerprint = official_bar.load('base').fingerprint()

  assert fingerprint == result['samples']['model_fingerprint']


def test_stored_png_is_reproduced_by_the_base_and_adapter(enter_sample):
  enter_sample('v2')
  model = official_bar.load('base', xla=False, adapters='adapter.safetensors')

  [image] = model.sample(**image_metadata.read_metadata('sample.png').arguments)

  assert np.abs(np.int32(image) - Image.open('sample.png')).mean() < 1


def test_stored_export_takes_prompts_without_tensorflow(enter_sample):
  enter_sample('v2')
  options = '--model=int8', '--prompt=a fox'

  result = exports.run_without_tensorflow(
    ['sample', *options, '--output=a.png'],
    ['inpaint', *options, '--image=a.png', '--top=4', '--output=b'],
  )

  assert result.returncode == 0, result.stderr
  assert Image.open('b/000000_a_fox.png').size == (16, 20)


def test_v2_token_cache_gives_its_shifted_views(enter_sample):
  expected = enter_sample('v2')

  source = data.open_source('tokens')

  actual = [source.store.read(row) for row in source.rows]
  np.testing.assert_array_equal(actual, expected['tokens'])


def test_v1_run_resumes_from_its_checkpoint_and_token_cache(enter_sample):
  expected = enter_sample('v1')
  assert len(data.open_source('tokens', 'all')) == 21

  runs.train(
    Path('run'), '--config_file=run/params.yaml', 'trainer.early_stop_steps=4'
  )

  kernel = runs.read_state(Path('run'), 4)[f'model/{KERNEL}']
  np.testing.assert_allclose(kernel, expected['kernel'], rtol=0, atol=5e-6)


@pytest.mark.parametrize(
  'version', ['v1_extended', pytest.param('v2', marks=pytest.mark.slow)]
)
def test_fit_resumes_from_its_plan(enter_sample, version):
  expected = enter_sample(version)

  model = official_bar.fit('images', 'fit', minutes=1, settings=FIT_SETTINGS)

  kernel = model.directory.read('generator', KERNEL)
  np.testing.assert_allclose(kernel, expected['fit_kernel'], rtol=0, atol=5e-6)
  assert [x.steps for x in model.directory.provenance.records] == [4, 4]


@pytest.mark.slow
def test_v1_finetune_resumes_without_a_plan(enter_sample):
  # Replay has changed since 0.2.0, so the last steps give other weights.
  enter_sample('v1_extended')
  steps = []

  model = official_bar.finetune(
    'base',
    'new_images',
    'finetune',
    steps=4,
    rank=2,
    check_tokenizer=False,
    settings=FINETUNE_SETTINGS,
    progress=lambda _, done, total: total == 4 and steps.append(done),
  )

  assert steps[-1] == 4 and 1 not in steps
  assert model.class_names == ['cat', 'dog', 'fox']
  assert [x.steps for x in model.directory.provenance.records] == [4, 2, 4]


def test_v2_finetune_resumes_with_its_captions(enter_sample):
  expected = enter_sample('v2')

  model = official_bar.finetune(
    'base',
    'new_images',
    'finetune',
    steps=4,
    rank=2,
    check_tokenizer=False,
    captions=True,
    settings=FINETUNE_SETTINGS,
  )

  kernel = model.directory.read('generator', KERNEL)
  np.testing.assert_allclose(kernel, expected['finetune_kernel'], 0, 5e-6)
