apiVersion: scheduling.run.ai/v2
kind: Queue
metadata:
  name: research
spec:
  resources:
    gpu: {quota: 24, limit: -1, overQuotaWeight: 1}
    cpu: {quota: -1, limit: -1, overQuotaWeight: 1}
    memory: {quota: -1, limit: -1, overQuotaWeight: 1}
---
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata:
  name: vision
spec:
  displayName: Vision
  parentQueue: research
  priority: 200
  reclaimMinRuntime: 1h30m0s
  resources:
    gpu: {quota: 7.5, limit: 16, overQuotaWeight: 2}
    cpu: {quota: 64500, limit: 128000, overQuotaWeight: 1}
    memory: {quota: 512000, limit: -1, overQuotaWeight: 2}
