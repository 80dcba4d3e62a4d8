"""`bar serve`: a web UI and an HTTP API for one model."""
