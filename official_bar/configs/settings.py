"""Resolves an experiment, config files and overrides into a run's config."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from official.core import exp_factory

from official_bar.configs import (  # noqa: F401  They register experiments.
  demo,
  distill,
  fit,
  generator,
  tokenizer,
  training,
)
from official_bar.configs.parsing import interpolation, schema, yaml_io
from official_bar.configs.parsing import overrides as overrides_lib
from official_bar.configs.parsing.overrides import FlatConfig, Overrides
from official_bar.configs.upstream import translator as translator_lib
from official_bar.utils import files, tf_internals
from official_bar.utils.errors import BarError, format_suggestion

_log = logging.getLogger(__name__)

# The key under which a saved config names its experiment.
_EXPERIMENT_KEY = 'experiment'

DeriveDefaults = Callable[[training.Experiment], Mapping[str, Any]]


def list_experiments() -> dict[str, str]:
  """Returns a summary of each registered experiment but Model Garden's own."""
  registry = tf_internals.get_registered_experiments()
  return {
    name: (factory.__doc__ or '').strip().partition('\n')[0]
    for name, factory in sorted(registry.items())
    if callable(factory) and not factory.__module__.startswith('official.')
  }


def get_experiment_name(
  experiment: str | None, config_files: Sequence[files.PathLike] = ()
) -> str:
  """Returns `experiment` or, if it is None, the one `config_files` name."""
  return experiment or _find_experiment_name(
    [overrides_lib.read_file(path) for path in config_files]
  )


def resolve(
  experiment: str | None,
  config_files: Sequence[files.PathLike] = (),
  params_override: str = '',
  overrides: Overrides = (),
  recipe: Mapping[str, Any] | None = None,
  derive_defaults: DeriveDefaults = lambda _: {},
) -> training.Experiment:
  """Returns the validated, locked config of a run.

  Each of the first four arguments takes precedence over the one before.

  Args:
    experiment: The experiment that provides the defaults. None selects the one
      that the files name.
    config_files: YAML files, with this package's keys or the authors'.
    params_override: `a=1,b=2`, YAML or JSON text, or the path of a file.
    overrides: `KEY=VALUE` strings, or a mapping with nested or dotted keys.
    recipe: Values that replace the experiment's defaults.
    derive_defaults: Returns defaults that depend on other values. It receives
      the config before validation, and cannot change a key that was set.
  """
  layers = [overrides_lib.read_file(path) for path in config_files]
  defaults = _get_defaults(experiment or _find_experiment_name(layers))
  defaults = _merge_flat(defaults, overrides_lib.flatten(recipe or {}))
  for layer in layers:
    layer.pop(_EXPERIMENT_KEY, None)
  layers.append(overrides_lib.parse_params_override(params_override or ''))
  layers.append(overrides_lib.parse_overrides(overrides))
  if 'config' in layers[-1]:
    raise BarError('Pass the file as --config_file=FILE, not as config=FILE.')

  resolved_layers = [_drop_references(layer) for layer in layers]
  config, translator = _apply_layers(defaults, resolved_layers, derive_defaults)
  # A reference may name a derived default, which may depend on a reference.
  for _ in range(2):
    previous, resolved_layers = resolved_layers, _interpolate(config, layers)
    if resolved_layers != previous:
      config, translator = _apply_layers(
        defaults, resolved_layers, derive_defaults
      )

  config = schema.replace(config, {})
  translator.check_derived_keys(config)
  _check_driver_fields(defaults, config)
  if translator.unused_keys:
    _log.warning(
      "These keys of the authors' have no counterpart and no effect: %s. The "
      'global batch is task.train_data.global_batch_size (%d).',
      ', '.join(sorted(translator.unused_keys)),
      config.task.train_data.global_batch_size,
    )
  return config


def to_yaml(name: str, config: training.Experiment) -> str:
  """Returns YAML that `resolve` reads as `config` of experiment `name`."""
  values = interpolation.escape(schema.to_dict(config))
  return yaml_io.dump({_EXPERIMENT_KEY: name, **values})


def diff_configs(
  old: Mapping[str, Any], new: Mapping[str, Any]
) -> list[tuple[str, Any, Any]]:
  """Returns (dotted key, `old` value, `new` value); an absent value is None."""
  old, new = overrides_lib.flatten(old), overrides_lib.flatten(new)
  return [
    (key, old.get(key), new.get(key))
    for key in {**old, **new}
    if old.get(key) != new.get(key)
  ]


def _get_defaults(name: str) -> training.Experiment:
  if name not in (names := list_experiments()):
    raise BarError(
      f'Unknown experiment {name!r}.{format_suggestion(name, names)} Choose an '
      f'--experiment: {", ".join(names)}, or --import the file of your own.'
    )
  config = exp_factory.get_exp_config(name)
  if not isinstance(config, training.Experiment):
    raise BarError(
      f'{name} must return an official_bar.configs.training.Experiment. Other '
      "experiments run under Model Garden's own train.py."
    )
  return config


def _find_experiment_name(layers: Sequence[FlatConfig]) -> str:
  for layer in reversed(layers):
    if name := layer.get(_EXPERIMENT_KEY) or layer.get('experiment.name'):
      return str(name)
  raise BarError(f'Choose an --experiment: {", ".join(list_experiments())}.')


def _merge_flat(
  config: training.Experiment, values: FlatConfig
) -> training.Experiment:
  return schema.merge(config, overrides_lib.unflatten(values))


def _apply_layers(
  defaults: training.Experiment,
  layers: Sequence[FlatConfig],
  derive_defaults: DeriveDefaults,
) -> tuple[training.Experiment, translator_lib.Translator]:
  """Applies each layer, then the derived defaults of the other keys."""
  config, translator = defaults, translator_lib.Translator()
  explicit_keys: set[str] = set()
  for layer in filter(None, layers):
    values = translator.translate(layer, config)
    config = _merge_flat(config, values)
    translator.discard_satisfied_keys(config)
    explicit_keys |= {key for key, value in values.items() if value != {}}
  factor = config.trainer.train_steps / defaults.trainer.train_steps
  derived = overrides_lib.parse_overrides(
    [{'task': defaults.task.scale_step_values(factor)}, derive_defaults(config)]
  )
  derived = {
    key: value
    for key, value in derived.items()
    if not _overlaps_any(key, explicit_keys)
  }
  config = _merge_flat(config, derived)
  translator.discard_satisfied_keys(config)
  return config, translator


def _overlaps_any(key: str, keys: Collection[str]) -> bool:
  """Returns whether `key` is one of `keys`, or a parent or child of one."""
  return any(
    f'{key}.'.startswith(f'{other}.') or other.startswith(f'{key}.')
    for other in keys
  )


def _drop_references(layer: FlatConfig) -> FlatConfig:
  return {
    key: value
    for key, value in layer.items()
    if not interpolation.has_reference(value)
  }


def _interpolate(
  config: training.Experiment, layers: Sequence[FlatConfig]
) -> list[FlatConfig]:
  """Returns `layers` with each `${a.b}` replaced by the last value of a.b."""
  if not any(map(interpolation.has_reference, layers)):
    return list(layers)
  values = overrides_lib.flatten(schema.to_dict(config))
  # A key has one value, whichever of its aliases sets or references it.
  aliases = translator_lib.get_key_aliases(config)
  last_values = {
    aliases.get(key, key): value
    for layer in layers
    for key, value in layer.items()
  }
  values |= {
    key: value
    for key, value in last_values.items()
    if translator_lib.is_upstream_key(key)
  }
  values |= dict.fromkeys(aliases)
  expressions = {alias: f'${{{key}}}' for alias, key in aliases.items()} | {
    key: value
    for key, value in last_values.items()
    if interpolation.has_reference(value)
    and any(f'{other}.'.startswith(f'{key}.') for other in values)
  }
  resolve_value = interpolation.build_resolver(values, expressions)
  return [
    overrides_lib.flatten(
      {key: resolve_value(key, value) for key, value in layer.items()}
    )
    for layer in layers
  ]


def _check_driver_fields(
  defaults: training.Experiment, config: training.Experiment
) -> None:
  """Rejects changes to the fields that only Model Garden's driver reads."""
  for group in 'trainer', 'runtime':
    expected, actual = getattr(defaults, group), getattr(config, group)
    for name in actual.MODEL_GARDEN_DRIVER_FIELDS:
      if vars(expected)[name] != vars(actual)[name]:
        raise BarError(
          f"{group}.{name} has no effect here, only under Model Garden's own "
          'driver. Remove it.'
        )
