"""Describes what a run will do and how much memory it needs."""

from official_bar import data
from official_bar.configs import training
from official_bar.data.sources import factory, scanner
from official_bar.tasks import base, memory_planner
from official_bar.utils import hardware
from official_bar.utils.errors import BarError


def describe_schedule(
  config: training.Experiment, example_count: int
) -> list[str]:
  """Returns lines on the epochs over `example_count` and the learning rate."""
  batch_size = config.task.train_data.global_batch_size
  step_count = config.trainer.last_step
  schedule = config.trainer.optimizer_config.learning_rate
  return [
    f'Epochs: {step_count * batch_size / example_count:.4g} in {step_count} '
    f'steps over {example_count} examples',
    f'Learning rate: base {schedule.base_rate:g}, peak '
    f'{schedule.get_peak_rate(batch_size):g}',
  ]


def describe_run(task: base.Task, replica_count: int) -> list[str]:
  """Returns the lines of `--dry_run`. It counts the data but reads no image."""
  config = task.experiment
  example_count, sources = config.task.train_data.num_examples, []
  try:
    store = scanner.open_store(
      task.input_path, task.needs_labels, config.task.train_data.captions
    )
  except BarError as error:
    lines = [f'The data is not counted. {error}']
  else:
    held_out_count = int(factory.get_validation_mask(store).sum())
    example_count = len(store.labels) - held_out_count
    lines = [
      *factory.describe_store(task.input_path, store),
      factory.describe_splits(store, example_count, held_out_count),
      *store.report.format_warnings(),
    ]
    sources.append(data.Source.from_store(task.input_path, store))
  footprint = task.footprint(*sources)
  plan = memory_planner.select_plan(
    config, footprint, replica_count, hardware.get_device()
  )
  parameter_count = (
    memory_planner.count_parameters(footprint.shapes)
    + footprint.low_precision_parameters
  )
  lines += [
    *describe_schedule(config, example_count),
    f'Parameters: {parameter_count:,}',
    *plan.describe(),
  ]
  try:
    plan.check_fits_in_memory()
  except BarError as error:
    return [*lines, str(error)]
  return lines + plan.collect_warnings()
