"""Adding a node to a group, and removing a chosen one. `provider.py` has the contract."""
