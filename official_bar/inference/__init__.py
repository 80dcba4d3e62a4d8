"""`official_bar.Model`, and the runtimes that execute it."""
