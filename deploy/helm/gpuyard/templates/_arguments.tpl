{{/* A limit as its flag takes it. The flag has a default, so no limit must be spelled out. */}}
{{- define "gpuyard.limit" -}}
{{ if or (kindIs "float64" .) (kindIs "int64" .) }}{{ toJson . }}{{ else }}{{ . | default "unlimited" }}{{ end }}
{{- end }}

{{/* The arguments of `gpuyard`, as a YAML list. */}}
{{- define "gpuyard.arguments" -}}
{{- $v := .Values }}
{{- $flags := dict
  "listen" ":8420"
  "require-token" $v.requireToken
  "no-require-token" (not $v.requireToken)
  "tls-listen" (and $v.tlsSecret ":8421")
  "tls-dir" (and $v.tlsSecret "/etc/gpuyard/tls")
  "verbose" $v.verbose
  "node-selector" $v.scheduling.nodeSelector
  "scheduler-name" (join "," $v.scheduling.schedulerNames)
  "usage-half-life" $v.scheduling.usageHalfLife
  "override-budgets-after" $v.scheduling.overrideBudgetsAfter
  "scrape-interval" $v.serving.scrapeInterval
  "prometheus" $v.prometheus.url
  "prometheus-token-file" (and $v.prometheus.tokenSecret "/etc/gpuyard/prometheus/token")
  "node-autoscaler" $v.nodeAutoscaler.name
  "dcgm-namespace" $v.hardware.dcgmNamespace
  "quarantine-budget" $v.hardware.quarantineBudget
  "reshape-timeout" $v.hardware.reshapeTimeout
}}
{{- if $v.shadow.enabled }}
{{- $flags = merge $flags (dict
  "shadow" true
  "filename" (and $v.shadow.drafts "/etc/gpuyard/drafts/drafts.yaml")
) }}
{{- else }}
{{- $flags = merge $flags (dict
  "lease" $v.lease
  "activator" (and (include "gpuyard.hasActivator" .) (printf "%s/%s" .Release.Namespace (include "gpuyard.fullname" .)))
  "history" (and $v.history.volumeClaim "sqlite:////var/lib/gpuyard/history.db")
  "history-retention" $v.history.retention
  "max-evictions-per-hour" (include "gpuyard.limit" $v.brakes.maxEvictionsPerHour)
  "max-node-removals-per-hour" (include "gpuyard.limit" $v.brakes.maxNodeRemovalsPerHour)
  "max-hourly-cost" $v.brakes.maxHourlyCost
  "mig-config" $v.hardware.migConfig
  "mig-config-delay" $v.hardware.migConfigDelay
  "sharing-config" $v.hardware.sharingConfig
  "reservation-image" $v.fractions.reservationImage
) }}
{{- end }}
{{- if include "gpuyard.hasWebhook" . }}
{{- $flags = merge $flags (dict
  "webhook" (printf "%s/%s" .Release.Namespace (include "gpuyard.fullname" .))
  "webhook-listen" ":8443"
  "stand-in-for-kueue" $v.webhook.standInForKueue
  "tolerate-gpu-taint" $v.webhook.tolerateGpuTaint
  "keep-gpu-nodes-clear" $v.webhook.keepGpuNodesClear
) }}
{{- end -}}
- run
{{- range $flag, $value := $flags }}
{{- if kindIs "bool" $value }}
{{- if $value }}
- --{{ $flag }}
{{- end }}
{{- else if or (kindIs "float64" $value) (kindIs "int64" $value) }}
{{- /* Zero is a limit too, and only JSON prints a million with no exponent. */}}
- --{{ $flag }}={{ toJson $value }}
{{- else if $value }}
- {{ printf "--%s=%s" $flag $value | quote }}
{{- end }}
{{- end }}
{{- range $v.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}
