"""Kubernetes' own objects, as the model's. Start at `translate.py`."""
