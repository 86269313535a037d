# Its cluster starts as a RayCluster does. The pod that submits the work comes later.
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: rayjob}
spec:
  entrypoint: python -c "import ray; ray.init(); print(ray.cluster_resources())"
  shutdownAfterJobFinishes: true
  rayClusterSpec:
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
