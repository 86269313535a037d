"""Kubernetes: API objects to the model, and actions to API calls."""
