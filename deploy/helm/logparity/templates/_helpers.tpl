{{/* Short enough for the suffix of the test's pod. */}}
{{- define "logparity.name" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- $name | trunc 57 | trimSuffix "-" -}}
{{- end }}

{{- define "logparity.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The component keeps the test's pod out of the Service and the disruption budget. */}}
{{- define "logparity.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: proxy
{{- end }}

{{/* What the proxy's pods and the test's have in common. */}}
{{- define "logparity.pod" -}}
automountServiceAccountToken: false
{{- /* A Service named logparity would set LOGPARITY_PORT. */}}
enableServiceLinks: false
{{- /* A new volume belongs to root. */}}
{{- $group := ternary (dict "fsGroup" (.Values.podSecurityContext.runAsGroup | default 10001)) (dict) .Values.trajectories.enabled }}
securityContext: {{ merge (dict) .Values.podSecurityContext $group | toJson }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field := list "nodeSelector" "tolerations" }}
{{- with get $.Values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "logparity.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- $resources := deepCopy .Values.resources }}
{{- if not (or (dig "requests" "memory" "" $resources) (dig "limits" "memory" "" $resources)) }}
{{- $requests := dict "memory" (printf "%dMi" (mul 512 .Values.workers)) }}
{{- $limits := dict "memory" (printf "%dMi" (mul 1024 .Values.workers)) }}
{{- $resources = merge $resources (dict "requests" $requests "limits" $limits) }}
{{- end }}
resources: {{ toJson $resources }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true
{{- end }}

{{/* Takes a map from variables to {name, key}, and leaves out those without a name. */}}
{{- define "logparity.secretEnv" -}}
{{- range $variable, $secret := . }}
{{- if $secret.name }}
- name: {{ $variable }}
  valueFrom:
    secretKeyRef: {{ toJson $secret }}
{{- end }}
{{- end }}
{{- end }}
