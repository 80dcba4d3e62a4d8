"""Model directories, checkpoints, and converters for external weights."""
