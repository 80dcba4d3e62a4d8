"""A task that traces quickly, for tests of the loop and the run directory."""

import dataclasses

import numpy as np
import tensorflow as tf
import tf_keras
from official.core import task_factory

from official_bar.configs import training
from official_bar.configs.parsing import overrides, schema
from official_bar.tasks import base
from official_bar.training import callbacks, launch

LEARNING_RATE = 'trainer.optimizer_config.learning_rate'


@dataclasses.dataclass
class LinearConfig(training.Task):
  pass


@task_factory.register_task_cls(LinearConfig)
class LinearTask(base.Task):
  """Predicts the label from the mean color."""

  image_size = 4

  def build_model(self):
    return tf_keras.Sequential(
      [tf_keras.Input([3]), tf_keras.layers.Dense(1, name='dense')]
    )

  def validation_losses(self, model, batch, keys):
    colors = tf.reduce_mean(tf.cast(batch['image'], tf.float32), [1, 2]) / 255
    errors = model(colors)[:, 0] - tf.cast(batch['label'], tf.float32)
    return {'loss': base.mean(errors**2)}

  def build_objectives(self, model, config):
    def compute_losses(batch, keys, step):
      return self.validation_losses(model, batch, keys)

    learner = self.build_learner(model, config)
    return {'model': base.Objective(learner, compute_losses)}

  def save_model(self, model, path):
    path.mkdir(exist_ok=True)
    np.save(path / 'kernel.npy', model.layers[-1].kernel.numpy())


class FunctionCallback(callbacks.Callback):
  """A callback made of the functions that are passed by keyword."""

  def __init__(self, **methods):
    vars(self).update(methods)


def train(model_dir, images, values=None, **options):
  """Runs six steps, with the config `values` given by dotted key."""
  defaults = {
    'task.train_data.input_path': str(images),
    'task.train_data.global_batch_size': 4,
    'trainer.train_steps': 6,
    'trainer.preview_interval': None,
    f'{LEARNING_RATE}.warmup_steps': 0,
    f'{LEARNING_RATE}.base_rate': 0.01,
    'runtime.mixed_precision_dtype': 'float32',
    'runtime.enable_xla': False,
  }
  config = schema.replace(
    training.Experiment(task=LinearConfig()),
    overrides.unflatten(defaults | (values or {})),
  )
  return launch.run('linear', config, model_dir, **options)
