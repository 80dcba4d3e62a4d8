import pytest

from official_bar import BarError
from official_bar.configs import models, presets
from official_bar.configs.parsing import schema
from official_bar.inference import batch_size, execution_plan
from official_bar.inference.runtimes import tensorflow
from official_bar.utils import hardware
from official_bar.weights import model_directory
from tests import fixtures

CPU = hardware.Device('CPU', has_bfloat16=True)
T4 = hardware.Device('GPU', 14e9, has_float16=True)
H100, TF = fixtures.H100, 'tensorflow'
TINY, SMALL, LARGE = 10**4, 10**6, 10**8


def make_config(runtime='tensorflow', **changes):
  generator = schema.replace(fixtures.make_generator_config(), changes)
  return models.Model(
    runtime=runtime, class_names=fixtures.CLASS_NAMES, generator=generator
  )


@pytest.mark.parametrize(
  ('device', 'size', 'options', 'expected'),
  [
    (H100, SMALL, {}, (TF, 'bfloat16', True, True)),
    (H100, LARGE, {'num_images': 1}, (TF, 'bfloat16', True, True)),
    (H100, LARGE, {'xla': False}, (TF, 'bfloat16', False)),
    (T4, LARGE, {}, (TF, 'float32', True, True)),
    (T4, LARGE, {'dtype': 'float16'}, (TF, 'float16', True, True)),
    (CPU, SMALL, {}, (TF, 'float32', True)),
    (CPU, TINY, {'num_images': 0}, (TF, 'float32', False)),
    (CPU, SMALL, {'xla': False}, (TF, 'float32', False)),
    (CPU, SMALL, {'num_images': 0}, ('litert', 'float32', False)),
    (CPU, SMALL, {'num_images': 4096}, ('litert', 'float32', False)),
    (CPU, SMALL, {'num_images': 4097}, (TF, 'float32', True)),
    (CPU, SMALL, {'num_images': 1, 'xla': True}, (TF, 'float32', True)),
    (CPU, LARGE, {}, ('litert', 'float32', False)),
    (CPU, LARGE, {'xla': False}, ('litert', 'float32', False)),
    (CPU, LARGE, {'xla': True}, (TF, 'float32', True)),
    (CPU, LARGE, {'dtype': 'bfloat16'}, (TF, 'bfloat16', False)),
    (CPU, LARGE, {'can_convert': False}, (TF, 'float32', False)),
  ],
)
def test_select_execution_plan(device, size, options, expected):
  plan = execution_plan.select_execution_plan(
    make_config(), device, size, **{'can_convert': True} | options
  )

  assert plan == execution_plan.ExecutionPlan(*expected)


@pytest.mark.parametrize(
  'changes', [{'quantization': {'prec': 4}}, {'head_class': 'MyHead'}]
)
def test_quantized_or_custom_model_stays_in_tensorflow(changes):
  plan = execution_plan.select_execution_plan(
    make_config(**changes), CPU, LARGE, can_convert=True
  )

  assert plan.runtime == 'tensorflow'


@pytest.mark.parametrize(
  ('runtime', 'options', 'message'),
  [
    ('tensorflow', {'xla': 'no'}, "True, False or None, got 'no'"),
    ('tensorflow', {'dtype': 'int8'}, "float16, got 'int8'"),
    ('litert', {'xla': True}, 'XLA never runs a litert export'),
    ('stablehlo', {'xla': False}, 'XLA always runs a stablehlo export'),
    ('litert', {'dtype': 'float32'}, 'has a fixed dtype'),
    ('litert', {'int8_kv_cache': True}, 'needs a model directory'),
    ('tensorflow', {'int8_kv_cache': True, 'xla': False}, 'needs XLA'),
  ],
)
def test_unsupported_option_raises(runtime, options, message):
  with pytest.raises(BarError, match=message):
    execution_plan.select_execution_plan(make_config(runtime), CPU, **options)


def test_batches_are_padded_to_the_next_bucket():
  sizes = [batch_size.get_bucket_size(count) for count in (1, 5, 8, 513)]

  assert sizes == [1, 6, 8, 513]
  assert batch_size.list_bucket_sizes(7) == [1, 2, 3, 4, 6, 7]


@pytest.mark.parametrize('name', presets.GENERATORS)
def test_default_batch_size_grows_with_gpu_memory(name, model_path):
  config = presets.GENERATORS[name].generator
  directory = model_directory.ModelDirectory(model_path)
  gpus = [fixtures.H100._replace(memory=gb * 1e9) for gb in (0.1, 8, 24, 80)]

  sizes = [
    batch_size.select_sampling_batch_size(
      config, tensorflow.TensorFlowRuntime(directory, device=gpu)
    )
    for gpu in gpus
  ]

  assert sizes == sorted(sizes) and sizes[0] < sizes[-1]
  for gpu, size in zip(gpus[1:], sizes[1:], strict=True):
    assert size * batch_size.get_kv_cache_bytes(config, 'bfloat16') < gpu.memory
