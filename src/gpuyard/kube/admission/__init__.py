"""The admission webhook, which lets manifests that never heard of gpuyard run under it."""
