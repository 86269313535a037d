# The driver and both workers start together.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata: {name: set}
spec:
  replicatedJobs:
    - name: driver
      template:
        spec:
          template:
            spec:
              schedulerName: gpuyard
              restartPolicy: Never
              containers:
                - name: main
                  image: busybox
                  command: [sleep, "600"]
                  resources: {limits: {nvidia.com/gpu: 1}}
    - name: worker
      replicas: 2
      template:
        spec:
          template:
            spec:
              schedulerName: gpuyard
              restartPolicy: Never
              containers:
                - name: main
                  image: busybox
                  command: [sleep, "600"]
                  resources: {limits: {nvidia.com/gpu: 1}}
