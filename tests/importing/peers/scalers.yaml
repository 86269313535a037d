apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: rank, namespace: default}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: ranker}
  minReplicas: 2
  maxReplicas: 12
  metrics:
    - type: Pods
      pods:
        metric: {name: requests_waiting}
        target: {type: AverageValue, averageValue: "5"}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 600}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: chat, namespace: default}
spec:
  scaleTargetRef: {name: chat}
  maxReplicaCount: 40
  cooldownPeriod: 900
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: sum(rate(gateway_requests_total{route="chat"}[1m]))
        threshold: "20"
        activationThreshold: "0.5"
