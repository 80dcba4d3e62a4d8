"""Reads the YAML files of the authors' PyTorch code."""
