import copy
import dataclasses
from typing import Literal

import hypothesis
import pytest
import yaml
from hypothesis import strategies as st
from official.modeling import hyperparams

from official_bar.configs import models
from official_bar.configs.parsing import schema, yaml_io
from official_bar.configs.types import Count, Index, make_field
from official_bar.utils.errors import BarError


@dataclasses.dataclass
class Precision(hyperparams.Config):
  bits: Count | Literal['inherit'] | None = 'inherit'


@dataclasses.dataclass
class Block(Precision):
  index: Index = 0


@dataclasses.dataclass
class Tree(hyperparams.Config):
  name: str = 'inherit'
  weights: Precision = make_field(Precision)
  blocks: list[Block] = make_field(list)


def round_trip(config):
  values = yaml_io.parse(schema.to_yaml(config), 'text')
  return schema.build(type(config), values)


def test_optional_group_is_built_and_validated():
  model = schema.build(models.Model, {'tokenizer': {'decoder': {'width': 64}}})
  assert model.tokenizer.decoder == models.ViT(width=64)
  assert model.tokenizer.encoder.width == 1152
  assert schema.replace(model, {'tokenizer': None}).tokenizer is None
  with pytest.raises(BarError, match=r"'tokenizer.bitz'. Did you mean 'bits'"):
    schema.build(models.Model, {'tokenizer': {'bitz': 3}})
  with pytest.raises(BarError, match=r'^tokenizer.decoder: num_heads \(16\)'):
    schema.build(models.Model, {'tokenizer': {'decoder': {'width': 65}}})


def test_build_locks_every_depth():
  tree = schema.build(Tree, {'blocks': [{'index': 1}]})
  for change in (
    lambda: setattr(tree, 'name', 'x'),
    lambda: setattr(tree.weights, 'bits', 4),
    lambda: setattr(tree.blocks[0], 'index', 4),
    lambda: tree.blocks.append(Block()),
    lambda: tree.weights.override({'bits': 4}),
  ):
    with pytest.raises(ValueError, match='locked'):
      change()
  assert copy.deepcopy(tree) == tree


def test_replace_does_not_modify_its_argument():
  old = models.Generator()
  new = schema.replace(old, {'head': {'width': 8}})
  assert (old.head.width, new.head.width) == (2048, 8)
  old.head.num_layers = 1
  assert new.head.num_layers == 3


def test_replace_validates_constructor_arguments():
  with pytest.raises(BarError, match=r'head\.width must be an integer >= 1'):
    schema.replace(models.Generator(head=models.BitHead(width=0)), {})


def test_to_dict_omits_inherited_values_and_empty_groups():
  tree = schema.build(Tree, {'blocks': [{'index': 2}, {'bits': '4'}]})
  assert schema.to_dict(tree) == {
    'name': 'inherit',
    'blocks': [{'index': 2}, {'bits': 4, 'index': 0}],
  }
  assert round_trip(tree) == tree
  with pytest.raises(BarError, match=r'blocks\[1\].bits must be'):
    schema.build(Tree, {'blocks': [{}, {'bits': 0}]})


def test_model_config_supports_model_garden_calls(tmp_path):
  config = models.Generator({'width': '96'}, restrictions=['width > bits'])

  hyperparams.override_params_dict(config, 'head.width=8', is_strict=True)
  hyperparams.save_params_dict_to_yaml(config, tmp_path / 'config.yaml')

  assert config == models.Generator(width=96, head=models.BitHead(width=8))
  assert schema.read_yaml(tmp_path / 'config.yaml') == config.as_dict()
  config.validate()
  config.bits = 100
  with pytest.raises(KeyError, match='inconsistency'):
    config.validate()


def test_tuples_are_written_as_lists():
  text = schema.to_yaml(models.Sampling(tokens_allocation=(8, 8)))
  assert yaml.safe_load(text)['tokens_allocation'] == [8, 8]


def test_unquoted_class_names_are_read_verbatim(write_yaml):
  names = ['no', '007', '1e3', '${x}', '1.50', '1.5', '12', 'true', 'True']
  names += ['0x10', '1:30', '2024-01-02', '1_000', 'None', '=', '0x_']
  path = write_yaml('class_names:\n' + ''.join(f'- {name}\n' for name in names))
  assert schema.build(models.Model, schema.read_yaml(path)).class_names == names


@hypothesis.given(st.lists(st.text()))
@hypothesis.example(['null', '', '~', '<<', 'a\x85b', ' a', '\ufeff', '1e3'])
def test_any_class_names_round_trip_through_yaml(names):
  model = schema.build(models.Model, {'class_names': names})
  assert round_trip(model).class_names == names


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16'])
def test_read_yaml_accepts_windows_encodings(write_yaml, encoding):
  path = write_yaml('a: é\r\nb:\r\n  c: 2\r\n'.encode(encoding))
  assert schema.read_yaml(path) == {'a': 'é', 'b': {'c': 2}}


def test_read_yaml_resolves_anchors_and_merges(write_yaml):
  path = write_yaml('a: &base {x: 1, y: 2}\nb: {<<: *base, y: 3}')
  assert schema.read_yaml(path)['b'] == {'x': 1, 'y': 3}


ALIAS_EXPANSION = 'a0: &a0 [x, x]\n' + ''.join(
  f'a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n' for i in range(60)
)
INVALID_FILES = {
  "line 3: bad YAML: 'b' is given twice": 'a:\n  b: 1\n  b: 2',
  'line 2: bad YAML': 'a:\n\tb: 1',
  'no-break space': 'a:\xa01\nb: 2',
  'single document': 'a: 1\n---\na: 2',
  'constructor': 'a: !!python/name:builtins.len',
  'Cannot read': 'a: !!bool 3',
  'is not a mapping': '- 1',
  'UTF-8': 'a: é b'.encode('latin-1'),
  'aliases expand': ALIAS_EXPANSION,
  'nested too deeply': 'a: &a [*a]',
  'is over 4 MiB': '#' * (yaml_io.MAX_BYTES + 1),
}


@pytest.mark.parametrize('message', INVALID_FILES)
def test_invalid_file_raises_a_one_line_error(write_yaml, message):
  path = write_yaml(INVALID_FILES[message])
  with pytest.raises(BarError, match=message) as caught:
    schema.read_yaml(path)
  assert str(path) in str(caught.value)
  assert '\n' not in str(caught.value)
