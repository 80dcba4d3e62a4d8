"""The LiteRT and StableHLO exports against the model that they come from."""

import os
import shutil
from concurrent import futures

import numpy as np
import pytest
from PIL import Image

import official_bar
from examples import custom_block, custom_head
from official_bar import BarError
from official_bar.cli.main import main
from tests import fixtures
from tests.export import exports
from tests.export.exports import LABELS

FORMATS = ['litert', 'stablehlo']
# A new process takes seconds to import JAX and to compile.
FORMATS_IN_SUBPROCESS = [
  'litert',
  pytest.param('stablehlo', marks=pytest.mark.slow),
]


@pytest.fixture(scope='module')
def paths(source_path, tmp_path_factory):
  root = tmp_path_factory.mktemp('exports')
  for name, *options in ['litert'], ['stablehlo', '--batch_size=5']:
    options += f'--format={name}', '--dtype=float32'
    assert exports.run_export(source_path, root / name, *options) == 0
  return {name: root / name for name in FORMATS}


@pytest.fixture(scope='module')
def exported(paths):
  return {name: official_bar.load(path) for name, path in paths.items()}


@pytest.fixture(scope='module')
def source(source_path):
  return official_bar.load(source_path, xla=False)


@pytest.mark.parametrize('name', FORMATS)
def test_sample_matches_the_source_with_every_option(name, exported, source):
  np.testing.assert_array_equal(
    exports.sample_with_every_option(exported[name]),
    exports.sample_with_every_option(source),
  )


@pytest.mark.parametrize('name', FORMATS)
@pytest.mark.parametrize(
  'options', [{'order': 'random'}, {'guidance_scale': 1}]
)
def test_sample_matches_the_source(name, options, exported, source):
  np.testing.assert_array_equal(
    exported[name].sample_bits(LABELS, 7, **options),
    source.sample_bits(LABELS, 7, **options),
  )


@pytest.mark.parametrize('name', FORMATS)
def test_inpaint_matches_the_source_in_rgba(name, exported, source):
  actual, expected = (
    model.inpaint(exports.IMAGE, exports.MASK, LABELS)
    for model in (exported[name], source)
  )

  assert actual.shape == (5, 24, 24, 4)
  np.testing.assert_allclose(np.int32(actual), expected, rtol=0, atol=1)


@pytest.mark.parametrize('name', [*FORMATS, 'source'])
def test_logits_processor_sees_and_changes_each_round(name, exported, source):
  model, states = exported.get(name, source), []

  def force_first_bit(logits, state):
    states.append(state)
    logits[state.indices == 0, 0, 0] = -np.inf
    return logits

  bits = model.sample_bits(LABELS, logits_processor=force_first_bit)

  expected = source.sample_bits(LABELS)
  assert bits[0, :, 0].all() and not expected[0, :, 0].all()
  np.testing.assert_array_equal(bits[1:], expected[1:])
  last = states[-1]
  assert (len(states), last.step, last.round_index) == (36 * 4, 35, 3)
  np.testing.assert_array_equal(last.tokens[:, :35], bits[last.indices, :35])


@pytest.mark.parametrize(
  ('options', 'message'),
  [
    ({'logits_processor': lambda x, _: x[0]}, r'of shape \[1, 6, 2\]'),
    ({'logits_processor': lambda x, _: x * np.nan}, 'no NaN'),
    ({'logits_processor': lambda x, _: x - np.inf}, 'not finite'),
    ({'guidance_schedule': lambda *_: [1, 2]}, r'broadcast to \[1, 36\]'),
    ({'guidance_schedule': lambda *_: np.inf}, 'finite weights'),
  ],
)
def test_invalid_hook_result_raises(options, message, exported):
  with pytest.raises(BarError, match=message):
    exported['litert'].sample_bits([0], **options)


@pytest.mark.parametrize('name', FORMATS)
def test_threads_get_the_same_images_as_one_thread(name, exported):
  def sample(seed):
    return exported[name].sample(LABELS[: 1 + seed % 2], seed)

  with futures.ThreadPoolExecutor(3) as pool:
    concurrent = list(pool.map(sample, range(3)))

  np.testing.assert_equal(concurrent, list(map(sample, range(3))))


@pytest.mark.parametrize('name', FORMATS_IN_SUBPROCESS)
def test_carried_script_runs_in_a_clean_environment(
  name, paths, source, tmp_path
):
  np.save(tmp_path / 'prompt.npy', exports.PROMPTS[0])
  package = {'litert': 'ai-edge-litert', 'stablehlo': 'jax'}[name]

  exports.run_carried_script(
    paths[name],
    package,
    tmp_path,
    *('--classes', 'sea lion', '0', '--seed=7', '--output=images'),
    '--text_embedding=prompt.npy',
  )

  actual = [Image.open(path) for path in sorted(tmp_path.glob('images/*'))]
  expected = source.sample([2, 0], 7, prompts=exports.PROMPTS[[0, 0]])
  np.testing.assert_allclose(np.int32(actual), expected, rtol=0, atol=1)


@pytest.mark.parametrize('name', FORMATS_IN_SUBPROCESS)
def test_commands_do_not_import_tensorflow(name, paths, tmp_path):
  Image.fromarray(exports.IMAGE).save(image := tmp_path / 'image.png')
  Image.fromarray(exports.MASK).save(mask := tmp_path / 'mask.png')
  common = f'--model={paths[name]}', '--classes=cat'
  inputs = f'--image={image}', f'--mask={mask}'

  process = exports.run_without_tensorflow(
    ['sample', *common, f'--output={tmp_path}/a.png'],
    ['inpaint', *common, f'--output={tmp_path}/b.png', *inputs],
  )

  assert process.returncode == 0, process.stderr
  assert 'XNNPACK' not in process.stderr
  assert (tmp_path / 'a.png').exists() and (tmp_path / 'b.png').exists()


@pytest.mark.parametrize(
  ('name', 'filename'),
  [
    ('litert', 'generator.tflite'),
    ('litert', 'export.json'),
    ('stablehlo', 'programs.zip'),
    ('stablehlo', 'generator.npz'),
  ],
)
@pytest.mark.parametrize('fraction', [0, 0.99])
def test_truncated_file_is_named(name, filename, fraction, paths, tmp_path):
  file = shutil.copytree(paths[name], tmp_path / 'copy') / filename
  os.truncate(file, int(fraction * file.stat().st_size))

  with pytest.raises(BarError, match=f'{filename} is missing, truncated'):
    official_bar.load(tmp_path / 'copy').sample([0])


@pytest.mark.slow
@pytest.mark.parametrize('name', FORMATS)
def test_custom_classes_export_in_the_default_dtype(name, tmp_path):
  path = fixtures.write_model(
    tmp_path / 'source',
    block_class=custom_block.SquaredReluBlock.__name__,
    head_class=custom_head.PairwiseHead.__name__,
  )
  options = [f'--format={name}'] + ['--batch_size=5'] * (name == 'stablehlo')
  assert exports.run_export(path, tmp_path / name, *options) == 0
  model, source = (official_bar.load(x) for x in (tmp_path / name, path))

  bits = source.sample_bits(LABELS)

  assert np.mean(model.sample_bits(LABELS) == bits) > 0.9
  errors = np.abs(np.int32(model.decode(bits)) - source.decode(bits))
  assert 0 < errors.mean() < 2


def test_blend_beyond_the_exported_rows_raises(exported):
  blend = dict.fromkeys(range(3), 1)
  runtime = official_bar.load(exported['stablehlo'].directory.path).runtime
  runtime._row_counts = [2]
  model = official_bar.Model(runtime.directory, runtime=runtime)

  with pytest.raises(BarError, match=r'blend has 3 classes.* at most 1'):
    model.sample([blend])


def test_an_export_cannot_be_exported(paths, tmp_path, capsys):
  arguments = f'--model={paths["litert"]}', f'--output={tmp_path / "a"}'

  assert main(['export', *arguments]) == 1

  assert 'is a litert export' in capsys.readouterr().err
