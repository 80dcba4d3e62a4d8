"""Model Garden's own ways of getting, changing and checking a config."""

import operator

import pytest
import yaml
from official.core import exp_factory, train_utils
from official.modeling import hyperparams

from official_bar.configs import settings
from official_bar.configs.parsing import overrides, schema
from official_bar.utils.errors import BarError

OPTIMIZER = 'trainer.optimizer_config.optimizer'


def set_attribute(config, key, value):
  parent, _, name = key.rpartition('.')
  setattr(operator.attrgetter(parent)(config), name, value)


@pytest.mark.parametrize('name', settings.list_experiments())
def test_every_experiment_is_overridden_validated_and_locked(name):
  config = exp_factory.get_exp_config(name)
  data = config.task.train_data

  config.override({'task': {'train_data': {'global_batch_size': '1e2'}}})
  config.task.frozen.append('norm')
  config.validate()
  config.lock()

  assert data.global_batch_size == 100
  for change in (
    lambda: config.override({}),
    lambda: setattr(data, 'random_flip', False),
    lambda: config.task.frozen.append('head'),
  ):
    with pytest.raises(ValueError, match='locked'):
      change()
  assert config.replace(task={'seed': 1}).task.seed == 1
  assert exp_factory.get_exp_config(name).task.train_data != data


@pytest.mark.parametrize(
  'change',
  [
    'task.model.quantization.prec=8',
    'task.model.quantization.head.logits.weight_prec=4',
    f'{OPTIMIZER}.type=SGD',
    'trainer.validation_interval=1e6',
    'trainer.resume=off',
  ],
)
def test_model_garden_override_equals_resolve(change):
  config = exp_factory.get_exp_config('bar_b')

  hyperparams.override_params_dict(config, change, is_strict=True)

  assert config == settings.resolve('bar_b', overrides=[change])
  assert config != settings.resolve('bar_b')


def test_quantization_survives_assignment_and_nested_override():
  expected = settings.resolve('bar_b', [], 'task.model.quantization.prec=8')
  assigned, inner = (exp_factory.get_exp_config('bar_b') for _ in range(2))

  assigned.task.model.quantization = {'prec': 8}
  assigned.validate()
  inner.task.model.override({'quantization': {'prec': 8}})

  for config in assigned, inner:
    assert (
      config.task.model.resolve_quantization()
      == expected.task.model.resolve_quantization()
    )


@pytest.mark.parametrize('by_attribute', [False, True])
@pytest.mark.parametrize(
  ('key', 'value', 'message'),
  [
    ('task.train_data.random_flip', 'flase', 'true or false'),
    ('task.model.widht', 3, "Did you mean 'width'"),
    ('task.model.quantization', {'precc': 8}, "Did you mean 'prec'"),
    ('task.model.num_heads', 5, 'must be even'),
    ('task.train_data.shuffle_buffer_size', 7, 'has no effect'),
    ('trainer.preemption_on_demand_checkpoint', True, 'has no effect'),
    (f'{OPTIMIZER}.sgd.momentum', 0.5, 'has no effect while'),
    ('trainer.train_steps', 10, 'A warm-up of 62500 steps'),
  ],
)
def test_validate_rejects_invalid_values(key, value, message, by_attribute):
  config = exp_factory.get_exp_config('bar_b')

  with pytest.raises(BarError, match=message):
    if by_attribute:
      set_attribute(config, key, value)
    else:
      config.override(overrides.unflatten({key: value}))
    config.validate()


def test_model_garden_params_file_loads_in_both_parsers(tmp_path):
  options = train_utils.ParseConfigOptions(
    'bar_l', [], params_override='task.model.quantization.prec=8'
  )
  config = train_utils.parse_configuration(options)
  train_utils.serialize_config(config, str(tmp_path))
  path = tmp_path / 'params.yaml'

  reloaded = exp_factory.get_exp_config('bar_b')
  reloaded.override(yaml.safe_load(path.read_text()))

  assert config.runtime.num_gpus is not None
  assert reloaded == config
  assert schema.to_dict(settings.resolve('bar_b', [path])) == schema.to_dict(
    config
  )
