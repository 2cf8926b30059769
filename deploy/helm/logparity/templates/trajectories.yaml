{{- $trajectories := .Values.trajectories }}
{{- $ingress := $trajectories.ingress }}
{{- if $trajectories.enabled }}
{{- /* It gives each replica a name, by which its trajectories can be listed and exported. */}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "logparity.name" . }}-pods
  labels: {{- include "logparity.labels" . | nindent 4 }}
spec:
  clusterIP: None
  {{- /* While the server is away no replica is ready, and none may lose its share of the ids to another. */}}
  publishNotReadyAddresses: true
  selector: {{- include "logparity.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
{{- if and (eq $trajectories.routing "nginx") (or $ingress.host (gt (int .Values.replicas) 1)) }}
{{- $prefix := "nginx.ingress.kubernetes.io/" }}
{{- $annotations := dict }}
{{- range $name, $value := dict
  "use-regex" "true"
  "upstream-hash-by" "$trajectory$http_x_logparity_trajectory"
  "proxy-next-upstream" "off"
  "proxy-body-size" "32m"
  "proxy-read-timeout" "600" }}
{{- $_ := set $annotations (print $prefix $name) $value }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "logparity.name" . }}
  labels: {{- include "logparity.labels" . | nindent 4 }}
  annotations: {{ merge (dict) $ingress.annotations $annotations | toJson }}
spec:
  ingressClassName: {{ quote $ingress.className }}
  {{- with $ingress.tlsSecret }}
  tls: [{hosts: [{{ quote $ingress.host }}], secretName: {{ quote . }}}]
  {{- end }}
  rules:
    - host: {{ required "Several replicas need trajectories.ingress.host, or trajectories.routing: own." $ingress.host | quote }}
      http:
        paths:
          {{- range list "/trajectories/(?P<trajectory>[^/]+)" "/v1/" }}
          - path: {{ quote . }}
            pathType: ImplementationSpecific
            backend: {service: {name: {{ include "logparity.name" $ }}-pods, port: {name: http}}}
          {{- end }}
{{- end }}
{{- end }}
