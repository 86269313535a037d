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
          description: A team's claim on the cluster's GPUs.
          type: object
          properties:
            spec:
              type: object
              properties:
                parent:
                  description: The queue whose guarantee, limit and share this one divides with its siblings.
                  type: string
                  maxLength: 253
                namespaces:
                  description: The namespaces whose pods may use it. Patterns may hold * and ?.
                  type: array
                  maxItems: 1000
                  items: {type: string, pattern: '^[a-z0-9*?-]{1,63}$'}
                guarantee:
                  description: >-
                    What it can always get back. The keys are gpu, gpu/<product label>, cpu and
                    memory. Write a fraction in quotes.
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
                  description: What it never passes. The keys are those of guarantee.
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
                weight:
                  description: Its part of the GPUs that are lent, against its siblings. Default 1.
                  type: number
                  minimum: 0
                  maximum: 1000000
                minRuntime:
                  description: How long its work runs before fairness may evict it. Default 10m.
                  type: string
                  maxLength: 64
                  pattern: '^(0|([0-9]+(\.[0-9]+)?(ms|s|m|h|d|w))+)$'
                maxPriority:
                  description: The most that its pods' priority counts for against other queues.
                  type: integer
                  format: int32
                  minimum: -2147483648
                  maximum: 2147483647
                podDefaults:
                  description: Pod keys, without gpuyard.io/, for its pods that state none.
                  type: object
                  maxProperties: 32
                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                nodeSelector:
                  description: Its pods run only on nodes with these labels.
                  type: object
                  additionalProperties: {type: string}
                migProfiles:
                  description: Its GPU pods get only MIG slices of these profiles, such as 1g.10gb.
                  type: array
                  maxItems: 64
                  items: {type: string, pattern: '^([1-7]c\.)?[1-7]g\.[0-9]{1,3}gb([.+][a-z.]{1,12})?$'}
                idleTimeout:
                  description: After this long, GPUs that its pods hold idle may go to work that waits.
                  type: string
                  maxLength: 64
                  pattern: '^([0-9]+(\.[0-9]+)?(s|m|h|d|w))+$'
            status:
              description: Figures are GPUs, and include those of the queues below it.
              type: object
              properties:
                observedGeneration: {type: integer, format: int64}
                inUse: {type: number}
                guaranteed:
                  description: As much of its guarantee as the cluster or its parent can back.
                  type: number
                borrowed: {type: number}
                fairShare:
                  description: What it would hold, guarantee included, if work could be cut to any size.
                  type: number
                waiting:
                  description: Pods.
                  type: integer
                waitingGpus: {type: number}
                used:
                  description: What it holds, under the keys of guarantee.
                  type: object
                  additionalProperties: {type: string}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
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
          description: What gpuyard must remember across a restart. It writes the only one.
          type: object
          properties:
            memory: {type: object, x-kubernetes-preserve-unknown-fields: true}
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
              type: object
              required: [scaleTargetRef, maxReplicas, slo]
              properties:
                scaleTargetRef:
                  description: A Deployment, StatefulSet or LeaderWorkerSet in its namespace.
                  type: object
                  required: [kind, name]
                  properties:
                    apiVersion: {type: string, maxLength: 253}
                    kind: {type: string, maxLength: 63}
                    name: {type: string, maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$'}
                minReplicas:
                  description: Default 1. Zero needs a wakeQuery.
                  type: integer
                  minimum: 0
                  maximum: 5000
                maxReplicas: {type: integer, minimum: 1, maximum: 5000}
                slo:
                  description: What requests should stay within. Any of the three may be given.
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
                      description: Default 99.
                      type: number
                      minimum: 50
                      maximum: 99.99
                metrics:
                  type: object
                  properties:
                    port:
                      description: A number or a name. Default, the port named metrics, or else the first.
                      x-kubernetes-int-or-string: true
                      anyOf: [{type: integer}, {type: string}]
                      minimum: 1
                      maximum: 65535
                      maxLength: 15
                      pattern: '^[a-z0-9-]+$'
                    path:
                      description: Default /metrics.
                      type: string
                      maxLength: 253
                      pattern: '^/[A-Za-z0-9._~/-]*$'
                    source:
                      description: Where the servers' own metrics are read. Default Pods.
                      type: string
                      enum: [Pods, Prometheus, None]
                    queries:
                      description: PromQL about the whole service, as a gateway sees it.
                      type: object
                      properties:
                        requestRate: {type: string, maxLength: 4096}
                        waiting: {type: string, maxLength: 4096}
                        latency:
                          description: Seconds, at the percentile, for the first target in slo.
                          type: string
                          maxLength: 4096
                    dcgm:
                      description: Shares to keep the GPUs under. Left empty, tensorActivity is 0.6.
                      type: object
                      properties:
                        tensorActivity: {type: number, minimum: 0.01, maximum: 1}
                        memory: {type: number, minimum: 0.01, maximum: 1}
                role:
                  description: Default unified.
                  type: string
                  enum: [unified, prefill, decode]
                mode:
                  description: Recommend writes the status and changes nothing. Default Scale.
                  type: string
                  enum: [Scale, Recommend]
                spareReplicas:
                  description: Room kept for a burst, and lent to work that leaves at once.
                  type: integer
                  minimum: 0
                  maximum: 5000
                scaleDownDelay:
                  description: How long fewer replicas must have been enough. Default, the start time, from 1m to 15m.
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
              type: object
              properties:
                observedGeneration: {type: integer, format: int64}
                currentReplicas: {type: integer}
                readyReplicas: {type: integer}
                desiredReplicas:
                  description: What the load calls for, whether or not there is room.
                  type: integer
                spareReplicas: {type: integer}
                message:
                  description: Why that many.
                  type: string
                server: {type: string}
                requestsPerSecond: {type: number}
                waiting: {type: number}
                latency:
                  description: At the percentile, for each target.
                  type: object
                  additionalProperties: {type: string}
                capacity:
                  description: The requests a second that one replica sustains, by GPU model.
                  type: object
                  additionalProperties: {type: number}
                startSeconds: {type: number}
                lastScale:
                  type: object
                  properties:
                    time: {type: string, format: date-time}
                    from: {type: integer}
                    to: {type: integer}
                    message: {type: string}
                learned:
                  description: What gpuyard must remember across a restart.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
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
          description: Nodes that are bought when work would run on them, and given back when idle.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [groups]
              properties:
                queues:
                  description: Only these, and the queues below them, use it and grow it. Default, all.
                  type: array
                  maxItems: 1000
                  items: {type: string, maxLength: 253}
                consolidationPolicy:
                  description: Default WhenEmpty.
                  type: string
                  enum: [WhenEmpty, WhenEmptyOrUnderutilized]
                consolidateAfter:
                  description: How long a node is empty, or lightly used, before it goes. Default 1h.
                  type: string
                  maxLength: 64
                  pattern: '^(0|Never|([0-9]+(\.[0-9]+)?(ms|s|m|h|d|w))+)$'
                groups:
                  type: array
                  maxItems: 64
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [name]
                  items:
                    type: object
                    required: [name, maxNodes]
                    x-kubernetes-validations:
                      - rule: '[has(self.clusterAPI), has(self.karpenter), has(self.aws)].filter(it, it).size() == 1'
                        message: a group needs just one of clusterAPI, karpenter and aws
                    properties:
                      name: {type: string, maxLength: 63, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$'}
                      clusterAPI:
                        type: object
                        required: [namespace, machineDeployment]
                        properties:
                          namespace: {type: string, maxLength: 63, pattern: '^[a-z0-9][a-z0-9-]*$'}
                          machineDeployment: {type: string, maxLength: 63, pattern: '^[a-z0-9][a-z0-9.-]*$'}
                      karpenter:
                        description: As in a NodeClaim.
                        type: object
                        required: [nodeClassRef]
                        properties:
                          nodeClassRef:
                            type: object
                            required: [group, kind, name]
                            properties:
                              group: {type: string}
                              kind: {type: string}
                              name: {type: string}
                          requirements:
                            type: array
                            maxItems: 90
                            items:
                              type: object
                              required: [key, operator]
                              properties:
                                key: {type: string}
                                operator: {type: string}
                                values: {type: array, items: {type: string}}
                      aws:
                        type: object
                        required: [autoScalingGroup]
                        properties:
                          autoScalingGroup: {type: string, minLength: 1, maxLength: 255}
                          region: {type: string, maxLength: 63, pattern: '^[a-z0-9-]+$'}
                      minNodes: {type: integer, minimum: 0, maximum: 5000}
                      maxNodes: {type: integer, minimum: 0, maximum: 5000}
                      pricePerHour:
                        description: Of one node, in any one currency. Write a fraction in quotes.
                        x-kubernetes-int-or-string: true
                        anyOf: [{type: integer}, {type: string}]
                        minimum: 0
                        pattern: '^[0-9]{1,8}(\.[0-9]+)?$'
                      spot:
                        description: Its nodes take preemptible work only.
                        type: boolean
                      joinTimeout:
                        description: How long a node may take to offer its GPUs. Default 15m.
                        type: string
                        maxLength: 64
                        pattern: '^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$'
                      node:
                        description: What a new node will offer. Left out, it is learned.
                        type: object
                        properties:
                          labels: {type: object, additionalProperties: {type: string}}
                          allocatable:
                            type: object
                            additionalProperties:
                              x-kubernetes-int-or-string: true
                              anyOf: [{type: integer}, {type: string}]
                          taints:
                            type: array
                            items:
                              type: object
                              required: [key, effect]
                              properties:
                                key: {type: string}
                                value: {type: string}
                                effect: {type: string, enum: [NoSchedule, NoExecute, PreferNoSchedule]}
            status:
              type: object
              properties:
                observedGeneration: {type: integer, format: int64}
                nodes: {type: integer}
                arriving: {type: integer}
                leaving: {type: integer}
                hourlyCost:
                  description: Of every machine that exists, whether it has joined or not.
                  type: string
                groups:
                  description: Each one's orders, arriving machines, members and latest failure.
                  type: array
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
