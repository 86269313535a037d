# docs/install.md explains each of these. An empty one leaves its flag out.

image:
  # No image is published. Build the Dockerfile, and name your copy here.
  repository: gpuyard
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

shadow:
  enabled: false
  drafts: ""

scheduling:
  nodeSelector: ""
  schedulerNames: []
  usageHalfLife: ""
  overrideBudgetsAfter: ""
  extraOwners: []

brakes:
  maxEvictionsPerHour: 200
  maxNodeRemovalsPerHour: 20
  maxHourlyCost: ""

webhook:
  enabled: true
  standInForKueue: false
  tolerateGpuTaint: false
  keepGpuNodesClear: false

admissionPolicy:
  enabled: false

serving:
  enabled: true
  scrapeInterval: ""

prometheus:
  url: ""
  tokenSecret: ""

pools:
  clusterAPI:
    enabled: false
    namespaces: []
  karpenter:
    enabled: false

nodeAutoscaler:
  name: ""
  placeholders: false

hardware:
  dcgmNamespace: ""
  quarantineBudget: ""
  migConfig: ""
  migConfigDelay: ""
  sharingConfig: ""
  reshapeTimeout: ""

fractions:
  enabled: true
  reservationImage: ""

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

prometheusRule:
  enabled: false
  labels: {}

crds:
  enabled: true

requireToken: true
lease: kube-system/gpuyard
verbose: false

replicas: 2
priorityClassName: system-cluster-critical
resources:
  requests: {cpu: 500m, memory: 512Mi}
nodeSelector: {}
tolerations: []
affinity: {}
podLabels: {}
podAnnotations: {}
# Null, where the platform picks the user.
runAsUser: 65532
serviceAccount:
  annotations: {}
extraArgs: []
extraEnv: []
