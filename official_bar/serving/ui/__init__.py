"""The web UI: Gradio forms around panels that the server renders."""
