"""A SavedModel, run by TensorFlow alone."""

import tensorflow as tf

from benchmarks import harness


class SavedModelWorker:
  def __init__(self, path: str):
    self.model = tf.saved_model.load(path)

  def sample_images(self, labels: list[int]) -> None:
    self.model.signatures['serving_default'](
      label=tf.constant(labels),
      seed=tf.constant([0], tf.int64),
      guidance_scale=tf.constant([5.0]),
      temperature=tf.constant([1.0]),
    )


if __name__ == '__main__':
  harness.serve_worker(SavedModelWorker)
