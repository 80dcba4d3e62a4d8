"""Translates the authors' config keys into this package's keys."""

import logging
from typing import Any

from official.core import exp_factory

from official_bar.configs import generator, models, presets, tokenizer, training
from official_bar.configs.parsing import (
  interpolation,
  overrides,
  scalars,
  schema,
)
from official_bar.configs.parsing.overrides import FlatConfig
from official_bar.configs.upstream import key_mapping
from official_bar.utils import files
from official_bar.utils.errors import BarError, format_list, format_suggestion

_log = logging.getLogger(__name__)

_UPSTREAM_KEYS = key_mapping.GENERATOR | key_mapping.TOKENIZER
_PLACEHOLDER_PREFIX = '/path/to/'
# The authors' code has no defaults for these, and weights do not show them all.
_REQUIRED_GENERATOR_KEYS = (
  'model.vq_model.token_size',
  'model.generator.hidden_size',
  'model.generator.num_hidden_layers',
  'model.generator.num_attention_heads',
  'model.generator.image_seq_len',
  'model.generator.condition_num_classes',
)


def is_upstream_key(key: str) -> bool:
  return key in _UPSTREAM_KEYS


def get_key_aliases(config: training.Experiment) -> dict[str, str]:
  """Returns the native key of each upstream key that needs no conversion."""
  optimizer = config.trainer.optimizer_config.optimizer.type
  return {
    key: target.replace('*', optimizer)
    for key, target in _get_table(config).items()
    if isinstance(target, str)
  }


class Translator:
  """Translates successive layers of a config.

  Attributes:
    unused_keys: The upstream keys that were set and have no effect.
  """

  def __init__(self) -> None:
    self.unused_keys: set[str] = set()
    self._input_paths = {key_mapping.TOKENS: '', key_mapping.SHARDS: ''}
    self._unsatisfied: dict[str, tuple[key_mapping.DerivedKey, float]] = {}

  def translate(
    self, layer: FlatConfig, config: training.Experiment
  ) -> FlatConfig:
    """Returns `layer`, which will be applied to `config`, with native keys."""
    native = {key: value for key, value in layer.items() if _is_native(key)}
    upstream = {key: layer[key] for key in layer if key not in native}
    targets = {
      key: _get_target(key, config) for key in [*upstream, key_mapping.SHARDS]
    }
    upstream = self._select_input_path(upstream)

    # The optimizer's name is first, since it selects the branch of its options.
    for key in sorted(upstream, key=lambda key: key != 'optimizer.name'):
      target, value = targets[key], upstream[key]
      if target is None:
        self.unused_keys.add(key)
      elif isinstance(target, key_mapping.DerivedKey):
        self._unsatisfied[key] = target, scalars.convert(float, value, key)
      else:
        if isinstance(target, key_mapping.ConvertedKey):
          value, target = target.convert(value, key), target.key
        optimizer = native.get(
          f'{key_mapping.OPTIMIZER}.type',
          config.trainer.optimizer_config.optimizer.type,
        )
        target = target.replace('*', str(optimizer).lower())
        translated = overrides.flatten({target: value})
        if duplicates := native.keys() & translated.keys():
          raise BarError(
            f'{key} and {min(duplicates)} set the same value. Remove one.'
          )
        native |= translated
    return native

  def discard_satisfied_keys(self, config: training.Experiment) -> None:
    """Stops tracking the derived keys whose values agree with `config`."""
    self._unsatisfied = {
      key: (target, value)
      for key, (target, value) in self._unsatisfied.items()
      if value != target.compute(config)
    }

  def check_derived_keys(self, config: training.Experiment) -> None:
    """Raises for a derived key whose value has agreed with no layer."""
    for key, (target, value) in self._unsatisfied.items():
      raise BarError(
        f'{key} is {value:.12g}, but must be {target.compute(config)} to agree '
        f'with {target.source}. Change it or remove it.'
      )

  def _select_input_path(self, upstream: FlatConfig) -> FlatConfig:
    """Drops placeholder paths. As upstream, cached tokens override shards."""
    upstream = {
      key: value
      for key, value in upstream.items()
      if not (key.startswith('dataset.') and _is_placeholder(value))
    }
    if path_keys := upstream.keys() & self._input_paths.keys():
      self._input_paths |= {key: upstream.pop(key) for key in path_keys}
      tokens, shards = self._input_paths.values()
      upstream[key_mapping.SHARDS] = tokens or shards
      self.unused_keys.discard(key_mapping.SHARDS)
      if tokens and shards:
        self.unused_keys.add(key_mapping.SHARDS)
    return upstream


def read_generator_config(
  path: files.PathLike,
) -> tuple[models.Generator, models.Sampling]:
  """Reads the `model` section of one of the authors' generator YAML files."""
  values = overrides.read_file(path)
  if missing := [key for key in _REQUIRED_GENERATOR_KEYS if key not in values]:
    raise BarError(
      f"{path} lacks {format_list(missing)}. Pass the generator's YAML file."
    )
  resolve_value = interpolation.build_resolver(
    values, {k: v for k, v in values.items() if interpolation.has_reference(v)}
  )
  model_values = {
    key: resolve_value(key, value)
    for key, value in values.items()
    if key.startswith('model.')
  }
  translator = Translator()
  config = training.Experiment(task=generator.GeneratorTask())
  native = translator.translate(model_values, config)
  config = schema.replace(config, overrides.unflatten(native))
  translator.discard_satisfied_keys(config)
  translator.check_derived_keys(config)
  task: Any = config.task
  name = str(values.get('experiment.name'))
  return task.model, _select_sampling(task.preview_sampling, name, path)


def _select_sampling(
  preview_sampling: models.Sampling, name: str, path: files.PathLike
) -> models.Sampling:
  """Returns a released file's published sampling config, or else the file's."""
  if name in presets.GENERATORS:
    released = exp_factory.get_exp_config(name).task.preview_sampling
    if schema.to_dict(preview_sampling) == schema.to_dict(released):
      _log.info('The model takes the published sampling settings of %s.', name)
      return presets.GENERATORS[name].sampling
  _log.info(
    'The model takes the sampling settings in %s. The authors use those for '
    "previews: to change them, edit `sampling` in the model's config.yaml.",
    path,
  )
  return preview_sampling


def _get_table(config: training.Experiment) -> key_mapping.Table:
  is_tokenizer = isinstance(config.task, tokenizer.TokenizerTask)
  return key_mapping.TOKENIZER if is_tokenizer else key_mapping.GENERATOR


def _is_native(key: str) -> bool:
  top_level_keys = schema.get_declared_fields(training.Experiment)
  return key.partition('.')[0] in top_level_keys


def _is_placeholder(value: Any) -> bool:
  return str(value).startswith(_PLACEHOLDER_PREFIX)


def _get_target(key: str, config: training.Experiment) -> key_mapping.Target:
  """Returns the table's entry for an upstream key, or raises."""
  table = _get_table(config)
  if key in table:
    return table[key]
  if key in _UPSTREAM_KEYS:
    kind = 'generator' if key in key_mapping.GENERATOR else 'tokenizer'
    raise BarError(
      f'{key} is a key of a {kind}. Choose an --experiment that trains one.'
    )
  native_keys = overrides.flatten(schema.to_dict(config))
  hint = format_suggestion(key, [*table, *native_keys])
  if full_keys := [other for other in native_keys if other.endswith(f'.{key}')]:
    hint = f' Did you mean {min(full_keys, key=len)!r}?'
  raise BarError(f'Unknown config key {key!r}.{hint}')
