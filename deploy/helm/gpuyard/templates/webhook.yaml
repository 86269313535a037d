{{- if include "gpuyard.hasWebhook" . }}
# gpuyard fills in `webhooks`, with the certificates that its replicas make. Since the chart states
# none, an upgrade leaves them be, and gpuyard needs no right to create such an object.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: gpuyard
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
{{- end }}
