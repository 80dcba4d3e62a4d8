"""Validates the arguments of `Model`'s methods, and converts them to arrays.

The checks run on the host, because XLA drops assertions.
"""

import functools
import numbers
import os
import reprlib
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from official_bar.configs import models
from official_bar.configs.parsing import schema
from official_bar.utils import image_io
from official_bar.utils.errors import BarError, format_list, format_suggestion

# A class number or name, a blend from classes to weights, or no class.
Label = int | str | Mapping[Any, float] | None
Labels = Sequence[Label] | np.ndarray

IMAGE_FILE_TYPES = (str, os.PathLike, Image.Image)
MAX_BLEND_CLASSES = 8
_MAX_LABEL_DIGITS = 18


def _is_integer(value: object) -> bool:
  return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def to_array(values: Any) -> np.ndarray:
  """Is `np.asarray`, with a `BarError` for a ragged list."""
  try:
    return np.asarray(values)
  except ValueError as error:
    raise BarError('The items of a list must all have one shape.') from error


def normalize_class_name(name: str) -> str:
  """Returns `name` without differences in case, underscores or whitespace."""
  name = _normalize_unicode(name).casefold()
  return ' '.join(name.replace('_', ' ').replace(',', ', ').split())


def _normalize_unicode(name: str) -> str:
  """Composes accents, which macOS file names store as separate code points."""
  return unicodedata.normalize('NFC', name)


def split_classes(text: str, class_names: Sequence[str]) -> list[str]:
  """Splits `text`, `a,b` or `[a,b]`, keeping each of `class_names` intact."""
  known = set(map(normalize_class_name, class_names))
  max_span = 1 + max((name.count(',') for name in class_names), default=0)

  def split_items(text: str) -> list[str]:
    fields, items = text.split(','), []
    while fields:
      span = min(max_span, len(fields))
      while span > 1 and (
        normalize_class_name(','.join(fields[:span])) not in known
      ):
        span -= 1
      item, fields = ','.join(fields[:span]), fields[span:]
      items.append(item if item in class_names else item.strip())
    return items

  items = split_items(text)
  is_bracketed = text[:1] + text[-1:] == '[]'
  if is_bracketed and normalize_class_name(items[0]) not in known:
    return split_items(text[1:-1])
  return items


def _parse_label(item: Any, class_names: Sequence[str]) -> int:
  """Returns a class number. A string is a name or, failing that, a number."""
  if isinstance(item, str):
    for normalize in _normalize_unicode, normalize_class_name:
      name = normalize(item)
      matches = [i for i, x in enumerate(class_names) if normalize(x) == name]
      if len(matches) > 1:
        raise BarError(
          f'{item!r} names the classes {format_list(matches)}. Pass a number.'
        )
      if matches:
        return matches[0]
    if not item.removeprefix('-').isdecimal() or len(item) > _MAX_LABEL_DIGITS:
      hint = format_suggestion(item, class_names)
      hint = hint or f' The classes are {format_list(class_names, 12)}.'
      raise BarError(f'There is no class {reprlib.repr(item)}.{hint}')
    item = int(item)
  if not _is_integer(item) or not 0 <= item < len(class_names):
    raise BarError(
      f'There is no class {item}. Labels are integers from 0 to '
      f'{len(class_names) - 1}.'
    )
  return int(item)


def to_label_list(labels: Any) -> Sequence[Any]:
  """Returns `labels`, a sequence or a one-dimensional array, as a sequence."""
  if to_array(labels).ndim != 1:
    raise BarError(
      'Pass labels as a list, such as [0] or ["cat"], not '
      f'{reprlib.repr(labels)}.'
    )
  return labels if isinstance(labels, Sequence) else np.asarray(labels).tolist()


def parse_labels(classes: Any, class_names: Sequence[str]) -> np.ndarray:
  """Returns int32 [B] for a list of `classes`: numbers or `class_names`."""
  parse = functools.lru_cache(None, typed=True)(
    lambda item: _parse_label(item, class_names)
  )
  return np.array([*map(parse, to_label_list(classes))], np.int32)


def normalize_label(
  label: Label, class_names: Sequence[str]
) -> int | dict[int | None, float] | None:
  """Returns `label` with class numbers in place of `class_names`."""
  if not isinstance(label, Mapping):
    return None if label is None else _parse_label(label, class_names)
  weights = to_array(list(label.values()))
  is_numeric = weights.dtype.kind in 'iuf' and weights.shape == (len(label),)
  if not (is_numeric and 0 < weights.sum() < np.inf and weights.min() >= 0):
    raise BarError(f'A blend needs weights from 0, not all 0; got {label}.')
  if len(label) > MAX_BLEND_CLASSES:
    raise BarError(
      f'A blend has at most {MAX_BLEND_CLASSES} classes; got {len(label)}.'
    )
  blend: dict[int | None, float] = {}
  for item, weight in zip(label, weights.tolist(), strict=True):
    number = None if item is None else _parse_label(item, class_names)
    blend[number] = blend.get(number, 0) + weight
  return blend


def parse_blends(
  labels: Any, class_names: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
  """Returns int32 classes [B, C] and their float32 weights, which sum to 1.

  Args:
    labels: A list of `Label`. None becomes the null class, `len(class_names)`,
      which also pads the blends that have fewer than C classes.
    class_names: The model's.
  """
  labels = to_label_list(labels)
  if not any(isinstance(label, Mapping | None) for label in labels):
    classes = parse_labels(labels, class_names)[:, None]
    return classes, np.ones_like(classes, np.float32)
  normalized = (normalize_label(label, class_names) for label in labels)
  blends = [x if isinstance(x, dict) else {x: 1.0} for x in normalized]
  null_class = len(class_names)
  classes = np.full([len(blends), max(map(len, blends))], null_class, np.int32)
  weights = np.zeros_like(classes, np.float32)
  for row, blend in enumerate(blends):
    classes[row, : len(blend)] = [null_class if x is None else x for x in blend]
    weights[row, : len(blend)] = np.divide(
      [*blend.values()], sum(blend.values())
    )
  return classes, weights


def broadcast_per_image(value: Any, count: int, name: str) -> list[Any]:
  """Returns `count` values for the parameter `name`, from one or from each."""
  shape = to_array(value).shape
  if shape not in ((), (count,)):
    raise BarError(
      f'{name} must be one value, or one for each of the {count} labels; got '
      f'shape {list(shape)}.'
    )
  return list(value) if shape else [value] * count


def parse_seed(value: Any) -> int:
  if not _is_integer(value) or not 0 <= value < 2**63:
    raise BarError(f'seed must be an integer in [0, 2^63), not {value}.')
  return int(value)


def parse_seeds(value: Any, count: int) -> np.ndarray:
  """Returns int64 [count] from one seed, or one for each image."""
  seeds = broadcast_per_image(value, count, 'seed')
  return np.array([*map(parse_seed, seeds)], np.int64)


def parse_sampling_values(
  defaults: models.Sampling, name: str, value: Any, count: int
) -> np.ndarray:
  """Returns float32 [count] of the sampling field `name`.

  Args:
    defaults: Supplies the value for None.
    name: `guidance_scale` or `temperature`.
    value: One value, or one for each image.
    count: The number of images.
  """

  @functools.lru_cache(None, typed=True)
  def parse_value(item: Any) -> float:
    changes = {} if item is None else {name: np.asarray(item).tolist()}
    return getattr(schema.replace(defaults, changes), name)

  if not to_array(value).shape:
    return np.full(count, parse_value(np.asarray(value).tolist()), np.float32)
  values = broadcast_per_image(value, count, name)
  return np.array([*map(parse_value, values)], np.float32)


def override_sampling_config(
  defaults: models.Sampling,
  guidance_scale: float | None,
  temperature: float | None,
  tokens_allocation: Sequence[int] | None,
) -> models.Sampling:
  """Returns `defaults` with each of the other arguments that is not None."""
  values = {
    'guidance_scale': guidance_scale,
    'temperature': temperature,
    'tokens_allocation': tokens_allocation,
  }
  return schema.replace(
    defaults,
    {k: np.asarray(v).tolist() for k, v in values.items() if v is not None},
  )


def check_positive_integers(**values: Any) -> None:
  """Raises a `BarError` unless each value is None or a positive integer."""
  for name, value in values.items():
    if value is not None and (not _is_integer(value) or value < 1):
      raise BarError(f'{name} must be a positive integer, not {value!r}.')


def parse_batch_size(value: Any, default: int) -> int:
  check_positive_integers(batch_size=value)
  return int(value or default)


def parse_strength(value: Any) -> float:
  if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
    raise BarError(f'strength must be from 0 to 1, not {value!r}.')
  return float(value)


def parse_indices(values: Any, count: int) -> np.ndarray:
  """Returns int64 [count]: `values`, or 0 to count - 1 for None."""
  array = np.arange(count) if values is None else to_array(values)
  if array.shape != (count,) or (count and array.dtype.kind not in 'iu'):
    raise BarError(
      f'indices must be {count} integers, one for each label; got '
      f'{reprlib.repr(values)}.'
    )
  return array.astype(np.int64)


def parse_orders(values: Any, count: int, num_tokens: int) -> np.ndarray:
  """Returns int32 [count, num_tokens], in which each row is a permutation."""
  array = to_array(values)
  is_valid = array.shape == (count, num_tokens)
  if not is_valid or (np.sort(array) != np.arange(num_tokens)).any():
    raise BarError(
      f"order must be 'raster', 'random', or {count} permutations of "
      f'{num_tokens} tokens; got {reprlib.repr(values)}.'
    )
  return array.astype(np.int32)


def parse_images(values: Any, size: int, channels: int = 3) -> np.ndarray:
  """Returns uint8 [B, size, size, channels].

  Args:
    values: One image, or a list or batch of them. A PIL image or a path is
      cropped. An array is uint8 [size, size], or has 1 to 4 channels last.
    size: The model's image size.
    channels: 3 composites transparent images. 4 adds alpha to opaque ones.
  """
  from official_bar.data import images  # Sampling does not need its codecs.

  shape = size, size, channels
  image_shapes = [(size, size), *((size, size, c) for c in range(1, 5))]

  def parse_image(value: Any) -> np.ndarray:
    if not isinstance(value, IMAGE_FILE_TYPES):
      array = to_array(value)
      if array.dtype != np.uint8 or array.shape not in image_shapes:
        raise BarError(
          f'Each image must be uint8 [{size}, {size}] or [{size}, {size}, C], '
          f'not {array.dtype} {list(array.shape)}. Pass PIL images or paths to '
          'have them cropped.'
        )
      if array.shape == shape:
        return array
      value = image_io.to_pil_image(array)
    return images.read_image(value, images.Crop(size, channels=channels))

  if isinstance(values, IMAGE_FILE_TYPES):
    values = [values]
  elif not isinstance(values, list | tuple):
    values = to_array(values)
    if values.ndim < 3 or values.shape in image_shapes:
      values = [values]
  return np.array([*map(parse_image, values)], np.uint8).reshape(-1, *shape)


def parse_bits(
  values: Any,
  config: models.Generator | models.Tokenizer,
  count: int | None = None,
  max_value: int = 1,
) -> np.ndarray:
  """Returns uint8 [B, cells, bits].

  Args:
    values: Integers from 0 to `max_value`.
    config: Gives the number of cells and bits.
    count: The expected B, if there is one.
    max_value: 2 also allows masked bits.
  """
  array, shape = to_array(values), (config.grid_size**2, config.bits)
  if array.shape[1:] != shape or count not in (None, len(array)):
    raise BarError(
      f'Bits must be [{count or "B"}, {shape[0]}, {shape[1]}], not '
      f'{list(array.shape)}.'
    )
  if not np.isin(array, range(max_value + 1)).all():
    raise BarError(f'Bits must be integers from 0 to {max_value}.')
  return array.astype(np.uint8)
