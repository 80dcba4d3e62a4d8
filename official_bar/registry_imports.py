"""Importing this registers every task and experiment with Model Garden."""

from official_bar.configs import settings  # noqa: F401
from official_bar.tasks import (  # noqa: F401
  distill,
  finetune,
  generator,
  tokenizer,
)
