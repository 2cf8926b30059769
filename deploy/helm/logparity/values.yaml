image:
  # No image is published: build deploy/Dockerfile, and push it where the cluster can pull it.
  repository: logparity
  tag: "" # the chart's appVersion if empty
  pullPolicy: IfNotPresent
  pullSecrets: [] # names

upstream:
  # Required. Every pod behind it must serve the same models with the same release and flags.
  url: ""
  backend: auto
  model: "" # the default model, if it serves several
  # Keys are never values. Each of these names a Secret that exists, and is off while the name is empty.
  apiKeySecret: {name: "", key: upstream-api-key}
  caSecret: {name: "", key: ca.crt}

# The key that callers must send. Without it, their own key goes to the upstream.
apiKeySecret: {name: "", key: api-key}

# Needed if the upstream's model name does not lead to a tokenizer on the hub.
tokenizer:
  name: "" # a name on the hub
  volume: {} # or a volume's source, such as {persistentVolumeClaim: {claimName: models}}
  folder: "" # and the folder inside that volume
  hubTokenSecret: {name: "", key: hf-token}

# Keeps agents' turns as training samples. Each replica gets a volume, and their number is then fixed by `replicas`.
trajectories:
  enabled: false
  trainerKeySecret: {name: "", key: trainer-key} # needed with apiKeySecret
  storageGiB: 20 # the store may take four fifths of it
  storageClassName: ""
  # Several replicas need something that sends all of a trajectory's requests to one of them.
  # nginx: an Ingress for ingress-nginx, which hashes the id. own: your gateway does that.
  routing: nginx
  ingress: {host: "", className: nginx, tlsSecret: "", annotations: {}}

workers: 1
logFormat: json
drainSeconds: 30
# Any other option, such as {name: LOGPARITY_MAX_IN_FLIGHT, value: "256"}.
extraEnv: []

service:
  type: ClusterIP
  port: 8080

replicas: 2 # only without autoscaling, or with trajectories
autoscaling:
  enabled: true
  minReplicas: 2
  maxReplicas: 10
  cpuPercent: 70 # of the request
  # Mean logparity_requests_in_flight for a pod; 0 is off. It needs an adapter for the custom metrics API.
  requestsInFlight: 0

disruptionBudget:
  enabled: true
  maxUnavailable: 1

serviceMonitor:
  enabled: false # it needs the Prometheus operator
  interval: 30s
  labels: {}

# `helm test` runs `logparity check` with these further arguments.
test:
  args: []

# A worker uses one core at the most. Unless memory is set here, each worker requests 512Mi and may use 1Gi: it loads
# a tokenizer of its own, and a large one takes 700Mi at its peak.
resources:
  requests: {cpu: 500m}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
