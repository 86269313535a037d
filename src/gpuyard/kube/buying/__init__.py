"""Adding and removing nodes, ourselves or through somebody else's autoscaler."""
