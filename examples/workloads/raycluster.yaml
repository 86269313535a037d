# The head and two workers start together. The third worker is elastic.
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: ray}
spec:
  headGroupSpec:
    template:
      spec:
        schedulerName: gpuyard
        containers:
          - name: head
            image: rayproject/ray:2.46.0-gpu
  workerGroupSpecs:
    - groupName: gpu
      minReplicas: 2
      replicas: 3
      maxReplicas: 3
      template:
        spec:
          schedulerName: gpuyard
          containers:
            - name: worker
              image: rayproject/ray:2.46.0-gpu
              resources: {limits: {nvidia.com/gpu: 1}}
