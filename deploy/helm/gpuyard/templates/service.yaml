apiVersion: v1
kind: Service
metadata: {{- include "gpuyard.metadata" . | nindent 2 }}
spec:
  selector: {{- include "gpuyard.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8420, targetPort: http}
    {{- if .Values.tlsSecret }}
    - {name: https, port: 8421, targetPort: https}
    {{- end }}
    {{- if include "gpuyard.hasWebhook" . }}
    - {name: webhook, port: 443, targetPort: webhook}
    {{- end }}
