apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuqueues.gpuyard.io
spec:
  group: gpuyard.io
  scope: Cluster
  names: {kind: GpuQueue, plural: gpuqueues, singular: gpuqueue, shortNames: [gq]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Parent, type: string, jsonPath: .spec.parent}
        - {name: In use, type: number, jsonPath: .status.inUse}
        - {name: Guaranteed, type: number, jsonPath: .status.guaranteed}
        - {name: Borrowed, type: number, jsonPath: .status.borrowed}
        - {name: Fair share, type: number, jsonPath: .status.fairShare}
        - {name: Limit, type: string, jsonPath: .spec.limit.gpu}
        - {name: Waiting, type: integer, jsonPath: .status.waiting}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A team's quota of the cluster's GPUs.
          type: object
          properties:
            spec:
              description: Every field is optional.
              type: object
              properties:
                parent:
                  description: >-
                    The parent queue, whose guarantee, limit and fair share this queue divides with
                    its siblings. It inherits the parent's podDefaults, nodeSelector, minRuntime,
                    maxPriority, maxGracePeriod, maxBudgetWait, maxTimeLimit, shareCardsWith,
                    migProfiles and idleTimeout. A parent that states no guarantee has the sum of
                    its children's.
                  type: string
                  maxLength: 253
                namespaces:
                  description: The namespaces whose pods may use it. Patterns may hold * and ?.
                  type: array
                  maxItems: 1000
                  items: {type: string, pattern: '^[a-z0-9*?-]{1,63}$'}
                guarantee:
                  description: >-
                    What the queue can always reclaim from borrowers. The keys are gpu, gpu/<product
                    label>, cpu and memory. gpu counts physical cards, and a MIG partition as its
                    share of a card. Write a fraction in quotes.
                  type: object
                  maxProperties: 64
                  additionalProperties:
                    x-kubernetes-int-or-string: true
                    anyOf: [{type: integer}, {type: string}]
                    minimum: 0
                    pattern: '^([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                  x-kubernetes-validations:
                    - rule: self.all(k, k in ['gpu', 'cpu', 'memory'] || k.startsWith('gpu/'))
                      message: the keys are gpu, gpu/<product label>, cpu and memory
                limit:
                  description: >-
                    The most that the queue may use, borrowing included. The keys are those of
                    guarantee, and any extended resource, such as amd.com/gpu.
                  type: object
                  maxProperties: 64
                  additionalProperties:
                    x-kubernetes-int-or-string: true
                    anyOf: [{type: integer}, {type: string}]
                    minimum: 0
                    pattern: '^([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                  x-kubernetes-validations:
                    - rule: self.all(k, k in ['gpu', 'cpu', 'memory'] || k.contains('/'))
                      message: the keys are gpu, gpu/<product label>, cpu, memory and extended resources
                    - rule: "!('nvidia.com/gpu' in self)"
                      message: NVIDIA's GPUs go by the key gpu
                    - rule: self.all(k, !k.startsWith('requests.') && !k.startsWith('limits.'))
                      message: a key has no requests. or limits. before it, unlike in a ResourceQuota
                userLimit:
                  description: >-
                    The most that each user may take of the queue and its children. The keys are
                    those of limit.
                  type: object
                  maxProperties: 64
                  additionalProperties:
                    x-kubernetes-int-or-string: true
                    anyOf: [{type: integer}, {type: string}]
                    minimum: 0
                    pattern: '^([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                  x-kubernetes-validations:
                    - rule: self.all(k, k in ['gpu', 'cpu', 'memory'] || k.contains('/'))
                      message: the keys are gpu, gpu/<product label>, cpu, memory and extended resources
                    - rule: "!('nvidia.com/gpu' in self)"
                      message: NVIDIA's GPUs go by the key gpu
                    - rule: self.all(k, !k.startsWith('requests.') && !k.startsWith('limits.'))
                      message: a key has no requests. or limits. before it, unlike in a ResourceQuota
                weight:
                  description: >-
                    Its weight against its siblings when idle GPUs are divided. Default 1.
                  type: number
                  minimum: 0
                  maximum: 1000000
                minRuntime:
                  description: >-
                    How long its work runs before it can be preempted for fairness. Default 10m.
                  type: string
                  maxLength: 64
                  pattern: '^(0|([0-9]+(\.[0-9]+)?(ms|s|m|h|d|w))+)$'
                maxPriority:
                  description: >-
                    Its pods' priorities count up to this value against other queues, and can
                    preempt any borrowed work. Unset, priority preempts other queues only while this
                    queue stays within its guarantee or fair share.
                  type: integer
                  format: int32
                  minimum: -2147483648
                  maximum: 2147483647
                servingLimit:
                  description: >-
                    The most GPUs that its serving may reach by preempting other queues' borrowed
                    work, spare capacity included. The keys are gpu and gpu/<product label>. The
                    default is its guarantee or its fair share, whichever is larger.
                  type: object
                  maxProperties: 64
                  additionalProperties:
                    x-kubernetes-int-or-string: true
                    anyOf: [{type: integer}, {type: string}]
                    minimum: 0
                    pattern: '^([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                  x-kubernetes-validations:
                    - rule: self.all(k, k == 'gpu' || k.startsWith('gpu/'))
                      message: the keys are gpu and gpu/<product label>
                shareCardsWith:
                  description: >-
                    The queues with which it may share a card that has no memory isolation. They
                    must list this queue too. Patterns may hold * and ?.
                  type: array
                  maxItems: 1000
                  items: {type: string, minLength: 1, maxLength: 253}
                maxGracePeriod:
                  description: >-
                    The longest grace period that its pods get when another queue takes their
                    GPUs. Default 10m.
                  type: string
                  maxLength: 64
                  pattern: '^(0|([0-9]+(\.[0-9]+)?(ms|s|m|h|d|w))+)$'
                maxBudgetWait:
                  description: >-
                    How long its PodDisruptionBudgets can delay another queue's reclaim of borrowed
                    GPUs. Default 1h, or the controller's --override-budgets-after.
                  type: string
                  maxLength: 64
                  pattern: '^(0|([0-9]+(\.[0-9]+)?(ms|s|m|h|d|w))+)$'
                maxTimeLimit:
                  description: >-
                    The longest time-limit that its work may state, and the limit of work that has
                    none. Serving is exempt. A change does not reach work that has started.
                  type: string
                  maxLength: 64
                  pattern: '^([0-9]+(\.[0-9]+)?(ms|s|m|h|d|w))+$'
                podDefaults:
                  description: >-
                    Default values for its pods' keys, written without gpuyard.io/. A preemptible of
                    "false" here protects a whole team.
                  type: object
                  maxProperties: 32
                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                nodeSelector:
                  description: Its pods run only on nodes with these labels.
                  type: object
                  additionalProperties: {type: string}
                migProfiles:
                  description: >-
                    Its GPU pods get only MIG partitions of these profiles, such as 1g.10gb.
                  type: array
                  maxItems: 64
                  items: {type: string, pattern: '^([1-7]c\.)?[1-7]g\.[0-9]{1,3}gb([.+-][a-z.]{1,12})?$'}
                idleTimeout:
                  description: >-
                    Once its pods have left their GPUs idle for this long, waiting work may preempt
                    them.
                  type: string
                  maxLength: 64
                  pattern: '^([0-9]+(\.[0-9]+)?(s|m|h|d|w))+$'
            status:
              description: Figures are GPUs, and include those of the queues below it.
              type: object
              properties:
                observedGeneration:
                  description: The generation of the spec that this status describes.
                  type: integer
                  format: int64
                inUse:
                  description: The GPUs that its bound pods hold, those that are stopping included.
                  type: number
                nominated:
                  description: The GPUs that are kept for its waiting pods. They are not in use yet.
                  type: number
                spare:
                  description: The GPUs that are kept for its services' spare replicas.
                  type: number
                guaranteed:
                  description: Its guarantee, shrunk if the cluster or its parent cannot cover it.
                  type: number
                borrowed:
                  description: The GPUs that it holds above its guarantee.
                  type: number
                fairShare:
                  description: >-
                    Its guarantee plus its weighted part of the other GPUs, up to what it asks for.
                  type: number
                waiting:
                  description: Its pods that wait.
                  type: integer
                waitingGpus:
                  description: The GPUs that they ask for.
                  type: number
                used:
                  description: What it holds, under the keys of guarantee.
                  type: object
                  additionalProperties: {type: string}
                conditions:
                  description: Ready, GuaranteeBacked, Reclaimable and WithinLimit.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type:
                        description: Which condition it is.
                        type: string
                      status:
                        description: True when all is well.
                        type: string
                      reason:
                        description: The cause, in one word.
                        type: string
                      message:
                        description: The cause, in words and figures.
                        type: string
                      lastTransitionTime:
                        description: When its status last changed.
                        type: string
                        format: date-time
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpureservations.gpuyard.io
spec:
  group: gpuyard.io
  scope: Cluster
  names: {kind: GpuReservation, plural: gpureservations, singular: gpureservation, shortNames: [gr]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Start, type: string, jsonPath: .spec.start}
        - {name: Duration, type: string, jsonPath: .spec.duration}
        - {name: GPUs, type: integer, jsonPath: .status.gpus}
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Clear, type: string, jsonPath: '.status.conditions[?(@.type=="Clear")].status'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: An advance reservation of nodes or GPUs, for some queues or for maintenance.
          type: object
          required: [spec]
          properties:
            spec:
              description: With neither nodeSelector nor gpus, it keeps every node.
              type: object
              required: [start, duration]
              properties:
                start:
                  description: When the nodes are to be clear, such as 2027-03-09T08:00:00Z.
                  type: string
                  format: date-time
                duration:
                  description: How long it lasts, such as 4h.
                  type: string
                  maxLength: 64
                  pattern: '^([0-9]+(\.[0-9]+)?(s|m|h|d|w))+$'
                nodeSelector:
                  description: The labels of its nodes.
                  type: object
                  maxProperties: 64
                  additionalProperties: {type: string, maxLength: 63}
                gpus:
                  description: >-
                    Keep only this many cards of those nodes. gpuyard chooses which, and fills whole
                    nodes first.
                  type: integer
                  minimum: 1
                  maximum: 1000000
                queues:
                  description: >-
                    The queues that may use it, with those below them. A namespace in no queue goes
                    by its own name. With none, it is for maintenance.
                  type: array
                  maxItems: 1000
                  items: {type: string, minLength: 1, maxLength: 253}
            status:
              description: What it keeps, and what that will cost.
              type: object
              properties:
                observedGeneration:
                  description: The generation of the spec that this status describes.
                  type: integer
                  format: int64
                phase:
                  description: Scheduled, Active, Ended or Invalid.
                  type: string
                end:
                  description: When it ends.
                  type: string
                  format: date-time
                gpus:
                  description: The cards that it keeps.
                  type: integer
                nodes:
                  description: Its nodes. A new process takes the choice for gpus from here.
                  type: array
                  items:
                    type: object
                    required: [name, gpus]
                    properties:
                      name:
                        description: The node.
                        type: string
                      gpus:
                        description: The cards that it keeps there.
                        type: integer
                toEvict:
                  description: The workloads that will be evicted for it, unless they end first.
                  type: integer
                inTheWay:
                  description: >-
                    The work that will not leave in time, or not without harm. The largest 100 are
                    listed.
                  type: array
                  items:
                    type: object
                    properties:
                      namespace:
                        description: Its namespace.
                        type: string
                      name:
                        description: The gang or pod.
                        type: string
                      queue:
                        description: Its queue.
                        type: string
                      nodes:
                        description: The reserved nodes that it runs on.
                        type: array
                        items: {type: string}
                      gpus:
                        description: The GPUs that it holds there.
                        type: number
                      reason:
                        description: Why it is listed, such as Protected.
                        type: string
                      ends:
                        description: When its time limit or grace period ends.
                        type: string
                        format: date-time
                guaranteesCut:
                  description: The guarantees that shrink while it lasts.
                  type: array
                  items:
                    type: object
                    properties:
                      queue:
                        description: The queue.
                        type: string
                      key:
                        description: gpu or gpu/<product label>.
                        type: string
                      from:
                        description: The GPUs guaranteed without it.
                        type: number
                      to:
                        description: The GPUs guaranteed while it lasts.
                        type: number
                conditions:
                  description: Ready, Clear and GuaranteesKept.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type:
                        description: Which condition it is.
                        type: string
                      status:
                        description: True when all is well.
                        type: string
                      reason:
                        description: The cause, in one word.
                        type: string
                      message:
                        description: The cause, in words and figures.
                        type: string
                      lastTransitionTime:
                        description: When its status last changed.
                        type: string
                        format: date-time
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuledgers.gpuyard.io
spec:
  group: gpuyard.io
  scope: Cluster
  names: {kind: GpuLedger, plural: gpuledgers, singular: gpuledger}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: >-
            The state that gpuyard keeps across a restart. It writes gpuyard, gpuyard-pools,
            gpuyard-history, gpuyard-activator, and for usage gpuyard-usage and one for each month.
          type: object
          properties:
            memory:
              description: >-
                Each queue's recent borrowing, each workload's run time and exemption from
                preemption, and what has been used of the rate limits. In gpuyard-pools, the groups
                that pools have named. In gpuyard-history, the runs that wait for the database.
                In gpuyard-activator, the ports and limits of each Service.
              type: object
              x-kubernetes-preserve-unknown-fields: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferencescalers.gpuyard.io
spec:
  group: gpuyard.io
  scope: Namespaced
  names: {kind: InferenceScaler, plural: inferencescalers, singular: inferencescaler, shortNames: [isc]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Target, type: string, jsonPath: .spec.scaleTargetRef.name}
        - {name: Replicas, type: integer, jsonPath: .status.currentReplicas}
        - {name: Serving, type: integer, jsonPath: .status.readyReplicas}
        - {name: Desired, type: integer, jsonPath: .status.desiredReplicas}
        - {name: Requests/s, type: number, jsonPath: .status.requestsPerSecond}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Trouble, type: string, jsonPath: '.status.conditions[?(@.status=="False")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Keeps as many replicas of a model server as its latency target needs.
          type: object
          required: [spec]
          properties:
            spec:
              description: What to scale, and to which target.
              type: object
              required: [scaleTargetRef, maxReplicas, slo]
              properties:
                scaleTargetRef:
                  description: >-
                    A Deployment, StatefulSet or LeaderWorkerSet in its namespace, scaled through
                    /scale. In a LeaderWorkerSet, metrics are read from each group's leader.
                  type: object
                  required: [kind, name]
                  properties:
                    apiVersion:
                      description: The target's API version, such as apps/v1.
                      type: string
                      maxLength: 253
                    kind:
                      description: The target's kind.
                      type: string
                      maxLength: 63
                    name:
                      description: The target's name.
                      type: string
                      maxLength: 253
                      pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$'
                minReplicas:
                  description: The fewest replicas. Default 1. Zero needs a service, or a wakeQuery or schedules.
                  type: integer
                  minimum: 0
                  maximum: 5000
                maxReplicas:
                  description: The most replicas.
                  type: integer
                  minimum: 1
                  maximum: 5000
                schedules:
                  description: >-
                    Windows in which the minimum is higher. Replicas are started early enough to be
                    ready when one opens.
                  type: array
                  maxItems: 32
                  items:
                    type: object
                    required: [cron, duration, minReplicas]
                    properties:
                      cron:
                        description: When a window opens, in five fields as for a CronJob.
                        type: string
                        maxLength: 256
                      duration:
                        description: How long it stays open by the zone's clock, from 1m to 366d.
                        type: string
                        maxLength: 64
                        pattern: '^([0-9]+(\.[0-9]+)?(ms|s|m|h|d|w))+$'
                      timeZone:
                        description: An IANA time zone, such as Europe/Berlin. Default UTC.
                        type: string
                        maxLength: 64
                      minReplicas:
                        description: The fewest replicas meanwhile. Of open windows, the highest holds.
                        type: integer
                        minimum: 1
                        maximum: 5000
                slo:
                  description: The latency target. Give any of ttft, itl and latency.
                  type: object
                  properties:
                    ttft:
                      description: Time to the first token.
                      type: string
                      maxLength: 64
                      pattern: '^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$'
                    itl:
                      description: Time between tokens.
                      type: string
                      maxLength: 64
                      pattern: '^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$'
                    latency:
                      description: Time to the whole answer.
                      type: string
                      maxLength: 64
                      pattern: '^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$'
                    percentile:
                      description: >-
                        The share of requests, in percent, that must be within it. Default 99.
                      type: number
                      minimum: 50
                      maximum: 99.99
                metrics:
                  description: Where its load and latency are read.
                  type: object
                  properties:
                    port:
                      description: >-
                        A port number or name. The default is the port named metrics, or else the
                        first.
                      x-kubernetes-int-or-string: true
                      anyOf: [{type: integer}, {type: string}]
                      minimum: 1
                      maximum: 65535
                      maxLength: 15
                      pattern: '^[a-z0-9-]+$'
                    path:
                      description: The path of a replica's metrics. Default /metrics.
                      type: string
                      maxLength: 253
                      pattern: '^/[A-Za-z0-9._~/-]*$'
                    source:
                      description: >-
                        Where the servers' own metrics are read. Default Pods. Prometheus must have
                        them by the labels namespace and pod. None reads no server, and needs
                        requestRate or dcgm.
                      type: string
                      enum: [Pods, Prometheus, None]
                    queries:
                      description: >-
                        PromQL about the whole service, as a gateway sees it. Series are summed, and
                        the worst latency is taken.
                      type: object
                      properties:
                        requestRate:
                          description: The requests that arrive a second.
                          type: string
                          maxLength: 4096
                        waiting:
                          description: The requests that wait.
                          type: string
                          maxLength: 4096
                        latency:
                          description: Seconds, at the percentile, for the first target in slo.
                          type: string
                          maxLength: 4096
                    dcgm:
                      description: >-
                        The GPU utilisation to stay under. Left empty, tensorActivity is 0.6.
                      type: object
                      properties:
                        tensorActivity:
                          description: The share of the time that the tensor cores may be busy.
                          type: number
                          minimum: 0.01
                          maximum: 1
                        memory:
                          description: >-
                            The share of GPU memory that may be in use. Leave it out for a server
                            that takes all of it at the start, as vLLM does.
                          type: number
                          minimum: 0.01
                          maximum: 1
                role:
                  description: >-
                    Default unified. prefill is sized by its queue and prompt tokens, and decode by
                    its KV cache and output tokens. Each ignores the other's target.
                  type: string
                  enum: [unified, prefill, decode]
                mode:
                  description: >-
                    Recommend writes the status and Events, and changes nothing else. Default Scale.
                  type: string
                  enum: [Scale, Recommend]
                spareReplicas:
                  description: >-
                    The number of extra replicas for which capacity is kept for a burst. That
                    capacity is lent to work that can stop at once.
                  type: integer
                  minimum: 0
                  maximum: 5000
                scaleDownDelay:
                  description: >-
                    How long fewer replicas must have been enough before it scales down. The default
                    is a replica's start time, kept between 1m and 15m, and after a burst at least
                    30m.
                  type: string
                  maxLength: 64
                  pattern: '^(0|([0-9]+(\.[0-9]+)?(ms|s|m|h|d|w))+)$'
                service:
                  description: >-
                    The Service whose requests wake it. The activator holds them while no replica
                    is ready.
                  type: string
                  maxLength: 63
                  pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?$'
                hold:
                  description: What the activator holds for that Service. Past these, it answers 503.
                  type: object
                  properties:
                    maxRequests:
                      description: The most requests in each activator at once. Default 2000.
                      type: integer
                      minimum: 1
                      maximum: 3000
                    maxBytes:
                      description: The most bytes of held requests in each, up to 256Mi. Default 64Mi.
                      x-kubernetes-int-or-string: true
                      maxLength: 64
                    timeout:
                      description: How long a request waits for a replica, up to 1h. Default 10m.
                      type: string
                      maxLength: 64
                      pattern: '^(0|([0-9]+(\.[0-9]+)?(ms|s|m|h|d|w))+)$'
                wakeQuery:
                  description: PromQL that is above zero while anybody wants the service.
                  type: string
                  maxLength: 4096
                zeroAfter:
                  description: How long without traffic before the last replica goes. Default 15m.
                  type: string
                  maxLength: 64
                  pattern: '^(0|([0-9]+(\.[0-9]+)?(ms|s|m|h|d|w))+)$'
            status:
              description: What gpuyard has seen, learned and done.
              type: object
              properties:
                observedGeneration:
                  description: The generation of the spec that this status describes.
                  type: integer
                  format: int64
                currentReplicas:
                  description: The replicas that the target has.
                  type: integer
                readyReplicas:
                  description: The replicas that are ready.
                  type: integer
                desiredReplicas:
                  description: The replicas that the load calls for, whether or not they fit.
                  type: integer
                spareReplicas:
                  description: The replicas for which spare capacity is kept.
                  type: integer
                message:
                  description: Why it wants that many replicas.
                  type: string
                server:
                  description: The model server, as recognised from its metrics.
                  type: string
                requestsPerSecond:
                  description: The requests that arrive a second.
                  type: number
                waiting:
                  description: The requests that wait.
                  type: number
                latency:
                  description: The measured latency at the percentile, for each target.
                  type: object
                  additionalProperties: {type: string}
                capacity:
                  description: The requests a second that one replica sustains, by GPU model.
                  type: object
                  additionalProperties: {type: number}
                startSeconds:
                  description: How long a replica takes to start.
                  type: number
                lastScale:
                  description: The latest change of replicas.
                  type: object
                  properties:
                    time:
                      description: When it was made.
                      type: string
                      format: date-time
                    from:
                      description: The replicas before.
                      type: integer
                    to:
                      description: The replicas after.
                      type: integer
                    message:
                      description: Why it was made.
                      type: string
                observedTarget:
                  description: The target as it was last read or written.
                  type: object
                  properties:
                    uid:
                      description: Its uid.
                      type: string
                    replicas:
                      description: Its replicas.
                      type: integer
                    stopped:
                      description: Whether somebody else has scaled it to zero, where it then stays.
                      type: boolean
                learned:
                  description: What gpuyard must remember across a restart.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                conditions:
                  description: Ready, MetricsAvailable, RoomAvailable and TargetReachable.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type:
                        description: Which condition it is.
                        type: string
                      status:
                        description: True when all is well.
                        type: string
                      reason:
                        description: The cause, in one word.
                        type: string
                      message:
                        description: The cause, in words and figures.
                        type: string
                      lastTransitionTime:
                        description: When its status last changed.
                        type: string
                        format: date-time
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpupools.gpuyard.io
spec:
  group: gpuyard.io
  scope: Cluster
  names: {kind: GpuPool, plural: gpupools, singular: gpupool, shortNames: [gp]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Nodes, type: integer, jsonPath: .status.nodes}
        - {name: Arriving, type: integer, jsonPath: .status.arriving}
        - {name: Leaving, type: integer, jsonPath: .status.leaving}
        - {name: Cost/h, type: string, jsonPath: .status.hourlyCost}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Trouble, type: string, jsonPath: '.status.conditions[?(@.status=="False")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: >-
            Nodes that are provisioned when work would run on them, and deleted when idle.
          type: object
          required: [spec]
          properties:
            spec:
              description: What may be provisioned, for whom, and when it is deleted.
              type: object
              required: [groups]
              properties:
                queues:
                  description: >-
                    Only these queues, and those below them, may use the pool and scale it up. The
                    default is all. A namespace in no queue is listed by its name. Other schedulers
                    do not see this, so taint the nodes to keep their pods off.
                  type: array
                  maxItems: 1000
                  items: {type: string, maxLength: 253}
                consolidationPolicy:
                  description: >-
                    Whether lightly used nodes are emptied too, which those of a provisioningRequest
                    group never are. Default WhenEmpty.
                  type: string
                  enum: [WhenEmpty, WhenEmptyOrUnderutilized]
                consolidateAfter:
                  description: >-
                    How long a node must be empty or lightly used before it is deleted, or Never.
                    Default 1h.
                  type: string
                  maxLength: 64
                  pattern: '^(0|Never|([0-9]+(\.[0-9]+)?(ms|s|m|h|d|w))+)$'
                groups:
                  description: >-
                    The node groups, one for each machine type and zone. Each has exactly one of
                    clusterAPI, karpenter, aws and provisioningRequest.
                  type: array
                  maxItems: 64
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [name]
                  items:
                    type: object
                    required: [name, maxNodes]
                    x-kubernetes-validations:
                      - rule: '[has(self.clusterAPI), has(self.karpenter), has(self.aws), has(self.provisioningRequest)].filter(it, it).size() == 1'
                        message: a group needs just one of clusterAPI, karpenter and aws, or provisioningRequest
                    properties:
                      name:
                        description: Its name within the pool.
                        type: string
                        maxLength: 63
                        pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$'
                      clusterAPI:
                        description: Its nodes come from Cluster API.
                        type: object
                        required: [namespace, machineDeployment]
                        properties:
                          namespace:
                            description: The MachineDeployment's namespace.
                            type: string
                            maxLength: 63
                            pattern: '^[a-z0-9][a-z0-9-]*$'
                          machineDeployment:
                            description: The MachineDeployment's name.
                            type: string
                            maxLength: 63
                            pattern: '^[a-z0-9][a-z0-9.-]*$'
                      karpenter:
                        description: Its nodes come from Karpenter, as NodeClaims.
                        type: object
                        required: [nodeClassRef]
                        properties:
                          nodeClassRef:
                            description: The node class, as in a NodeClaim.
                            type: object
                            required: [group, kind, name]
                            properties:
                              group:
                                description: Its API group, such as karpenter.k8s.aws.
                                type: string
                              kind:
                                description: Its kind, such as EC2NodeClass.
                                type: string
                              name:
                                description: Its name.
                                type: string
                          requirements:
                            description: What a machine must be, as in a NodeClaim.
                            type: array
                            maxItems: 90
                            items:
                              type: object
                              required: [key, operator]
                              properties:
                                key:
                                  description: A node label's key.
                                  type: string
                                operator:
                                  description: How it is compared, such as In.
                                  type: string
                                values:
                                  description: What it is compared with.
                                  type: array
                                  items: {type: string}
                      aws:
                        description: Its nodes come from an Auto Scaling group of AWS.
                        type: object
                        required: [autoScalingGroup]
                        properties:
                          autoScalingGroup:
                            description: That group's name.
                            type: string
                            minLength: 1
                            maxLength: 255
                          region:
                            description: That group's region. Default, the one that boto3 finds.
                            type: string
                            maxLength: 63
                            pattern: '^[a-z0-9-]+$'
                      provisioningRequest:
                        description: >-
                          Its nodes come from Cluster Autoscaler, which also removes them.
                        type: object
                        required: [class]
                        properties:
                          class:
                            description: >-
                              The provisioning class, such as
                              best-effort-atomic-scale-up.autoscaling.x-k8s.io or
                              queued-provisioning.gke.io.
                            type: string
                            maxLength: 253
                            pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$'
                          nodeSelector:
                            description: >-
                              The labels of this group's nodes and no others, as Cluster Autoscaler
                              knows them. Default, those of node.labels that are not NVIDIA's.
                            type: object
                            maxProperties: 32
                            additionalProperties: {type: string, maxLength: 63}
                          namespace:
                            description: Where the requests are made. Default kube-system.
                            type: string
                            maxLength: 63
                            pattern: '^[a-z0-9][a-z0-9-]*$'
                          parameters:
                            description: The class's parameters, such as maxRunDurationSeconds.
                            type: object
                            maxProperties: 100
                            additionalProperties: {type: string, maxLength: 255}
                          queueTimeout:
                            description: >-
                              How long a request may wait for capacity, on top of joinTimeout.
                              Default 24h for GKE's queued class, and otherwise 0.
                            type: string
                            maxLength: 64
                            pattern: '^(0|([0-9]+(\.[0-9]+)?(ms|s|m|h|d|w))+)$'
                      minNodes:
                        description: The fewest nodes. Default 0.
                        type: integer
                        minimum: 0
                        maximum: 5000
                      maxNodes:
                        description: The most nodes.
                        type: integer
                        minimum: 0
                        maximum: 5000
                      pricePerHour:
                        description: >-
                          The price of one node, in any one currency. Write a fraction in quotes.
                          Default 0.
                        x-kubernetes-int-or-string: true
                        anyOf: [{type: integer}, {type: string}]
                        minimum: 0
                        pattern: '^[0-9]{1,8}(\.[0-9]+)?$'
                      spot:
                        description: >-
                          Its nodes take only work that checkpoints or is preemptible. Default
                          false.
                        type: boolean
                      joinTimeout:
                        description: >-
                          How long a node may take to be Ready and offer its GPUs. Default 15m.
                        type: string
                        maxLength: 64
                        pattern: '^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$'
                      node:
                        description: What a new node will offer. Left out, it is learned.
                        type: object
                        properties:
                          labels:
                            description: Its labels.
                            type: object
                            additionalProperties: {type: string}
                          allocatable:
                            description: What it has for pods, such as cpu, memory and nvidia.com/gpu.
                            type: object
                            additionalProperties:
                              x-kubernetes-int-or-string: true
                              anyOf: [{type: integer}, {type: string}]
                          taints:
                            description: Its taints.
                            type: array
                            items:
                              type: object
                              required: [key, effect]
                              properties:
                                key:
                                  description: The taint's key.
                                  type: string
                                value:
                                  description: The taint's value.
                                  type: string
                                effect:
                                  description: The taint's effect.
                                  type: string
                                  enum: [NoSchedule, NoExecute, PreferNoSchedule]
            status:
              description: Its nodes, orders and cost.
              type: object
              properties:
                observedGeneration:
                  description: The generation of the spec that this status describes.
                  type: integer
                  format: int64
                nodes:
                  description: Its nodes in service.
                  type: integer
                arriving:
                  description: Nodes that are ordered and have yet to come.
                  type: integer
                leaving:
                  description: Machines that are being deleted.
                  type: integer
                hourlyCost:
                  description: The price of every machine that exists, whether it has joined or not.
                  type: string
                groups:
                  description: >-
                    Each group's orders with their deadlines, its arriving and leaving machines, its
                    members with what keeps the idle ones, and its latest failure in the provider's
                    own words.
                  type: array
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}
                conditions:
                  description: Ready, Supplying, AsDescribed and ScalingDown.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type:
                        description: Which condition it is.
                        type: string
                      status:
                        description: True when all is well.
                        type: string
                      reason:
                        description: The cause, in one word.
                        type: string
                      message:
                        description: The cause, in words and figures.
                        type: string
                      lastTransitionTime:
                        description: When its status last changed.
                        type: string
                        format: date-time
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuqueries.gpuyard.io
spec:
  group: gpuyard.io
  scope: Namespaced
  names: {kind: GpuQuery, plural: gpuqueries, singular: gpuquery}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          description: >-
            A command's question to the controller about its own namespace. It lasts a moment, and
            only gpuyard's commands should make one.
          type: object
          properties:
            spec:
              description: The question.
              type: object
              properties:
                command: {description: The command that asks., type: string, maxLength: 32}
                arguments:
                  description: Its flags.
                  type: object
                  maxProperties: 16
                  additionalProperties: {type: string, maxLength: 512}
            status:
              description: The controller's reply.
              type: object
              properties:
                answer: {description: JSON in gzip., type: string, format: byte}
                error: {description: Why there is no answer., type: string}
                isBadInput: {description: The fault lies in the flags., type: boolean}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuclusterqueries.gpuyard.io
spec:
  group: gpuyard.io
  scope: Cluster
  names: {kind: GpuClusterQuery, plural: gpuclusterqueries, singular: gpuclusterquery}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          description: >-
            A command's question to the controller about every namespace. It lasts a moment, and
            only gpuyard's commands and standbys should make one.
          type: object
          properties:
            spec:
              description: The question.
              type: object
              properties:
                command: {description: The command that asks., type: string, maxLength: 32}
                arguments:
                  description: Its flags.
                  type: object
                  maxProperties: 16
                  additionalProperties: {type: string, maxLength: 262144}
            status:
              description: The controller's reply.
              type: object
              properties:
                answer: {description: JSON in gzip., type: string, format: byte}
                error: {description: Why there is no answer., type: string}
                isBadInput: {description: The fault lies in the flags., type: boolean}
