# Adds the proxy to each Deployment with the label logparity/sidecar: "true", and points each Service with it there.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  # A merge patch would put the container first, and so make it kubectl's default.
  - target: {kind: Deployment, labelSelector: logparity/sidecar=true}
    path: container.yaml
  - target: {kind: Deployment, labelSelector: logparity/sidecar=true}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            volumes:
              - {name: logparity-tmp, emptyDir: {}}
  - target: {kind: Service, labelSelector: logparity/sidecar=true}
    patch: |
      - {op: add, path: /spec/ports/0/targetPort, value: logparity}
