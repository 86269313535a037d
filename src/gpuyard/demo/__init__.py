"""A short story of gpuyard at work, told on the sandbox or through replay."""
