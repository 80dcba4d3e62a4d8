"""Runs an experiment: the training loop, its checkpoints and its devices."""
