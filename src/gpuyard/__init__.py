"""A GPU workload manager for Kubernetes."""
