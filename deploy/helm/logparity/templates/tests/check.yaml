{{- $name := include "logparity.name" . }}
{{- /* A proxy without a key of its own forwards the caller's, so then the upstream's key is the one to send. */}}
{{- $key := empty .Values.apiKeySecret.name | ternary .Values.upstream.apiKeySecret .Values.apiKeySecret }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-check
  labels: {{- include "logparity.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "logparity.pod" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: check
      {{- include "logparity.container" . | nindent 6 }}
      args:
        - check
        - http://{{ $name }}:{{ .Values.service.port }}
        {{- with .Values.upstream.model }}
        - {{ printf "--model=%s" . | quote }}
        {{- end }}
        {{- range .Values.test.args }}
        - {{ quote . }}
        {{- end }}
      {{- if $key.name }}
      env: {{- include "logparity.secretEnv" (dict "LOGPARITY_CHECK_API_KEY" $key) | indent 8 }}
      {{- end }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
  volumes:
    - {name: tmp, emptyDir: {}}
