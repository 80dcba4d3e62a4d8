"""Each quantizer against a NumPy statement of its formula."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from official_bar.configs.quantization_resolver import (
  FloatFormat,
  Operand,
  Precision,
)
from official_bar.modeling.quantization import bounds, quantizers

PRECS, SEEDS = st.integers(1, 8), st.integers(0, 1000)


def sample_normal(seed, *shape):
  return np.random.default_rng(seed).normal(0.2, 1, shape).astype(np.float32)


def make_quantizer(*fields, **options):
  return quantizers.Quantizer('a', Operand(*fields, **options), 5)


def compute_levels(x, prec, bound, mode='symmetric'):
  """Returns Q(s·x) and s."""
  limit = {
    'symmetric': 2 ** (prec - 1) - 1 or 0.25,
    'half_shift': 2 ** (prec - 1),
    'positive': 2**prec,
  }[mode]
  scale = np.float32(limit) / (np.float32(bound) + np.float32(2**-23))
  if mode == 'positive':
    return np.clip(np.floor(scale * x), 0, limit - 1), scale
  if mode == 'half_shift':
    return np.floor(
      np.clip(scale * x, 2**-7 - limit, limit - 2**-7)
    ) + 0.5, scale
  return np.floor(np.clip(scale * x, -limit, limit) + 0.5), scale


def fake_quantize(*arguments):
  return np.divide(*compute_levels(*arguments))


@given(PRECS, SEEDS, st.sampled_from(['symmetric', 'half_shift', 'positive']))
def test_integer_quantizer_matches_formula(prec, seed, mode):
  x = tf.constant(sample_normal(seed, 40, 5))
  distribution = 'positive' if mode == 'positive' else 'symmetric'
  with tf.GradientTape() as tape:
    tape.watch(x)
    y = make_quantizer(prec, mode == 'half_shift', distribution, 1.5)(x)

  np.testing.assert_allclose(y, fake_quantize(x.numpy(), prec, 1.5, mode), 1e-6)
  assert len(np.unique(y)) <= 2**prec
  slope = tape.gradient(y, x).numpy()
  np.testing.assert_allclose(slope[(x > 0) & (x < 1.4)], 1, 1e-6)
  assert not slope[np.abs(x) > 1.6].any()


@pytest.mark.parametrize(
  ('granularity', 'axis'),
  [('per_token', 1), ('per_channel', 0), ('per_tensor', None)],
)
def test_dynamic_bound_matches_formula(granularity, axis):
  x = sample_normal(0, 7, 5)

  y = make_quantizer(4, granularity=granularity, clipping_coeff=0.5)(
    tf.constant(x)
  )

  bound = 0.5 * np.abs(x).max(axis, keepdims=True)
  np.testing.assert_allclose(y, fake_quantize(x, 4, bound), 1e-6)


@given(SEEDS)
def test_float_quantizer_matches_float8(seed):
  x = sample_normal(seed, 200) * 10.0 ** np.linspace(
    -6, 6, 200, dtype=np.float32
  )
  x[:2] = 1.125, 1.375  # Ties.
  nearest = np.clip(x, -57344, 57344).astype(ml_dtypes.float8_e5m2)
  expected = np.where(np.abs(x) < 2**-14, 0, nearest.astype(np.float32))

  plain = make_quantizer(FloatFormat(-14, 15, 2, False))(tf.constant(x))
  scaled = make_quantizer(FloatFormat(-14, 15, 2, True), bounds=9.0)(
    tf.constant(8 * x)
  )

  np.testing.assert_array_equal(plain, expected)
  np.testing.assert_array_equal(scaled, 8 * expected)


@pytest.mark.parametrize('quant_type', ['fake_quant', 'aqt'])
def test_quantized_matmul_matches_formula(quant_type):
  x, w = (
    sample_normal(0, 7, 5) * np.float32([1, 9, 1, 3, 1]),
    sample_normal(1, 5, 3),
  )
  operand = Operand(4, granularity='per_channel')
  matmul = quantizers.QuantizedMatmul(
    'a', Precision(operand, operand, quant_type), 5
  )

  result = matmul(tf.constant(x), tf.constant(w), tf.matmul)

  q, s = compute_levels(x, 4, np.abs(x).max(0))
  x, w = (q, w / s[:, None]) if quant_type == 'aqt' else (q / s, w)
  np.testing.assert_allclose(
    result, x @ fake_quantize(w, 4, np.abs(w).max(0)), atol=1e-5
  )


def run_training_step(layer, x):
  with bounds.collect_statistics([layer.auto]) as sums:
    y = layer(tf.constant(x))
  layer.auto.update(sums[layer.auto.name])
  return y


@pytest.mark.parametrize('ema_coeff', [0.25, None])
@pytest.mark.parametrize('exclude_zeros', [False, True])
def test_automatic_bound_matches_formula(ema_coeff, exclude_zeros):
  layer = make_quantizer(
    8,
    bounds='auto',
    granularity='per_channel',
    ema_coeff=ema_coeff,
    exclude_zeros=exclude_zeros,
    fixed_bound=0.1,
    mean_of_max_coeff=0.2,
    stddev_coeff=0.3,
    absdev_coeff=0.4,
    cams_coeff=0.5,
    cams_stddev_coeff=0.6,
  )
  running = np.zeros([5, 5])
  for n in range(1, 4):
    x = sample_normal(n, 30, 5) * (sample_normal(9, 30, 5) > 0)
    run_training_step(layer, x)
    x = np.ma.masked_where((x == 0) & exclude_zeros, x)
    batch = [x.mean(0), abs(x).mean(0), (x * x).mean(0), x.max(0), x.min(0)]
    running += (ema_coeff or 1 / n) * (np.array(batch) - running)

  mean, magnitude, square, maximum, minimum = running
  expected = (
    0.1
    + 0.2 * np.maximum(abs(maximum), abs(minimum))
    + 0.3 * np.sqrt(square)
    + 0.4 * magnitude
    + 0.5 * (abs(mean) + 0.6 * np.sqrt(square - mean**2))
  )
  np.testing.assert_allclose(layer.auto.bound, expected, 1e-5)


def test_automatic_bound_follows_its_update_schedule():
  layer = make_quantizer(
    2,
    bounds='auto',
    start_step=2,
    update_freq=3,
    reset_stats=True,
    ema_coeff=None,
    mean_of_max_coeff=1.0,
  )
  outputs, recorded_bounds = [], []
  for n in range(1, 6):
    outputs.append(float(run_training_step(layer, np.float32([n]))[0]))
    recorded_bounds.append(float(layer.auto.bound[0]))

  assert recorded_bounds == pytest.approx([0, 1.5, 1.5, 1.5, 4])
  assert outputs == pytest.approx([1, 2, 1.5, 1.5, 1.5])
