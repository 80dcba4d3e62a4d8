"""Exact log-likelihoods of images, and classification by Bayes' rule."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy.special
import tensorflow as tf

from official_bar.inference import batch_size, prompt_encoding, validation
from official_bar.sampling.standalone import sampler
from official_bar.utils import hardware
from official_bar.utils.errors import BarError

if TYPE_CHECKING:
  from official_bar.inference import model as model_lib

# The floats in one activation of a batch, on a CPU and on an accelerator.
_CPU_BATCH_FLOATS, _ACCELERATOR_BATCH_FLOATS = 2**18, 2**24
_MIN_PIXEL_VARIANCE = 1e-4  # For pixels in [0, 1]: about 2.5 levels of 255.


class Classification(NamedTuple):
  """The posterior over the candidate classes, under a uniform prior.

  Attributes:
    candidates: [C] the labels that were compared.
    log_probs: [B, C] the log-likelihood of each image under each of them.
    anomaly_scores: [B], higher for images unlike the training data.
  """

  candidates: np.ndarray
  log_probs: np.ndarray
  anomaly_scores: np.ndarray

  @property
  def labels(self) -> np.ndarray:
    """[B] the most likely class of each image."""
    return self.candidates[self.log_probs.argmax(1)]

  @property
  def confidences(self) -> np.ndarray:
    """[B] the posterior probability of that class."""
    return scipy.special.softmax(self.log_probs, 1).max(1)


class LikelihoodModel:
  """Runs a model's generator with teacher forcing, in float32."""

  def __init__(self, model: 'model_lib.Model'):
    hardware.configure_gpus()
    self._model, config = model, model.generator_config
    generator = model.directory.load_generator()

    def compute_log_prob(
      tokens: tf.Tensor, labels: tf.Tensor, conditioning: tf.Tensor
    ) -> tf.Tensor:
      vectors = conditioning if config.conditioning_width else None
      return generator.compute_log_prob(tokens, labels, vectors)

    signature = (
      tf.TensorSpec([None, config.num_tokens, config.token_bits], tf.int32),
      tf.TensorSpec([None], tf.int32),
      tf.TensorSpec([None, config.conditioning_width]),
    )
    self._uses_xla = model.runtime.plan.uses_xla
    self._function = tf.function(
      compute_log_prob, signature, autograph=False, jit_compile=self._uses_xla
    )
    is_accelerated = hardware.get_device().is_accelerator
    floats = _ACCELERATOR_BATCH_FLOATS if is_accelerated else _CPU_BATCH_FLOATS
    row_floats = config.num_tokens * max(config.width, config.head.width)
    self._batch_size = max(1, floats // row_floats)

  def compute_log_prob(
    self, images: Any, classes: Any, prompts: prompt_encoding.Prompts
  ) -> np.ndarray:
    """Implements `Model.log_prob`, which documents the arguments."""
    model = self._model
    images = validation.parse_images(images, model.image_size, model.channels)
    classes = validation.broadcast_per_image(classes, len(images), 'classes')
    labels, _ = validation.parse_blends(classes, model.class_names)
    if labels.shape[1] > 1:
      raise BarError('classes must not contain a blend of several classes.')
    text = prompt_encoding.encode_prompts(
      model.generator_config, len(images), prompts
    )
    return self.compute_bits_log_prob(model.encode(images), labels, text)[:, 0]

  def compute_bits_log_prob(
    self, bits: np.ndarray, labels: np.ndarray, text: np.ndarray | None = None
  ) -> np.ndarray:
    """Returns float64 [B, C]: log p(bits | label), in nats.

    Args:
      bits: [B, cells, bits].
      labels: [B, C] the classes to evaluate each image under.
      text: [B, text_width] sentence embeddings, if any.
    """
    config = self._model.generator_config
    tokens = sampler.to_tokens(bits, config.patch_size)
    conditioning = np.zeros([len(bits), config.conditioning_width], np.float32)
    if text is not None:
      conditioning[:, : config.text_width] = text
    result = np.empty(labels.shape)
    size = min(self._batch_size, batch_size.get_bucket_size(labels.size or 1))
    for start in range(0, labels.size, size):
      pairs = np.arange(start, min(start + size, labels.size))
      if self._uses_xla:  # A shorter batch would compile again.
        pairs = np.resize(pairs, size)
      rows, columns = np.unravel_index(pairs, labels.shape)
      per_token = self._function(
        tokens[rows], labels[rows, columns], conditioning[rows]
      )
      result[rows, columns] = per_token.numpy().sum(1, np.float64)
    return result

  def classify(self, images: Any, classes: Any = None) -> Classification:
    """Compares `classes` on `images`. `Model.classify` documents both."""
    model = self._model
    images = validation.parse_images(images, model.image_size, model.channels)
    classes = range(len(model.class_names)) if classes is None else classes
    candidates = np.unique(model.parse_labels(classes))
    if not candidates.size:
      raise BarError('classes must name at least one class.')
    bits = model.encode(images)
    labels = np.broadcast_to(candidates, [len(bits), len(candidates)])
    log_probs = self.compute_bits_log_prob(bits, labels)
    marginals = scipy.special.logsumexp(log_probs, 1) - np.log(len(candidates))
    scores = _compute_anomaly_scores(
      images, model.decode(bits), bits, marginals
    )
    return Classification(candidates, log_probs, scores)


def _compute_anomaly_scores(
  images: np.ndarray,
  reconstructions: np.ndarray,
  bits: np.ndarray,
  log_probs: np.ndarray,
) -> np.ndarray:
  """Returns [B]: how much better trivial models explain each image than ours.

  A likelihood alone is no anomaly score, since a plain image is likely under
  any model. So each stage is compared with a model fitted to the image itself:

  - The generator with independent bits that have the image's own frequencies,
    in nats per cell.
  - The tokenizer with the image's mean color, both with Gaussian errors, in
    nats per pixel value.

  Args:
    images: uint8 [B, S, S, C].
    reconstructions: The decoded `bits`, likewise.
    bits: [B, cells, bits].
    log_probs: [B] the generator's log-likelihood of `bits`.
  """
  cell_count = bits.shape[1]
  frequencies = (bits.sum(1, keepdims=True) + 0.5) / (cell_count + 1)
  baseline = np.log(np.where(bits, frequencies, 1 - frequencies)).sum((1, 2))
  pixels, decoded = (_premultiply(x) for x in (images, reconstructions))
  error = np.square(pixels - decoded).mean((1, 2, 3)) + _MIN_PIXEL_VARIANCE
  variance = pixels.var((1, 2)).mean(1) + _MIN_PIXEL_VARIANCE
  return (baseline - log_probs) / cell_count + np.log(error / variance) / 2


def _premultiply(images: np.ndarray) -> np.ndarray:
  """Returns float32 in [0, 1], without the color of transparent pixels."""
  pixels = images / np.float32(255)
  if images.shape[-1] == 4:
    pixels[..., :3] *= pixels[..., 3:]
  return pixels
