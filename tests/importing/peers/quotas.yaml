apiVersion: v1
kind: ResourceQuota
metadata: {name: gpus, namespace: search}
spec:
  hard:
    requests.nvidia.com/gpu: "4"
    requests.nvidia.com/mig-3g.40gb: "2"
    requests.cpu: "64"
    limits.memory: 512Gi
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: compute, namespace: search}
spec:
  hard: {cpu: "48", memory: 256Gi}
