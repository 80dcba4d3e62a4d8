"""Typed configs, the registered experiments, and their parsing."""
