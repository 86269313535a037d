{{- if include "gpuyard.hasActivator" . }}
{{- $release := include "gpuyard.fullname" . }}
{{- $name := printf "%s-activator" ($release | trunc 53 | trimSuffix "-") }}
{{- /* Under another name, so that the controller's Service and budget do not select its pods. */}}
{{- $selector := dict "app.kubernetes.io/name" "gpuyard-activator" "gpuyard.io/activator" $release }}
{{- $labels := merge (deepCopy $selector) (include "gpuyard.labels" . | fromYaml) }}
{{- $metadata := dict "name" $name "namespace" .Release.Namespace "labels" (include "gpuyard.labels" . | fromYaml) }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- toYaml $metadata | nindent 2 }}
{{- include "gpuyard.grant" (dict "root" . "role" "activator" "to" $name "rules" (include "gpuyard.rights.activator" .)) }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  replicas: {{ .Values.activator.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- merge $labels .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      # It ends as soon as it has answered what it holds, by default for up to ten minutes.
      terminationGracePeriodSeconds: 660
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        {{- with .Values.runAsUser }}
        runAsUser: {{ int64 . }}
        runAsGroup: {{ int64 . }}
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: activator
          image: {{ include "gpuyard.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [activator, "--listen=:8421"]
          ports:
            - {name: report, containerPort: 8421}
          livenessProbe:
            httpGet: {path: /healthz, port: report}
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: report}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml .Values.activator.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      affinity:
        {{- with .Values.affinity.nodeAffinity }}
        nodeAffinity: {{- toYaml . | nindent 10 }}
        {{- end }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- toYaml $selector | nindent 20 }}
---
# Anyone may call the Services' ports, and only the controller the port of its reports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 10000, endPort: 29999}]
    - ports: [{port: 8421}]
      from:
        - podSelector:
            matchLabels: {{- include "gpuyard.selector" . | nindent 14 }}
{{- if gt (int .Values.activator.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
{{- end }}
{{- end }}
