"""What owners, and the words of other schedulers, say about a pod."""
