{{- /* Helm never upgrades what is in a chart's crds folder, so they are templates. */}}
{{- if and .Values.crds.enabled (not .Values.shadow.enabled) }}
{{- include "gpuyard.adopt" (list . (.Files.Get "files/crds.yaml") (dict "helm.sh/resource-policy" "keep")) }}
{{- end }}
