"""Parses YAML files and overrides into validated configs."""
