"""Every decision. No I/O, no clock, no Kubernetes types, no randomness."""
