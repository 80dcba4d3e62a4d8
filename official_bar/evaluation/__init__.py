"""Feature extractors, and the scores that compare sets of images."""
