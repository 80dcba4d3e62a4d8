"""Initializes a network from a model directory, whose classes may differ."""

import logging
import re
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
import tf_keras

from official_bar import data
from official_bar.inference import validation
from official_bar.modeling import conditioning, generator, layers, lora
from official_bar.modeling.quantization import bounds
from official_bar.utils.errors import BarError, format_list
from official_bar.weights import adapter_file, model_directory, variable_io

_log = logging.getLogger(__name__)
_SYNSET_PATTERN = re.compile(r'n\d{8}')
_IMAGENET_CLASS_COUNT = 1000


def copy_weights(
  model: tf_keras.Model,
  base_model: model_directory.ModelDirectory,
  replacements: Mapping[str, np.ndarray] | None = None,
) -> None:
  """Copies the generator or the tokenizer of `base_model` into `model`.

  Args:
    model: The network to initialize. Its LoRA adapters keep their values, and
      so do conditioning variables that `base_model` does not have.
    base_model: The model directory to read.
    replacements: Arrays by variable path, to use in place of the stored ones.
  """
  replacements, variables = replacements or {}, layers.get_named_weights(model)
  expected_shapes = {
    name: variable.shape.as_list()
    for name, variable in variables.items()
    if lora.LORA_PATH_MARKER not in name
  }
  actual_shapes = dict(base_model.get_shapes(model.name)) | {
    name: list(value.shape) for name, value in replacements.items()
  }
  for name in expected_shapes.keys() | actual_shapes.keys():
    # Statistics of another quantization config are calibrated again.
    is_stale = bounds.AUTO_BOUND_PATH_MARKER in name and (
      expected_shapes.get(name) != actual_shapes.get(name)
    )
    if is_stale or (
      conditioning.PATH_MARKER in name and name not in actual_shapes
    ):
      expected_shapes.pop(name, None)
      actual_shapes.pop(name, None)
  variable_io.check_shapes(expected_shapes, actual_shapes, base_model.path)
  for name in expected_shapes:
    value = replacements.get(name)
    if value is None:
      value = base_model.read(model.name, name)
    variables[name].assign(tf.cast(value, variables[name].dtype))


def load_generator_weights(
  model: generator.Generator,
  class_names: Sequence[str],
  base_model: model_directory.ModelDirectory,
) -> None:
  """Copies the generator of `base_model` into `model`.

  The null class and every class of the same name keep their embedding. A new
  class starts as the null class plus its random initial value.

  Args:
    model: The generator to initialize.
    class_names: The name of each of its labels.
    base_model: The model directory to read.
  """
  for key in 'width', 'num_heads':
    expected = getattr(base_model.generator_config, key)
    if (actual := getattr(model.config, key)) != expected:
      raise BarError(
        f'task.model.{key} is {actual}, but {base_model.path} has {expected}.'
      )
  base_names = base_model.config.class_names
  base_labels = _find_base_labels(base_names, class_names)
  if _has_unmatched_numbers(base_names, class_names):
    # The base classes are dropped, so this only chooses initial embeddings.
    base_labels = list(range(len(base_names)))
  if dropped := sorted(set(range(len(base_names))) - set(base_labels)):
    _log.warning(
      'The new model has only the classes of the data, and drops %d of the %d '
      'classes of %s: %s.',
      len(dropped),
      len(base_names),
      base_model.path,
      format_list([base_names[label] for label in dropped], 12),
    )
  is_new = np.array([*base_labels, 0])[:, None] < 0
  embeddings = base_model.read('generator', adapter_file.CLASS_TABLE)
  embeddings = embeddings[[*base_labels, -1]]
  embeddings += is_new * model.backbone.classes.numpy()
  copy_weights(model, base_model, {adapter_file.CLASS_TABLE: embeddings})


def match_classes(
  base_names: Sequence[str], source: data.Source, mode: str = 'auto'
) -> tuple[list[str], list[int]]:
  """Appends the classes of `source` that a base model does not have.

  Args:
    base_names: The class names of the base model.
    source: The training data.
    mode: The value of `task.match_classes`.

  Returns:
    The merged class names, and the merged label of each class of `source`.

  Raises:
    BarError: If `mode` is `auto` and the labels of `source` could be either
      the base model's or new ones, or if `mode` is `index` and they cannot be
      the base model's.
  """
  source_names = source.class_names
  has_no_names = source.store.class_names is None
  is_ambiguous = has_no_names and (
    _has_unmatched_numbers(base_names, source_names)
  )
  if mode == 'auto' and is_ambiguous:
    if len(base_names) != _IMAGENET_CLASS_COUNT:
      raise BarError(
        f'{source.spec} has the labels 0 to {len(base_names) - 1} and no class '
        f'names, and the model has {len(base_names)} classes. Set '
        f'task.match_classes=index if label 0 is {base_names[0]!r}, or '
        'task.match_classes=name to add the labels as new classes.'
      )
    _log.info('Matching the 1,000 numeric labels with the classes by index.')
    mode = 'index'
  if mode == 'index':
    return list(base_names), _parse_indices(source_names, len(base_names))
  names, labels = list(base_names), []
  base_labels = _find_base_labels(base_names, source_names)
  for name, label in zip(source_names, base_labels, strict=True):
    if label < 0 or label in labels:
      label = len(names)
      names.append(name)
    labels.append(label)
  return names, labels


def _has_unmatched_numbers(
  base_names: Sequence[str], names: Sequence[str]
) -> bool:
  """Returns whether `names` are 0 to N - 1 for N base classes with names."""
  numbers = [str(index) for index in range(len(base_names))]
  return list(names) == numbers and set(base_names) != set(numbers)


def _parse_indices(names: Sequence[str], class_count: int) -> list[int]:
  for name in names:
    if not (name.isdecimal() and int(name) < class_count):
      raise BarError(
        f'task.match_classes is index, but the data has the class {name!r}; '
        f'expected integers from 0 to {class_count - 1}.'
      )
  return [int(name) for name in names]


def _find_base_labels(
  base_names: Sequence[str], names: Sequence[str]
) -> list[int]:
  """Returns the base label for each of `names`, or -1 if there is none."""
  is_imagenet = len(base_names) == len(names) == _IMAGENET_CLASS_COUNT and all(
    map(_SYNSET_PATTERN.fullmatch, names)
  )
  if is_imagenet and not set(base_names) & set(names):
    return np.argsort(np.argsort(names)).tolist()  # Labels follow the synsets.
  normalize = validation.normalize_class_name
  by_name = {name: i for i, name in reversed(list(enumerate(base_names)))}
  by_normalized_name = {normalize(name): i for name, i in by_name.items()}
  labels = [
    by_name.get(name, by_normalized_name.get(normalize(name), -1))
    for name in names
  ]
  # Where the base classes come first, two of one name each keep their label.
  if list(names[: len(base_names)]) == list(base_names):
    labels[: len(base_names)] = range(len(base_names))
  return labels
