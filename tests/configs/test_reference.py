from pathlib import Path

from official_bar.configs import reference

PAGE = Path(__file__).parents[2] / 'docs' / 'configuration-reference.md'


def test_page_is_up_to_date():
  is_current = PAGE.read_text(encoding='utf-8') == reference.render()
  assert is_current, f'Run: {reference.COMMAND}'


def test_render_has_types_defaults_and_every_task():
  page = reference.render()

  assert '| `num_samples` |' in page
  assert (
    '| `global_batch_size` | an integer >= 1 | `2048` | Examples in one '
    'update, over all devices and micro-batches. |'
  ) in page
