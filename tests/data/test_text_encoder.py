"""The ONNX encoder against a NumPy BERT on the publisher's own weights."""

import numpy as np
import pytest
import safetensors.numpy
import scipy.special
import tokenizers

from official_bar import BarError
from official_bar.data import text_encoder
from official_bar.utils import hub

REPOSITORY = 'sentence-transformers/all-MiniLM-L6-v2'
REVISION = '1110a243fdf4706b3f48f1d95db1a4f5529b4d41'
LAYER_COUNT, HEAD_COUNT = 6, 12


def compute_reference_embedding(weights, token_ids):
  """Returns the normalized mean of a post-norm BERT's output for one text."""

  def apply_dense(name, x):
    return x @ weights[f'{name}.weight'].T + weights[f'{name}.bias']

  def apply_norm(name, x):
    x = x - x.mean(-1, keepdims=True)
    x /= np.sqrt(x.var(-1, keepdims=True) + 1e-12)
    name += '.LayerNorm'
    return x * weights[f'{name}.weight'] + weights[f'{name}.bias']

  length = len(token_ids)
  x = apply_norm(
    'embeddings',
    weights['embeddings.word_embeddings.weight'][token_ids]
    + weights['embeddings.position_embeddings.weight'][:length]
    + weights['embeddings.token_type_embeddings.weight'][0],
  )
  for layer in (f'encoder.layer.{i}' for i in range(LAYER_COUNT)):
    queries, keys, values = (
      apply_dense(f'{layer}.attention.self.{name}', x)
      .reshape(length, HEAD_COUNT, -1)
      .swapaxes(0, 1)
      for name in ('query', 'key', 'value')
    )
    logits = queries @ keys.swapaxes(1, 2) / keys.shape[-1] ** 0.5
    attended = (scipy.special.softmax(logits, -1) @ values).swapaxes(0, 1)
    name = f'{layer}.attention.output'
    x = apply_norm(
      name, x + apply_dense(f'{name}.dense', attended.reshape(length, -1))
    )
    hidden = apply_dense(f'{layer}.intermediate.dense', x)
    hidden *= scipy.special.ndtr(hidden)  # Exact GELU.
    name = f'{layer}.output'
    x = apply_norm(name, x + apply_dense(f'{name}.dense', hidden))
  return x.mean(0) / np.linalg.norm(x.mean(0))


def test_embeddings_match_the_reference():
  texts = ['A red triangle', 'café ☕, 小猫', 'x', 'a very long caption ' * 100]
  weights = safetensors.numpy.load_file(
    hub.download_file(REPOSITORY, 'model.safetensors', REVISION)
  )
  tokenizer = tokenizers.Tokenizer.from_file(
    str(hub.download_file(REPOSITORY, 'tokenizer.json', REVISION))
  )
  tokenizer.padding = None
  tokenizer.truncation = tokenizers.Truncation(max_length=256)
  tokenizer = tokenizer.compile()

  embeddings = text_encoder.load_encoder().encode(texts)

  expected = [
    compute_reference_embedding(weights, tokenizer.encode(text).ids)
    for text in texts
  ]
  np.testing.assert_allclose(embeddings, expected, rtol=0, atol=1e-5)


def test_blank_texts_give_zeros_and_rows_keep_their_order():
  encoder = text_encoder.load_encoder()
  texts = [f'caption {"very " * (i % 5)}{i}' for i in range(40)]

  embeddings = encoder.encode([*texts, '', ' \n', 'caf\udce9', texts[3]])

  assert not embeddings[40:42].any() and embeddings[42].any()
  np.testing.assert_allclose(
    embeddings[[3, 39, 43]],
    encoder.encode([texts[3], texts[39], texts[3]]),
    atol=1e-6,
  )
  assert encoder.encode([]).shape == (0, encoder.width)


def test_unknown_encoder_is_rejected():
  with pytest.raises(BarError, match="text_encoder is 'someone/else@main'"):
    text_encoder.load_encoder('someone/else@main')
