apiVersion: apps/v1
kind: Deployment
metadata:
  name: logparity
spec:
  progressDeadlineSeconds: 3600
  template:
    spec:
      automountServiceAccountToken: false
      # A Service named logparity or vllm would set LOGPARITY_PORT or VLLM_PORT.
      enableServiceLinks: false
      # The pause, the drain, and then the server's own shutdown.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}

      initContainers:
        # One copy of the files, so that the server and the proxy cannot get different revisions.
        - name: download
          image: logparity:0.1.0
          command: [hf, download]
          args:
            - $(MODEL)
            - --local-dir=/models/$(SERVED_NAME)
            - --include=*.safetensors
            - --include=*.json
            - --include=*.jinja
            - --include=*.model
            - --include=*.tiktoken
            - --include=*.txt
            # A server runs these only under --trust-remote-code, as Kimi needs. The proxy never does.
            - --include=*.py
            # A subfolder has the same weights again, in another layout or precision.
            - --exclude=*/*.safetensors
          envFrom: &settings
            - configMapRef: {name: logparity}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: logparity, key: hf-token, optional: true}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}

        # Kubernetes starts a native sidecar first and stops it last. That must be the server, which the proxy needs
        # both to become ready and to drain.
        - name: server
          restartPolicy: Always
          envFrom: *settings
          env:
            - {name: HOME, value: /cache}
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: HF_HUB_OFFLINE, value: "1"}
            # torch looks the user up, and the image may not list this one.
            - {name: USER, value: server}
          # The kubelet's HTTP probes cannot reach a loopback port. SGLang's answer can take 20 s.
          startupProbe:
            exec: &health
              command: [curl, --fail, --silent, --max-time, "25", --noproxy, "*", "http://127.0.0.1:8000/health"]
            periodSeconds: 5
            timeoutSeconds: 30
            failureThreshold: 360
          readinessProbe: {exec: *health, periodSeconds: 10, timeoutSeconds: 30, failureThreshold: 2}
          livenessProbe: {exec: *health, periodSeconds: 30, timeoutSeconds: 30, failureThreshold: 5}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}

      containers:
        - name: logparity
          image: logparity:0.1.0
          envFrom: *settings
          env:
            - {name: LOGPARITY_UPSTREAM, value: "http://127.0.0.1:8000"}
            - {name: LOGPARITY_TOKENIZER, value: /models/$(SERVED_NAME)}
            - {name: LOGPARITY_LOG_FORMAT, value: json}
            - {name: LOGPARITY_DRAIN_TIMEOUT, value: "30"}
            - {name: HF_HUB_OFFLINE, value: "1"}
            - name: LOGPARITY_API_KEY
              valueFrom:
                secretKeyRef: {name: logparity, key: api-key}
            - name: LOGPARITY_UPSTREAM_API_KEY
              valueFrom:
                secretKeyRef: {name: logparity, key: upstream-api-key}
          ports:
            - {name: http, containerPort: 8080}
          # Only readiness depends on the server: restarting the proxy would not help.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # New connections keep coming until every node has heard that the pod is leaving.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext: *confined
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: tmp, mountPath: /tmp}

      volumes:
        - {name: models, emptyDir: {}}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
