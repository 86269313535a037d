apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuyard-no-bypass
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - v1
      resources:
      - pods
      operations:
      - CREATE
  variables:
  - name: containers
    expression: object.spec.containers + object.spec.?initContainers.orValue([])
  - name: isOurs
    expression: object.spec.schedulerName in ["gpuyard"] && !has(object.spec.nodeName)
  - name: asksForGpus
    expression: variables.containers.exists(c, c.?resources.?limits.orValue({}).exists(name,
      (name.startsWith('nvidia.com/') || name.startsWith('volcano.sh/vgpu-')) && !(name
      in ["nvidia.com/hostdev", "nvidia.com/mlnxnics"]) && string(c.resources.limits[name])
      != '0'))
  validations:
  - expression: '!variables.asksForGpus || variables.isOurs'
    message: 'GPU pods in this namespace are placed by gpuyard: set schedulerName:
      gpuyard, and no nodeName. Its webhook does that while it is up, except for a
      DaemonSet.'
  - expression: 'variables.asksForGpus || variables.containers.all(c, c.?env.orValue([]).all(e,
      e.name != ''NVIDIA_VISIBLE_DEVICES'' || (has(e.valueFrom) ? variables.isOurs
      && e.valueFrom.?fieldRef.?fieldPath.orValue('''') == "metadata.annotations[''gpuyard.io/gpu-uuid'']"
      : e.?value.orValue('''') in ["", "void", "none"])))'
    message: A pod that asks for no GPU may not set NVIDIA_VISIBLE_DEVICES in this
      namespace.
  - expression: '!has(object.spec.resourceClaims)'
    message: A DRA claim could take a GPU past gpuyard, which places this namespace's
      GPU pods.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuyard-no-bypass
spec:
  policyName: gpuyard-no-bypass
  validationActions:
  - Deny
  matchResources:
    namespaceSelector:
      matchLabels:
        gpuyard.io/enabled: 'true'
