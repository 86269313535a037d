{{- $isShadow := .Values.shadow.enabled }}
{{- $drafts := and $isShadow .Values.shadow.drafts }}
{{- $historySecret := and (not $isShadow) .Values.history.urlSecret }}
{{- $historyClaim := and (not $isShadow) .Values.history.volumeClaim }}
{{- if and $historyClaim (or $historySecret (gt (int .Values.replicas) 1)) }}
{{- fail "history.volumeClaim is for SQLite, which needs replicas: 1 and no history.urlSecret" }}
{{- end }}
{{- $annotations := deepCopy .Values.podAnnotations }}
{{- /* The shadow's manifests are read once, and a process that loses a right to read waits to get it back. */}}
{{- $_ := set $annotations "checksum/inputs" (print $drafts (include "gpuyard.rights.read" .) | sha256sum) }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gpuyard.metadata" . | nindent 2 }}
spec:
  replicas: {{ ternary 1 .Values.replicas $isShadow }}
  strategy:
    {{- if $historyClaim }}
    # A new pod on another node could not attach the volume while the old one runs.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels: {{- include "gpuyard.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "gpuyard.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{- toYaml $annotations | nindent 8 }}
    spec:
      serviceAccountName: {{ include "gpuyard.fullname" . }}
      enableServiceLinks: false
      {{- if and .Values.priorityClassName (not $isShadow) }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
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
        {{- if $historyClaim }}
        fsGroup: {{ int64 . }}
        {{- end }}
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gpuyard
          image: {{ include "gpuyard.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: {{- include "gpuyard.arguments" . | nindent 12 }}
          {{- if or $historySecret .Values.extraEnv }}
          env:
            {{- with $historySecret }}
            - name: GPUYARD_HISTORY
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: {{ quote $.Values.history.urlKey }}}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8420}
            {{- if .Values.tlsSecret }}
            - {name: https, containerPort: 8421}
            {{- end }}
            {{- if include "gpuyard.hasWebhook" . }}
            - {name: webhook, containerPort: 8443}
          # A pod that is sent here after the port has closed is admitted unchanged.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          # A busy node can be slow to run gpuyard, and /readyz waits for a plan.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /etc/gpuyard/tls, readOnly: true}
            {{- end }}
            {{- if $drafts }}
            - {name: drafts, mountPath: /etc/gpuyard/drafts, readOnly: true}
            {{- end }}
            {{- if .Values.prometheus.tokenSecret }}
            - {name: prometheus, mountPath: /etc/gpuyard/prometheus, readOnly: true}
            {{- end }}
            {{- if $historyClaim }}
            - {name: history, mountPath: /var/lib/gpuyard}
            {{- end }}
      volumes:
        # In memory, since keys pass through it.
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        {{- with .Values.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- if $drafts }}
        - name: drafts
          configMap: {name: {{ include "gpuyard.fullname" . }}}
        {{- end }}
        {{- with .Values.prometheus.tokenSecret }}
        - name: prometheus
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with $historyClaim }}
        - name: history
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      affinity:
        {{- with .Values.affinity }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        {{- if not .Values.affinity.podAntiAffinity }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            {{- range $key, $weight := dict "kubernetes.io/hostname" 100 "topology.kubernetes.io/zone" 50 }}
            - weight: {{ $weight }}
              podAffinityTerm:
                topologyKey: {{ $key }}
                labelSelector:
                  matchLabels: {{- include "gpuyard.selector" $ | nindent 20 }}
            {{- end }}
        {{- end }}
