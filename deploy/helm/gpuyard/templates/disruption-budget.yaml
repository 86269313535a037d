{{- if and (gt (int .Values.replicas) 1) (not .Values.shadow.enabled) }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "gpuyard.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "gpuyard.selector" . | nindent 6 }}
{{- end }}
