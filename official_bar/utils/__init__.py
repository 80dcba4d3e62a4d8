"""Errors, file and output handling, images, progress and hardware."""
