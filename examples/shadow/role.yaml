# All the rights that `gpuyard run --shadow` and `gpuyard record` need. None of them writes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuyard-shadow}
rules:
  - apiGroups: [""]
    resources: [pods, nodes, namespaces, persistentvolumeclaims, persistentvolumes]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csinodes, csidrivers, csistoragecapacities]
    verbs: [list, watch]
  - apiGroups: [policy, autoscaling, gpuyard.io]
    resources: [poddisruptionbudgets, horizontalpodautoscalers, gpuqueues, inferencescalers, gpupools]
    verbs: [list, watch]
  # Owners
  - apiGroups: [apps, batch, jobset.x-k8s.io, leaderworkerset.x-k8s.io]
    resources: [deployments, replicasets, statefulsets, daemonsets, jobs, cronjobs, jobsets, leaderworkersets]
    verbs: [get, list, watch]
  - apiGroups: [kubeflow.org, trainer.kubeflow.org]
    resources: [pytorchjobs, tfjobs, jaxjobs, xgboostjobs, paddlejobs, mpijobs, trainjobs]
    verbs: [get, list, watch]
  - apiGroups: [ray.io, sparkoperator.k8s.io, spark.apache.org]
    resources: [rayclusters, rayjobs, rayservices, sparkapplications]
    verbs: [get, list, watch]
  # What pods name for other schedulers
  - apiGroups: [scheduling.k8s.io, scheduling.x-k8s.io, scheduling.run.ai, scheduling.volcano.sh]
    resources: [podgroups, priorityclasses]
    verbs: [get, list, watch]
  - apiGroups: [kueue.x-k8s.io, kai.scheduler]
    resources: [localqueues, workloadpriorityclasses, topologies]
    verbs: [list, watch]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpuyard-shadow, namespace: default}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuyard-shadow}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuyard-shadow}
subjects: [{kind: ServiceAccount, name: gpuyard-shadow, namespace: default}]
