# An empty value leaves its flag of `gpuyard run` out, unless it says more. An unknown key is an error.
# The comment above each value is its entry in docs/reference/chart.md.

image:
  # With the chart of a checkout, build the Dockerfile, and name your copy here.
  repository: gpuyard
  # Empty is the chart's version.
  tag: ""
  # Pins the image, as in `sha256:...`.
  digest: ""
  # `Always`, `IfNotPresent` or `Never`.
  pullPolicy: IfNotPresent
  # The names of Secrets to pull it with.
  pullSecrets: []

shadow:
  # `--shadow`: one replica that changes nothing, and has no right to.
  enabled: false
  # The text of the manifests for its `-f`.
  drafts: ""

scheduling:
  # `--node-selector`: use only these nodes.
  nodeSelector: ""
  # `--scheduler-name`: other schedulers, no longer running, whose pods it places too.
  schedulerNames: []
  # `--usage-half-life`
  usageHalfLife: ""
  # `--override-budgets-after`: the `maxBudgetWait` of queues that state none.
  overrideBudgetsAfter: ""
  # More kinds of owner whose keys it may read, as `{apiGroup: argoproj.io, resource: workflows}`.
  extraOwners: []
  # The rights by which a job survives its preemption or ends at its time limit, and the policy that confines the first.
  patchOwners: true
  # The rights to allocate ResourceClaims. A cluster without DRA does not need them.
  allocateClaims: true

tenants:
  # The ClusterRoles of `gpuyard roles`, by which `edit` on a namespace is enough for a tenant's commands.
  roles: true
  # Who may submit in another user's name, as `{kind: ServiceAccount, namespace: jupyter, name: hub}`.
  submitters: []
  # Who may list the jobs and usage of every namespace, as `{kind: Group, name: gpu-operators}`.
  operators: []

history:
  # A Secret that holds the URL of `--history`, for PostgreSQL.
  urlSecret: ""
  # The key of that URL in the Secret.
  urlKey: url
  # A PersistentVolumeClaim to keep it on instead, in SQLite. That needs `replicas: 1`.
  volumeClaim: ""
  # `--history-retention`
  retention: ""

brakes:
  # `--max-evictions-per-hour`, for each queue. `""` is no limit. Raise it on a large cluster.
  maxEvictionsPerHour: 200
  # `--max-node-removals-per-hour`. `""` is no limit. Raise it on a large cluster.
  maxNodeRemovalsPerHour: 20
  # `--max-hourly-cost`. `""` is no limit.
  maxHourlyCost: ""

webhook:
  # The webhook, which touches only namespaces that opt in.
  enabled: true
  # `--stand-in-for-kueue`
  standInForKueue: false
  # `--tolerate-gpu-taint`
  tolerateGpuTaint: false
  # `--keep-gpu-nodes-clear`
  keepGpuNodesClear: false

admissionPolicy:
  # The objects of `gpuyard policy`. In namespaces that opt in, they keep GPU pods in their queues.
  enabled: true

serving:
  # The rights for InferenceScalers.
  enabled: true
  # `--scrape-interval`
  scrapeInterval: ""

activator:
  # `--activator`, and the pods of `gpuyard activator`, for scalers that name a `service`.
  enabled: true
  # Its replicas. They take the controller's image, priority class, node selector and tolerations.
  replicas: 2
  # There is no limit, since a kill would lose every request that it holds.
  resources:
    requests: {cpu: 100m, memory: 256Mi}

prometheus:
  # `--prometheus`: where scalers' queries go.
  url: ""
  # A Secret whose key `token` is sent there.
  tokenSecret: ""

pools:
  clusterAPI:
    # The rights for pools of Cluster API.
    enabled: false
    # The namespaces in which those rights apply. Empty is all.
    namespaces: []
    # The kinds of infrastructure template from which it may read a new node's capacity.
    machineTemplates: [awsmachinetemplates, azuremachinetemplates, gcpmachinetemplates]
  karpenter:
    # The rights for pools of Karpenter.
    enabled: false
  provisioningRequest:
    # The rights for pools under Cluster Autoscaler.
    enabled: false
    # The namespace in which those rights apply.
    namespace: kube-system
  aws:
    # The right to see whether Cluster Autoscaler runs, which a managed node group of EKS needs.
    enabled: false

nodeAutoscaler:
  # `--node-autoscaler`: `karpenter`, `cluster-autoscaler` or `none`.
  name: ""
  # The right to make placeholder pods for spare replicas.
  placeholders: false

hardware:
  # `--dcgm-namespace`
  dcgmNamespace: ""
  # `--quarantine-budget`
  quarantineBudget: ""
  # `--mig-config`
  migConfig: ""
  # `--mig-config-delay`
  migConfigDelay: ""
  # `--sharing-config`
  sharingConfig: ""
  # `--reshape-timeout`
  reshapeTimeout: ""

fractions:
  # The namespace and the rights for fractions of a card.
  enabled: true
  # `--reservation-image`
  reservationImage: ""

serviceMonitor:
  # A ServiceMonitor for the Prometheus Operator, with a token of its own.
  enabled: false
  # How often it scrapes.
  interval: 30s
  # Its labels, by which a Prometheus selects it.
  labels: {}

prometheusRule:
  # The alerts, as a PrometheusRule.
  enabled: false
  # Its labels, by which a Prometheus selects it.
  labels: {}

crds:
  # Turn it off if you apply `gpuyard crds` yourself.
  enabled: true

# `--require-token`: a pod that calls port 8420 with no token gets only the probes and the empty page.
requireToken: true
# `--tls-listen`: a TLS Secret with which port 8421 serves the dashboard, so that tenants can sign in.
tlsSecret: ""
# `--lease`: the Lease for leader election.
lease: kube-system/gpuyard
# `--verbose`
verbose: false

# The controller's replicas. They prefer separate nodes and zones. With more than one, a drain
# evicts one at a time.
replicas: 2
# Name another class if the cluster allows this one only in `kube-system`.
priorityClassName: system-cluster-critical
# There is no limit, since memory grows with the cluster.
resources:
  requests: {cpu: 500m, memory: 512Mi}
# Where gpuyard's own pods run.
nodeSelector: {}
# The tolerations of its own pods.
tolerations: []
# The affinity of its own pods. A `podAntiAffinity` here takes the place of the chart's.
affinity: {}
# More labels for its own pods.
podLabels: {}
# More annotations for its own pods.
podAnnotations: {}
# Set it to `null` if the platform picks the user.
runAsUser: 65532
serviceAccount:
  # The service account's annotations, such as the IAM role that is all an AWS pool needs.
  annotations: {}
# More arguments. One may name a variable, as in `--prometheus=$(URL)` from a Secret.
extraArgs: []
# More `env` entries for its container.
extraEnv: []
