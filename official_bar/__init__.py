"""BAR, the masked-bit autoregressive image generator, for Model Garden."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from official_bar.utils.errors import BarError

# TensorFlow reads both when it is imported. Keras 3 ignores Model Garden's
# precision policy.
os.environ['TF_USE_LEGACY_KERAS'] = '1'
os.environ.setdefault('TF_CPP_MIN_LOG_LEVEL', '3')

if TYPE_CHECKING:
  from official_bar.evaluation.runner import evaluate
  from official_bar.inference.model import Model, load
  from official_bar.recipes.api import distill, finetune, fit

__all__ = [
  'BarError',
  'Model',
  'distill',
  'evaluate',
  'finetune',
  'fit',
  'load',
]
_LAZY_EXPORTS = {
  'inference.model': ('Model', 'load'),
  'evaluation.runner': ('evaluate',),
  'recipes.api': ('distill', 'finetune', 'fit'),
}


def __getattr__(name: str) -> Any:
  # Deferred, so that `bar --help` answers without importing TensorFlow.
  for module, names in _LAZY_EXPORTS.items():
    if name in names:
      return getattr(importlib.import_module(f'{__name__}.{module}'), name)
  raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
