{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "logparity.name" . }}
  labels: {{ merge (dict) .Values.serviceMonitor.labels (include "logparity.labels" . | fromYaml) | toJson }}
spec:
  selector:
    matchLabels: {{- include "logparity.selector" . | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: {{ .Values.serviceMonitor.interval }}}
{{- end }}
