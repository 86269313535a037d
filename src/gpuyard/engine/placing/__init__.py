"""Where a pod fits, and which of those nodes is best. Start at `placement.py`."""
