"""Our custom resources: their definitions, their specs as the model's, and their statuses."""
