# It embeds the message, to find the articles that the answer should rest on.
apiVersion: gpuyard.io/v1alpha1
kind: InferenceScaler
metadata: {name: retriever}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: retriever}
  minReplicas: 3 # One in each zone.
  maxReplicas: 24
  slo: {latency: 100ms}
  metrics: {port: metrics}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: retriever}
spec: # No `replicas`, so that applying it again does not undo the scaler's work.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: retriever}
  template:
    metadata:
      labels: {app: retriever}
      annotations:
        sandbox.gpuyard.io/serve: triton-20ms
        sandbox.gpuyard.io/speed: NVIDIA-L4=0.5,NVIDIA-A10G=0.7
    spec:
      schedulerName: gpuyard
      terminationGracePeriodSeconds: 45 # The pause below, and Triton's 30 s to drain.
      containers:
        - name: triton
          image: nvcr.io/nvidia/tritonserver:25.08-py3
          args: [tritonserver, --model-repository=s3://support-models/retriever]
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 8002}
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
          lifecycle:
            preStop: # Until the Service has stopped sending it requests.
              sleep: {seconds: 5}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
---
apiVersion: v1
kind: Service
metadata: {name: retriever}
spec:
  selector: {app: retriever}
  ports: [{port: 8000, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: retriever}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: retriever}
