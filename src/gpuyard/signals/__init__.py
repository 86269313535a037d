"""Metrics of model servers and GPUs, as the model's readings. Start at `collector.py`."""
