import itertools
import operator
import re

import hypothesis
import numpy as np
import pytest
import yaml
from hypothesis import strategies as st
from official.core import exp_factory

from official_bar.configs import presets, settings
from official_bar.configs.parsing import schema
from official_bar.configs.parsing.overrides import parse_overrides
from official_bar.utils.errors import BarError

OPTIMIZER = 'trainer.optimizer_config.optimizer'
LEARNING_RATE = 'trainer.optimizer_config.learning_rate'
INPUT_PATH = 'task.train_data.input_path'


def resolve(*overrides, **options):
  return settings.resolve('bar_b', overrides=overrides, **options)


def get_value(config, key):
  return operator.attrgetter(key)(config)


def test_later_layers_take_precedence(write_yaml):
  first = write_yaml(
    'trainer: {max_to_keep: 11, max_bad_steps: 11, summary_interval: 11}\n'
    'task: {seed: 11}'
  )
  second = write_yaml(
    'trainer: {max_bad_steps: 22, summary_interval: 22}\ntask.seed: 22'
  )
  config = resolve(
    'task.seed=44',
    config_files=[first, second],
    params_override='trainer.summary_interval=33,task.seed=33',
  )
  trainer = config.trainer
  assert (trainer.train_steps, trainer.max_to_keep) == (250_000, 11)
  assert (trainer.max_bad_steps, trainer.summary_interval) == (22, 33)
  assert config.task.seed == 44


@pytest.mark.parametrize(
  ('key', 'text', 'value'),
  [
    ('task.seed', '1.5e4', 15_000),
    ('task.seed', '1e5', 100_000),
    ('task.seed', '010', 10),
    ('task.seed', '15_000', 15_000),
    (f'{LEARNING_RATE}.base_rate', '3e-4', 3e-4),
    (f'{LEARNING_RATE}.base_rate', '1', 1.0),
    (f'{LEARNING_RATE}.scaling_rule', 'none', 'none'),
    ('trainer.resume', 'off', False),
    ('trainer.preview_interval', 'None', None),
    ('trainer.preview_interval', 'null', None),
    ('trainer.validation_steps', '-1', -1),
    ('task.init_checkpoint', 'None', ''),
    ('task.frozen', '[no, 007]', ['no', '007']),
    ('task.sampling.tokens_allocation', '[8,8]', [8, 8]),
    ('runtime.mixed_precision_dtype', 'Float16', 'float16'),
    (INPUT_PATH, 'off', 'off'),
    (INPUT_PATH, 'a b/*-{00..09,x}.tar', 'a b/*-{00..09,x}.tar'),
    (INPUT_PATH, "'a,b=c'", 'a,b=c'),
    (INPUT_PATH, r'C:\new', r'C:\new'),
  ],
)
def test_value_parses_the_same_in_every_layer(write_yaml, key, text, value):
  for config in (
    resolve(f'{key}={text}'),
    resolve(params_override=f'{key}={text}, task.remat=true'),
    resolve(config_files=[write_yaml(f'{key}: {text}')]),
  ):
    assert repr(get_value(config, key)) == repr(value)


@pytest.mark.parametrize(
  'text',
  [
    'task.seed=2 trainer.max_to_keep=5',
    'task.seed = 2, trainer.max_to_keep = 5,',
    '{"task": {"seed": 2}, "trainer": {"max_to_keep": 5}}',
    'task:\n  seed: 2\ntrainer:\n  max_to_keep: 5',
  ],
)
def test_params_override_accepts_each_format(text):
  config = resolve(params_override=text)
  assert (config.task.seed, config.trainer.max_to_keep) == (2, 5)


def test_params_override_accepts_a_file_and_rejects_duplicates(write_yaml):
  assert resolve(params_override=str(write_yaml('task.seed: 2'))).task.seed == 2
  with pytest.raises(BarError, match=r'task\.seed is given twice'):
    resolve(params_override='task.seed=1,task.seed=2')
  with pytest.raises(BarError, match=r'task\.seed is given twice'):
    resolve(config_files=[write_yaml('task.seed: 1\ntask: {seed: 2}')])


@pytest.mark.parametrize(
  ('override', 'message'),
  [
    ('task.remat=flase', 'task.remat must be true or false, or null; got'),
    ('task.seed=1.5', 'task.seed must be an integer'),
    ('task.seed=true', 'task.seed must be an integer'),
    ('task.seed=15.000', 'task.seed must be an integer'),
    ('task.seed=None', 'task.seed must be an integer'),
    ('task.label_dropout=1.1', 'a number >= 0 and <= 1'),
    (f'{LEARNING_RATE}.base_rate=nan', 'base_rate must be a number > 0'),
    (f'{LEARNING_RATE}.base_rate=inf', 'base_rate must be a number > 0'),
    ('trainer.checkpoint_interval=0', 'an integer >= 1'),
    ('task.frozen=head', 'task.frozen must be a list'),
    ('task.model=3', 'task.model must be a group'),
    ('task.model.widht=3', "Did you mean 'width'?"),
    ('task.num_heads=3', "Did you mean 'task.model.num_heads'?"),
    ('train_steps=3', "Did you mean 'trainer.train_steps'?"),
    ('task._locked=false', 'Unknown config key'),
    ('task.seed', 'is not KEY=VALUE'),
    ('config=a.yaml', '--config_file'),
    ('trainer.steps_per_loop=7', 'has no effect here'),
    ('trainer.preemption_on_demand_checkpoint=true', 'has no effect here'),
    ('task.model.num_heads=5', 'task.model: num_heads (5) must be even'),
    ('task.model.bits=8', 'task: sampling.tokens_allocation'),
    ('trainer.train_steps=10', 'A warm-up of 62500 steps'),
    ('runtime.tpu=local', 'only with distribution_strategy tpu'),
    (f'{OPTIMIZER}.sgd.momentum=0.5', 'has no effect while'),
    (f'{OPTIMIZER}.type=lion', 'must be one of vit_adamw, adamw, muon,'),
    ('task.seed=${task.sed}', "Did you mean 'task.seed'?"),
    ('task.seed=${task.seed}', 'Cannot resolve task.seed'),
    (INPUT_PATH + '=${oc.env:HOME}', 'only a full config key'),
    (INPUT_PATH + '=${task.${oc.env:HOME}}', 'only a full config key'),
    (INPUT_PATH + r'=\\${oc.env:HOME}', 'only a full config key'),
    ('task.frozen=["${oc.env:HOME}"]', 'only a full config key'),
  ],
)
def test_invalid_override_raises_a_one_line_error(override, message):
  with pytest.raises(BarError, match=re.escape(message)) as caught:
    resolve(override)
  assert '\n' not in str(caught.value)


def test_tpu_name_is_read_from_a_file(write_yaml):
  path = write_yaml('runtime: {distribution_strategy: tpu, tpu: local}')
  assert resolve(config_files=[path]).runtime.tpu == 'local'


def test_mapping_overrides_equal_their_strings(tmp_path):
  expected = resolve(
    'task.seed=3', f'{INPUT_PATH}={tmp_path}', 'task.frozen=[a]'
  )
  values = {
    'task': {'seed': np.int64(3), 'frozen': ('a',)},
    INPUT_PATH: tmp_path,
  }

  for overrides in values, ['task.seed=9', values], parse_overrides(values):
    assert settings.resolve('bar_b', overrides=overrides) == expected
  with pytest.raises(BarError, match='KEY=VALUE string or a mapping; got 3'):
    settings.resolve('bar_b', overrides=3)


def test_derived_defaults_yield_to_overrides_and_feed_references():
  def derive_defaults(config):
    return {'task': {'seed': 2 * config.trainer.max_to_keep, 'remat': True}}

  config = resolve(
    'trainer.max_bad_steps=4',
    'trainer.max_to_keep=${trainer.max_bad_steps}',
    'task.num_previews=${task.seed}',
    'task.remat=false',
    derive_defaults=derive_defaults,
  )

  assert (config.task.seed, config.task.num_previews) == (8, 8)
  assert config.task.remat is False


def test_step_values_scale_with_train_steps_unless_set():
  default = resolve().task
  task = resolve(
    'trainer.train_steps=5e5', 'task.randomness_anneal_start=7'
  ).task

  assert task.randomness_anneal_start == 7
  assert task.randomness_anneal_end == 2 * default.randomness_anneal_end


def test_references_follow_overrides(write_yaml):
  path = write_yaml(
    'trainer.checkpoint_interval: ${trainer.preview_interval}\n'
    'trainer.preview_interval: ${trainer.validation_interval}\n'
    'trainer.wandb_project: seed-${task.seed}-\\${x}\n'
    'task.preview_sampling: ${task.sampling}'
  )
  config = resolve(
    'trainer.validation_interval=7e2',
    'task.sampling.temperature=9',
    config_files=[path],
  )
  assert config.trainer.checkpoint_interval == 700
  assert config.trainer.wandb_project == 'seed-42-${x}'
  assert config.task.preview_sampling == config.task.sampling
  assert config.task.preview_sampling.temperature == 9


def test_exponential_references_are_rejected():
  keys = [INPUT_PATH, 'task.tokenizer', 'task.init_checkpoint', 'task.seed']
  pairs = itertools.pairwise(keys)
  with pytest.raises(BarError, match='Too many'):
    resolve(*(f'{a}=' + f'${{{b}}}' * 100 for a, b in pairs))


def test_switching_optimizer_keeps_shared_values(write_yaml, caplog):
  path = write_yaml(
    f'{OPTIMIZER}.vit_adamw: '
    '{global_clipnorm: 2, weight_decay_rate: 0.1, layer_decay: 0.8}'
  )
  config = resolve(f'{OPTIMIZER}.type=SGD', config_files=[path])
  sgd = get_value(config, OPTIMIZER).get()
  assert (sgd.global_clipnorm, sgd.weight_decay_rate) == (2, 0.1)
  assert (sgd.layer_decay, sgd.momentum) == (0.8, 0.9)
  assert not caplog.messages

  config = resolve(f'{OPTIMIZER}.type=adam', config_files=[path])
  assert get_value(config, OPTIMIZER).adam.weight_decay_rate == 0
  [message] = caplog.messages
  assert 'adam.weight_decay_rate is 0.0' in message


@pytest.mark.parametrize('name', settings.list_experiments())
def test_every_experiment_round_trips_through_yaml(write_yaml, name):
  config = settings.resolve(name)
  assert settings.list_experiments()[name]
  assert config == exp_factory.get_exp_config(name)
  assert config.trainer.preemption_on_demand_checkpoint is False
  assert not config.trainer.enable_wandb
  text = settings.to_yaml(name, config)
  assert 'steps_per_loop' not in text
  assert yaml.safe_load(text) == {'experiment': name, **schema.to_dict(config)}
  path = write_yaml(text)
  assert settings.get_experiment_name(None, [path]) == name
  assert settings.resolve(None, [path]) == config


@pytest.mark.parametrize('name', presets.GENERATORS)
def test_released_experiments_match_their_presets(name):
  task = settings.resolve(name).task
  assert (task.model, task.sampling, task.tokenizer) == presets.GENERATORS[name]
  assert task.train_data.global_batch_size == 2048
  assert task.model.num_classes is None


def test_unknown_experiment_is_rejected():
  with pytest.raises(BarError, match="Did you mean 'bar_l_res512'"):
    settings.resolve('bar_l_512')
  with pytest.raises(BarError, match=r'Choose an --experiment: .*bar_l'):
    settings.resolve(None)


TEXT = st.text() | st.text('${}\\?a.:')


@hypothesis.given(
  path=TEXT,
  frozen=st.lists(TEXT, max_size=3),
  seed=st.integers(0, 2**63 - 1),
  rate=st.floats(1e-4, 1e20),
  rule=st.sampled_from(['none', 'sqrt_wrt_1024', 'linear_wrt_256']),
  optimizer=st.sampled_from(['vit_adamw', 'adam', 'sgd', 'adadelta']),
  interval=st.none() | st.integers(1),
)
@hypothesis.example(
  '\\${a}\\', ['???', '${', '\\???'], 0, 1.0, 'none', 'sgd', 1
)
def test_any_config_round_trips_through_yaml(
  tmp_path_factory, path, frozen, seed, rate, rule, optimizer, interval
):
  task = {'seed': seed, 'frozen': frozen, 'train_data': {'input_path': path}}
  optimization = {
    'optimizer': {'type': optimizer},
    'learning_rate': {'base_rate': rate, 'scaling_rule': rule},
  }
  trainer = {'preview_interval': interval, 'optimizer_config': optimization}
  config = schema.replace(resolve(), {'task': task, 'trainer': trainer})
  file = tmp_path_factory.mktemp('run') / 'params.yaml'
  file.write_text(settings.to_yaml('bar_b', config), encoding='utf-8')
  assert settings.resolve(None, [file]) == config


def test_diff_configs_lists_changes_by_key():
  old = {'a': {'b': 1, 'c': [1]}, 'removed': 2}
  new = {'a': {'b': 1, 'c': [2], 'd': 3}}
  assert settings.diff_configs(old, new) == [
    ('a.c', [1], [2]),
    ('removed', 2, None),
    ('a.d', None, 3),
  ]
