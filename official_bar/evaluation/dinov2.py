"""DINOv2 as a feature extractor."""

import hashlib

import numpy as np
import tensorflow as tf
from PIL import Image

from official_bar.modeling import tokenizer
from official_bar.weights import pretrained, variable_io

_IMAGE_SIZE = 224


class Dinov2:
  """DINOv2's class token, of the whole image resized to 224 px."""

  name = 'dinov2'
  class_weights: np.ndarray | None = None

  def __init__(self, name_or_directory: str):
    network = pretrained.load_dinov2(name_or_directory)
    digest = hashlib.sha256()
    for _, array in sorted(variable_io.get_variable_arrays(network).items()):
      digest.update(array.data)
    self.fingerprint = digest.hexdigest()
    self._compute_features = tf.function(
      lambda images: network(tokenizer.to_pixels(images)),
      [tf.TensorSpec([None, _IMAGE_SIZE, _IMAGE_SIZE, 3], tf.uint8)],
      autograph=False,
    )

  def __call__(self, images: np.ndarray) -> dict[str, np.ndarray]:
    size = _IMAGE_SIZE, _IMAGE_SIZE
    resized = [
      Image.fromarray(image).resize(size, Image.Resampling.BICUBIC)
      for image in images
    ]
    features = self._compute_features(np.array(resized))
    return {'fd_dinov2': np.asarray(features, np.float32)}
