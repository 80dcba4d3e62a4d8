"""The Model Garden tasks, their losses, and the training step they share."""
