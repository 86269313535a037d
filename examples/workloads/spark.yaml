# The driver starts alone, and each executor as soon as it fits.
apiVersion: sparkoperator.k8s.io/v1beta2
kind: SparkApplication
metadata: {name: pi}
spec:
  type: Python
  mode: cluster
  sparkVersion: 4.0.0
  image: spark:4.0.0
  mainApplicationFile: local:///opt/spark/examples/src/main/python/pi.py
  driver: {schedulerName: gpuyard, serviceAccount: spark-operator-spark}
  executor:
    schedulerName: gpuyard
    instances: 3
    gpu: {name: nvidia.com/gpu, quantity: 1}
