apiVersion: v1
kind: List
metadata: {resourceVersion: ""}
items:
  - apiVersion: scheduling.volcano.sh/v1beta1
    kind: Queue
    metadata: {name: root, uid: 5f0c, generation: 1}
    spec: {guarantee: {}, reclaimable: false, weight: 1}
    status: {state: Open}
  - apiVersion: scheduling.volcano.sh/v1beta1
    kind: Queue
    metadata: {name: default, creationTimestamp: 2026-01-05T09:00:00Z}
    spec: {dequeueStrategy: traverse, guarantee: {}, parent: root, reclaimable: true, weight: 1}
    status: {state: Open, running: 3}
  - apiVersion: scheduling.volcano.sh/v1beta1
    kind: Queue
    metadata: {name: speech}
    spec:
      weight: 4
      reclaimable: false
      deserved: {nvidia.com/gpu: 8, cpu: "32"}
      guarantee:
        resource: {nvidia.com/gpu: 2, cpu: "48"}
      capability: {nvidia.com/gpu: 16, cpu: "0", memory: 1024Gi, pods: 50}
      affinity:
        nodeGroupAffinity:
          requiredDuringSchedulingIgnoredDuringExecution: [training]
