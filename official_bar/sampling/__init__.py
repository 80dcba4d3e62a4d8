"""Autoregressive decoding: from labels and prompts to the bits of an image."""

# The maximum number of positions whose modulation is computed in one matmul.
# More would hardly be faster, and would outgrow a short sequence's KV cache.
MAX_CHUNK_SIZE = 8
