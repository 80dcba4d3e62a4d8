"""Agreement with numbers from the authors' PyTorch code."""

import json
import types

import numpy as np
import pytest
import tensorflow as tf

import official_bar
from official_bar import optimization
from official_bar.cli.main import main
from official_bar.configs import optimization as optimization_config
from official_bar.configs.parsing import schema
from official_bar.modeling import generator, layers, masking, tokenizer
from official_bar.sampling import backend, unmasking
from official_bar.weights import convert
from tests.fixtures import REFERENCE


def assert_close(actual, expected, tolerance=5e-5):
  np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def convert_generator(name, weights, output):
  arguments = [
    f'--generator={REFERENCE / name / weights}',
    f'--config={REFERENCE / name / "config.yaml"}',
  ]
  assert main(['convert', *arguments, f'--output={output}']) == 0
  return official_bar.load(output)


@pytest.fixture(scope='module', params=['generator_plain', 'generator_patch2'])
def case(request, tmp_path_factory):
  output = tmp_path_factory.mktemp('converted')
  return types.SimpleNamespace(
    name=request.param,
    model=convert_generator(request.param, 'weights.bin', output),
    **np.load(REFERENCE / request.param / 'expected.npz'),
  )


def compute_logits(network, case, mask, ratio):
  """Returns the logits, the loss and its gradients."""
  orders, mask = tf.constant(case.orders, tf.int32), tf.cast(mask, tf.bool)
  tokens = tf.gather(
    generator.to_tokens(case.bits, network.config), orders, batch_dims=1
  )
  with tf.GradientTape() as tape:
    logits = network.compute_logits(
      tokens, tf.constant(case.labels), orders, mask, ratio
    )
    total, weight = masking.compute_bit_loss(logits, tokens, mask)
    loss = tf.reduce_sum(total) / tf.reduce_sum(weight)
  gradients = tape.gradient(loss, network.trainable_variables)
  return logits, loss, [tf.convert_to_tensor(g) for g in gradients]


def test_logits_loss_and_gradients_match_reference(case):
  network = case.model.directory.load_generator()
  orders = tf.constant(case.orders, tf.int32)
  tokens = tf.gather(
    generator.to_tokens(case.bits, network.config), orders, batch_dims=1
  )

  conditions = network.backbone(tokens, tf.constant(case.labels), orders)
  logits, loss, gradients = compute_logits(
    network, case, case.mask, case.mask_ratio
  )

  np.testing.assert_array_equal(tokens, case.targets)
  assert_close(conditions, case.conditions)
  assert_close(logits, case.logits)
  assert_close(loss, case.loss)
  assert_close(tf.linalg.global_norm(gradients), case.grad_norm)


def test_greedy_samples_match_reference(case):
  def sample(**options):
    return case.model.sample_bits(case.sample_labels, temperature=0, **options)

  np.testing.assert_array_equal(sample(guidance_scale=1), case.greedy_unguided)
  np.testing.assert_array_equal(sample(guidance_scale=4), case.greedy_guided)
  np.testing.assert_array_equal(
    sample(guidance_scale=4, order=case.sample_orders),
    case.greedy_guided_shuffled,
  )


def test_noisy_token_matches_reference(case):
  nets = backend.GraphBackend(case.model.directory.load_generator())
  allocation = case.model.sampling.tokens_allocation
  rank = np.pad(case.head_rank_gumbel, [(0, 1), (0, 0), (0, 0)])
  noise = np.concatenate([case.head_value_gumbel, rank[..., None]], -1)
  count = len(case.head_cond)

  bits = unmasking.sample_token(
    nets,
    tf.concat([case.head_cond, case.head_uncond], 0),
    unmasking.embed_rounds(nets, allocation),
    allocation,
    tf.constant(noise.swapaxes(0, 1)),
    temperature=tf.fill([count], 1.5),
    weight=tf.fill([count], 2.5),
  )

  np.testing.assert_array_equal(bits, case.head_bits)


def test_optimizer_updates_match_reference(case, tmp_path):
  network = case.model.directory.load_generator()
  settings = {
    'optimizer': {
      'vit_adamw': {'weight_decay_rate': 0.3, 'global_clipnorm': 0.5}
    },
    'learning_rate': {'base_rate': 3e-3, 'warmup_steps': 2, 'end_rate': 1e-4},
  }
  optimizer = optimization.build_optimizer(
    schema.build(optimization_config.Optimization, settings),
    network.trainable_variables,
    train_steps=8,
    global_batch_size=len(case.bits),
    steps_per_epoch=1,
    layer_prefixes=network.layer_prefixes(),
    no_weight_decay=network.no_weight_decay(),
  )

  for step in range(8):
    _, loss, gradients = compute_logits(
      network, case, case.train_mask[step], case.train_mask_ratio[step]
    )
    rate = optimizer.learning_rate(optimizer.iterations)
    assert_close(loss, case.train_loss[step])
    assert_close(rate, case.train_lr[step], 1e-9)
    assert_close(tf.linalg.global_norm(gradients), case.train_grad_norm[step])
    optimizer.apply_gradients(
      zip(gradients, network.trainable_variables, strict=True)
    )

  if case.name == 'generator_plain':  # The other has no trained weights.
    trained = convert_generator(
      case.name, 'weights_after_training.bin', tmp_path
    )
    for name, variable in layers.get_named_weights(network).items():
      assert_close(variable, trained.directory.read('generator', name), 5e-6)


@pytest.mark.parametrize('name', ['tokenizer_plain', 'tokenizer_resized'])
def test_tokenizer_matches_reference(name, tmp_path):
  sizes = json.loads((REFERENCE / name / 'sizes.json').read_text())
  expected = np.load(REFERENCE / name / 'expected.npz')
  arguments = [
    f'--tokenizer={REFERENCE / name / "weights.bin"}',
    f'--encoder_heads={sizes["encoder"]["heads"]}',
    f'--decoder_heads={sizes["decoder"]["heads"]}',
    f'--align_layer={sizes["decoder"]["align_layer"]}',
  ]
  assert main(['convert', *arguments, f'--output={tmp_path}']) == 0
  model = official_bar.load(tmp_path)
  encoder, decoder = (
    model.directory.load_encoder(),
    model.directory.load_decoder(),
  )
  pixels = tokenizer.to_pixels(expected['images'])

  latents = encoder(pixels)
  with tf.GradientTape() as tape:
    tape.watch(latents)
    codes = tokenizer.quantize(latents)
  decoded, outputs = decoder(codes)

  assert_close(encoder.compute_features(pixels), expected['features'])
  assert_close(latents - convert.LATENT_SHIFT, expected['latents'])
  assert_close(tape.gradient(codes, latents), expected['code_gradient'])
  assert_close(decoded, expected['decoded'])
  assert_close(
    decoder.predict_teacher_features(outputs), expected['aligned_features']
  )
  bits = model.encode(expected['images'])
  np.testing.assert_array_equal(bits, expected['bits'])
  levels = np.clip((expected['decoded'] + 1) / 2, 0, 1) * 255
  dropped = levels - model.decode(bits)  # Truncation drops from 0 to 1.
  assert_close(dropped, 0.5, 0.5 + 5e-5 * 127.5)
