import pytest

from tests.evaluation import graphs
from tests.training import runs


@pytest.mark.parametrize(
  ('task', 'score'),
  [
    pytest.param('generator', 'fid', marks=pytest.mark.slow),
    ('tokenizer', 'rfid'),
  ],
)
def test_scores_are_evaluated_and_select_best_model(
  task, score, request, tmp_path
):
  images = runs.write_images(tmp_path / 'others', size=20)
  graphs.write_inception(tmp_path / 'graph.pb')

  run = runs.train(
    tmp_path / 'run',
    *request.getfixturevalue(task),
    f'task.scoring.extractor={tmp_path / "graph.pb"}',
    f'task.validation_data.input_path={images}',
    'task.scoring.num_images=8',
    'trainer.validation_interval=3',
    'trainer.best_checkpoint_export_subdir=best',
    f'trainer.best_checkpoint_eval_metric={score}',
    mode='train_and_eval',
  )

  first, last = (result[score] for result in runs.read_evaluations(run))
  assert first > 0 and last > 0 and first != last
  assert str(min(first, last)) in (run / 'best' / 'metrics.json').read_text()
