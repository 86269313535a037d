"""Shared cards, MIG layouts and the GPUs' health, on a live cluster."""
