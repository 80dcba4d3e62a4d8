import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from official_bar import BarError
from official_bar.cli.main import main
from official_bar.configs import models, settings
from official_bar.configs.parsing import overrides, schema
from official_bar.configs.quantization_resolver import Site
from official_bar.modeling import generator, tokenizer
from official_bar.modeling.quantization import quantizers
from tests import fixtures

PRECS = st.none() | st.integers(1, 8)
# From the farthest node above a site to the nearest.
KINDS = ['', 'dense.', 'attention.', 'attention.dense_kqv.']
SITE = Site('backbone', 1, 'attention.dense_kqv')


def with_tree(tree, config=None):
  config = config or fixtures.make_generator_config()
  return schema.replace(config, {'quantization': overrides.unflatten(tree)})


def get_prec(operand):
  return operand and operand.prec


@given(
  st.dictionaries(
    st.tuples(st.integers(0, 2), st.integers(0, 3)), PRECS, min_size=1
  )
)
def test_nearest_node_takes_precedence(precs):
  scopes = [{}, {}, {}]  # The top, the stack, the block.
  for (scope, kind), prec in precs.items():
    scopes[scope][f'{KINDS[kind]}prec'] = prec
  tree = scopes[0] | {f'backbone.{k}': v for k, v in scopes[1].items()}
  tree['backbone.blocks'] = [overrides.unflatten(scopes[2] | {'index': 1})]

  result = with_tree(tree).resolve_quantization()[SITE]

  assert (
    get_prec(result.weights) == get_prec(result.inputs) == precs[max(precs)]
  )


@given(PRECS, PRECS, PRECS)
def test_child_keeps_value_when_parent_changes(first, child, second):
  config = with_tree({'prec': first, 'mlp_block.prec': child})

  config = schema.build(
    models.Generator,
    yaml.safe_load(schema.to_yaml(with_tree({'prec': second}, config))),
  )

  for site, value in config.resolve_quantization().items():
    expected = child if site.kind.startswith('mlp_block') else second
    assert get_prec(value.weights or value.inputs) == expected


def test_root_value_reaches_every_layer_of_all_stacks():
  network = generator.Generator(with_tree({'prec': 8}))
  autoencoder = tokenizer.Tokenizer(
    with_tree({'prec': 8}, fixtures.make_tokenizer_config())
  )

  for stack in (
    network.backbone,
    network.head,
    autoencoder.encoder,
    autoencoder.decoder,
  ):
    roles = [
      (layer, role)
      for layer, role, *_ in quantizers.iterate_quantizable_operands(stack)
    ]
    kernels = [v for v in stack.weights if v.name.endswith('kernel:0')]
    assert all(role in layer.quantizers for layer, role in roles)
    assert sum(role == 'product' for _, role in roles) == len(kernels)


def test_weights_and_inputs_can_differ():
  tree = {'prec': 8, 'weight_prec': 4, 'logits.quant_act.prec': None}

  sites = with_tree(tree).resolve_quantization()

  logits, probs = (
    sites['head', None, 'logits'],
    sites['backbone', 0, 'attention.attn_acts.probs'],
  )
  assert (get_prec(sites[SITE].weights), get_prec(sites[SITE].inputs)) == (4, 8)
  assert (get_prec(logits.weights), logits.inputs) == (4, None)
  assert (probs.inputs.bounds, probs.inputs.input_distribution) == (
    1,
    'positive',
  )


@pytest.mark.parametrize(
  ('tree', 'message'),
  [
    ({'perc': 8}, "Did you mean 'prec'"),
    ({'prec': 9}, 'prec'),
    ({'prec': 8, 'fp_quant.sig_bits': 2}, 'not both'),
    ({'half_shift': True}, 'act on no layer: half_shift'),
    ({'conv.prec': 8}, 'act on no layer'),
    ({'backbone.blocks': [{'index': 2, 'prec': 8}]}, r'blocks\[2\]'),
    ({'prec': 8, 'quant_act.ema_coeff': 0.5}, 'ema_coeff'),
  ],
)
def test_keys_without_effect_are_rejected(tree, message):
  with pytest.raises(BarError, match=message):
    with_tree(tree)


def test_dry_run_shows_each_layer_and_reads_back(tmp_path, capsys):
  (tmp_path / 'a.yaml').write_text('task: {model: {quantization: {prec: 8}}}')
  block = 'task.model.quantization.backbone.blocks=[{index: 0, prec: null}]'
  command = ['train', '--experiment=bar_demo', '--dry_run', block]

  assert main([*command, f'--config_file={tmp_path / "a.yaml"}']) == 0

  printed = capsys.readouterr().out
  assert 'backbone block 0 modulation: weights float' in printed
  assert 'backbone blocks 1-2 modulation: weights int8' in printed
  (tmp_path / 'b.yaml').write_text(printed)
  sites = settings.resolve(
    None, [tmp_path / 'b.yaml']
  ).task.model.resolve_quantization()
  assert [
    get_prec(sites['backbone', i, 'modulation'].weights) for i in range(3)
  ] == [None, 8, 8]
