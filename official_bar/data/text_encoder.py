"""The frozen sentence encoder that embeds captions and prompts.

It runs on ONNX Runtime, so it needs neither TensorFlow nor PyTorch.
"""

import functools
from collections.abc import Sequence

import numpy as np

from official_bar.utils import hub
from official_bar.utils.errors import BarError

# The ONNX export of sentence-transformers/all-MiniLM-L6-v2. A model stores this
# string, because its weights fit the embeddings of this revision only.
DEFAULT_ENCODER = (
  'Xenova/all-MiniLM-L6-v2@751bff37182d3f1213fa05d7196b954e230abad9'
)
EMBEDDING_SIZE = 384
MAX_TOKENS = 256  # `max_seq_length` of the sentence-transformers model.
_MAX_CHARACTERS = 64 * MAX_TOKENS  # Bounds the tokenizer's work on huge texts.
_BATCH_SIZE = 32


class TextEncoder:
  """Maps texts to mean-pooled, L2-normalized embeddings. It is thread-safe.

  Attributes:
    width: The size of an embedding.
  """

  width = EMBEDDING_SIZE

  def __init__(self, repository: str, revision: str):
    """Downloads and opens the ONNX model of `repository` at `revision`."""
    import onnxruntime  # Class-conditional models never pay for these imports.
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(
      str(hub.download_file(repository, 'tokenizer.json', revision))
    )
    tokenizer.truncation = tokenizers.Truncation(max_length=MAX_TOKENS)
    tokenizer.padding = tokenizers.Padding()  # To the longest text of a batch.
    self._tokenizer = tokenizer.compile()
    options = onnxruntime.SessionOptions()
    # Spinning threads would compete with the sampler that runs next.
    options.add_session_config_entry('session.intra_op.allow_spinning', '0')
    options.enable_cpu_mem_arena = False  # An arena keeps its peak size.
    self._session = onnxruntime.InferenceSession(
      hub.download_file(repository, 'onnx/model.onnx', revision),
      options,
      providers=['CPUExecutionProvider'],
    )

  def encode(self, texts: Sequence[str]) -> np.ndarray:
    """Returns float32 embeddings [len(texts), width].

    Args:
      texts: A blank text gives a zero vector, which means no text. Tokens after
        the first `MAX_TOKENS` are ignored.
    """
    # Sorting by length minimizes padding.
    distinct = sorted(filter(str.strip, dict.fromkeys(texts)), key=len)
    table = np.zeros([len(distinct) + 1, self.width], np.float32)
    for start in range(0, len(distinct), _BATCH_SIZE):
      batch = distinct[start : start + _BATCH_SIZE]
      table[start : start + len(batch)] = self._encode_batch(batch)
    rows = {text: row for row, text in enumerate(distinct)}
    return table[[rows.get(text, -1) for text in texts]]

  def _encode_batch(self, texts: Sequence[str]) -> np.ndarray:
    # The tokenizer rejects the surrogates of a non-UTF-8 file name.
    encodings = self._tokenizer.encode_batch(
      [t[:_MAX_CHARACTERS].encode(errors='replace').decode() for t in texts]
    )
    token_ids = np.array([x.ids for x in encodings], np.int64)
    mask = np.array([x.attention_mask for x in encodings], np.int64)
    inputs = {
      'input_ids': token_ids,
      'attention_mask': mask,
      'token_type_ids': np.zeros_like(token_ids),
    }
    [states] = self._session.run(['last_hidden_state'], inputs)
    pooled = (states * mask[..., None].astype(np.float32)).sum(1)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


@functools.cache
def load_encoder(name: str = DEFAULT_ENCODER) -> TextEncoder:
  """Returns the shared encoder that a config names as `REPOSITORY@REVISION`."""
  if name != DEFAULT_ENCODER:
    raise BarError(
      f'text_encoder is {name!r}, but this release supports only '
      f'{DEFAULT_ENCODER!r}.'
    )
  return TextEncoder(*name.split('@'))
