"""Carrying out starts and evictions, and telling pods and queues how they stand."""
