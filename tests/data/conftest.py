import logging

import pytest


@pytest.fixture(autouse=True)
def _isolate_cache_and_logging(tmp_path, monkeypatch):
  monkeypatch.setenv('XDG_CACHE_HOME', str(tmp_path / 'user_cache'))
  # The CLI installs its own handlers, which caplog does not see.
  logger = logging.getLogger('official_bar')
  monkeypatch.setattr(logger, 'propagate', True)
  monkeypatch.setattr(logger, 'handlers', [])
