import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from official_bar.configs import fit, settings

H100 = {'flops': 6e14, 'is_accelerator': True, 'dtype': 'bfloat16'}


def resolve_stages(budget):
  def resolve(name, experiment, values):
    values |= fit.build_schedule(name, values['trainer.train_steps'])
    return settings.resolve(experiment, recipe=values)

  tokenizer = resolve('tokenizer', 'bar_fsq_fit', fit.plan_tokenizer(budget))
  values = fit.plan_generator(budget, tokenizer.task.model)
  return tokenizer, resolve('generator', 'bar_fit', values)


@given(
  example_count=st.integers(1, 10**7),
  native_size=st.integers(1, 5000),
  flops=st.floats(1e9, 1e16),
  replica_count=st.integers(1, 8),
  is_accelerator=st.booleans(),
  image_size=st.none() | st.integers(4, 256).map(lambda n: 4 * n),
  minutes=st.none() | st.floats(0.01, 10**4),
)
def test_every_budget_gets_a_valid_config(image_size, minutes, **values):
  budget = fit.FitBudget(**values).apply_options(image_size, minutes)

  tokenizer, generator = resolve_stages(budget)

  assert tokenizer.task.model.image_size == budget.image_size
  assert budget.image_size <= (image_size or 256)
  for config in tokenizer, generator:
    assert config.get_replica_batch_size(budget.replica_count)
  assert 16 <= generator.task.model.num_tokens <= 1024


@pytest.mark.parametrize('example_count', [200, 1570, 100_000])
def test_more_compute_never_gives_a_smaller_generator(example_count):
  generators = [
    resolve_stages(fit.FitBudget(example_count, flops=flops))[1].task.model
    for flops in (1e11, 1e12, 1e13, 6e14, 8 * 6e14)
  ]

  sizes = [(18 * x.num_layers + 27) * x.width**2 for x in generators]
  assert all(a <= b for a, b in itertools.pairwise(sizes))
  assert all(x.width >= 16 * x.num_layers for x in generators)


@pytest.mark.parametrize(
  'budget',
  [
    fit.FitBudget(1570, **H100),
    fit.FitBudget(1000, 128, image_size=128, minutes=60, **H100),
    fit.FitBudget(200, minutes=60),
  ],
)
def test_many_epochs_get_regularization_and_early_stopping(budget):
  for config in resolve_stages(budget):
    data = config.task.train_data
    epochs = config.trainer.train_steps * data.global_batch_size
    assert epochs / budget.example_count <= 4001
    assert data.random_flip and data.random_shift
    assert fit.uses_early_stopping(config.trainer)
  assert config.task.model.dropout


def test_large_gpu_budget_gets_a_wider_model_and_a_perceptual_loss():
  icons = resolve_stages(fit.FitBudget(500).apply_options(None, None))
  budget = fit.FitBudget(100_000, 500, flops=1.5e14, is_accelerator=True)
  budget = budget.apply_options(None, None)

  tokenizer, generator = resolve_stages(budget)

  assert (budget.minutes, budget.image_size) == (480, 128)
  assert generator.task.model.width >= 6 * icons[1].task.model.width
  assert 'lpips' in tokenizer.task.losses.weights()
  assert 'lpips' not in icons[0].task.losses.weights()
