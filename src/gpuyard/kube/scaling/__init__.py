"""Reading and setting the services of InferenceScalers. Start at `tender.py`."""
