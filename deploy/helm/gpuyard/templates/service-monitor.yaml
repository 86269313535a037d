{{- if .Values.serviceMonitor.enabled }}
{{- $name := include "gpuyard.fullname" . }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "gpuyard.labels" . | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gpuyard.selector" . | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .Values.serviceMonitor.interval }}
      # Or else the target's `service` label would take the place of ours.
      honorLabels: true
      {{- if .Values.requireToken }}
      authorization:
        credentials: {name: {{ $name }}-metrics, key: token}
---
# A scrape is plain HTTP, so it carries a token that is good for metrics alone, and not Prometheus's own.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: {{ $name }}-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
  annotations:
    kubernetes.io/service-account.name: {{ $name }}-metrics
{{ include "gpuyard.grant" (dict "root" . "role" "metrics" "to" (print $name "-metrics") "rules" "- {nonResourceURLs: [/metrics], verbs: [get]}") }}
      {{- end }}
{{- end }}
