"""Locks the output directory of a recipe. It does not import TensorFlow."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from official_bar import data
from official_bar.recipes import plan_file
from official_bar.tasks import generated_samples
from official_bar.utils import outputs
from official_bar.weights import model_directory, model_resolver

TOKENS_SUBDIRECTORY = 'tokens'
# All but the first identify a fine-tuning run that was stored without a plan.
_MARKERS = (
  plan_file.FILENAME,
  *outputs.RUN_MARKERS,
  *(f'{TOKENS_SUBDIRECTORY}/{name}' for name in outputs.TOKEN_CACHE_MARKERS),
  f'{generated_samples.SUBDIRECTORY}/*.npy',
)


@contextlib.contextmanager
def lock_run_directory(
  command: str, directory: Path, data_spec: str, model_spec: str | None
) -> Iterator[None]:
  """Checks a recipe's paths, and holds the lock on its output directory.

  Args:
    command: The name of the recipe.
    directory: The output: a new directory, or an earlier run.
    data_spec: The training data; empty if there is none.
    model_spec: The base model, if there is one.
  """
  input_paths = data.list_input_paths(data_spec)
  if model_spec is not None:
    if not model_resolver.is_model(model_spec):
      model_resolver.open_model(model_spec)  # Raises an error with the cause.
    if path := model_directory.find_model_directory(model_spec):
      input_paths.append(path)
  outputs.check_checkpoint_path(directory)
  with outputs.lock_resumable_directory(
    directory, f'a run of bar {command}', _MARKERS, inputs=input_paths
  ):
    yield
