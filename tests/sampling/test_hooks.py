"""The hooks of examples/sampling_hooks.py."""

import numpy as np
import pytest
from PIL import Image

import official_bar
from examples import sampling_hooks

LABELS = [2, 0, 1] * 3


@pytest.fixture(scope='module')
def model(model_path):
  return official_bar.load(model_path, xla=False)


def test_guidance_schedule_acts_only_in_its_interval(model):
  bits = model.sample_bits(
    LABELS, guidance_scale=9, guidance_schedule=sampling_hooks.guide_in_interval
  )

  # This schedule runs the same program, but guides none of the first tokens.
  unguided = model.sample_bits(
    LABELS, guidance_schedule=lambda _, progress: 1 + (progress > 0.9)
  )
  np.testing.assert_array_equal(bits[:, :4], unguided[:, :4])
  assert np.any(bits[:, 4] != unguided[:, 4])


def test_logits_processor_never_samples_a_forbidden_value(model):
  forbidden = np.zeros([len(LABELS), 16, 6, 2], bool)

  def record_forbidden_values(logits, state):
    logits = sampling_hooks.truncate_logits(logits, state)
    forbidden[state.indices, state.cells] = np.isinf(logits)
    return logits

  bits = model.sample_bits(
    LABELS, tokens_allocation=[6], logits_processor=record_forbidden_values
  )

  assert forbidden[:, 1:].mean() > 0.1 and not forbidden[:, 0].any()
  assert not np.take_along_axis(forbidden, bits[..., None], -1).any()


def test_example_writes_a_row_for_each_hook(model, tmp_path, monkeypatch):
  monkeypatch.setattr(official_bar, 'load', lambda *_, **__: model)

  sampling_hooks.main('model', tmp_path / 'hooks.png')

  rows = np.split(np.asarray(Image.open(tmp_path / 'hooks.png')), 3)
  assert rows[0].shape == (16, 48, 3)
  assert np.any(rows[0] != rows[1]) and np.any(rows[0] != rows[2])
