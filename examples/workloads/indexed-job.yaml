# Ranks that find each other by DNS, and so start together.
apiVersion: batch/v1
kind: Job
metadata: {name: ranks}
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  template:
    spec:
      schedulerName: gpuyard
      restartPolicy: Never
      subdomain: ranks
      containers:
        - name: main
          image: busybox
          command: [sleep, "600"]
          resources: {limits: {nvidia.com/gpu: 1}}
