"""The NumPy functions of the host loop against their TensorFlow versions."""

import hypothesis
import numpy as np
from hypothesis import strategies

from official_bar.modeling import generator, random
from official_bar.sampling import decoding
from official_bar.sampling.standalone import sampler
from tests import fixtures

INTEGERS = strategies.lists(
  strategies.integers(0, 2**63 - 1), min_size=2, max_size=2
).map(np.int64)


@hypothesis.given(seeds=INTEGERS, indices=INTEGERS)
def test_noise_and_orders_match_tensorflow(seeds, indices):
  keys, config = (
    random.make_keys(seeds, indices),
    fixtures.make_generator_config(),
  )
  streams = sampler._create_streams(seeds, indices, 'sampling')

  uniform = sampler._sample_uniform(np, 50, streams)
  noise = sampler._sample_noise(np, config.token_bits, streams)

  expected = random.uniform(random.fold(keys, 'sampling'), [50])
  np.testing.assert_array_equal(uniform, expected)
  # Two libraries round a logarithm differently.
  expected = decoding.sample_noise(config, 1, seeds, indices)[:, 0, 0]
  np.testing.assert_allclose(noise, expected, rtol=0, atol=2e-6)
  np.testing.assert_array_equal(
    sampler.sample_orders(seeds, indices, 49),
    random.permutation(random.fold(keys, 'order'), 49),
  )


@hypothesis.given(
  patch_size=strategies.integers(1, 4), token_grid=strategies.integers(1, 3)
)
def test_token_layout_matches_tensorflow(patch_size, token_grid):
  config = fixtures.make_generator_config(
    patch_size=patch_size, grid_size=patch_size * token_grid
  )
  shape = 2, config.grid_size**2, config.bits
  bits = np.random.default_rng(0).integers(3, size=shape, dtype=np.uint8)

  tokens = sampler.to_tokens(bits, patch_size)

  np.testing.assert_array_equal(tokens, generator.to_tokens(bits, config))
  np.testing.assert_array_equal(sampler.to_bits(tokens, patch_size), bits)
