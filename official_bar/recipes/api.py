"""`official_bar.fit`, `finetune` and `distill`, which the commands call.

Each checks its arguments before it imports TensorFlow, and counts that import
as a part of its time budget.
"""

import numbers
import os
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from official_bar import data as data_lib
from official_bar.configs.parsing import overrides as overrides_lib
from official_bar.data import in_memory
from official_bar.inference import model as model_lib
from official_bar.inference import validation
from official_bar.recipes import run_directory
from official_bar.utils import files, hardware
from official_bar.utils import progress as progress_lib
from official_bar.utils.errors import BarError

if TYPE_CHECKING:
  from official_bar.recipes import base

Settings = Mapping[str, Any] | Sequence[str]
Captions = bool | Literal['filenames']

_MAX_MINUTES = 30 * 24 * 60


def fit(
  data: Any,
  output: files.PathLike,
  *,
  image_size: int | None = None,
  minutes: float | None = None,
  init: files.PathLike | model_lib.Model | None = None,
  pretrained: bool = True,
  background: str | None = None,
  captions: Captions = False,
  settings: Settings = (),
  progress: progress_lib.ProgressCallback | None = None,
) -> model_lib.Model:
  """Trains a tokenizer and a generator, and returns the model.

  Ctrl-C saves a checkpoint and ends the call. The same call resumes from it,
  and the same call with more `minutes` continues a finished fit.

  Args:
    data: A source's name or path, a list of images, or a mapping from class
      names to such lists. An image is a PIL image, a path or a uint8 array.
    output: The run directory. The fit ends by writing `report.txt` there.
    image_size: In pixels. None chooses one for the data and the time.
    minutes: The time budget. None chooses one for the data.
    init: An earlier fit to start from.
    pretrained: Without `init`, whether to start from the included base model
      where it suits the images and the time. Otherwise the weights are random.
    background: A color over which transparent images are composited. With
      None, such images give an RGBA model.
    captions: True trains on the data's captions, and `filenames` takes the
      file names as captions.
    settings: Config values by dotted key, or `KEY=VALUE` strings.
    progress: Is called with a description, the count done and the total. An
      exception from it ends the call, after a checkpoint.
  """
  start_time = time.monotonic()
  validation.check_positive_integers(image_size=image_size)
  _check_minutes(minutes)
  overrides = _merge_overrides(settings, captions)
  spec = _get_data_spec(data, background, captions)
  directory = files.expand_path(output)
  model_spec = None if init is None else _get_model_spec(init)
  with run_directory.lock_run_directory('fit', directory, spec, model_spec):
    from official_bar.recipes import fit as fit_lib

    hardware.suit_small_ops()
    recipe = fit_lib.FitRecipe(
      spec, directory, overrides, minutes, image_size, model_spec, pretrained
    )
    return _run_recipe(recipe, start_time, progress)


def finetune(
  model: files.PathLike | model_lib.Model,
  data: Any,
  output: files.PathLike,
  *,
  steps: int | None = None,
  rank: int | None = None,
  train_blocks: int | None = None,
  drop_classes: bool = False,
  check_tokenizer: bool = True,
  background: str | None = None,
  captions: Captions = False,
  settings: Settings = (),
  progress: progress_lib.ProgressCallback | None = None,
) -> model_lib.Model:
  """Fine-tunes a model on some data, and returns the new model.

  Args:
    model: A loaded model, or whatever `load` takes.
    data: See `fit`.
    output: The run directory.
    steps: The number of updates. None is 50 epochs, within limits.
    rank: Trains LoRA adapters of this rank. None does so only where training
      every weight does not suit the device.
    train_blocks: Trains only the classes and this many of the last blocks.
    drop_classes: Whether to drop the model's classes that the data lacks.
    check_tokenizer: Whether to raise an error if the tokenizer reconstructs
      the images poorly.
    background: The color over which transparent images are composited.
    captions: See `fit`.
    settings: See `fit`. They take precedence over the other arguments.
    progress: See `fit`.
  """
  start_time = time.monotonic()
  validation.check_positive_integers(
    steps=steps, rank=rank, train_blocks=train_blocks
  )
  overrides = _merge_overrides(settings, captions, rank, steps)
  if drop_classes:
    overrides.setdefault('task.replay', None)
  spec = _get_data_spec(data, background, captions)
  directory, model_spec = files.expand_path(output), _get_model_spec(model)
  with run_directory.lock_run_directory(
    'finetune', directory, spec, model_spec
  ):
    from official_bar.recipes import finetune as finetune_lib

    recipe = finetune_lib.FinetuneRecipe(
      model_spec, spec, directory, overrides, train_blocks, check_tokenizer
    )
    return _run_recipe(recipe, start_time, progress)


def distill(
  model: files.PathLike | model_lib.Model,
  output: files.PathLike,
  *,
  data: Any = None,
  minutes: float | None = None,
  rank: int | None = None,
  captions: Captions = False,
  settings: Settings = (),
  progress: progress_lib.ProgressCallback | None = None,
) -> model_lib.Model:
  """Returns a copy of a model that samples without guidance, in fewer rounds.

  Args:
    model: The teacher: a loaded model, or whatever `load` takes.
    output: The run directory.
    data: Images of the teacher's classes, as for `fit`. None trains on the
      teacher's samples.
    minutes: The time budget. None is 5, or 120 from 50M parameters.
    rank: See `finetune`.
    captions: See `fit`. A teacher that takes prompts needs them.
    settings: See `fit`.
    progress: See `fit`.
  """
  start_time = time.monotonic()
  validation.check_positive_integers(rank=rank)
  _check_minutes(minutes)
  if captions and data is None:
    raise BarError(f'captions is {captions!r}, which needs data.')
  overrides = _merge_overrides(settings, captions, rank)
  spec = '' if data is None else _get_data_spec(data, None, captions)
  directory, model_spec = files.expand_path(output), _get_model_spec(model)
  with run_directory.lock_run_directory('distill', directory, spec, model_spec):
    from official_bar.recipes import distill as distill_lib

    recipe = distill_lib.DistillRecipe(
      model_spec, spec, directory, overrides, minutes
    )
    return _run_recipe(recipe, start_time, progress)


def _run_recipe(
  recipe: 'base.Recipe',
  start_time: float,
  progress: progress_lib.ProgressCallback | None,
) -> model_lib.Model:
  from official_bar.recipes import stages

  with progress_lib.report_to(progress):
    stages.run_recipe(recipe, start_time)
  return model_lib.load(recipe.output_directory)


def _check_minutes(minutes: Any) -> None:
  is_number = isinstance(minutes, numbers.Real) and minutes is not True
  if minutes is not None and not (is_number and 0 < minutes <= _MAX_MINUTES):
    raise BarError(
      f'minutes is {minutes!r}; expected a number above 0 and at most '
      f'{_MAX_MINUTES}.'
    )


def _merge_overrides(
  settings: Settings,
  captions: Captions,
  rank: int | None = None,
  steps: int | None = None,
) -> overrides_lib.FlatConfig:
  """Returns `settings` over the config values that the options stand for."""
  if captions not in (False, True, 'filenames'):
    raise BarError(
      f"captions is {captions!r}; expected True, False or 'filenames'."
    )
  options = {
    'task.train_data.captions': bool(captions),
    'task.rank': rank,
    'trainer.train_steps': steps,
  }
  overrides = {key: value for key, value in options.items() if value}
  return overrides | overrides_lib.parse_overrides(settings)


def _get_data_spec(
  data: Any, background: str | None, captions: Captions
) -> str:
  return data_lib.add_source_options(
    in_memory.materialize_source(data),
    background=background,
    caption='filenames' if captions == 'filenames' else None,
  )


def _get_model_spec(model: files.PathLike | model_lib.Model) -> str:
  if isinstance(model, model_lib.Model):
    if model.directory.adapters:
      raise BarError(
        'model was loaded with adapters, which a run cannot start from. Pass '
        'the run that they were exported from.'
      )
    model = model.directory.path
  if isinstance(model, str):
    return model
  if not isinstance(model, os.PathLike):
    raise BarError(
      f'model is of type {type(model).__name__}; expected a Model or a path.'
    )
  return str(files.expand_path(model).absolute())  # Never a released name.
