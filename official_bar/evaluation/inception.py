"""The Inception graph of December 2015, run as ADM's evaluator runs it."""

import hashlib
import logging
from pathlib import Path

import numpy as np
import requests
import tensorflow as tf
from google.protobuf import message

from official_bar.utils import files, outputs
from official_bar.utils.errors import BarError, format_list

URL = (
  'https://openaipublic.blob.core.windows.net/diffusion/jul-2021/'
  'ref_batches/classify_image_graph_def.pb'
)
# docs/evaluation.md says where this comes from.
SHA256 = '009d6814d1bc560d4e7b236e170e9b2d5ca6f4b57bd8037f6db05776204415c6'

_INPUT = 'ExpandDims'
_POOL = 'pool_3'
_SPATIAL = 'mixed_6/conv'
_SPATIAL_CHANNELS = 7
_LOGITS = 'softmax/logits/MatMul'
# A graph is a program. These ops only compute: none reaches a file, the
# network or a function.
_ALLOWED_OPS = frozenset(
  {
    *('Const', 'Identity', 'CheckNumerics', 'Reshape', 'Concat', 'ConcatV2'),
    *('Add', 'AddV2', 'BiasAdd', 'Sub', 'Mul', 'Relu', 'ResizeBilinear'),
    *('Conv2D', 'BatchNormWithGlobalNormalization', 'MaxPool', 'AvgPool'),
    *('FusedBatchNorm', 'FusedBatchNormV3', 'RealDiv', 'Rsqrt', 'Mean', 'Pad'),
  }
)

_log = logging.getLogger(__name__)


def download_graph() -> Path:
  """Returns the cached graph, and downloads a missing or corrupt one."""
  remedy = f'Download {URL} yourself, and pass its path as the extractor.'

  def is_valid(path: Path) -> bool:
    return path.is_file() and _compute_checksum(path) == SHA256

  def write_graph(staged: Path) -> None:
    _log.info('Downloading the Inception graph.')
    try:
      response = requests.get(URL, timeout=60)
      response.raise_for_status()
    except requests.RequestException as error:
      raise BarError(
        f'Cannot download the Inception graph ({type(error).__name__}). '
        + remedy
      ) from error
    staged.write_bytes(response.content)
    if not is_valid(staged):
      raise BarError(f'The download has the wrong checksum. {remedy}')

  path = files.get_cache_directory() / 'classify_image_graph_def.pb'
  return outputs.get_or_create_cached(path, write_graph, is_valid)


class Inception:
  """The `extractors.Extractor` for FID, sFID and the Inception Score."""

  name = 'inception'

  def __init__(self, path: Path):
    self.fingerprint = _compute_checksum(path)
    # The graph's batch norm was removed in TensorFlow 2: only a session, which
    # honors the graph's own version, still runs it.
    graph = tf.Graph()
    try:
      with graph.as_default():
        self._pixels = tf.compat.v1.placeholder(tf.float32, [None] * 3 + [3])
        pool, spatial, weights = _import_subgraph(path, self._pixels)
        self._outputs = {'fid': pool, 'sfid': spatial[..., :_SPATIAL_CHANNELS]}
      self._session = tf.compat.v1.Session(
        graph=graph, config=_build_session_config()
      )
      self.class_weights: np.ndarray | None = self._session.run(weights)
      self(np.zeros((2, 8, 8, 3), np.uint8))  # Fails now, not after sampling.
    except (
      message.DecodeError,
      tf.errors.OpError,
      LookupError,
      ValueError,
    ) as error:
      cause = str(error).strip().partition('\n')[0]
      raise BarError(
        f'{path} is not the Inception graph ({cause}). Pass '
        'classify_image_graph_def.pb, or `inception` to download it.'
      ) from error
    if self.fingerprint != SHA256:
      _log.warning(
        "%s differs from ADM's graph, so its scores cannot be compared with "
        'published ones.',
        path,
      )

  def __call__(self, images: np.ndarray) -> dict[str, np.ndarray]:
    # The graph itself resizes, and scales from [0, 255].
    maps = self._session.run(self._outputs, {self._pixels: images})
    return {key: x.reshape(len(images), -1) for key, x in maps.items()}


def _build_session_config() -> tf.compat.v1.ConfigProto:
  """Returns a session's config. The default takes all of every GPU's memory."""
  gpus = tf.config.get_visible_devices('GPU')
  config = tf.compat.v1.ConfigProto(
    allow_soft_placement=True, device_count={'GPU': len(gpus)}
  )
  config.gpu_options.allow_growth = True
  # A session does not follow `tf.config.set_visible_devices` by itself.
  indices = (gpu.name.rpartition(':')[2] for gpu in gpus)
  config.gpu_options.visible_device_list = ','.join(indices)
  return config


def _import_subgraph(path: Path, pixels: tf.Tensor) -> list[tf.Tensor]:
  """Imports the nodes between `pixels` and the features, and nothing else.

  Args:
    path: The graph's file.
    pixels: [B, H, W, 3], in place of the graph's JPEG decoder and its batch
      of one.

  Returns:
    The pooled features, the spatial features and the class weights.
  """
  graph_def = tf.compat.v1.GraphDef.FromString(path.read_bytes())
  nodes = {node.name: node for node in graph_def.node}
  if missing := {_INPUT, _POOL, _SPATIAL, _LOGITS} - nodes.keys():
    raise ValueError(f'it has no node {format_list(sorted(missing))}')
  output_names = [_POOL, _SPATIAL, nodes[_LOGITS].input[1].partition(':')[0]]

  subgraph = tf.compat.v1.GraphDef(versions=graph_def.versions)
  input_node = subgraph.node.add(name=_INPUT, op='Placeholder')
  input_node.attr['dtype'].type = tf.float32.as_datatype_enum
  visited, pending = {_INPUT}, list(output_names)
  while pending:
    name = pending.pop().lstrip('^').partition(':')[0]
    if name in visited:
      continue
    visited.add(name)
    node = nodes[name]
    if node.op not in _ALLOWED_OPS:
      raise ValueError(f'it uses the op {node.op!r}, which is not allowed')
    # Hints such as `_output_shapes` would pin the batch size again.
    for hint in [key for key in node.attr if key.startswith('_')]:
      del node.attr[hint]
    node.ClearField('device')
    subgraph.node.append(node)
    pending.extend(node.input)
  return tf.import_graph_def(
    subgraph, {f'{_INPUT}:0': pixels}, [f'{name}:0' for name in output_names]
  )


def _compute_checksum(path: Path) -> str:
  with path.open('rb') as file:
    return hashlib.file_digest(file, 'sha256').hexdigest()
