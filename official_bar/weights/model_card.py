"""Writes a model directory's README.md, and keeps the user's edits to it."""

import contextlib
import hashlib
import json
import re
import string
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pydantic

from official_bar.configs import models
from official_bar.utils import files, image_io
from official_bar.utils.errors import format_count
from official_bar.weights import model_directory
from official_bar.weights import provenance as provenance_lib

CARD_FILENAME = 'README.md'
GRID_FILENAME = 'samples.png'

_HISTORY_HEADING, _TERMS_HEADING = 'Training history', 'Licenses'
_HISTORY_BULLET, _TERMS_BULLET = '1.', '-'


class _GeneratedText(pydantic.BaseModel):
  """The fields of origin.json that tell generated text from the user's."""

  made: list[str] = []
  terms: list[str] = []
  card_sha256: str = ''


def write_model_card(
  directory: Path, provenance: provenance_lib.Provenance
) -> None:
  """Writes README.md and origin.json.

  In a README.md that the user has edited, only the generated lines of the
  history and the license terms are replaced.

  Args:
    directory: A model directory that has its config.
    provenance: The history of its weights.
  """
  card_path = directory / CARD_FILENAME
  provenance_path = directory / model_directory.PROVENANCE_FILENAME
  previous = _GeneratedText()
  with contextlib.suppress(FileNotFoundError, ValueError):
    previous = _GeneratedText.model_validate_json(provenance_path.read_bytes())

  card = card_path.read_bytes() if card_path.exists() else None
  card_sha256 = previous.card_sha256
  if card is None or hashlib.sha256(card).hexdigest() == card_sha256:
    # An invalid config.yaml is reported elsewhere, and must not end a run.
    with contextlib.suppress(ValueError):
      card = _encode(_format_card(directory, provenance))
      card_sha256 = hashlib.sha256(card).hexdigest()
  if hashlib.sha256(card or b'').hexdigest() != card_sha256 or card is None:
    card = _update_card(card or b'', previous, provenance)

  fields = {'made': provenance.sentences, 'card_sha256': card_sha256}
  fields |= provenance.model_dump(exclude_defaults=True)
  _write_if_changed(card_path, card)
  _write_if_changed(provenance_path, _encode(json.dumps(fields, indent=2)))


def add_sample_grid(directory: Path, grid: np.ndarray) -> None:
  """Saves the uint8 image `grid` as the preview in `directory`'s model card."""
  image_io.save_png(directory / GRID_FILENAME, grid)
  write_model_card(directory, provenance_lib.read_provenance(directory))


def format_body(
  config: models.Model, provenance: provenance_lib.Provenance
) -> str:
  """Returns the Markdown sections on `config` and `provenance`."""
  sections = {
    'Architecture': _describe_architecture(config),
    'Classes': ', '.join(map(_escape_markdown, config.class_names)),
    _HISTORY_HEADING: '\n'.join(
      _to_items(_HISTORY_BULLET, provenance.sentences)
    ),
    _TERMS_HEADING: '\n'.join(_to_items(_TERMS_BULLET, provenance.terms)),
  }
  return '\n\n'.join(
    f'## {heading}\n\n{text}' for heading, text in sections.items() if text
  )


def _describe_architecture(config: models.Model) -> str:
  sentences = []
  if generator := config.generator:
    sentences.append(
      f'The generator has {format_count(generator.num_layers, "block")} of '
      f'width {generator.width}, and samples {generator.num_tokens} tokens of '
      f'{generator.token_bits} bits.'
    )
    if generator.text_encoder:
      name = _escape_markdown(generator.text_encoder.partition('@')[0])
      sentences.append(f'It takes prompts, which {name} embeds.')
  if tokenizer := config.tokenizer:
    mode = 'RGBA' if tokenizer.channels == 4 else 'RGB'
    sentences.append(
      f'Its images are {mode}, {tokenizer.image_size} pixels wide.'
    )
  classes = generator.custom_classes if generator else []
  classes += tokenizer.custom_classes if tokenizer else []
  if classes:
    names = ', '.join(map(_escape_markdown, classes))
    sentences.append(
      f'It loads only with `--import` of code that defines {names}.'
    )
  return ' '.join(sentences)


def _format_card(directory: Path, provenance: provenance_lib.Provenance) -> str:
  has_grid = (directory / GRID_FILENAME).exists()
  paragraphs = [
    '---\ntags:\n- bar\n- image-generation\n'
    'pipeline_tag: unconditional-image-generation\n---',
    '# A BAR model',
    '`official_bar` opens this model as `--model=hf://OWNER/NAME`, or by its '
    'directory. BAR is described in arXiv 2602.09024.',
    f'![Samples]({GRID_FILENAME})' if has_grid else '',
    format_body(model_directory.read_config(directory), provenance),
  ]
  return '\n\n'.join(filter(None, paragraphs))


def _update_card(
  card: bytes, previous: _GeneratedText, provenance: provenance_lib.Provenance
) -> bytes:
  """Returns an edited `card` with the new history and license terms."""
  lines = card.splitlines(keepends=True)
  for heading, bullet, old, new in (
    (_HISTORY_HEADING, _HISTORY_BULLET, previous.made, provenance.sentences),
    (_TERMS_HEADING, _TERMS_BULLET, previous.terms, provenance.terms),
  ):
    old_lines = [_encode(item) for item in _to_items(bullet, old)]
    new_lines = [_encode(item) for item in _to_items(bullet, new)]
    lines = _replace_items(lines, old_lines, new_lines, heading)
  return b''.join(lines)


def _replace_items(
  lines: list[bytes], old: list[bytes], new: list[bytes], heading: str
) -> list[bytes]:
  """Returns `lines` with the list items `old` replaced by `new`.

  An unchanged item that the user has deleted or reworded is not restored.
  """
  added = [item for item in new if item not in old]
  listed = {item.strip() for item in old}
  removed = listed - {item.strip() for item in new}
  indices = [i for i, line in enumerate(lines) if line.strip() in listed]
  if added and not indices:
    return [*lines, _encode(f'\n\n## {heading}\n'), *added]
  end = indices[-1] + 1 if indices else 0
  head = [line for line in lines[:end] if line.strip() not in removed]
  if added and head and not head[-1].endswith(b'\n'):
    head.append(b'\n')
  return [*head, *added, *lines[end:]]


def _to_items(bullet: str, sentences: Sequence[str]) -> list[str]:
  """Returns Markdown list items. An ordinary sentence needs no escaping."""
  return [
    f'{bullet} {sentence}'
    if re.fullmatch(r"[\w ,.'/-]*", sentence) and 'www.' not in sentence
    else f'{bullet} {_escape_markdown(sentence)}'
    for sentence in sentences
  ]


def _escape_markdown(text: str) -> str:
  punctuation = re.escape(string.punctuation)
  return re.sub(f'[{punctuation}]', r'\\\g<0>', ' '.join(text.split()))


def _encode(text: str) -> bytes:
  return f'{text}\n'.encode(errors='backslashreplace')


def _write_if_changed(path: Path, content: bytes) -> None:
  if not path.exists() or path.read_bytes() != content:
    with files.write_atomically(path) as staged:
      staged.write_bytes(content)
