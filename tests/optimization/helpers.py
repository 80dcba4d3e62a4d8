"""Strategies, and optimizers built as a trainer builds them."""

import functools

import tensorflow as tf

from official_bar import optimization
from official_bar.configs import optimization as configs
from official_bar.configs.parsing import schema
from official_bar.training import distribution

CONSTANT_RATE = {'base_rate': 0.1, 'end_rate': 0.1, 'warmup_steps': 0}


@functools.cache
def get_strategy(name):
  return {
    'none': tf.distribute.get_strategy,
    'one_device': lambda: tf.distribute.OneDeviceStrategy('CPU:0'),
    'mirrored': lambda: distribution.get_mirrored_strategy('CPU:0', 'CPU:1'),
  }[name]()


def build_optimizer(
  variables, name='vit_adamw', rate=CONSTANT_RATE, model=None, **options
):
  values = {'type': name, name.lower(): options}
  config = schema.build(
    configs.Optimization, {'optimizer': values, 'learning_rate': rate}
  )
  return optimization.build_optimizer(
    config,
    variables,
    train_steps=10,
    global_batch_size=8,
    steps_per_epoch=2.0,
    **(model or {}),
  )
