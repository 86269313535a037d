"""Sending the requests of a Service to the activator while no replica is ready."""
