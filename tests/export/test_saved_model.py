import io
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from tensorflow_serving.apis import prediction_log_pb2

import official_bar
from official_bar.inference.runtimes import base
from tests import fixtures
from tests.export import exports
from tests.export.exports import run_export

ROWS = {
  'label': np.int32([2, 0, 1, 0, 2]),
  'seed': np.int64([7, 7, 2**40, 8, 0]),
  'guidance_scale': np.float32([3, 1, 5, 0, 3]),
  'temperature': np.float32([2, 1, 0, 2, 0.5]),
}
_SCRIPT_WITHOUT_PACKAGE = """
import sys
sys.modules['official_bar'] = sys.modules['official'] = None
import numpy as np, tensorflow as tf
loaded = tf.saved_model.load(sys.argv[1])
images = loaded.signatures['serving_default'](**np.load(sys.argv[2]))['image']
np.save(sys.argv[3], images)
"""


@pytest.fixture(scope='module')
def path(model_path, tmp_path_factory):
  """Version 1 has XLA, and version 2 has none."""
  output = tmp_path_factory.mktemp('export')
  assert run_export(model_path, output) == 0
  assert run_export(model_path, output, '--version=2', '--no_xla') == 0
  return output


@pytest.fixture(scope='module')
def loaded(path):
  return tf.saved_model.load(str(path / '2'))


@pytest.fixture(scope='module')
def expected(model_path):
  model = official_bar.load(model_path, xla=False)
  return np.concatenate(
    [
      model.sample([label], seed, guidance_scale=scale, temperature=temperature)
      for label, seed, scale, temperature in zip(*ROWS.values(), strict=True)
    ]
  )


def assert_same_images(actual, expected):
  np.testing.assert_allclose(np.int32(actual), expected, rtol=0, atol=1)


def test_rows_match_the_library_without_the_package(path, expected, tmp_path):
  np.savez(tmp_path / 'rows.npz', **ROWS)
  files = path / '1', tmp_path / 'rows.npz', tmp_path / 'images.npy'

  subprocess.run(
    [sys.executable, '-c', _SCRIPT_WITHOUT_PACKAGE, *files], check=True
  )

  assert_same_images(np.load(files[2]), expected)


@pytest.mark.parametrize('count', [0, 1, 131])
def test_any_batch_size_gives_the_same_rows(loaded, expected, count):
  rows = np.arange(count) % 5

  served = loaded.signatures['serving_default'](
    **{k: v[rows] for k, v in ROWS.items()}
  )

  assert_same_images(served['image'], expected[rows])


def test_other_signatures_match_the_library(loaded, expected, model_path):
  call, model = loaded.signatures, official_bar.load(model_path)

  files = call['png'](**ROWS)['png_bytes'].numpy()
  bits = call['encode'](image=expected)['bits']

  assert_same_images([Image.open(io.BytesIO(f)) for f in files], expected)
  np.testing.assert_array_equal(bits, model.encode(expected))
  assert_same_images(call['decode'](bits=bits)['image'], model.decode(bits))
  names = call['metadata']()['class_names'].numpy()
  assert [name.decode() for name in names] == fixtures.CLASS_NAMES
  rows = call['describe'](label=tf.constant([2, 0]))
  assert list(rows['class_name']) == [b'sea lion', b'cat']
  assert list(rows['num_classes']) == [3, 3]


@pytest.mark.parametrize(
  ('name', 'value'),
  [('label', 3), ('label', -1), ('seed', -1), ('temperature', np.nan)],
)
def test_invalid_row_raises(loaded, name, value):
  rows = ROWS | {name: np.full_like(ROWS[name], value)}

  with pytest.raises(tf.errors.InvalidArgumentError, match=name):
    loaded.signatures['serving_default'](**rows)


def test_layout_suits_tensorflow_serving(path, loaded):
  file = path / '1' / 'assets.extra' / 'tf_serving_warmup_requests'
  [record] = tf.data.TFRecordDataset(str(file)).as_numpy_iterator()
  request = prediction_log_pb2.PredictionLog.FromString(
    record
  ).predict_log.request
  inputs = {k: tf.make_ndarray(v) for k, v in request.inputs.items()}

  served = loaded.signatures[request.model_spec.signature_name](**inputs)

  assert served['image'].shape == (1, 16, 16, 3)
  networks = fixtures.make_tiny_generator(), fixtures.make_tiny_tokenizer()
  assert len(loaded.weights) == sum(len(net.weights) for net in networks)
  xla_attribute = (
    b'_XlaMustCompile\x12\x02(\x01'  # That attribute, set to true.
  )
  assert [
    xla_attribute in (path / v / 'saved_model.pb').read_bytes() for v in '12'
  ] == [True, False]


def test_tokenizer_export_is_kept_only_if_it_matches(
  tmp_path, monkeypatch, capsys
):
  source = fixtures.write_model(tmp_path / 'source', ['tokenizer'])
  assert run_export(source, tmp_path / 'a') == 0
  assert run_export(source, tmp_path / 'a') == 1
  assert 'already exists' in capsys.readouterr().err

  decode = base.Runtime.decode
  monkeypatch.setattr(base.Runtime, 'decode', lambda *a: 255 - decode(*a))

  assert run_export(source, tmp_path / 'b') == 1
  assert not (tmp_path / 'b' / '1').exists()


def encode_png(array, mode):
  Image.fromarray(array).convert(mode).save(file := io.BytesIO(), 'PNG')
  return file.getvalue()


@pytest.mark.parametrize('modes', [('RGB', 'L'), ('RGBA', '1'), ('LA', 'RGB')])
def test_inpaint_matches_the_library(loaded, model_path, modes):
  image = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype='u1')
  mask = np.pad(np.full((5, 6), 255, np.uint8), [(2, 9), (7, 3)])
  files = encode_png(image, modes[0]), encode_png(mask, modes[1])
  row = {name: column[:1] for name, column in ROWS.items()}
  model, decoded = (
    official_bar.load(model_path, xla=False),
    Image.open(io.BytesIO(files[0])),
  )

  [png] = loaded.signatures['inpaint'](
    image_bytes=tf.constant(files[:1]), mask_bytes=tf.constant(files[1:]), **row
  )['png_bytes']
  bits = loaded.signatures['encode_file'](tf.constant(files[:1]))['bits']

  [expected] = model.inpaint(
    decoded, mask, [2], 7, guidance_scale=3, temperature=2
  )
  assert_same_images(tf.io.decode_png(png), expected)
  np.testing.assert_array_equal(bits, model.encode(decoded))


@pytest.mark.slow
def test_prompts_and_alpha_match_the_library(source_path, tmp_path):
  assert run_export(source_path, tmp_path, '--no_xla') == 0
  loaded = tf.saved_model.load(str(tmp_path / '1'))
  model = official_bar.load(source_path, xla=False)
  prompts, negative_prompts = exports.PROMPTS, exports.NEGATIVE_PROMPTS
  rows = ROWS | {
    'label': np.int32([2, 3, 1, 0, 2]),  # 3 is no class.
    'guidance_scale': np.float32([3] * 5),
    'text_embedding': prompts,
    'negative_text_embedding': negative_prompts,
  }

  images = loaded.signatures['serving_default'](**rows)['image']
  files = tf.constant([encode_png(exports.IMAGE, 'RGBA')])
  bits = loaded.signatures['encode_file'](files)['bits']

  expected = model.sample(
    [2, None, 1, 0, 2],
    ROWS['seed'],
    prompts=prompts,
    negative_prompts=negative_prompts,
    guidance_scale=3,
    temperature=ROWS['temperature'],
    indices=[0] * 5,
  )
  assert_same_images(images, expected)
  np.testing.assert_array_equal(bits, model.encode(exports.IMAGE[None]))
