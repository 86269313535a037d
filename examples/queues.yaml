# Two teams that divide a department's guarantee, and lend to each other what they leave idle.
apiVersion: gpuyard.io/v1alpha1
kind: GpuQueue
metadata: {name: research}
spec:
  guarantee: {gpu: 24}
---
apiVersion: gpuyard.io/v1alpha1
kind: GpuQueue
metadata: {name: vision}
spec:
  parent: research
  namespaces: [default, "vision-*"]
  guarantee: {gpu: 16}
  limit: {gpu: 48}
  weight: 2
  podDefaults: {checkpoint-interval: 30m}
---
apiVersion: gpuyard.io/v1alpha1
kind: GpuQueue
metadata: {name: speech}
spec:
  parent: research
  namespaces: [speech]
  guarantee: {gpu: 8}
  podDefaults: {preemptible: "false"}
