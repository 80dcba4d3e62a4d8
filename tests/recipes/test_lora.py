import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import official_bar
from official_bar.cli.main import main
from official_bar.inference import execution_plan
from official_bar.inference import model as model_lib
from official_bar.inference.runtimes import tensorflow
from official_bar.modeling import layers, lora
from official_bar.utils import hardware
from official_bar.weights import model_directory, variable_io
from tests import fixtures
from tests.training import runs

IMAGES = {'new/class': [Image.new('RGB', (20, 16), (n, 0, 0)) for n in (1, 2)]}
SETTINGS = {
  'runtime.enable_xla': False,
  'trainer.preview_interval': None,
  'trainer.validation_interval': 100,
  'task.train_data.global_batch_size': 4,
}


def run_finetune(model_path, output, **options):
  options = {
    'steps': 4,
    'check_tokenizer': False,
    'settings': SETTINGS,
  } | options
  return official_bar.finetune(str(model_path), IMAGES, str(output), **options)


@pytest.fixture(scope='module')
def tuned(model_path, tmp_path_factory):
  return run_finetune(model_path, tmp_path_factory.mktemp('tuned'), rank=2)


def test_lora_run_exports_a_merged_model_with_old_and_new_classes(
  tuned, model_path
):
  base_model = model_directory.ModelDirectory(model_path)
  before, after = (
    variable_io.get_variable_arrays(x.load_generator())
    for x in (base_model, tuned.directory)
  )

  assert tuned.class_names == [*fixtures.CLASS_NAMES, 'new/class']
  assert before.keys() == after.keys()
  for name in before.keys() - {'backbone/input/classes'}:
    change = after[name] - before[name]
    if name.endswith('/kernel'):
      assert 1 <= np.linalg.matrix_rank(change, 1e-6) <= 2, name
    else:
      assert not change.any(), name
  slots = [
    x for x in runs.read_state(tuned.directory.path.parent) if '/m/' in x
  ]
  assert slots and all(map(lora.is_trainable, slots))


@pytest.mark.slow
def test_run_interrupted_by_progress_callback_resumes_exactly(
  tuned, model_path, tmp_path
):
  progress_events = []

  def interrupt(*event):
    progress_events.append(event)
    if event[:2] == ('Training', 2):
      raise TimeoutError

  with pytest.raises(TimeoutError):
    run_finetune(model_path, tmp_path, rank=2, progress=interrupt)
  assert (
    runs.list_checkpoint_steps(tmp_path) == [2]
    and ('Tokenizing', 2, 2) in progress_events
  )
  run_finetune(model_path, tmp_path, rank=2)

  runs.assert_states_equal(
    runs.read_state(tmp_path), runs.read_state(tuned.directory.path.parent)
  )


@pytest.mark.parametrize(
  'device',
  [
    None,
    pytest.param(
      fixtures.H100._replace(has_bfloat16=False), marks=pytest.mark.slow
    ),
  ],
)
def test_merging_changes_no_image(model_path, tmp_path, device):
  live = fixtures.randomize_weights(
    lora.build_lora_model(fixtures.make_tiny_generator, 3, 'float32')
  )
  merged = lora.merge_lora_weights(variable_io.get_variable_arrays(live))
  model_directory.write_weights(
    fixtures.write_model(tmp_path), 'generator', merged
  )
  source = model_directory.ModelDirectory(model_path)
  plan = execution_plan.ExecutionPlan(
    'tensorflow', 'float32', uses_xla=bool(device), scans_blocks=bool(device)
  )
  runtime = tensorflow.TensorFlowRuntime(source, live, device=device, plan=plan)

  actual = model_lib.Model(source, runtime=runtime).sample_bits([0, 2])

  expected = official_bar.load(tmp_path, xla=False).sample_bits([0, 2])
  np.testing.assert_array_equal(actual, expected)
  assert (merged['head/logits/kernel'] != live.head.logits.kernel.numpy()).all()


def test_frozen_kernels_are_stored_in_the_compute_dtype(generator, tmp_path):
  overrides = 'runtime.mixed_precision_dtype=bfloat16', 'trainer.train_steps=2'
  runs.train(tmp_path, *generator, 'task.rank=2', *overrides)

  state, name = runs.read_state(tmp_path), 'head/logits/kernel'
  assert state[f'model/{name}'].dtype == tf.bfloat16.as_numpy_dtype
  exported = official_bar.load(tmp_path / 'ckpt-2').directory.load_generator()
  np.testing.assert_array_equal(
    layers.get_named_weights(exported)[name],
    model_directory.ModelDirectory(tmp_path).read('generator', name),
  )


def test_model_too_large_for_full_training_gets_lora(
  images, tmp_path, monkeypatch, capsys
):
  model = fixtures.write_model(tmp_path / 'wide', width=256)
  state = 16 * model_directory.ModelDirectory(model).count_parameters(
    'generator'
  )
  monkeypatch.setattr(
    hardware, 'get_cpu_device', lambda: hardware.Device('CPU', state)
  )
  command = ['finetune', f'--model={model}', f'--data={images}', '--steps=1']
  command += [f'--output={tmp_path / "run"}', '--no-check_tokenizer']

  assert not main(
    [
      *command,
      *(f'{k}={v}'.replace('None', 'null') for k, v in SETTINGS.items()),
    ]
  )

  assert 'as with --rank=16' in capsys.readouterr().err
  assert any(
    lora.LORA_PATH_MARKER in name for name in runs.read_state(tmp_path / 'run')
  )
