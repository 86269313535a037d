# Each pod starts as soon as it fits, and only then is the next one made.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: notebook}
spec:
  replicas: 3
  serviceName: notebook
  selector: {matchLabels: {app: notebook}}
  template:
    metadata: {labels: {app: notebook}}
    spec:
      schedulerName: gpuyard
      containers:
        - name: main
          image: busybox
          command: [sleep, "600"]
          resources: {limits: {nvidia.com/gpu: 1}}
