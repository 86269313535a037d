{{- define "gpuyard.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-gpuyard" .Release.Name) (contains "gpuyard" .Release.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "gpuyard.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpuyard.labels" -}}
{{ include "gpuyard.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Of an object in the release's namespace that goes by the release's name. */}}
{{- define "gpuyard.metadata" -}}
name: {{ include "gpuyard.fullname" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "gpuyard.labels" . | nindent 2 }}
{{- end }}

{{- define "gpuyard.image" -}}
{{- with .Values.image -}}
{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}{{ with .digest }}@{{ . }}{{ end }}
{{- end -}}
{{- end }}

{{- define "gpuyard.hasWebhook" -}}
{{ if and .Values.webhook.enabled (not .Values.shadow.enabled) }}true{{ end }}
{{- end }}

{{- define "gpuyard.hasActivator" -}}
{{ if and .Values.activator.enabled .Values.serving.enabled (not .Values.shadow.enabled) }}true{{ end }}
{{- end }}

{{/* Takes the root, some YAML documents and annotations. Prints each with our labels and those. */}}
{{- define "gpuyard.adopt" -}}
{{- $labels := include "gpuyard.labels" (index . 0) | fromYaml }}
{{- $added := dict "metadata" (dict "labels" $labels "annotations" (index . 2)) }}
{{- range splitList "\n---\n" (index . 1) }}
---
{{ merge (fromYaml .) $added | toYaml }}
{{- end }}
{{- end }}

{{/*
A role with its binding. Takes `root`, `rules` and `role`, the end of its name. `namespace` confines
it, and `to` names another account than the controller's.
*/}}
{{- define "gpuyard.grant" -}}
{{- $account := include "gpuyard.fullname" .root }}
{{- $name := printf "%s-%s" $account .role }}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
{{- $metadata := dict "name" $name "labels" (include "gpuyard.labels" .root | fromYaml) }}
{{- $metadata = merge $metadata (pick . "namespace") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- trim .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .to | default $account }}, namespace: {{ quote .root.Release.Namespace }}}
{{- end }}
