"""The webhook, which lets other schedulers' manifests run under gpuyard, and its policy."""
