"""Reconstruction losses, and the networks that compute them."""
