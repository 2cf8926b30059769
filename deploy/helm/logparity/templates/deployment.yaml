{{- $upstream := .Values.upstream }}
{{- $tokenizer := .Values.tokenizer }}
{{- if and $tokenizer.name $tokenizer.volume }}
{{- fail "Set tokenizer.name or tokenizer.volume, not both." }}
{{- end }}
{{- if and $tokenizer.folder (not $tokenizer.volume) }}
{{- fail "tokenizer.folder needs tokenizer.volume." }}
{{- end }}
{{- $trajectories := .Values.trajectories }}
{{- if and $trajectories.enabled .Values.apiKeySecret.name (not $trajectories.trainerKeySecret.name) }}
{{- fail "trajectories with apiKeySecret needs trajectories.trainerKeySecret." }}
{{- end }}
{{- $pause := 5 }}
apiVersion: apps/v1
kind: {{ ternary "StatefulSet" "Deployment" $trajectories.enabled }}
metadata:
  name: {{ include "logparity.name" . }}
  labels: {{- include "logparity.labels" . | nindent 4 }}
spec:
  {{- if or $trajectories.enabled (not .Values.autoscaling.enabled) }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- if $trajectories.enabled }}
  serviceName: {{ include "logparity.name" . }}-pods
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    - metadata: {name: trajectories}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ $trajectories.storageGiB }}Gi}}
        {{- with $trajectories.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- else }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  {{- end }}
  selector:
    matchLabels: {{- include "logparity.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "logparity.selector" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "logparity.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $pause .Values.drainSeconds 10 }}
      {{- with .Values.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "logparity.selector" . | nindent 14 }}
      containers:
        - name: logparity
          {{- include "logparity.container" . | nindent 10 }}
          env:
            - {name: LOGPARITY_UPSTREAM, value: {{ quote $upstream.url }}}
            - {name: LOGPARITY_BACKEND, value: {{ quote $upstream.backend }}}
            - {name: LOGPARITY_WORKERS, value: {{ quote .Values.workers }}}
            - {name: LOGPARITY_LOG_FORMAT, value: {{ quote .Values.logFormat }}}
            - {name: LOGPARITY_DRAIN_TIMEOUT, value: {{ quote .Values.drainSeconds }}}
            {{- with $upstream.model }}
            - {name: LOGPARITY_MODEL, value: {{ quote . }}}
            {{- end }}
            {{- if $upstream.caSecret.name }}
            - {name: LOGPARITY_UPSTREAM_CA, value: /upstream-ca/ca.crt}
            {{- end }}
            {{- if $tokenizer.volume }}
            - {name: LOGPARITY_TOKENIZER, value: {{ printf "/tokenizer/%s" $tokenizer.folder | clean | quote }}}
            {{- else if $tokenizer.name }}
            - {name: LOGPARITY_TOKENIZER, value: {{ quote $tokenizer.name }}}
            {{- end }}
            {{- include "logparity.secretEnv" (dict
              "LOGPARITY_API_KEY" .Values.apiKeySecret
              "LOGPARITY_UPSTREAM_API_KEY" $upstream.apiKeySecret
              "HF_TOKEN" $tokenizer.hubTokenSecret) | indent 12 }}
            {{- if $trajectories.enabled }}
            - {name: LOGPARITY_TRAJECTORIES, value: /trajectories/trajectories.db}
            - {name: LOGPARITY_TRAJECTORY_MAX_SIZE, value: {{ mul 819 $trajectories.storageGiB }}MiB}
            {{- include "logparity.secretEnv" (dict "LOGPARITY_TRAINER_KEY" $trajectories.trainerKeySecret) | indent 12 }}
            {{- end }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8080}
          {{- /* Only readiness depends on the upstream: restarting the proxy would not help. */}}
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2, failureThreshold: 30}
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 5, timeoutSeconds: 5}
          {{- /* New connections keep coming until every node has heard that the pod is leaving. */}}
          lifecycle: {preStop: {sleep: {seconds: {{ $pause }}}}}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $trajectories.enabled }}
            - {name: trajectories, mountPath: /trajectories}
            {{- end }}
            {{- if $tokenizer.volume }}
            - {name: tokenizer, mountPath: /tokenizer, readOnly: true}
            {{- end }}
            {{- if $upstream.caSecret.name }}
            - {name: upstream-ca, mountPath: /upstream-ca, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with $tokenizer.volume }}
        - {{ merge (dict "name" "tokenizer") . | toJson }}
        {{- end }}
        {{- with $upstream.caSecret.name }}
        - name: upstream-ca
          secret:
            secretName: {{ quote . }}
            items: [{key: {{ quote $upstream.caSecret.key }}, path: ca.crt}]
        {{- end }}
