"""`gpuyard why` and `gpuyard doctor`: from what a cluster shows to the causes behind it."""
