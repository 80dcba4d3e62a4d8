"""A task with a custom model: a small classifier of plain Keras layers.

python train.py --import=examples/classifier.py --experiment=classifier
"""

import dataclasses
from pathlib import Path

import tensorflow as tf
import tf_keras
from official.core import exp_factory, task_factory

from official_bar.configs import training
from official_bar.configs.types import Count
from official_bar.tasks import base


@dataclasses.dataclass
class ClassifierConfig(training.Task):
  """Trains a classifier.

  Attributes:
    image_size: The height and width of its images, in pixels.
    width: The size of its hidden layer.
    num_classes: At least as many as the data has.
  """

  image_size: Count = 28
  width: Count = 128
  num_classes: Count = 10


@task_factory.register_task_cls(ClassifierConfig)
class ClassifierTask(base.Task):
  @property
  def image_size(self) -> int:
    return self.task_config.image_size

  def build_model(self) -> tf_keras.Model:
    config, layers = self.task_config, tf_keras.layers
    # Checkpoints store variables by name, so each layer with weights has one.
    return tf_keras.Sequential(
      [
        layers.Input([config.image_size, config.image_size, 3], dtype='uint8'),
        layers.Rescaling(1 / 255),
        layers.Flatten(),
        layers.Dense(config.width, 'relu', name='hidden'),
        layers.Dense(config.num_classes, name='logits', dtype='float32'),
      ]
    )

  def validation_losses(
    self, model: tf_keras.Model, batch: base.Batch, keys: tf.Tensor
  ) -> dict[str, base.Mean]:
    labels, logits = batch['label'], model(batch['image'])
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    is_correct = tf_keras.metrics.sparse_categorical_accuracy(labels, logits)
    return {'loss': base.mean(losses), 'accuracy': base.mean(is_correct)}

  def build_objectives(
    self, model: tf_keras.Model, config: training.Experiment
  ) -> dict[str, base.Objective]:
    objective = base.Objective(
      self.build_learner(model, config),
      lambda batch, keys, step: self.validation_losses(model, batch, keys),
    )
    return {'model': objective}

  def save_model(self, model: tf_keras.Model, path: Path) -> None:
    path.mkdir(exist_ok=True)
    model.save(path / 'classifier.keras')


@exp_factory.register_config_factory('classifier')
def classifier() -> training.Experiment:
  """A small classifier of the demo set."""
  rate = {'base_rate': 1e-3, 'warmup_steps': 20}
  return training.Experiment(task=ClassifierConfig()).replace(
    task={'train_data': {'input_path': 'demo', 'global_batch_size': 64}},
    trainer={'train_steps': 300, 'optimizer_config': {'learning_rate': rate}},
    runtime={'mixed_precision_dtype': 'float32'},
  )
