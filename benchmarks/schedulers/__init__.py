"""gpuyard and its real peers behind one interface, so that each can be given the same work."""
