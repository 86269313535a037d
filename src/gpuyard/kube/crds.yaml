# gpuyard needs no custom resources to schedule pods.
