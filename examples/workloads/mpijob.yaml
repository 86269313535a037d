# The launcher and the three workers start together.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata: {name: mpi}
spec:
  mpiReplicaSpecs:
    Launcher:
      template:
        spec:
          schedulerName: gpuyard
          containers:
            - name: main
              image: busybox
              command: [sleep, "600"]
    Worker:
      replicas: 3
      template:
        spec:
          schedulerName: gpuyard
          containers:
            - name: main
              image: busybox
              command: [sleep, "600"]
              resources: {limits: {nvidia.com/gpu: 1}}
