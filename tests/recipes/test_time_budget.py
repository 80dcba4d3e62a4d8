import hypothesis
import pytest
from hypothesis import strategies as st

import official_bar
from tests.recipes import simulation

EVALUATE_OFTEN = [
  'trainer.validation_interval=10',
  'trainer.best_checkpoint_export_subdir=model',
]


def run_fit(data, output, minutes, *settings):
  settings = [*simulation.TINY_FIT, *settings]
  return official_bar.fit(data, output, minutes=minutes, settings=settings)


@hypothesis.settings(max_examples=5)
@hypothesis.given(st.floats(0.3, 1.5), st.floats(0, 10))
def test_fit_ends_on_time_at_any_step_time(
  simulate_training, images, tmp_path_factory, seconds_per_step, start_seconds
):
  with simulate_training() as trainer:
    trainer.seconds_per_step = seconds_per_step
    trainer.start_seconds = start_seconds

    run_fit(images, tmp_path_factory.mktemp('fit'), 10)

  assert 0.95 * 600 < trainer.time <= 600
  assert [start[0] for start in trainer.starts] == ['tokenizer', 'generator']
  for config in trainer.configs.values():
    cooldown = config.trainer.optimizer_config.learning_rate.cooldown_steps
    assert cooldown / config.trainer.train_steps == pytest.approx(0.5, abs=0.03)


def test_fit_warns_of_too_little_time(trainer, images, tmp_path, caplog):
  trainer.seconds_per_step = 5

  run_fit(images, tmp_path, 1)

  assert 'planned steps, which would take' in caplog.text


def test_interrupted_fit_counts_the_time_used(trainer, images, tmp_path):
  trainer.interrupt_at = 'generator', 10
  with pytest.raises(KeyboardInterrupt):
    run_fit(images, tmp_path, 2)
  trainer.interrupt_at, trainer.time = None, trainer.time + 1000

  run_fit(images, tmp_path, 2)

  assert trainer.time - 1000 == pytest.approx(120, rel=0.05)


def test_more_minutes_continue_both_stages(trainer, images, tmp_path):
  run_fit(images, tmp_path, 1)
  (_, _, tokenizer_step, _), (_, _, generator_step, _) = trainer.starts

  run_fit(images, tmp_path, 3)

  tokenizer, generator = trainer.starts[2:]
  assert tokenizer[:2] == ('tokenizer', tokenizer_step) and tokenizer[3]
  assert generator[:2] == ('generator', generator_step) and not generator[3]
  assert generator[2] / generator_step == pytest.approx(3, rel=0.1)
  assert trainer.time == pytest.approx(180, rel=0.03)
  assert (tmp_path / 'report.txt').read_text() == f'step {generator[2]}'


def test_fit_stops_once_the_validation_loss_rises(trainer, images, tmp_path):
  trainer.compute_loss = lambda stage, step: 1 + abs(step - 50)

  run_fit(images, tmp_path, 60, *EVALUATE_OFTEN)
  run_fit(images, tmp_path, 600, *EVALUATE_OFTEN)

  assert [start[1:3] for start in trainer.starts] == [(0, 80), (0, 80)]


def test_fit_continues_on_a_plateau(trainer, images, tmp_path):
  trainer.compute_loss = lambda stage, step: 1 + step % 3 / 100

  run_fit(images, tmp_path, 2, *EVALUATE_OFTEN)

  assert trainer.time == pytest.approx(120, rel=0.05)


def test_stopped_generator_restarts_on_a_continued_tokenizer(
  trainer, images, tmp_path
):
  trainer.compute_loss = lambda stage, step: (
    1 + abs(step - 20) if stage == 'generator' else 1 / step
  )
  run_fit(images, tmp_path, 2, *EVALUATE_OFTEN)
  weights = (tmp_path / 'model' / 'generator.safetensors').read_bytes()

  run_fit(images, tmp_path, 4, *EVALUATE_OFTEN)

  assert trainer.starts[3] == ('generator', 0, 50, False)
  archive = tmp_path / 'earlier' / '1'
  assert (archive / 'ckpt-50.index').exists()
  assert (archive / 'model' / 'generator.safetensors').read_bytes() == weights
