"""Runs an experiment. `train.py` and every recipe call `run`."""

import contextlib
import dataclasses
import gc
import logging
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gin
from official.core import task_factory

from official_bar import registry_imports  # noqa: F401
from official_bar.configs import (
  distill,
  finetune,
  generator,
  quantization_resolver,
  settings,
  training,
)
from official_bar.configs.parsing import overrides, schema
from official_bar.tasks import base
from official_bar.training import (
  callbacks,
  controller,
  distribution,
  resume,
  run_metadata,
  runner,
  summaries,
)
from official_bar.training import dry_run as dry_run_lib
from official_bar.utils import progress, tf_internals
from official_bar.utils.errors import BarError, format_list
from official_bar.weights import checkpoints, model_resolver

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RunResult:
  """The outcome of `run`.

  Attributes:
    config: The config, including the changes of `callbacks.Run.reschedule`.
    step: The step of the newest checkpoint.
    metrics: The result of the last evaluation, or empty.
    was_finished: Whether the run was complete already, so no file changed.
  """

  config: training.Experiment
  step: int
  metrics: Mapping[str, float]
  was_finished: bool = False


@dataclasses.dataclass(frozen=True)
class _Job:
  """The arguments of `run`."""

  name: str
  config: training.Experiment
  store: checkpoints.CheckpointStore
  mode: str
  callback: callbacks.Callback
  description: str
  check_resume: bool

  def create_task(self) -> base.Task:
    logging_dir = str(self.store.directory)
    return task_factory.get_task(self.config.task, logging_dir=logging_dir)


def run(
  name: str,
  config: training.Experiment,
  model_dir: Path,
  mode: str = 'train_and_eval',
  callback: callbacks.Callback | None = None,
  description: str | None = None,
  check_resume: bool = True,
) -> RunResult:
  """Runs or resumes an experiment, and frees its model before returning.

  Args:
    name: The registered name of the experiment.
    config: Its config, from `settings.resolve`.
    model_dir: The run directory.
    mode: `train`, `train_and_eval`, `eval` or `continuous_eval`.
    callback: Receives the events of training.
    description: Labels the progress bar of a recipe's stage, whose details then
      go only to the log file.
    check_resume: False resumes despite changed inputs or config, for a caller
      that has validated the job itself.

  Raises:
    signals.Interrupted: On SIGINT or SIGTERM, after saving a checkpoint.
  """
  if relocated := resume.relocate_inputs(config, model_dir):
    config = schema.replace(config, overrides.unflatten(relocated))
  job = _Job(
    name,
    config,
    checkpoints.CheckpointStore(model_dir, config.trainer.max_to_keep),
    mode,
    callback or callbacks.Callback(),
    description or 'Training',
    check_resume,
  )
  with (
    _release_memory_on_exit(),
    _convert_gin_errors(),
    progress.hide_details() if description else contextlib.nullcontext(),
  ):
    return _find_finished_result(job) or _run_job(job)


def _find_finished_result(job: _Job) -> RunResult | None:
  """Returns the result of a run that is complete, without writing a file."""
  config, store = job.config, job.store
  if 'train' not in job.mode or not runner.is_finished(config, store, job.mode):
    return None
  distribution.configure_devices(config.runtime)
  if runner.check_run(job.create_task(), store, job.mode, job.check_resume):
    return None
  step = store.list_steps()[-1]
  if step > config.trainer.last_step:
    _log.warning(
      'The run is at step %d, beyond the requested %d. Nothing was changed.',
      step,
      config.trainer.last_step,
    )
  else:
    _log.log(
      progress.get_detail_log_level(),
      'The run finished at step %d. Raise trainer.train_steps to continue it.',
      step,
    )
  evaluations = checkpoints.read_evaluations(store.directory) or [{}]
  metrics = {
    key: value
    for key, value in evaluations[-1].items()
    if key not in ('step', 'ema')
  }
  return RunResult(config, step, metrics, was_finished=True)


def _run_job(job: _Job) -> RunResult:
  config, model_dir, train = (
    job.config,
    job.store.directory,
    'train' in job.mode,
  )
  worker_index = distribution.get_cluster(config.runtime).worker_index
  is_chief = worker_index == 0
  job_name = f'{"train" if train else job.mode}-{worker_index}'
  task = job.create_task()
  with contextlib.ExitStack() as stack:
    inputs = runner.list_input_paths(config)
    stack.enter_context(run_metadata.lock_run(model_dir, job_name, inputs))
    stack.enter_context(runner.convert_device_errors())
    strategy = distribution.make_strategy(config.runtime)
    if runner.check_run(task, job.store, job.mode, job.check_resume):
      runner.discard_stale_history(task, model_dir)
    trainer = runner.build_trainer(strategy, task, train)
    if train:
      _check_gin_bindings_used()
    wandb_module = stack.enter_context(
      summaries.start_wandb_run(config, model_dir, is_chief)
    )
    if is_chief:
      config_yaml = settings.to_yaml(job.name, config)
      gin_config = gin.operative_config_str()
      run_metadata.record_start(model_dir, job.mode, config_yaml, gin_config)
      if train:
        runner.write_parameter_groups(trainer, model_dir)
    writer = summaries.SummaryWriter(model_dir, wandb_module)
    stack.callback(writer.close)
    loop = controller.Controller(
      job.name, trainer, job.store, writer, job.callback
    )
    if job.mode == 'eval':
      loop.evaluate_newest_checkpoint()
    elif job.mode == 'continuous_eval':
      loop.evaluate_continuously()
    else:
      loop.train('eval' in job.mode, job.description)
      if is_chief:
        (model_dir / run_metadata.UNFINISHED_MARKER).unlink()
  return RunResult(loop.config, loop.step, loop.metrics)


@contextlib.contextmanager
def _release_memory_on_exit() -> Iterator[None]:
  """Frees the model and the optimizer, which are in reference cycles."""
  try:
    with tf_internals.release_custom_gradients():
      yield
  except (BarError, KeyboardInterrupt) as error:
    # A notebook keeps the last traceback, whose frames refer to the model.
    cause: BaseException | None = error
    while cause:
      traceback.clear_frames(cause.__traceback__)
      cause = cause.__context__
    raise
  finally:
    gc.collect()


def derive_model_defaults(
  config: training.Experiment, model_dir: Path | None = None
) -> dict[str, Any]:
  """Returns the defaults that follow from the input models and the GPU.

  It is the `derive_defaults` of `settings.resolve`.

  Args:
    config: The config so far, which has not been checked.
    model_dir: The run directory, in which moved inputs are looked for.
  """
  if model_dir:
    relocated = resume.relocate_inputs(config, model_dir)
    config = schema.merge(config, overrides.unflatten(relocated))
  defaults = {'task': _derive_task_defaults(config.task)}
  is_generator = isinstance(config.task, generator.GeneratorTask)
  dtype = distribution.select_dtype(config.runtime, allow_float16=is_generator)
  if dtype != config.runtime.mixed_precision_dtype:
    defaults['runtime'] = {'mixed_precision_dtype': dtype}
  return defaults


def _derive_task_defaults(task: training.Task) -> dict[str, Any]:
  if isinstance(task, distill.DistillTask) and task.init_checkpoint:
    teacher = model_resolver.open_model(task.init_checkpoint)
    _ = teacher.generator_config  # It raises for a model without a generator.
    return distill.derive_student_config(teacher.config, task.init_checkpoint)
  if isinstance(task, finetune.FinetuneTask) and task.init_checkpoint:
    base_model = model_resolver.open_model(task.init_checkpoint)
    _ = base_model.generator_config
    values = overrides.unflatten(
      finetune.derive_model_values(base_model.config)
    )
    return values['task'] | {'tokenizer': task.init_checkpoint}
  if not isinstance(task, generator.GeneratorTask) or not task.tokenizer:
    return {}
  tokenizer = model_resolver.get_tokenizer_config(task.tokenizer)
  defaults: dict[str, Any] = {
    'model': {'grid_size': tokenizer.grid_size, 'bits': tokenizer.bits}
  }
  for name in 'sampling', 'preview_sampling':
    allocation = getattr(task, name).tokens_allocation
    if sum(allocation or ()) != tokenizer.bits * task.model.patch_size**2:
      defaults[name] = {'tokens_allocation': None}
  return defaults


def dry_run(name: str, config: training.Experiment) -> str:
  """Returns the config as YAML, followed by comments on what the run needs."""
  runtime = config.runtime
  replica_count = distribution.get_cluster(runtime).worker_count * (
    distribution.count_gpus(runtime) or runtime.num_cpus
  )
  task = task_factory.get_task(config.task)
  model_config = config.task.get('model')
  lines = [
    *dry_run_lib.describe_run(task, replica_count),
    *quantization_resolver.describe_sites(
      getattr(model_config, 'resolve_quantization', dict)()
    ),
  ]
  return settings.to_yaml(name, config) + ''.join(
    f'# {line}\n' for line in '\n'.join(lines).splitlines()
  )


def bind_gin(files: Sequence[str], bindings: Sequence[str]) -> None:
  """Replaces gin's bindings with those of `files`, then of `bindings`."""
  gin.clear_config()
  try:
    gin.parse_config_files_and_bindings(files, bindings, finalize_config=False)
  except (ValueError, SyntaxError, ImportError) as error:
    raise BarError(f'gin: {" ".join(str(error).split())}') from error


@contextlib.contextmanager
def _convert_gin_errors() -> Iterator[None]:
  """Reports a TypeError in a call that has bindings as an invalid binding."""
  try:
    yield
  except TypeError as error:
    names = re.findall(r"In call to configurable '(\w+)'", str(error))
    bindings = f'macro. {gin.config_str()}'  # An undefined macro raises too.
    if not any(f'{name}.' in bindings for name in names):
      raise
    reason = str(error).splitlines()[0]
    raise BarError(
      f'gin: a binding has an invalid value ({reason}).'
    ) from error


def _check_gin_bindings_used() -> None:
  def find_bound_names(gin_config: str) -> set[str]:
    return set(re.findall(r'^(\S+\.\w+) =', gin_config, re.MULTILINE))

  unused = find_bound_names(gin.config_str()) - find_bound_names(
    gin.operative_config_str()
  )
  if unused:
    raise BarError(
      'These gin bindings have no effect on this run: '
      f'{format_list(sorted(unused))}.'
    )
