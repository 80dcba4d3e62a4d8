"""Generates images into a directory of PNG files, a PNG grid or a GIF.

Every output is written atomically. Samples, variations and inpaintings are
streamed, and their PNG metadata holds the call that reproduces them.
"""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from official_bar.inference import image_metadata, sampling_job, validation
from official_bar.inference import model as model_lib
from official_bar.utils import files, image_io, outputs, progress
from official_bar.utils.errors import BarError

_MAX_GRID_IMAGES = 1024
_MAX_GRID_PIXELS = 2**28  # That many images of 512×512.
_CLASS_COLUMN_COUNTS = range(4, 13)  # In this range, each class gets a column.
# An output with one of these suffixes is not meant to be a directory.
_FILE_SUFFIXES = frozenset(
  {'.jpg', '.jpeg', '.webp', '.gif', '.bmp', '.tif', '.tiff', '.avif', '.heic'}
  | {'.png', '.pdf', '.svg', '.npy', '.npz', '.zip', '.tar'}
)

_SaveImage = Callable[[int, np.ndarray, image_metadata.ImageMetadata], None]


def check_output(
  output: Path,
  overwrite: bool,
  inputs: outputs.InputPaths = (),
  suffixes: Sequence[str] = ('.png',),
) -> None:
  """Raises a `BarError` if images cannot be written to `output`.

  Args:
    output: A directory, or a file with one of `suffixes`.
    overwrite: Whether it may exist.
    inputs: The paths that the caller reads.
    suffixes: The file types that the caller writes.
  """
  suffix = output.suffix.lower()
  if suffix in _FILE_SUFFIXES and suffix not in suffixes:
    raise BarError(
      f'Cannot write a {suffix} file. The output must be a directory or a '
      f'{" or ".join(suffixes)} file.'
    )
  outputs.check_output(
    output,
    is_directory=suffix not in suffixes,
    overwrite=overwrite,
    inputs=inputs,
  )


def list_inputs(model: model_lib.Model, *images: Any) -> list[files.PathLike]:
  """Returns the paths of `model`, its adapters, and the files in `images`."""
  adapters = [path for path, _ in model.directory.adapters]
  paths = [x for x in images if isinstance(x, str | os.PathLike)]
  return [model.directory.path, *adapters, *paths]


def write_samples(
  model: model_lib.Model,
  output: files.PathLike,
  labels: validation.Labels,
  *,
  overwrite: bool = False,
  **options: Any,
) -> None:
  """Writes `model.sample(labels, **options)`.

  Args:
    model: The model.
    output: A directory, or a `.png` file for a grid.
    labels: The class, blend or None of each image.
    overwrite: Whether an earlier output is replaced.
    **options: The keywords of `SamplingJob`, such as `seed` and `prompts`.
  """
  writer = _JobWriter(model, output, overwrite, list_inputs(model))
  writer.write(labels, options, 'sample', model_lib.Model.sample)


def write_variations(
  model: model_lib.Model,
  output: files.PathLike,
  image: Any,
  labels: validation.Labels,
  *,
  strength: float = 0.5,
  overwrite: bool = False,
  **options: Any,
) -> None:
  """Writes `model.vary(image, labels, strength=...)`. See `write_samples`."""
  from official_bar.inference import inpainting

  writer = _JobWriter(model, output, overwrite, list_inputs(model, image))
  strength = validation.parse_strength(strength)
  image = inpainting.to_pil_image(image)

  def generate(replica: model_lib.Model, **arguments: Any) -> np.ndarray:
    return replica.vary(image, strength=strength, **arguments)

  writer.write(labels, options, 'vary', generate, strength=strength)


def write_inpaintings(
  model: model_lib.Model,
  output: files.PathLike,
  image: Any,
  mask: Any,
  labels: validation.Labels,
  *,
  margins: dict[str, int] | None = None,
  order: str = 'kept_first',
  overwrite: bool = False,
  **options: Any,
) -> float:
  """Writes `model.inpaint(image, mask, labels)`. See `write_samples`.

  With `margins`, by side, and no `mask`, it writes `model.extend` instead.

  Returns:
    The fraction of the pixels that were regenerated.
  """
  from official_bar.inference import inpainting

  writer = _JobWriter(model, output, overwrite, list_inputs(model, image, mask))
  if margins:
    if mask is not None:
      raise BarError(f'Pass a mask or margins, not both; got {margins} too.')
    image, mask = inpainting.pad_for_outpainting(image, **margins)
  crop = inpainting.InpaintingInput(
    image, mask, model.image_size, model.channels
  )

  def generate(replica: model_lib.Model, **arguments: Any) -> Iterator[Any]:
    squares = replica.inpaint(crop.square, crop.hole, order=order, **arguments)
    # Lazily, because a batch of full-size photographs could fill the memory.
    return map(crop.paste, squares)

  method = 'extend' if margins else 'inpaint'
  writer.write(labels, options, method, generate, order=order, **margins or {})
  return float(crop.marked.mean())


def write_sheet(
  model: model_lib.Model,
  output: files.PathLike,
  *arguments: Any,
  overwrite: bool = False,
  **options: Any,
) -> None:
  """Writes `model.sheet(*arguments, **options)` to the PNG file `output`."""
  with _create_file(output, overwrite, list_inputs(model)) as staged:
    image_io.save_png(staged, model.sheet(*arguments, **options))


def write_interpolation(
  model: model_lib.Model,
  output: files.PathLike,
  *ends: Any,
  overwrite: bool = False,
  **options: Any,
) -> None:
  """Writes `model.interpolate(*ends, **options)` to the GIF file `output`."""
  with _create_file(output, overwrite, list_inputs(model, *ends)) as staged:
    staged.write_bytes(image_io.encode_gif(model.interpolate(*ends, **options)))


def _create_file(
  output: files.PathLike, overwrite: bool, inputs: outputs.InputPaths
) -> contextlib.AbstractContextManager[Path]:
  return outputs.create_output(
    files.expand_path(output),
    is_directory=False,
    overwrite=overwrite,
    inputs=inputs,
  )


class _JobWriter:
  """Runs a `SamplingJob` into one output."""

  def __init__(
    self,
    model: model_lib.Model,
    output: files.PathLike,
    overwrite: bool,
    inputs: Sequence[files.PathLike],
  ):
    self._model, self._output = model, files.expand_path(output)
    self._overwrite, self._inputs = overwrite, inputs
    check_output(self._output, overwrite, inputs)

  def write(
    self,
    labels: validation.Labels,
    options: dict[str, Any],
    method: str,
    generate: Callable[..., Iterable[np.ndarray]],
    **arguments: Any,
  ) -> None:
    """Writes what `generate` yields, as calls of `method` with `arguments`."""
    model, count = self._model, len(validation.to_label_list(labels))
    is_grid = self._output.suffix.lower() == '.png'
    if is_grid and count > _MAX_GRID_IMAGES:
      raise BarError(
        f'A grid holds up to {_MAX_GRID_IMAGES} images, not {count}. Write to '
        'a directory.'
      )
    _ = model.image_size  # Raises before the work if there is no tokenizer.
    job = sampling_job.SamplingJob(model, labels, **options)
    batches = job.iterate_batches(model.get_replicas(), generate=generate)
    with (
      self._open_grid(count) if is_grid else self._open_directory() as save,
      contextlib.closing(batches),
      progress.ProgressBar('Sampling', count) as progress_bar,
    ):
      images = itertools.chain.from_iterable(batches)
      for index, image in zip(job.order, images, strict=True):
        metadata = job.describe_image(model, index, method, **arguments)
        save(index, image, metadata)
        progress_bar.update()

  @contextlib.contextmanager
  def _open_directory(self) -> Iterator[_SaveImage]:
    with image_io.create_image_directory(
      self._output, self._overwrite, self._inputs
    ) as save:
      yield lambda index, image, metadata: save(
        f'{index:06d}_{image_metadata.sanitize_name(metadata.name)}.png',
        image,
        metadata.to_text(),
      )

  @contextlib.contextmanager
  def _open_grid(self, count: int) -> Iterator[_SaveImage]:
    tiles = {}

    def add_tile(
      index: int, image: np.ndarray, metadata: image_metadata.ImageMetadata
    ) -> None:
      if count * math.prod(image.shape[:2]) > _MAX_GRID_PIXELS:
        raise BarError(
          f'{count} images of {image.shape[1]}×{image.shape[0]} are too large '
          'for one grid. Write to a directory.'
        )
      tiles[index] = image, metadata

    with _create_file(self._output, self._overwrite, self._inputs) as staged:
      yield add_tile
      images, items = zip(*(tiles[i] for i in range(count)), strict=True)
      image_io.save_png(
        staged,
        _make_captioned_grid(images, [item.name for item in items]),
        image_metadata.merge_metadata(items).to_text(),
      )


def _make_captioned_grid(
  images: Sequence[np.ndarray], names: list[str]
) -> np.ndarray:
  """Returns a grid, with a column per name if `names` has a short cycle."""
  if len(images) == 1:
    return images[0]
  period = next(n for n in itertools.count(1) if names[n:] == names[:-n])
  if period in _CLASS_COLUMN_COUNTS:
    return image_io.make_grid(images, period, names[:period])
  return image_io.make_grid(images, captions=names)
