import numpy as np
import pytest
from PIL import Image

from official_bar import BarError, data
from official_bar.evaluation import extractors, metrics, scores
from tests.evaluation import graphs


def test_stored_statistics_take_precedence_over_images(
  extractor, images, tmp_path
):
  samples = scores.measure(extractor, [images])
  fid, sfid = samples.gaussians['fid'], samples.gaussians['sfid']
  statistics = {
    'mu': fid.mean + 1,
    'sigma': fid.covariance,
    'mu_s': sfid.mean + 2,
    'sigma_s': sfid.covariance,
  }
  np.savez(tmp_path / 'a.npz', images, **statistics)
  np.savez(tmp_path / 'b.npz', **statistics)
  full, bare = (
    scores.compare(samples, scores.load_reference(extractor, tmp_path / name))
    for name in ('a.npz', 'b.npz')
  )
  assert full['fid'] == pytest.approx(len(fid.mean), rel=1e-5)
  assert full['sfid'] == pytest.approx(4 * len(sfid.mean), rel=1e-5)
  assert full.pop('kid') < 0 and 'kid' not in bare  # It needs the images.
  assert full == bare | {'precision': 1, 'recall': 1}


@pytest.mark.parametrize(
  ('arrays', 'message'),
  [
    ({'mu': np.zeros(12)}, 'lacks the array sigma'),
    ({'mu': np.zeros(5), 'sigma': np.eye(5)}, r'must be \[12\] finite'),
    ({'mu': np.full(12, np.nan), 'sigma': np.eye(12)}, 'finite'),
    ({'mu': np.zeros(12, object)}, 'plain arrays'),
    ({'mu_other': np.zeros(3)}, 'neither images .* has: mu_other'),
    ({'arr_0': np.zeros((1, 4, 4, 3), np.uint8)}, 'at least 2 images'),
  ],
)
def test_invalid_reference_is_rejected(extractor, tmp_path, arrays, message):
  np.savez(tmp_path / 'a.npz', **arrays)
  with pytest.raises(BarError, match=message):
    scores.load_reference(extractor, tmp_path / 'a.npz')


def test_saved_features_need_their_extractor(extractor, images, tmp_path):
  scores.measure(extractor, [images]).save(tmp_path / 'a.npz')
  other = extractors.load(graphs.write_inception(tmp_path / 'g.pb', seed=1))
  with pytest.raises(BarError, match='was computed with inception'):
    scores.load_reference(other, tmp_path / 'a.npz')


def test_large_set_keeps_full_statistics_and_a_uniform_sample(extractor):
  levels = np.arange(200, dtype=np.uint8)[:, None, None, None]
  images = np.broadcast_to(levels, (200, 4, 4, 3))
  full = scores.measure(extractor, [images])
  sampled = scores.measure(extractor, [images], max_vectors=40)
  assert scores.compare(full, sampled)['fid'] < 1e-6
  levels_in_sample = {
    np.abs(full.vectors - v).sum(1).argmin() for v in sampled.vectors
  }
  assert len(levels_in_sample) == 40
  assert 12 <= sum(level >= 100 for level in levels_in_sample) <= 28


def test_model_vectors_cycle_through_the_classes(extractor, model):
  measured = scores.measure_model(extractor, model, 10, seed=2, batch_size=4)
  images = model.sample(np.arange(10) % 3, 2, batch_size=4)
  expected = extractor(images)['fid']
  np.testing.assert_allclose(measured.vectors, expected, atol=1e-5)


def test_class_directories_do_not_collapse_the_inception_score(
  extractor, tmp_path, monkeypatch
):
  for number in range(60):
    name = 'black' if number < 30 else 'white'
    (tmp_path / name).mkdir(exist_ok=True)
    Image.new('RGB', (4, 4), name).save(tmp_path / name / f'{number}.png')
  measured = scores.load_reference(extractor, tmp_path)
  unsplit = scores.compare(measured, measured)['inception_score']
  monkeypatch.setattr(metrics, 'SPLIT_SIZE', 30)
  split = scores.compare(measured, measured)['inception_score']
  assert split - 1 > 0.8 * (unsplit - 1) > 1e-4


def test_warnings_cover_counts_sizes_and_neighbors(extractor, images):
  few = scores.measure(extractor, [images[:3, :8, :8]])
  many = scores.measure(extractor, [images])
  many.count = 50_000
  assert scores.collect_warnings(many, many) == []
  count, size, neighbors = scores.collect_warnings(few, many)
  assert count.startswith('3 samples are too few')
  assert '8 px and the reference 16 px' in size
  assert 'left out' in neighbors
  assert not scores.compare(few, many).keys() & {'precision', 'recall'}


def test_transparent_images_are_scored_by_what_is_visible(extractor, images):
  alpha = np.where(images[..., :1] > 100, 255, 0).astype(np.uint8)
  white_icons = np.concatenate([np.full_like(images, 255), alpha], -1)
  other_hidden_colors = np.where(alpha, white_icons, white_icons * [0, 1, 0, 1])

  icons, same, blank, opaque = (
    scores.measure(extractor, [batch.astype(np.uint8)])
    for batch in (white_icons, other_hidden_colors, 0 * white_icons, images)
  )

  np.testing.assert_array_equal(icons.vectors, same.vectors)
  assert scores.compare(blank, icons)['fid'] > 1e-3
  assert any(
    'transparency' in x for x in scores.collect_warnings(icons, opaque)
  )


def test_real_dinov2_ranks_real_images_above_noise():
  extractor = extractors.load('dinov2')
  real = next(data.iterate_images(data.open_source('demo'), None, 16, 16))
  noise = np.random.default_rng(0).integers(0, 256, real[:8].shape, np.uint8)
  reference, others, noisy = (
    scores.measure(extractor, [x]) for x in (real[::2], real[1::2], noise)
  )
  assert reference.vectors.shape == (8, 384)
  same, near, far = (
    scores.compare(x, reference) for x in (reference, others, noisy)
  )
  assert same.pop('kid_dinov2') < 0
  assert same == {'fd_dinov2': pytest.approx(0, abs=0.01)} | dict.fromkeys(
    ['precision', 'recall'], 1
  )
  assert 1 < near['fd_dinov2'] < far['fd_dinov2']
  assert near['recall'] > far['recall']


@pytest.mark.slow
def test_two_devices_give_the_features_of_one(extractor, model):
  one, two = (
    scores.measure_model(extractor, model, 10, replicas=replicas, batch_size=4)
    for replicas in ([model], model.get_replicas(['CPU:0', 'CPU:1']))
  )
  np.testing.assert_array_equal(one.vectors, two.vectors)
