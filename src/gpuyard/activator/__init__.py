"""The process that holds the requests of a service while it has no ready replica."""
