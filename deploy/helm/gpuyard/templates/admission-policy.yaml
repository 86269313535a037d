{{- if and .Values.admissionPolicy.enabled (not .Values.shadow.enabled) }}
{{- $names := append .Values.scheduling.schedulerNames "gpuyard" | uniq | sortAlpha | join `", "` }}
{{- $policy := .Files.Get "files/policy.yaml" | replace `["gpuyard"]` (printf `["%s"]` $names) }}
{{- include "gpuyard.adopt" (list . $policy dict) }}
{{- end }}
