apiVersion: v1
kind: Service
metadata:
  name: {{ include "logparity.name" . }}
  labels:
    {{- include "logparity.labels" . | nindent 4 }}
    app.kubernetes.io/component: proxy
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "logparity.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
