"""How many replicas each inference service needs, and the room for them. Start at `scaling.py`."""
