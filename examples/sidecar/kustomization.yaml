resources: [server.yaml]
components: [../../deploy/kustomize/sidecar]
images:
  - {name: logparity, newName: YOUR_REGISTRY/logparity}
configMapGenerator:
  - name: logparity-sidecar
    literals: ["LOGPARITY_UPSTREAM=http://127.0.0.1:8000"]
