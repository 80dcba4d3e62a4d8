import functools
import hashlib
import http.server
import threading

import numpy as np
import pytest
import tensorflow as tf

from official_bar import BarError
from official_bar.evaluation import inception
from tests.evaluation import graphs


def test_batch_features_equal_the_stored_graph_image_by_image(graph):
  images = np.random.default_rng(0).integers(0, 256, (3, 20, 20, 3), np.uint8)
  extractor = inception.Inception(graph)
  actual = extractor(images)

  with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    graph_def = tf.compat.v1.GraphDef.FromString(graph.read_bytes())
    tf.import_graph_def(graph_def, name='')
    for i, image in enumerate(images):
      pool, spatial, logits = session.run(
        ['pool_3:0', 'mixed_6/conv:0', 'softmax/logits/MatMul:0'],
        {'ExpandDims:0': image[None]},
      )
      assert_close = functools.partial(np.testing.assert_allclose, atol=1e-5)
      assert_close(actual['fid'][i], pool.ravel())
      assert_close(actual['sfid'][i], spatial[..., :7].ravel())
      assert_close(actual['fid'][i] @ extractor.class_weights, logits[0])
  assert actual['fid'].std(0).max() > 0.01


def test_session_enables_gpu_memory_growth(graph, monkeypatch):
  configs, session = [], tf.compat.v1.Session

  def record_config(graph, config):
    configs.append(config)
    return session(graph=graph)

  visible = [tf.config.PhysicalDevice('/physical_device:GPU:2', 'GPU')]
  monkeypatch.setattr(tf.compat.v1, 'Session', record_config)
  monkeypatch.setattr(tf.config, 'get_visible_devices', lambda _: visible)

  inception.Inception(graph)

  [config] = configs
  assert config.gpu_options.allow_growth
  assert config.gpu_options.visible_device_list == '2'
  assert config.device_count['GPU'] == 1


def test_graph_that_writes_a_file_is_rejected(tmp_path):
  marker_path = tmp_path / 'marker_path'
  path = graphs.write_inception(
    tmp_path / 'graph.pb',
    build_extra_op=lambda: tf.io.write_file(str(marker_path), 'ran'),
  )
  with pytest.raises(BarError, match="'WriteFile', which is not allowed"):
    inception.Inception(path)
  assert not marker_path.exists()


@pytest.mark.parametrize('length', [0, 1001])
def test_truncated_graph_is_rejected(graph, tmp_path, length):
  (tmp_path / 'cut.pb').write_bytes(graph.read_bytes()[:length])
  with pytest.raises(BarError, match=r'cut\.pb is not the Inception graph'):
    inception.Inception(tmp_path / 'cut.pb')


@pytest.fixture
def served_graph(graph, tmp_path, monkeypatch):
  """The file that a loopback server offers as the graph."""
  path = tmp_path / 'graph.pb'
  path.write_bytes(graph.read_bytes())
  handler = functools.partial(
    http.server.SimpleHTTPRequestHandler, directory=tmp_path
  )
  with http.server.HTTPServer(('127.0.0.1', 0), handler) as server:
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    url = f'http://127.0.0.1:{server.server_port}/graph.pb'
    checksum = hashlib.sha256(path.read_bytes()).hexdigest()
    monkeypatch.setattr(inception, 'URL', url)
    monkeypatch.setattr(inception, 'SHA256', checksum)
    monkeypatch.setenv('XDG_CACHE_HOME', str(tmp_path / 'cache'))
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    yield path
    server.shutdown()


def test_download_is_cached_and_replaced_when_corrupt(served_graph, graph):
  inception.download_graph().write_bytes(b'corrupt')
  assert inception.download_graph().read_bytes() == graph.read_bytes()
  served_graph.unlink()
  assert inception.download_graph().read_bytes() == graph.read_bytes()


def test_invalid_download_is_not_cached(served_graph, tmp_path):
  served_graph.write_bytes(b'something else')
  with pytest.raises(BarError, match='wrong checksum'):
    inception.download_graph()
  served_graph.unlink()
  with pytest.raises(BarError, match=r'Cannot download.*pass its path'):
    inception.download_graph()
  assert not list((tmp_path / 'cache').rglob('*.pb'))
