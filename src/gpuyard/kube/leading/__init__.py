"""Being the one process that writes, and taking over from the last."""
