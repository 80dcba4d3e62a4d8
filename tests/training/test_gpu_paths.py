"""The code paths of GPUs, run or traced on CPUs."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from official.core import task_factory

from official_bar.configs import settings
from official_bar.tasks import generator as generator_task
from official_bar.tasks import replica_function
from official_bar.training import distribution, launch
from official_bar.utils import hardware, tf_internals
from tests import fixtures
from tests.sampling import test_kernels
from tests.training import runs

T4 = hardware.Device('GPU', 14e9, has_float16=True)
P100 = hardware.Device('GPU', 14e9)


def test_fully_compiled_step_gives_same_update(
  generator, tmp_path, monkeypatch
):
  arguments = [*generator, f'{runs.OPTIMIZERS}.optimizer.type=momentum']
  runs.train(tmp_path / 'cpu', *arguments)
  monkeypatch.setattr(hardware, 'get_device', lambda: fixtures.H100)

  compiled = 'runtime.enable_xla=null', 'task.remat=true'
  with tf_internals.simulate_gpu_mirroring():
    runs.train(tmp_path / 'gpu', *arguments, *compiled)

  runs.assert_states_equal(
    *(runs.read_state(tmp_path / x) for x in ('cpu', 'gpu')), 2e-6
  )


@pytest.mark.parametrize(
  'name', ['generator', pytest.param('tokenizer', marks=pytest.mark.slow)]
)
def test_step_has_no_host_ops(name, request, monkeypatch):
  """As on strategy GPUs, where the update is outside XLA."""
  monkeypatch.setattr(hardware, 'get_device', lambda: fixtures.H100)
  experiment, *overrides = request.getfixturevalue(name)
  overrides += [
    runs.EMA,
    'runtime={mixed_precision_dtype: bfloat16, enable_xla: null}',
    'trainer.per_device_batch_size=4',
  ]
  config = settings.resolve(experiment.partition('=')[2], overrides=overrides)
  task = task_factory.get_task(config.task)
  model = task.build_model()
  step = task.create_train_step(model, asserts=False)
  optimizer = step.learners['model'].optimizer
  batch = next(iter(task.build_inputs(config.task.train_data)))

  step = test_kernels.trace_function(
    lambda batch: task.train_step(batch, model, optimizer), batch
  )

  assert test_kernels.find_host_ops(step) == set()


def test_multi_worker_gpus_use_nccl(monkeypatch):
  monkeypatch.setattr(distribution, 'configure_devices', lambda _: None)
  monkeypatch.setattr(
    tf.distribute.experimental, 'MultiWorkerMirroredStrategy', dict
  )
  strategy = 'runtime.distribution_strategy=multi_worker_mirrored'
  config = settings.resolve('bar_l', overrides=[strategy, 'runtime.num_gpus=8'])

  assert (
    distribution.make_strategy(config.runtime)['communication'].name == 'NCCL'
  )


@pytest.mark.slow
def test_compiled_step_alternates_with_discriminator(
  tokenizer, parts, tmp_path, monkeypatch
):
  """Under XLA on GPUs, MirroredStrategy runs optimizers without merge_call."""
  arguments = [
    *tokenizer,
    'task.losses={adversarial: 0.5, image_size: 32}',
    f'task.pretrained.dino={parts["dino"]}',
    'task.discriminator={start: 0, group_size: 2}',
    'trainer.train_steps=4',
    'trainer.checkpoint_interval=2',
    runs.EMA,
    f'{runs.OPTIMIZERS}.optimizer.type=momentum',
    f'{runs.OPTIMIZERS}.learning_rate.base_rate=0.02',
  ]
  with monkeypatch.context() as patch, tf_internals.simulate_gpu_mirroring():
    patch.setattr(hardware, 'get_device', lambda: fixtures.H100)
    runs.train(tmp_path / 'gpu', *arguments, 'runtime.enable_xla=null')

  # Adversarial training amplifies rounding errors, so both paths take one step
  # of each objective from the same checkpoint.
  shutil.copytree(tmp_path / 'gpu', tmp_path / 'cpu')
  (tmp_path / 'cpu/ckpt-4.index').unlink()
  runs.train(tmp_path / 'cpu', *arguments)

  expected, actual = (runs.read_state(tmp_path / x) for x in ('cpu', 'gpu'))
  assert actual['optimizers/discriminator/iterations'] == 2
  for learner in 'model', 'discriminator':
    names = [x for x in expected if f'optimizers/{learner}/momentum/' in x]
    first, second = (
      np.concatenate([np.ravel(state[name]) for name in names])
      for state in (actual, expected)
    )
    assert np.linalg.norm(first - second) < 0.01 * np.linalg.norm(second)


@pytest.mark.parametrize('jit_compile', [False, True])
def test_replica_function_traces_once_and_reads_each_copy(jit_compile):
  strategy = distribution.get_mirrored_strategy('CPU:0', 'CPU:1')
  with strategy.scope():
    variable = tf.Variable(2.0)
  variable.values[1].assign(3.0)
  graphs = []

  def multiply(x):
    graphs.append(tf.compat.v1.get_default_graph())
    return x * variable

  function = replica_function.ReplicaFunction(
    tf.function(multiply, autograph=False, jit_compile=jit_compile)
  )

  @tf.function(autograph=False)
  def run_replicas():
    return strategy.run(lambda: function(tf.constant(10.0))).values

  assert [float(x) for x in run_replicas()] == [20, 30]
  [graph] = graphs
  assert not any(op.device for op in graph.get_operations())


@pytest.mark.parametrize(
  ('name', 'gpu', 'requested', 'expected'),
  [
    ('bar_fsq_16bits', T4, None, 'float32'),
    ('bar_b', T4, None, 'float16'),
    ('bar_b', T4, 'bfloat16', 'bfloat16'),
    ('bar_b', P100, None, 'float32'),
    ('bar_b', fixtures.H100, None, 'bfloat16'),
  ],
)
def test_default_dtype_suits_gpu(name, gpu, requested, expected, monkeypatch):
  monkeypatch.setattr(hardware, 'get_gpu_capabilities', lambda: gpu)
  values = {'runtime.num_gpus': 1, 'task.train_data.global_batch_size': 8}
  if name == 'bar_b':
    values['task.tokenizer'] = ''
  if requested:
    values['runtime.mixed_precision_dtype'] = requested

  config = settings.resolve(
    name, overrides=values, derive_defaults=launch.derive_model_defaults
  )

  assert config.runtime.mixed_precision_dtype == expected


@pytest.mark.slow
def test_float16_gradients_match_float32(generator):
  def compute_gradient(dtype, loss_scale):
    values = [*generator[1:], f'runtime.mixed_precision_dtype={dtype}']
    config = settings.resolve('bar_demo', overrides=values)
    task = generator_task.GeneratorTask(config.task)
    task.initialize(model := task.build_model())
    batch = next(iter(task.build_inputs(config.task.train_data)))
    gradients, _, _ = task.create_train_step(model).compute_gradients(
      'model', batch, tf.constant(0, tf.int64), tf.constant(loss_scale)
    )
    return np.concatenate(list(map(np.ravel, gradients))) / loss_scale

  expected = compute_gradient('float32', 1.0)
  actual = compute_gradient('float16', 2.0**10)

  assert np.linalg.norm(actual - expected) < 0.005 * np.linalg.norm(expected)


def test_cudnn_attention_is_rejected_without_gpu(generator, tmp_path, capsys):
  runs.train(tmp_path, *generator, 'runtime.attention_kernel=cudnn', status=1)

  assert 'compute capability 8' in capsys.readouterr().err
