"""Workloads, the lines in which they wait, and how they start. Start at `lines.py`."""
