"""Prints the batch sizes that are selected for common amounts of GPU memory.

    python -m benchmarks.memory_plans [GB ...]

These are the planners' estimates in 16 bits. Generators train from tokens.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import harness, synthetic

# isort: split
from official.core import task_factory

from official_bar.configs import settings
from official_bar.tasks import memory_planner
from official_bar.utils import hardware
from official_bar.utils.errors import BarError

_JOBS = {
  'BAR-B': ('bar_b', {}),
  'BAR-B, LoRA rank 16': ('bar_b', {'task.rank': 16}),
  'BAR-L': ('bar_l', {}),
  'BAR-L, LoRA rank 16': ('bar_l', {'task.rank': 16}),
}


def describe_plan(plan: memory_planner.MemoryPlan) -> str:
  try:
    plan.check_fits_in_memory()
  except BarError:
    return 'none'
  return f'{plan.size}{"r" if plan.remat else ""}'


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument(
    'gigabytes', type=float, nargs='*', default=[5, 14, 21, 23, 40, 80]
  )
  sizes = parser.parse_args().gigabytes
  gpus = [hardware.Device('GPU', size * 1e9, True, True) for size in sizes]
  harness.print_header('micro-batch; r is remat', *(f'{x:g} GB' for x in sizes))
  for title, (name, overrides) in _JOBS.items():
    with tempfile.TemporaryDirectory() as root:
      synthetic.write_token_data(
        Path(root), synthetic.build_model_config(name).generator
      )
      overrides = overrides | {
        'task.tokenizer': Path(root, 'tokenizer'),
        'task.train_data.input_path': Path(root, 'tokens'),
      }
      if 'task.rank' in overrides:  # The base model is not loaded.
        overrides['task.init_checkpoint'] = overrides['task.tokenizer']
      config = settings.resolve(name, overrides=overrides)
      task = task_factory.get_task(config.task)
      footprint = task.footprint(task.train_source)
    plans = [memory_planner.select_plan(config, footprint, 1, x) for x in gpus]
    harness.print_row(title, *map(describe_plan, plans))


if __name__ == '__main__':
  main()
