"""One module for each family of causes. Each reads a case, and yields findings."""
