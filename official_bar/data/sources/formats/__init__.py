"""One reader for each storage format."""
