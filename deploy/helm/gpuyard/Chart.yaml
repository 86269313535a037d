apiVersion: v2
name: gpuyard
description: A GPU workload manager for Kubernetes that explains its decisions and replays history
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [gpu, scheduler, autoscaler]
