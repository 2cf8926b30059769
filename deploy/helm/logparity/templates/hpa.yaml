{{- /* A change in the number of replicas would move trajectories away from their history. */}}
{{- if and .Values.autoscaling.enabled (not .Values.trajectories.enabled) }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "logparity.name" . }}
  labels: {{- include "logparity.labels" . | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "logparity.name" . }}}
  {{- with .Values.autoscaling }}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    {{- /* The container's own use, so that a mesh's sidecar does not count. */}}
    - type: ContainerResource
      containerResource:
        name: cpu
        container: logparity
        target: {type: Utilization, averageUtilization: {{ .cpuPercent }}}
    {{- with .requestsInFlight }}
    - type: Pods
      pods:
        metric: {name: logparity_requests_in_flight}
        target: {type: AverageValue, averageValue: {{ quote . }}}
    {{- end }}
  {{- end }}
{{- end }}
