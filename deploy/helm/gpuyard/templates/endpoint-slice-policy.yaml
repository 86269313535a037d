{{- /* Whoever may write any EndpointSlice can take any Service's traffic, so this policy confines the right. */}}
{{- if and .Values.serving.enabled (not .Values.shadow.enabled) }}
{{- $account := include "gpuyard.fullname" . }}
{{- $name := printf "%s-only-own-endpoints" $account }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [discovery.k8s.io], apiVersions: ["*"], resources: [endpointslices], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - name: is-gpuyard
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $account }}'
  validations:
    - message: gpuyard may write only the EndpointSlices of its activator.
      expression: >-
        [object, oldObject].all(it, it == null ||
          it.metadata.?labels[?'endpointslice.kubernetes.io/managed-by'].orValue('') == 'activator.gpuyard.io')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
