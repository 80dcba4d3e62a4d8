"""Configures logging for the CLI: the package's log, without TensorFlow's."""

import logging
import os
import sys
from typing import Any

from official_bar.utils import progress, tf_internals

_FATAL_ONLY = 3


class _TensorFlowImportHook:
  """Silences TensorFlow just before it is imported.

  Doing so at startup would load TensorFlow's shared library in commands that
  never need it.
  """

  def find_spec(self, name: str, *args: Any, **kwargs: Any) -> None:
    if name == 'tensorflow':
      _silence_tensorflow()


_IMPORT_HOOK = _TensorFlowImportHook()


def configure_logging() -> None:
  """Logs progress to stderr. TF_CPP_MIN_LOG_LEVEL=0 adds TensorFlow's logs."""
  progress.show_log()
  if os.environ.get('TF_CPP_MIN_LOG_LEVEL') != str(_FATAL_ONLY):
    return
  if 'tensorflow' in sys.modules:
    _silence_tensorflow()
  elif _IMPORT_HOOK not in sys.meta_path:
    sys.meta_path.insert(0, _IMPORT_HOOK)


def _silence_tensorflow() -> None:
  import absl.logging

  absl.logging.set_verbosity('error')  # Model Garden and Orbit log through it.
  # A filter, because TensorFlow resets its logger's level on import.
  logging.getLogger('tensorflow').addFilter(_is_error)
  tf_internals.set_abseil_log_level(_FATAL_ONLY)


def _is_error(record: logging.LogRecord) -> bool:
  return record.levelno >= logging.ERROR
