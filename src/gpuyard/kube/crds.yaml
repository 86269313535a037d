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
