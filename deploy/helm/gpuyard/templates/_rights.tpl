{{/* What gpuyard reads, also as a shadow. */}}
{{- define "gpuyard.rights.read" -}}
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [nodes, namespaces, persistentvolumeclaims, persistentvolumes], verbs: [list, watch]}
- {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes, csidrivers, csistoragecapacities], verbs: [list, watch]}
- {apiGroups: [resource.k8s.io], resources: [resourceslices, deviceclasses, resourceclaims, resourceclaimtemplates, devicetaintrules], verbs: [list, watch]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
- {apiGroups: [gpuyard.io], resources: [gpuqueues, gpupools, gpureservations], verbs: [list, watch]}
- {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [get, list, watch]}
# The owners of pods, for their keys and their gangs
- {apiGroups: [""], resources: [replicationcontrollers], verbs: [get, list, watch]}
- {apiGroups: [apps], resources: [deployments, replicasets, statefulsets, daemonsets], verbs: [get, list, watch]}
- {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [get, list, watch]}
- {apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [get, list, watch]}
- {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get, list, watch]}
- {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get, list, watch]}
- {apiGroups: [kubeflow.org], resources: [pytorchjobs, tfjobs, jaxjobs, xgboostjobs, paddlejobs, mpijobs], verbs: [get, list, watch]}
- {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [get, list, watch]}
- {apiGroups: [ray.io], resources: [rayclusters, rayjobs, rayservices], verbs: [get, list, watch]}
- {apiGroups: [sparkoperator.k8s.io, spark.apache.org], resources: [sparkapplications], verbs: [get, list, watch]}
{{- range .Values.scheduling.extraOwners }}
- {apiGroups: [{{ .apiGroup }}], resources: [{{ .resource }}], verbs: [get, list, watch]}
{{- end }}
# What pods name for other schedulers
- {apiGroups: [scheduling.k8s.io, scheduling.x-k8s.io, scheduling.run.ai, scheduling.volcano.sh], resources: [podgroups], verbs: [list, watch]}
- {apiGroups: [kueue.x-k8s.io], resources: [localqueues, workloadpriorityclasses], verbs: [list, watch]}
- {apiGroups: [kai.scheduler], resources: [topologies], verbs: [list, watch]}
{{- if .Values.serving.enabled }}
# Scalers, and the autoscalers that could conflict with them
- {apiGroups: [gpuyard.io], resources: [inferencescalers], verbs: [list, watch]}
- {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list]}
{{- end }}
{{- if or .Values.requireToken .Values.tlsSecret }}
# To ask whose a token is, and what it may read. A review stores nothing.
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
{{- end }}
{{- end }}

{{/* What it changes, in any namespace. */}}
{{- define "gpuyard.rights.write" -}}
{{- $v := .Values -}}
- {apiGroups: [""], resources: [pods/binding, pods/eviction, events], verbs: [create]}
- {apiGroups: [""], resources: [pods/status, persistentvolumeclaims, persistentvolumes], verbs: [patch]}
- {apiGroups: [gpuyard.io], resources: [gpuqueues/status, gpupools/status, gpureservations/status], verbs: [patch]}
# To override a PodDisruptionBudget that has kept borrowed GPUs for longer than maxBudgetWait,
# and to end work at its time limit
- {apiGroups: [""], resources: [pods], verbs: [delete]}
# Kubernetes cannot confine `create` to a name.
- {apiGroups: [gpuyard.io], resources: [gpuledgers], verbs: [create]}
- {apiGroups: [gpuyard.io], resources: [gpuledgers], resourceNames: [gpuyard, gpuyard-pools], verbs: [get, patch]}
# Today's usage, each month's, and the runs that wait for the history's database
- {apiGroups: [gpuyard.io], resources: [gpuledgers], resourceNames: [gpuyard-usage, {{ range untilStep 1 13 1 }}gpuyard-usage-{{ printf "%02d" . }}, {{ end }}gpuyard-history], verbs: [get, patch]}
# To answer `gpuyard jobs` and the like
- {apiGroups: [gpuyard.io], resources: [gpuqueries, gpuclusterqueries], verbs: [list, watch, delete]}
- {apiGroups: [gpuyard.io], resources: [gpuqueries/status, gpuclusterqueries/status], verbs: [patch]}
# For a standby to ask the leader for the dashboard's data
- {apiGroups: [gpuyard.io], resources: [gpuclusterqueries], verbs: [create, get]}
# To tell how a shared card gets into a container
- {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [list, watch]}
# To quarantine, repartition and cordon
- {apiGroups: [""], resources: [nodes], verbs: [patch]}
{{- if $v.serving.enabled }}
# To scale
- {apiGroups: [gpuyard.io], resources: [inferencescalers/status], verbs: [patch]}
- {apiGroups: [apps], resources: [deployments/scale, statefulsets/scale], verbs: [patch]}
- {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets/scale], verbs: [patch]}
# To put the activator before a Service. The policy in endpoint-slice-policy.yaml keeps it to its own slices.
- {apiGroups: [""], resources: [services], verbs: [get]}
- {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch, create, patch, delete]}
- {apiGroups: [gpuyard.io], resources: [gpuledgers], resourceNames: [gpuyard-activator], verbs: [list, watch, patch]}
{{- end }}
{{- if or $v.scheduling.patchOwners $v.serving.enabled (ne $v.nodeAutoscaler.name "none") }}
# For a victim's Job finalizer, a replica's deletion cost, and another autoscaler's do-not-disrupt key
- {apiGroups: [""], resources: [pods], verbs: [patch]}
{{- end }}
{{- if $v.scheduling.patchOwners }}
# To suspend and resume. The policy in suspension-policy.yaml allows no other change.
- {apiGroups: [kubeflow.org], resources: [pytorchjobs, tfjobs, jaxjobs, xgboostjobs, paddlejobs, mpijobs], verbs: [patch]}
- {apiGroups: [ray.io], resources: [rayjobs], verbs: [patch]}
# To end an owner at its time limit
- {apiGroups: [batch], resources: [jobs/status], verbs: [patch]}
- {apiGroups: [jobset.x-k8s.io], resources: [jobsets/status], verbs: [patch]}
- {apiGroups: [kubeflow.org], resources: [pytorchjobs/status, tfjobs/status, jaxjobs/status, xgboostjobs/status, paddlejobs/status, mpijobs/status], verbs: [patch]}
- {apiGroups: [ray.io], resources: [rayjobs/status], verbs: [patch]}
- {apiGroups: [apps], resources: [deployments/scale, replicasets/scale, statefulsets/scale], verbs: [patch]}
- {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets/scale], verbs: [patch]}
{{- end }}
{{- if $v.scheduling.allocateClaims }}
# To allocate and release claims, and to make one for a pod's extended resources
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, patch, create]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims/status, resourceclaims/binding], verbs: [patch]}
{{- end }}
{{- if $v.nodeAutoscaler.placeholders }}
# For placeholders
- {apiGroups: [""], resources: [pods], verbs: [create]}
{{- end }}
{{- if has "volcano" $v.scheduling.schedulerNames }}
# To enqueue Volcano's PodGroups
- {apiGroups: [scheduling.volcano.sh], resources: [podgroups, podgroups/status], verbs: [patch]}
{{- end }}
{{- if $v.pools.karpenter.enabled }}
# To order from Karpenter, which tells of a failure only in an Event
- {apiGroups: [karpenter.sh], resources: [nodeclaims], verbs: [list, create, delete]}
- {apiGroups: [""], resources: [events], verbs: [list]}
{{- end }}
{{- if $v.webhook.enabled }}
# To register the webhook
- {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], resourceNames: [gpuyard], verbs: [get, patch]}
{{- end }}
{{- end }}

{{/* The activator takes tenants' traffic, and so may change nothing. */}}
{{- define "gpuyard.rights.activator" -}}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
- {apiGroups: [gpuyard.io], resources: [gpuledgers], resourceNames: [gpuyard-activator], verbs: [list, watch]}
{{- end }}

{{- define "gpuyard.rights.lease" -}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ base . | quote }}], verbs: [get, update]}
{{- end }}

{{- define "gpuyard.rights.reservations" -}}
- {apiGroups: [""], resources: [pods], verbs: [create, delete]}
{{- end }}

{{- define "gpuyard.rights.mig-config" -}}
- {apiGroups: [""], resources: [configmaps], resourceNames: [{{ base . | quote }}], verbs: [get, patch]}
{{- end }}

{{- define "gpuyard.rights.sharing-config" -}}
- {apiGroups: [""], resources: [configmaps], resourceNames: [{{ base . | quote }}], verbs: [list, watch]}
{{- end }}

{{- define "gpuyard.rights.cluster-api" -}}
- {apiGroups: [cluster.x-k8s.io], resources: [machinedeployments], verbs: [get, patch]}
- {apiGroups: [cluster.x-k8s.io], resources: [machines], verbs: [list, patch]}
{{- with .Values.pools.clusterAPI.machineTemplates }}
- {apiGroups: [infrastructure.cluster.x-k8s.io], resources: {{ toJson . }}, verbs: [get]}
{{- end }}
{{- end }}

{{- define "gpuyard.rights.autoscaler-status" -}}
- {apiGroups: [""], resources: [configmaps], resourceNames: [{{ base . | quote }}], verbs: [get]}
{{- end }}

{{- define "gpuyard.rights.provisioning-requests" -}}
- {apiGroups: [autoscaling.x-k8s.io], resources: [provisioningrequests], verbs: [list, create, patch, delete]}
- {apiGroups: [""], resources: [podtemplates], verbs: [list, create, patch, delete]}
# Cluster Autoscaler gives the cause of a failure only in an Event
- {apiGroups: [""], resources: [events], verbs: [list]}
{{- end }}
