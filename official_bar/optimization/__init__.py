"""Optimizers with parameter groups, the learning rate schedule, and EMA."""

from official_bar.optimization.ema import Ema
from official_bar.optimization.factory import (
  build_optimizer,
  describe_groups,
  get_optimizer_state,
)
from official_bar.optimization.muon import Muon
from official_bar.optimization.vit_adamw import ViTAdamW

__all__ = [
  'Ema',
  'Muon',
  'ViTAdamW',
  'build_optimizer',
  'describe_groups',
  'get_optimizer_state',
]
