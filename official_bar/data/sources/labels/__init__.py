"""Assigns classes, splits and captions from fields, tables and directories."""
