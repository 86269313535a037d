"""What `gpuyard run` serves over HTTP."""
