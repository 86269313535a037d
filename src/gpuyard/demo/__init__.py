"""A short narrated story of what gpuyard does."""
