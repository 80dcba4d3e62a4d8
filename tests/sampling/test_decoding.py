import numpy as np
import tensorflow as tf

import official_bar
from official_bar.modeling import generator
from tests import fixtures

LABELS = np.int32([2, 0, 2, 1, 0])


def sample_greedily_by_full_passes(network, orders, prompts, negative_prompts):
  """Samples each token in one round at guidance 3, with no KV cache."""
  config, count = network.config, len(LABELS)
  tokens = np.zeros([count, config.num_tokens, config.token_bits], np.int32)
  is_masked, mask_ratios = tf.ones(tokens.shape, 'bool'), tf.ones(orders.shape)

  @tf.function
  def compute_logits(tokens, labels, text):
    conditioning = tf.pad(text, [(0, 0), (0, config.augmentation_width)])
    return network.compute_logits(
      tokens, labels, tf.constant(orders), is_masked, mask_ratios, conditioning
    )

  null_labels = np.full_like(LABELS, config.num_classes)
  for step in range(config.num_tokens):
    positive = compute_logits(tokens, LABELS, prompts)[:, step]
    negative = compute_logits(tokens, null_labels, negative_prompts)[:, step]
    weight = 1 + 2 * step / config.num_tokens
    tokens[:, step] = np.argmax(negative + weight * (positive - negative), -1)
  raster_tokens = np.take_along_axis(tokens, np.argsort(orders)[..., None], 1)
  return generator.to_bits(raster_tokens, config)


def test_cached_decoding_matches_full_passes(tmp_path):
  # 81 tokens take several chunks of modulations, and the last one is short.
  text = {'text_encoder': 'test', 'text_width': 4, 'augmentation_width': 2}
  fixtures.write_model(tmp_path, ['generator'], grid_size=9, **text)
  model = official_bar.load(tmp_path)
  rng = np.random.default_rng(0)
  orders = np.int32([rng.permutation(81) for _ in LABELS])
  prompts, negative_prompts = rng.normal(size=(2, 5, 4)).astype(np.float32)
  orders[2], prompts[2] = orders[0], prompts[0]  # These two share a prefix.
  orders[4] = orders[1]  # And these two differ only in their prompts.

  bits = model.sample_bits(
    LABELS,
    prompts=prompts,
    negative_prompts=negative_prompts,
    temperature=0,
    guidance_scale=3,
    tokens_allocation=[6],
    order=orders,
  )

  expected = sample_greedily_by_full_passes(
    model.directory.load_generator(), orders, prompts, negative_prompts
  )
  np.testing.assert_array_equal(bits, expected)
