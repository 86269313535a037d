"""Talking to the API server. Nothing here knows of scheduling."""
