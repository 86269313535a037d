# Up to four more nodes, from zero. `gpuyard sandbox --cluster-api` has this MachineDeployment.
apiVersion: gpuyard.io/v1alpha1
kind: GpuPool
metadata: {name: burst}
spec:
  consolidateAfter: 10m
  groups:
    - name: h100
      clusterAPI: {namespace: default, machineDeployment: burst}
      maxNodes: 4
      pricePerHour: "55.04"
      node:
        labels: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
        allocatable: {cpu: "96", memory: 1Ti, nvidia.com/gpu: "8"}
