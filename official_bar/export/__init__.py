"""Exports of a model directory for other runtimes."""
