"""The `bar` command: one thin file for each subcommand."""
