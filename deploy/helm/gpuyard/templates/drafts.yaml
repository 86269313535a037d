{{- if and .Values.shadow.enabled .Values.shadow.drafts }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpuyard.metadata" . | nindent 2 }}
data:
  drafts.yaml: {{ quote .Values.shadow.drafts }}
{{- end }}
