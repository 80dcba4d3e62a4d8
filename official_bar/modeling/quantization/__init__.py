"""Fake quantization of matmul operands, for quantization-aware training."""
