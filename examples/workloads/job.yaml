# A sweep: each pod starts as soon as it fits.
apiVersion: batch/v1
kind: Job
metadata: {name: sweep}
spec:
  completions: 3
  parallelism: 3
  template:
    spec:
      schedulerName: gpuyard
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          command: [sleep, "600"]
          resources: {limits: {nvidia.com/gpu: 1}}
