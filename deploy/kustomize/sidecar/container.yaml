- op: add
  path: /spec/template/spec/containers/-
  value:
    name: logparity
    image: logparity:0.1.0
    envFrom:
      - configMapRef: {name: logparity-sidecar} # with LOGPARITY_UPSTREAM, and any other setting
    env:
      # Away from the ports that model servers take by default.
      - {name: LOGPARITY_PORT, value: "8710"}
      - {name: LOGPARITY_LOG_FORMAT, value: json}
      # With the pause below, this fits Kubernetes' default grace period of 30 s.
      - {name: LOGPARITY_DRAIN_TIMEOUT, value: "20"}
      - name: LOGPARITY_API_KEY
        valueFrom:
          secretKeyRef: {name: logparity, key: api-key, optional: true}
      - name: LOGPARITY_UPSTREAM_API_KEY
        valueFrom:
          secretKeyRef: {name: logparity, key: upstream-api-key, optional: true}
      - name: HF_TOKEN
        valueFrom:
          secretKeyRef: {name: logparity, key: hf-token, optional: true}
    ports:
      - {name: logparity, containerPort: 8710}
    startupProbe:
      httpGet: {path: /healthz, port: logparity}
      periodSeconds: 2
      failureThreshold: 30
    livenessProbe:
      httpGet: {path: /healthz, port: logparity}
      timeoutSeconds: 5
    readinessProbe:
      httpGet: {path: /readyz, port: logparity}
      periodSeconds: 5
      timeoutSeconds: 5
    lifecycle:
      preStop:
        sleep: {seconds: 5}
    resources:
      requests: {cpu: 500m, memory: 512Mi}
      limits: {memory: 1Gi}
    securityContext:
      runAsNonRoot: true
      runAsUser: 10001
      runAsGroup: 10001
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
      readOnlyRootFilesystem: true
      seccompProfile: {type: RuntimeDefault}
    volumeMounts:
      - {name: logparity-tmp, mountPath: /tmp}
