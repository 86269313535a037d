# Each group of a leader and two workers starts together.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: sharded}
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 3
    workerTemplate:
      spec:
        schedulerName: gpuyard
        containers:
          - name: main
            image: busybox
            command: [sleep, "600"]
            resources: {limits: {nvidia.com/gpu: 1}}
