import csv
import json

import numpy as np
import pytest
from PIL import Image

import official_bar
from official_bar.cli import main
from official_bar.evaluation import adm_npz, report
from official_bar.inference import model as model_lib
from tests import fixtures


@pytest.fixture
def evaluate(graph, model, images, tmp_path, monkeypatch, capsys):
  """Runs the command among `real/`, `real.npz` and `model`."""
  monkeypatch.chdir(tmp_path)
  np.savez('real.npz', images)
  (tmp_path / 'real').mkdir()
  for number, image in enumerate(images):
    Image.fromarray(image).save(f'real/{number}.png')
  (tmp_path / 'model').symlink_to(model.directory.path)
  # The shared model compiles only once.
  monkeypatch.setattr(model_lib, 'load', lambda *_, **__: model)

  def run_command(line, status=0):
    actual = main.main(['evaluate', f'--extractor={graph}', *line.split()])
    output = capsys.readouterr()
    assert actual == status, output.err
    return output

  return run_command


def parse_scores(output):
  return json.loads(output.out)['results'][0]['scores']


def test_directory_matches_its_own_npz(evaluate, extractor):
  output = evaluate('--samples=real --reference=real.npz')
  result_json, actual = json.loads(output.out), parse_scores(output)
  assert actual.pop('inception_score') > 1
  assert actual.pop('kid') < 0  # Its estimate takes the sets to be independent.
  perfect = {'fid': 0, 'sfid': 0, 'precision': 1, 'recall': 1}
  assert actual == pytest.approx(perfect, abs=1e-4)
  assert result_json['extractor']['fingerprint'] == extractor.fingerprint
  assert result_json['reference']['source'].endswith('real.npz')
  assert result_json['reference']['num_images'] == 24
  assert '24 samples are too few' in result_json['warnings'][0]
  assert result_json['warnings'][0] in output.err
  assert "differs from ADM's graph" in output.err


def test_model_scores_equal_those_of_its_npz(evaluate, model, tmp_path):
  adm_npz.write_samples(
    model, tmp_path / 'a.npz', np.arange(10) % 3, seed=4, batch_size=4
  )
  direct, stored = (
    json.loads(evaluate(f'--reference=real {line}').out)['results'][0]
    for line in (
      '--samples=model --num_images=10 --seed=4 --batch_size=4',
      '--samples=a.npz',
    )
  )
  assert direct['scores'] == pytest.approx(stored['scores'], rel=1e-4)
  assert direct['samples']['sampling']['seed'] == 4
  assert direct['samples'] | {'source': 0} == stored['samples'] | {'source': 0}


def test_saved_reference_gives_the_same_scores(evaluate):
  evaluate(
    '--reference=real --num_reference=9 --image_size=16 --save_reference=r.npz'
  )
  saved = evaluate('--samples=real.npz --reference=r.npz')
  fresh = evaluate('--samples=real.npz --reference=real --num_reference=9')
  assert parse_scores(saved) == parse_scores(fresh)
  assert parse_scores(saved)['fid'] > 1e-4
  assert json.loads(saved.out)['reference']['source'] == 'real'
  rejected = evaluate('--samples=real --reference=r.npz --num_reference=5', 1)
  assert 'num_reference=5 cannot apply' in rejected.err


def test_sweep_writes_a_table_and_a_plot(evaluate, tmp_path):
  common = '--samples=model --reference=real --num_images=8 --batch_size=4'
  sweep = f'{common} --guidance_scale=2,9 --temperature=0.5,3 --output=out'
  assert len(evaluate(sweep).out.splitlines()) == 6
  rows = list(csv.DictReader((tmp_path / 'out/scores.csv').read_text().split()))
  fids = {
    (float(row['guidance_scale']), float(row['temperature'])): float(row['fid'])
    for row in rows
  }
  assert list(fids) == [(2, 0.5), (2, 3), (9, 0.5), (9, 3)]
  assert len(set(fids.values())) == 4
  alone = evaluate(f'{common} --guidance_scale=9 --temperature=3')
  assert parse_scores(alone)['fid'] == fids[9, 3]
  result_json = json.loads((tmp_path / 'out/scores.json').read_text())
  assert [r['scores']['fid'] for r in result_json['results']] == list(
    fids.values()
  )
  with Image.open(tmp_path / 'out/scores.png') as plot:
    assert np.asarray(plot).std() > 10
  assert 'already exists' in evaluate(sweep, 1).err


@pytest.mark.parametrize(
  ('line', 'message'),
  [
    ('', 'Pass samples'),
    ('--samples=real.npz --seed=0', 'seed needs a model'),
    ('--samples=model --temperature=1,2', 'needs --output'),
    ('--samples=model --temperature=1,-2 --output=a', 'temperature'),
    ('--samples=model --tokens_allocation=1,2', 'sums to 3'),
    ('--samples=model --reference=nowhere', 'no data at nowhere'),
    ('--samples=model --prompt=cat', 'prompt'),
    ('--samples=lost.npz', 'lost.npz'),
    ('--samples=real --extractor=dino', "Did you mean 'dinov2'"),
    (
      '--samples=model --reference=real.npz --image_size=8',
      'neither samples nor',
    ),
    ('--save_reference=r.npz', 'Pass image_size'),
    ('--save_reference=r.json', 'must end in .npz'),
    ('--samples=real.npz --save_reference=real.npz --overwrite', 'is an input'),
  ],
)
def test_invalid_arguments_give_a_one_line_error(evaluate, line, message):
  *_, error = evaluate(f'--reference=real {line}', 1).err.splitlines()
  assert error.startswith('error: ') and message in error


def test_directory_named_like_an_extractor_is_rejected(evaluate, tmp_path):
  (tmp_path / 'dinov2').mkdir()
  (tmp_path / 'dinov2/config.json').write_text('{}')
  output = evaluate('--samples=real --reference=real --extractor=dinov2', 1)
  assert 'both a local directory and a published' in output.err


def test_images_in_memory_are_scored_by_class(graph, model):
  sampled = {name: model.sample([name] * 6, seed=1) for name in ('dog', 'cat')}
  white = [Image.new('RGB', (16, 16), (250 + i,) * 3) for i in range(6)]

  result_json = official_bar.evaluate(
    model,
    {'Dog': sampled['dog'], 'cat': white},
    extractor=graph,
    num_images=12,
    batch_size=6,
    by_class=True,
  )

  [result] = result_json['results']
  assert result['samples']['classes'] == ['cat', 'dog']
  cat, dog = result['by_class'].values()
  assert (cat['samples'], cat['reference']) == (6, 6)
  assert cat['kid'] > 10 * abs(dog['kid']) and cat['recall'] < dog['recall']
  assert '| dog ' in report.format_tables(result_json)


def test_grayscale_arrays_are_scored_without_a_cached_copy(
  graph, images, tmp_path, monkeypatch
):
  monkeypatch.setenv('XDG_CACHE_HOME', str(tmp_path / 'cache'))
  gray = images[..., 0]
  np.savez(tmp_path / 'gray.npz', x_train=gray, y_train=np.arange(24) % 2)

  for samples in gray, gray[..., None], gray[..., None].repeat(3, -1):
    result = official_bar.evaluate(
      samples, tmp_path / 'gray.npz', extractor=graph
    )
    assert result['results'][0]['scores']['fid'] == pytest.approx(0, abs=1e-4)

  assert not list(tmp_path.glob('cache/*/pictures/*'))


def test_overwrite_replaces_a_reformatted_report_and_no_other_file(
  evaluate, tmp_path
):
  line = '--samples=real.npz --reference=real.npz --overwrite --output='
  evaluate(f'{line}report.json')
  path = tmp_path / 'report.json'
  content = json.loads(path.read_text())
  path.write_text(json.dumps(content, sort_keys=True))
  (tmp_path / 'other.json').write_text('{\n  "format_version": 1\n}')

  evaluate(f'{line}report.json')

  assert path.read_text() == json.dumps(content, indent=2) + '\n'
  assert 'earlier report' in evaluate(f'{line}other.json', 1).err


def test_scores_have_the_fingerprint_of_the_sampled_weights(
  graph, images, tmp_path
):
  path = fixtures.write_model(tmp_path / 'model')
  expected = official_bar.load(path).fingerprint()
  model = official_bar.load(path, xla=False)
  fixtures.write_model(path, seed=1)  # As a live run would.

  result = official_bar.evaluate(model, images, extractor=graph, num_images=2)

  assert official_bar.load(path).fingerprint() != expected
  assert result['results'][0]['samples']['model_fingerprint'] == expected


def test_rgba_text_model_is_sampled_with_the_reference_captions(
  graph,
  text_model_path,
  tmp_path,
):
  model = official_bar.load(text_model_path, xla=False)
  captions = ['a red fox', 'snow', 'a ship', 'two owls']
  for index, image in enumerate(model.sample(prompts=captions, seed=1)):
    Image.fromarray(image).save(tmp_path / f'{index}.png')
    (tmp_path / f'{index}.txt').write_text(captions[index])
  used_prompts = []
  sample = model.sample
  model.sample = lambda **options: (
    used_prompts.extend(options['prompts']) or sample(**options)
  )

  report_json = official_bar.evaluate(
    model, tmp_path, extractor=graph, num_images=4
  )
  official_bar.evaluate(
    model, tmp_path, extractor=graph, num_images=2, prompts='a cat'
  )

  assert sorted(used_prompts[:4]) == sorted(captions)
  assert used_prompts[4:] == ['a cat'] * 2
  samples = report_json['results'][0]['samples']
  assert samples['prompts']['count'] == 4
  assert samples['channels'] == report_json['reference']['channels'] == 4
